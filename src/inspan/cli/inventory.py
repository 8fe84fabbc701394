"""What a machine has: versions, devices and the links between them."""

import platform
from importlib import metadata
from itertools import permutations
from typing import Any

import torch

import inspan
from inspan.core.cuda.nvrtc import nvrtc_version
from inspan.core.devices import has_peer_access, is_nvidia, model_name
from inspan.core.memory import memory_of

_PACKAGES = ("numpy", "numba", "pennylane", "jax", "cuda-bindings")


def versions() -> dict[str, str | None]:
    """The versions of Inspan and its dependencies, with None for those that are not installed."""
    found: dict[str, str | None] = {
        "inspan": inspan.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    try:
        found["nvrtc"] = ".".join(map(str, nvrtc_version()))
    except inspan.InspanError:
        found["nvrtc"] = None
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def describe(device: torch.device) -> dict[str, Any]:
    description = dict.fromkeys(("model", "detail", "free_bytes", "total_bytes"), None)
    try:
        return {"name": str(device), **description, **_properties(device)}
    except RuntimeError as error:  # a broken device is what the doctor is called for
        return {"name": str(device), **description, "detail": str(error)}


def peer_access(devices: list[torch.device]) -> list[dict[str, Any]]:
    gpus = [device for device in devices if device.type != "cpu"]
    return [
        {"from": str(device), "to": str(peer), "direct": has_peer_access(device, peer)}
        for device, peer in permutations(gpus, 2)
    ]


def _properties(device: torch.device) -> dict[str, Any]:
    detail = None
    if device.type == "cpu":
        threads, capability = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
        detail = f"{threads} thread{'s' * (threads > 1)}, {capability}"
    elif is_nvidia(device):
        detail = "compute capability {}.{}".format(*torch.cuda.get_device_capability(device))
    free, total = memory_of(device)
    return {"model": model_name(device), "detail": detail, "free_bytes": free, "total_bytes": total}
