"""A member of a pool: a device with its own thread and stream."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from inspan.core.streams import CallerStreams, MemberStreams


class Cancelled(BaseException):
    """Unwinds a member whose call has failed elsewhere, or was interrupted."""


@dataclass
class TaskContext:
    """The thread-local state of a member's task, for code deep inside it."""

    member: "Member"
    cancelled: threading.Event
    cores: int
    fault_is_known: bool = False  # the device's failure is handled, so it need not fail the call


class _Current(threading.local):
    context: TaskContext | None = None


_current = _Current()
_NEVER = threading.Event()


def current_task() -> TaskContext | None:
    return _current.context


def checkpoint() -> None:
    """A cancellation point. Long tasks call it between steps, so an error or Ctrl-C stops them."""
    if _current.context is not None and _current.context.cancelled.is_set():
        raise Cancelled


class Member:
    """Runs tasks one after the other, in the order of their submission."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.device = device
        self._streams = MemberStreams(device)
        self._busy = threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # A daemon, unlike an executor's thread, still serves calls made from exit handlers.
        threading.Thread(target=self._serve, name=f"inspan-{rank}-{device}", daemon=True).start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def stop(self) -> None:
        self._tasks.put(None)

    @contextmanager
    def running(self, context: TaskContext, caller: CallerStreams) -> Iterator[None]:
        """Runs the block on this member's device and streams, and waits for what it queued."""
        _current.context = context
        try:
            # If the device is lost already, a task that needs it finds out, and others go on.
            context.fault_is_known = not self._streams.follow(caller)
            try:
                yield
            finally:
                try:
                    self._streams.finish(caller)
                except torch.AcceleratorError:
                    if not context.fault_is_known:
                        raise
        finally:
            _current.context = None

    @contextmanager
    def running_inline(self) -> Iterator[None]:
        """Lets the caller's thread act as this member, and keep its own stream.

        Its autocast and torch-function modes are off, as they are in the member's thread.
        """
        outer = _current.context
        with self._busy, torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            _current.context = TaskContext(self, outer.cancelled if outer else _NEVER, cores=1)
            try:
                yield
            finally:
                _current.context = outer

    def _serve(self) -> None:
        # This sets up torch's threads under the GIL. After a fork, two that do so at once fail.
        torch.get_num_threads()
        while task := self._tasks.get():
            with self._busy:
                task()
            del task  # an idle thread must not keep the last call's tensors alive
