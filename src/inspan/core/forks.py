"""Fork safety. A child has only the thread that forked it, and cannot use its parent's CUDA."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from inspan.core.errors import DeviceError

_RETRY_SECONDS = 0.05

# Held around lazy imports. A child would deadlock on a module that was half imported.
importing = threading.RLock()

_fork_locks: list[Any] = [importing]
_taken: dict[int, list[Any]] = {}  # by the thread that is forking


class ProcessLock:
    """A lock that is free in a forked child. What it guards must be valid at every moment."""

    def __init__(self, reentrant: bool = False) -> None:
        self._make = threading.RLock if reentrant else threading.Lock
        self._locks: dict[int, AbstractContextManager[bool]] = {}

    def __call__(self) -> AbstractContextManager[bool]:
        """This process's lock."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, self._make())


def hold_over_forks(lock: Any) -> None:
    """Makes forks wait for an `RLock`, so that no child finds what it guards half changed."""
    _fork_locks.append(lock)


def in_forked_children(action: Callable[[], None]) -> None:
    _register(after_in_child=action)


def refuse_inherited_cuda() -> None:
    """Raises as torch would, for code that reaches CUDA before torch does."""
    if torch.cuda._is_in_bad_fork():
        raise DeviceError(
            "CUDA cannot be used in a process that was forked after its parent had used it. "
            "Start the process with multiprocessing's 'spawn' method."
        )


def _take_all() -> None:
    """The holder of one lock may need another, so on a timeout this releases all and retries."""
    while True:
        taken = _taken[threading.get_ident()] = []
        for lock in _fork_locks:
            if not lock.acquire(timeout=_RETRY_SECONDS):
                break
            taken.append(lock)
        else:
            return
        _release_all()
        time.sleep(_RETRY_SECONDS)


def _release_all() -> None:
    for lock in _taken.pop(threading.get_ident(), []):
        lock.release()


def _register(**hooks: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(**hooks)


_register(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
