"""Running out of memory: refusing in advance, retrying in parts, and one error for the rest."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from inspan.core import memory
from inspan.core.devices import HOST
from inspan.core.errors import OutOfMemoryError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Work = TypeVar("_Work")

# Work below this size skips the memory probe, which would take longer than the work.
SMALL_BYTES = 128 << 20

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


def require_host_memory(
    needed: int, subject: str, advice: str = "", unchecked: int | None = None
) -> None:
    """Refuses work that cannot fit. A GPU reports when it is full, but a host overcommits, and
    then kills the process.

    Sizes up to `unchecked`, which by default is `SMALL_BYTES`, are not checked.
    """
    if needed > (SMALL_BYTES if unchecked is None else unchecked):
        check_fits_host(needed, memory.memory_of(HOST).free, subject, advice)


def check_fits_host(needed: int, free: int, subject: str, advice: str = "") -> None:
    """The same with `free` given, so that all ranks of a team can decide by one figure."""
    if needed > free:
        sizes = memory.format_exactly(needed), memory.format_exactly(free)
        message = "{} would need {} on the host, which has {} free. ".format(subject, *sizes)
        raise OutOfMemoryError((message + advice).rstrip())


def retry_in_parts(
    attempt: Callable[[_Work], _R], work: _Work, split: Callable[[_Work], Sequence[_Work]]
) -> Iterator[tuple[_Work, _R]]:
    """Yields `work` with its result, or, if memory runs out, each of its parts with theirs.

    Another program may have taken memory since the work was sized. `split` returns no parts for
    work that cannot shrink, and then the error stands.
    """
    try:
        result = attempt(work)
    except (MemoryError, RuntimeError) as error:
        if not (is_out_of_memory(error) and (parts := split(work))):
            raise_if_out_of_memory(error)
            raise
    else:
        yield work, result
        return
    # Out here, the error no longer keeps the failed attempt's tensors alive.
    for part in parts:
        yield from retry_in_parts(attempt, part, split)
