"""Which back ends this machine has, and which is best. Nothing is looked for at import."""

import warnings
from collections.abc import Callable
from importlib import metadata

import torch
import torch.distributed as torch_distributed
from torch.distributed import Store

from inspan.core.devices import default_devices
from inspan.core.transfer import has_streams
from inspan.distributed.errors import BackendError
from inspan.distributed.startup.handshake import gather_text
from inspan.distributed.startup.launchers import Launch
from inspan.distributed.transports import mpi, oneccl
from inspan.distributed.transports import mpi_probe as mpi_library

GPU_BACKENDS = {"nccl": "cuda", "xccl": "xpu"}
_OLD_INTEL_PACKAGES = "intel_extension_for_pytorch", "oneccl_bind_pt"


def _gpu_obstacle(name: str) -> str | None:
    kind = GPU_BACKENDS[name]
    if not torch_distributed.is_backend_available(name):
        return f"torch {torch.__version__} was built without it; install its {kind.upper()} build"
    if not torch.get_device_module(kind).is_available():
        return f"torch sees no {kind} device; check the driver"
    return None


def _gloo_obstacle() -> str | None:
    built = torch_distributed.is_gloo_available()
    return None if built else "this torch was built without it; install torch's own wheel"


_OBSTACLES: dict[str, Callable[[], str | None]] = {
    "nccl": lambda: _gpu_obstacle("nccl"),
    "xccl": lambda: _gpu_obstacle("xccl"),
    "gloo": _gloo_obstacle,
    "mpi": mpi_library.obstacle,
    "ccl": lambda: _gpu_obstacle("xccl") and oneccl.obstacle(),
}
NAMES = tuple(_OBSTACLES)


def survey() -> dict[str, str | None]:
    """For each back end, why it cannot be used and what to install; or None if it can."""
    return {name: obstacle() for name, obstacle in _OBSTACLES.items()}


def leftovers() -> list[str]:
    """Intel's old packages, which ended at torch 2.8. They are looked up, and never imported."""
    return [name for name in _OLD_INTEL_PACKAGES if any(metadata.distributions(name=name))]


def require(name: str) -> None:
    if name in _OBSTACLES and not _OBSTACLES[name]():
        return
    found = survey()
    usable = ", ".join(each for each, obstacle in found.items() if not obstacle) or "none"
    reasons = "".join(f"\n  {each}: {obstacle}" for each, obstacle in found.items() if obstacle)
    fault = "is not available" if name in found else "is unknown"
    raise BackendError(f"The back end {name!r} {fault}. Found: {usable}. Not found:{reasons}")


def best(launch: Launch, store: Store, size: int) -> str:
    """The ranks decide together: NCCL and XCCL need a GPU of its own for each."""
    device = local_device(launch, "gloo")
    usable = [
        name
        for name, kind in GPU_BACKENDS.items()
        if kind == device.type and not _OBSTACLES[name]()
    ]
    gpu = str(torch.get_device_module(device).get_device_properties(device).uuid) if usable else ""
    if len(set(gather_text(store, "gpu", launch.rank, size, gpu)) - {""}) == size:
        return usable[0]
    name = _best_on_host(launch, store, size)
    if usable and launch.rank == 0:
        warnings.warn(f"Not every rank has a GPU of its own, so they use {name}.", stacklevel=5)
    return name


def _best_on_host(launch: Launch, store: Store, size: int) -> str:
    """No rank starts MPI unless all can, since it would wait for the others without end."""
    obstacle = mpi_library.obstacle() if launch.speaks_mpi else "no mpiexec started it"
    reasons = gather_text(store, "obstacle", launch.rank, size, obstacle or "")
    if not any(reasons):
        reasons = gather_text(store, "misfit", launch.rank, size, mpi.misfit(launch) or "")
    if not any(reasons):
        return "mpi"
    if launch.rank == 0 and launch.speaks_mpi and mpi_library.is_installed():
        rank, reason = next((rank, each) for rank, each in enumerate(reasons) if each)
        warnings.warn(f"The ranks use gloo, not mpi. On rank {rank}, {reason}.", stacklevel=6)
    return "gloo"


def local_device(launch: Launch, backend: str) -> torch.device:
    kind = GPU_BACKENDS.get(backend)
    devices = [device for device in default_devices() if kind in (None, device.type)]
    if not devices:
        raise BackendError(f"{backend} needs a {kind} device, but $INSPAN_DEVICES names none.")
    module = torch.get_device_module(devices[0])
    if has_streams(devices[0]) and module.is_initialized() and module.current_device():
        return torch.device(devices[0].type, module.current_device())  # the program has chosen
    return devices[launch.local_rank % len(devices)]
