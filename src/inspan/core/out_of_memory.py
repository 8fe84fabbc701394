"""One error for running out of memory, whichever allocator it was that ran out."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from inspan.core.errors import OutOfMemoryError

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Torch's host allocator, its C++ containers and the CUDA driver all raise a plain RuntimeError.
_MESSAGES = (
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "CUDA error: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


class AllocationError(OutOfMemoryError, torch.OutOfMemoryError):
    """An allocation failed. Programs that catch torch's error to shrink a batch catch this too."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _MESSAGES)


def raise_if_out_of_memory(error: BaseException) -> None:
    """For an `except` clause: turns an allocator's error into Inspan's, with the same message."""
    if is_out_of_memory(error) and not isinstance(error, OutOfMemoryError):
        raise AllocationError(str(error) or "The host is out of memory.") from error


def reports_out_of_memory(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes an entry point raise `inspan.OutOfMemoryError` when any allocation in it fails."""

    @wraps(function)
    def reporting(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise

    return reporting
