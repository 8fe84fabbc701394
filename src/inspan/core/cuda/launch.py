"""Launching run-time compiled kernels on torch's streams."""

import ctypes
import struct
import threading
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from inspan.core.cuda.background import compiler
from inspan.core.cuda.driver import Context, bindings, call, context_of, driver_version, failure
from inspan.core.cuda.nvrtc import ARCHITECTURES, Source, nvrtc_package, nvrtc_version
from inspan.core.errors import DeviceError, InstallationError

# A tensor is passed as its address and None as a null one, an int as a `long long`, and a NumPy
# scalar or record as its own bytes. A tensor is on the kernel's device, or in pinned memory.
Argument = torch.Tensor | int | np.generic | None

_WORD = 8
_FIRST_ARCHITECTURE_WITH_PDL = 90
_FIRST_DRIVER_WITH_PDL_IN_GRAPHS = 12, 3

_loading = threading.Lock()


class Launch(NamedTuple):
    """A kernel with its arguments packed. A call queues it, as often as is wanted."""

    kernel: "Kernel"
    blocks: int
    threads: int
    shared_bytes: int
    parameters: int  # the address of an array of the arguments' addresses
    memory: object  # all that the addresses point into

    def __call__(self) -> None:
        self.kernel._queue(self.parameters, self.blocks, self.threads, self.shared_bytes)


class Kernel:
    """One `extern "C"` kernel, ready to run on one device.

    `starts_early` asks for programmatic dependent launch (PDL): the kernel may start before its
    predecessor in the stream has ended. It must run `griddepcontrol.wait` before it touches global
    memory.
    """

    def __init__(
        self, source: Source, name: str, device: torch.device, starts_early: bool = False
    ) -> None:
        self.name = name
        self.device = device
        self._context = context_of(device)
        self.starts_early = (
            starts_early
            and self._context.architecture >= _FIRST_ARCHITECTURE_WITH_PDL
            and driver_version() >= _FIRST_DRIVER_WITH_PDL_IN_GRAPHS
        )
        with _loading, self._context.loading():
            module = _module(source, self._context)
            (self.function,) = call("cuModuleGetFunction", module, name.encode())
            self.max_shared_bytes = self._allow_all_shared_memory()

    def __call__(
        self, *arguments: Argument, blocks: int, threads: int, shared_bytes: int = 0
    ) -> None:
        """Queues the kernel on this thread's current stream of its device."""
        self.prepare(*arguments, blocks=blocks, threads=threads, shared_bytes=shared_bytes)()

    def prepare(
        self, *arguments: Argument, blocks: int, threads: int, shared_bytes: int = 0
    ) -> Launch:
        """A launch for later, which keeps its tensors alive."""
        values = [self._pack(argument) for argument in arguments]
        # One buffer holds the addresses, and after them the values.
        starts = list(accumulate(map(len, values), initial=_WORD * len(values)))
        packed = ctypes.create_string_buffer(bytes(starts[0]) + b"".join(values))
        address = ctypes.addressof(packed)
        struct.pack_into(f"{len(values)}Q", packed, 0, *(address + at for at in starts[:-1]))
        return Launch(self, blocks, threads, shared_bytes, address, (packed, arguments))

    def launch(self, record: bytes, blocks: int, threads: int, shared_bytes: int = 0) -> None:
        """As a call, with less host overhead, for a kernel whose one parameter is `record`."""
        address = ctypes.c_char_p(record)
        self._queue(ctypes.addressof(address), blocks, threads, shared_bytes)

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """The occupancy: how many blocks of this shape the whole device runs at once."""
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        with self._context:
            (blocks,) = call(query, self.function, threads, shared_bytes)
        return int(blocks * self._context.multiprocessors)

    def _queue(self, parameters: int, blocks: int, threads: int, shared_bytes: int) -> None:
        run, function, stream = self._context.run, self.function, self._context.stream()
        if self.starts_early:
            launch = _pdl_config(blocks, threads, shared_bytes, stream)
            (status,) = run(bindings().cuLaunchKernelEx, launch, function, parameters, 0)
        else:
            shape = blocks, 1, 1, threads, 1, 1, shared_bytes
            (status,) = run(bindings().cuLaunchKernel, function, *shape, stream, parameters, 0)
        if status:
            grid = f"{blocks} blocks of {threads} threads and {shared_bytes} shared bytes"
            raise failure(f"Launching {self.name} in {grid}", status)

    def _pack(self, argument: Argument) -> bytes:
        """Its bytes, padded to whole words."""
        if isinstance(argument, torch.Tensor):
            if argument.device != self.device and not argument.is_pinned():
                raise DeviceError(
                    f"{self.name} runs on {self.device}, but got a tensor on {argument.device}."
                )
            return struct.pack("Q", argument.data_ptr())
        if isinstance(argument, np.generic):
            return argument.tobytes() + bytes(-argument.nbytes % _WORD)
        return struct.pack("q", argument or 0)

    def _allow_all_shared_memory(self) -> int:
        attribute = bindings().CUfunction_attribute
        (static,) = call(
            "cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.function
        )
        capacity = (
            bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        )
        limit = call("cuDeviceGetAttribute", capacity, self._context.handle)[0] - static
        setting = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", self.function, setting, limit)
        return int(limit)


def load(source: Source, context: Context) -> None:
    """Compiles and loads the source ahead of its kernels, and raises as they would."""
    with _loading, context.loading():
        _module(source, context)


@lru_cache(maxsize=1024)
def _pdl_config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    cuda = bindings()
    early, launch = cuda.CUlaunchAttribute(), cuda.CUlaunchConfig()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
    launch.sharedMemBytes, launch.hStream = shared_bytes, cuda.CUstream(stream)
    launch.attrs, launch.numAttrs = [early], 1
    return launch


@cache
def _module(source: Source, context: Context) -> Any:
    if context.architecture < ARCHITECTURES[0]:
        raise DeviceError(
            f"Inspan's kernels need compute capability 7.5 (Turing) or later, but {context.device} "
            f"has {context.architecture / 10}. Choose other devices, or the reference back end."
        )
    code = compiler.code(source, context.architecture)
    try:
        return call("cuModuleLoadData", code)[0]
    except DeviceError as error:
        # The bindings take the newest NVRTC that they find, even beside torch's own.
        (nvrtc, _), (driver, _) = nvrtc_version(), driver_version()
        if nvrtc <= driver:
            raise
        raise InstallationError(
            f"The driver supports CUDA {driver}, so it cannot load kernels from NVRTC {nvrtc}. "
            f"Update the driver, or run: pip uninstall {nvrtc_package(nvrtc)}, and then: "
            f'pip install "{nvrtc_package(driver)}=={driver}.*"'
        ) from error
