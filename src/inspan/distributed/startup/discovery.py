"""Which back ends this machine has, and which is best. Nothing is looked for at import."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch.distributed import Store

from inspan.distributed.errors import BackendError
from inspan.distributed.runtime.binding import gpu_uuid
from inspan.distributed.startup.handshake import gather_text
from inspan.distributed.startup.launchers import Launch
from inspan.distributed.transports import GPU_BACKENDS, host_identity, mpi, mpi_probe, oneccl

_OLD_INTEL_PACKAGES = "intel_extension_for_pytorch", "oneccl_bind_pt"


def _probe_gpu(name: str) -> str | None:
    kind = GPU_BACKENDS[name]
    if not torch_distributed.is_backend_available(name):
        return f"torch {torch.__version__} was built without it; install its {kind.upper()} build"
    if not torch.get_device_module(kind).is_available():
        return f"torch sees no {kind} device; check the driver"
    return None


def _probe_gloo() -> str | None:
    built = torch_distributed.is_gloo_available()
    return None if built else "this torch was built without it; install torch's own wheel"


_PROBES: dict[str, Callable[[], str | None]] = {
    "nccl": lambda: _probe_gpu("nccl"),
    "xccl": lambda: _probe_gpu("xccl"),
    "gloo": _probe_gloo,
    "mpi": mpi_probe.why_unavailable,
    "ccl": lambda: _probe_gpu("xccl") and oneccl.why_unavailable(),
}
NAMES = tuple(_PROBES | GPU_BACKENDS)


def availability() -> dict[str, str | None]:
    """For each back end, why it cannot be used and what to install; or None if it can."""
    return {name: probe() for name, probe in _PROBES.items()}


def obsolete_packages() -> list[str]:
    """Intel's old packages, which ended at torch 2.8. They are looked up, and never imported."""
    return [name for name in _OLD_INTEL_PACKAGES if any(metadata.distributions(name=name))]


def require(name: str) -> None:
    probe = _PROBES.get(name, partial(_probe_gpu, name))
    if name in NAMES and not probe():
        return
    found = availability() | ({name: probe()} if name in NAMES else {})
    usable = ", ".join(each for each, reason in found.items() if not reason) or "none"
    reasons = "".join(f"\n  {each}: {reason}" for each, reason in found.items() if reason)
    fault = "is not available" if name in found else "is unknown"
    raise BackendError(f"The back end {name!r} {fault}. Found: {usable}. Not found:{reasons}")


def choose_backend(launch: Launch, store: Store, size: int, device: torch.device) -> str:
    """The ranks choose together, since NCCL and XCCL need a separate GPU for each."""
    usable = [name for name in _PROBES if GPU_BACKENDS.get(name) == device.type]
    usable = [name for name in usable if not _PROBES[name]()]
    marks = _marks_of(device) if usable else ("", "")
    counts = [
        len(set(gather_text(store, topic, launch.rank, size, mark)) - {""})
        for topic, mark in zip(("gpu", "bus"), marks, strict=True)
    ]
    if counts == [size, size]:
        return usable[0]
    name = _choose_host_backend(launch, store, size)
    if usable and launch.rank == 0:
        warnings.warn(f"Not every rank has a GPU of its own, so they use {name}.", stacklevel=5)
    return name


def _marks_of(gpu: torch.device) -> tuple[str, str]:
    """Its UUID and its place. MIG slices differ in the first, but NCCL goes by the second."""
    if gpu.type != "cuda":
        return gpu_uuid(gpu), gpu_uuid(gpu)
    card: Any = torch.cuda.get_device_properties(gpu)
    bus = f"{card.pci_domain_id}:{card.pci_bus_id}:{card.pci_device_id}"
    return gpu_uuid(gpu), f"{host_identity()} {bus}"


def _choose_host_backend(launch: Launch, store: Store, size: int) -> str:
    """No rank starts MPI unless all can, since `MPI_Init` would wait for the others for ever."""
    own_reason = mpi_probe.why_unavailable() if launch.speaks_mpi else "no mpiexec started it"
    reasons = gather_text(store, "obstacle", launch.rank, size, own_reason or "")
    if not any(reasons):
        reasons = gather_text(store, "mismatch", launch.rank, size, mpi_mismatch(launch) or "")
    if not any(reasons):
        return "mpi"
    if launch.rank == 0 and launch.speaks_mpi and mpi_probe.is_installed():
        rank, reason = next((rank, each) for rank, each in enumerate(reasons) if each)
        warnings.warn(f"The ranks use gloo, not mpi. On rank {rank}, {reason}.", stacklevel=6)
    return "gloo"


def mpi_mismatch(launch: Launch) -> str | None:
    """Starts MPI, and returns why it cannot serve this job, if so. All ranks call it together."""
    library = mpi.library()
    if library.Is_finalized():
        return "the program has finalized MPI"
    rank, size = library.COMM_WORLD.Get_rank(), library.COMM_WORLD.Get_size()
    if rank != launch.rank or launch.size not in (None, size) or size < (launch.local_size or 1):
        whole = f" of {launch.size}" * (launch.size is not None)
        source = "its launcher" if launch.launcher else "the lack of a launcher"
        return (
            f"{source} makes this rank {launch.rank}{whole}, but to "
            f"{library.get_vendor()[0]}, which mpi4py loads, it is {rank} of {size}; "
            f"{mpi_probe.ADVICE}"
        )
    if library.Query_thread() < library.THREAD_MULTIPLE:
        return "MPI was started with less than the MPI_THREAD_MULTIPLE that Inspan needs"
    return None
