"""A member of a pool: a device with its own thread and stream."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from inspan.core import transfer


class Cancelled(BaseException):
    """Unwinds a member whose call has failed elsewhere, or was interrupted."""


@dataclass
class Duty:
    """What code deep inside a member's task needs to know of the call that it serves."""

    member: "Member"
    cancelled: threading.Event
    cores: int
    is_excused: bool = False  # a failure of the device is known, and need not fail the call


class _Current(threading.local):
    duty: Duty | None = None


_current = _Current()
_NEVER = threading.Event()


def current_duty() -> Duty | None:
    return _current.duty


def checkpoint() -> None:
    """Long tasks call this between steps, so that an error or Ctrl-C stops them soon."""
    if _current.duty is not None and _current.duty.cancelled.is_set():
        raise Cancelled


class Member:
    """Runs tasks one after the other, in the order of their submission."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.device = device
        self._stream: Any = None
        self._busy = threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, still serves calls made from exit handlers.
        threading.Thread(target=self._serve, name=f"inspan-{rank}-{device}", daemon=True).start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def retire(self) -> None:
        self._tasks.put(None)

    @contextmanager
    def on_duty(self, duty: Duty, after: transfer.Event) -> Iterator[None]:
        """Puts the block on this member's device and stream, and waits for what it queued."""
        _current.duty = duty
        try:
            if transfer.has_streams(self.device):
                with self._on_stream(duty, after):
                    yield
            else:
                yield
        finally:
            _current.duty = None

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Makes the calling thread this member, on its own stream but without its modes."""
        outer = _current.duty
        with self._busy, torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            _current.duty = Duty(self, outer.cancelled if outer else _NEVER, cores=1)
            try:
                yield
            finally:
                _current.duty = outer

    @contextmanager
    def _on_stream(self, duty: Duty, after: transfer.Event) -> Iterator[None]:
        try:
            if self._stream is None:
                module = torch.get_device_module(self.device)
                module.set_device(self.device)
                self._stream = module.Stream(self.device)
                module.set_stream(self._stream)
            transfer.wait(after, self.device)
            self._stream.query()
        except torch.AcceleratorError:
            # The device is lost already. A task that needs it finds out, and others go on.
            duty.is_excused = True
        try:
            yield
        finally:
            try:
                if self._stream is not None:
                    self._stream.synchronize()
            except torch.AcceleratorError:
                if not duty.is_excused:
                    raise

    def _serve(self) -> None:
        # This sets up torch's threads under the GIL. After a fork, two that do so at once fail.
        torch.get_num_threads()
        while task := self._tasks.get():
            with self._busy:
                task()
            del task  # an idle thread must not keep the last call's tensors alive
