"""Finding devices, and checking the names that users give them."""

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from inspan.core.errors import DeviceError

DeviceNames = str | torch.device | Iterable[str | torch.device]

HOST = torch.device("cpu")
GPU_TYPES = "cuda", "xpu"
DEVICES_VARIABLE = "INSPAN_DEVICES"
_NAME = re.compile(r"(cpu|cuda|xpu|mps)(?::([0-9]+))?")


def gpus(kinds: Iterable[str] = GPU_TYPES) -> list[torch.device]:
    """Every CUDA, ROCm or XPU device. MPS lacks float64, so it is used only when named."""
    return [torch.device(kind, index) for kind in kinds for index in range(_count(kind))]


def default_devices() -> list[torch.device]:
    """Those in $INSPAN_DEVICES, else every GPU, else the CPU."""
    names = os.environ.get(DEVICES_VARIABLE, "").strip()
    if not names:
        return gpus() or [torch.device("cpu")]
    try:
        return parse_devices(names)
    except DeviceError as error:
        raise DeviceError(f"{DEVICES_VARIABLE}={names!r}: {error}") from None


def parse_devices(names: DeviceNames) -> list[torch.device]:
    """The devices in a list, or in a string of names with commas or spaces between them."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    elif not isinstance(names, Iterable):
        names = [names]
    devices = [_parse_device(name) for name in names]
    if not devices:
        raise DeviceError("Expected at least one device, such as 'cpu' or 'cuda:0', but got none.")
    return devices


def is_nvidia(device: torch.device) -> bool:
    """ROCm builds of torch call their devices "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


def has_peer_access(device: torch.device, peer: torch.device) -> bool:
    """Whether `device` reaches the memory of `peer` without going through the host."""
    if device == peer:
        return True
    return device.type == peer.type == "cuda" and torch.cuda.can_device_access_peer(device, peer)


def model_name(device: torch.device) -> str:
    if device.type in GPU_TYPES:
        return str(torch.get_device_module(device).get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (found := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        return found[1]
    return platform.processor() or platform.machine()


def _parse_device(name: str | torch.device) -> torch.device:
    match = _NAME.fullmatch(str(name).strip().lower())
    if not match:
        raise DeviceError(
            f"Unknown device {name!r}. Expected a name like 'cpu', 'cuda:0', 'xpu:0' or 'mps'; "
            f"this machine has {_inventory()}."
        )
    kind, index = match[1], int(match[2] or 0)
    if index >= _count(kind):
        raise DeviceError(
            f"Device {str(name)!r} is not available: {_why_missing(kind)}. "
            f"This machine has {_inventory()}."
        )
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, index)


def _count(kind: str) -> int:
    return int(torch.get_device_module(kind).device_count())


def _inventory() -> str:
    return ", ".join(["cpu", *map(str, gpus())])


def _why_missing(kind: str) -> str:
    if count := _count(kind):
        return f"the last {kind} device has index {count - 1}"
    if not (
        torch.xpu._is_compiled() if kind == "xpu" else getattr(torch.backends, kind).is_built()
    ):
        return f"torch {torch.__version__} was built without {kind}; install a build that has it"
    if kind == "cuda" and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch sees no GPU, and CUDA_VISIBLE_DEVICES is {visible!r}"
    return f"torch sees no {kind} device; check the driver"
