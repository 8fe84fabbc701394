"""The CUDA driver, with checked calls, in the contexts that torch uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch

from inspan.core.errors import DeviceError, InstallationError, MissingExtraError, is_installed

Result = TypeVar("Result")


def torch_cuda_major() -> int | None:
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def require_bindings(matching: bool = False) -> None:
    """Raises unless cuda-bindings is installed.

    With `matching`, it must also have the major version of torch's CUDA, which pip does not ensure.
    Callers ask for that only to explain a failure.
    """
    major = torch_cuda_major()
    if is_installed("cuda.bindings"):
        found = import_module("cuda.bindings").__version__
        if not matching or major in (None, int(found.partition(".")[0])):
            return
        state = f"version {found} is installed"
    else:
        state = "it is not installed"
    wanted = f"cuda-bindings {major}, to match torch's CUDA" if major else "cuda-bindings"
    requirement = f'"cuda-bindings=={major}.*"' if major else "cuda-bindings"
    message = f"Inspan's CUDA kernels need {wanted}, but {state}. Run: pip install {requirement}"
    raise InstallationError(message) if matching else MissingExtraError(message, name="cuda")


@cache
def bindings() -> Any:
    require_bindings()
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise failure(function, status)
    return list(results)


def failure(activity: str, status: Any) -> DeviceError:
    _, reason = bindings().cuGetErrorString(status)
    return DeviceError(f"{activity} failed with {status.name}: {reason.decode()}.")


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    (number,) = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


class Context:
    """A device's primary context, which is the one that torch allocates in.

    Calls to CUDA go inside `with`, since the thread may be on another device, or on none yet.
    """

    def __init__(self, device: torch.device) -> None:
        torch.cuda.init()
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.name: str = properties.name
        self.architecture: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        (self.handle,) = call("cuDeviceGet", device.index)
        (self._context,) = call("cuDevicePrimaryCtxRetain", self.handle)
        self._index, self._address = device.index, int(self._context)
        self._get_current = bindings().cuCtxGetCurrent

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent")

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function` inside `with self`, which is skipped if the context is current."""
        status, current = self._get_current()
        if not status and int(current) == self._address:
            return function(*arguments)
        self.bind_if_none()
        with self:
            return function(*arguments)

    def bind_if_none(self) -> None:
        """Gives a new thread on this device its context, as torch's first kernel there would.

        Torch warns if it comes to cuBLAS without one. Its current device stays the same.
        """
        _, current = self._get_current()
        if not int(current) and torch.cuda.current_device() == self._index:
            call("cuCtxSetCurrent", self._context)

    def stream(self) -> int:
        """This thread's current stream. The public way builds an object, for several µs."""
        return torch._C._cuda_getCurrentRawStream(self._index)

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured. The default stream never is."""
        stream = self.stream()
        return bool(stream and self.run(call, "cuStreamIsCapturing", stream)[0])

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Like `with self`, but loading code or a library does not break a graph's capture."""
        relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self:
            (previous,) = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", previous)


context_of = cache(Context)
