"""Intel's oneCCL on the CPU, through its C interface.

That interface has no timeouts, and on the CPU no p2p messages or uneven all-to-all. So Gloo carries
those two, and the call check.
"""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from datetime import timedelta
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from inspan.distributed.errors import BackendError
from inspan.distributed.transports import host_identity
from inspan.distributed.transports.builtin import GlooTransport

_INTERFACE = "libccl.so.2"
# The wheels' libraries have no run path to their dependencies, so those are loaded first.
_DEPENDENCIES = "intlc.so.5", "imf.so", "svml.so", "irng.so", "sycl.so.9", "fabric.so.1"
_IMPLEMENTATION = "ccl.so.1", "ccl_legacy_cpu.so"
_BYTE, _SUM = 1, 0
_TYPES = {torch.int32: 2, torch.int64: 4, torch.float32: 7, torch.float64: 8}


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 4096),)


_COMMON = [c_void_p, c_void_p]  # the communicator, and a stream that the CPU does not use
_SIGNATURES: dict[str, list[Any]] = {
    "GetUniqueId": [c_void_p],
    "CommInitRank": [c_void_p, c_size_t, _UniqueId, c_int],
    "CommDestroy": [c_void_p],
    "AllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, *_COMMON],
    "Broadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, *_COMMON],
    "AllGather": [c_void_p, c_void_p, c_size_t, c_int, *_COMMON],
    "AllToAll": [c_void_p, c_void_p, c_size_t, c_int, *_COMMON],
}


def why_unavailable() -> str | None:
    advice = "in Inspan's folder, run: pip install '.[ccl]'"
    return None if _folder() else f"oneCCL's {_INTERFACE} was not found; {advice}"


class CclTransport(GlooTransport):
    name = "ccl"
    rider_bytes = 0  # whoever names oneCCL gets it for every sum

    def __init__(self, group: ProcessGroup, timeout: timedelta) -> None:
        super().__init__(group, timeout)
        _configure(self.gather_text(host_identity()), self.rank)
        identifier = _UniqueId()
        if self.rank == 0:
            _call("GetUniqueId", byref(identifier))
        identifier = _UniqueId.from_buffer_copy(self.gather_bytes(bytes(identifier)))
        self._communicator = c_void_p()
        _call("CommInitRank", byref(self._communicator), self.size, identifier, self.rank)

    def sum(self, tensor: Tensor) -> None:
        address = tensor.data_ptr()
        self._run("AllReduce", address, address, len(tensor), _TYPES[tensor.dtype], _SUM)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._run("Broadcast", tensor.data_ptr(), tensor.data_ptr(), len(tensor), _BYTE, root)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._run("AllGather", input.data_ptr(), output.data_ptr(), len(input), _BYTE)

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None:
        self.sum(uneven := torch.tensor([len({*output_sizes, *input_sizes}) - 1], device="cpu"))
        if uneven:
            super().all_to_all(output, input, output_sizes, input_sizes)
        elif len(input):
            self._run("AllToAll", input.data_ptr(), output.data_ptr(), input_sizes[0], _BYTE)

    def close(self) -> None:
        super().close()
        if self._communicator:
            _call("CommDestroy", self._communicator)
            self._communicator = c_void_p()

    def _run(self, name: str, *arguments: int) -> None:
        self.gather_bytes(b"\0")  # nobody may enter unless all do, since nothing ends a wait there
        _call(name, *arguments, self._communicator, None)


def _folder() -> Path | None:
    """oneCCL's library folder: the wheel's, or else the one that oneAPI's `setvars.sh` names."""
    for distribution in metadata.distributions(name="oneccl"):
        for file in distribution.files or ():
            if file.name == _INTERFACE:
                return Path(str(file.locate())).resolve().parent
    folder = Path(os.environ.get("CCL_ROOT", os.devnull), "lib")
    return folder if (folder / _INTERFACE).exists() else None


def _configure(hosts: list[str], rank: int) -> None:
    """oneCCL reads its settings from the environment, once. The user's own take precedence."""
    settings = {
        "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
        "CCL_ATL_TRANSPORT": "ofi",  # so it needs neither Intel's MPI nor its launcher
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_LOCAL_RANK": str(hosts[:rank].count(hosts[rank])),
        "CCL_LOCAL_SIZE": str(hosts.count(hosts[rank])),
        "CCL_LOG_LEVEL": "error",
        "CCL_YIELD": "sched_yield",
        "FI_PROVIDER": "tcp",
    }
    if (providers := Path(_folder() or "", "libfabric")).is_dir():
        # MPI may have loaded a libfabric of its own, which must not load these providers.
        library = providers.with_name("libfabric.so.1")
        settings |= {"FI_PROVIDER_PATH": str(providers), "CCL_OFI_LIBRARY_PATH": str(library)}
    if len(set(hosts)) == 1:
        settings |= {"FI_TCP_IFACE": "lo", "CCL_KVS_IFACE": "lo"}
    for name, value in settings.items():
        os.environ.setdefault(name, value)


@cache
def _library() -> ctypes.CDLL:
    folder = _folder() or Path()
    for name in _DEPENDENCIES:
        with suppress(OSError):  # other builds need fewer, or find their own
            ctypes.CDLL(str(folder / f"lib{name}"))
    try:
        library = ctypes.CDLL(str(folder / _INTERFACE))
        for name in _IMPLEMENTATION:
            ctypes.CDLL(str(folder / f"lib{name}"))
    except OSError as error:
        raise BackendError(f"oneCCL could not be loaded ({error}). Reinstall it.") from None
    for name, signature in _SIGNATURES.items():
        getattr(library, f"oneccl{name}").argtypes = signature
    library.onecclGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"oneccl{name}")(*arguments):
        raise RuntimeError(
            f"oneccl{name} failed: {_library().onecclGetErrorString(status).decode()}"
        )
