"""Asynchronous calls: on a work queue's thread on the host, or on a side stream of a GPU."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work
from torch.futures import Future

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory

_SIGNAL_POLL_SECONDS = 0.1

# Receives `wait(seconds) -> is_done`, and raises if the call outlasts the group's timeout.
TimeoutGuard = Callable[[Callable[[float], bool]], None]


class Handle(Work):
    """The `Work` that `async_op=True`, `isend` and `irecv` return."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        device: torch.device,
        timeout_guard: TimeoutGuard | None = None,
    ) -> None:
        super().__init__()
        self._timeout_guard, self._is_watched = timeout_guard, False
        self.tensors, self._device = list(tensors), device
        self._done = threading.Event()
        self._error: BaseException | None = None
        self._queued: transfer.Event = None
        self._source: Any = None
        self._future: Future[list[Tensor]] = Future(devices=[device] if device != HOST else None)

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Orders this thread's later work after the call. As in torch, a timeout of 0 is none."""
        self._is_watched = True
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if seconds and not self._done.wait(seconds):
            raise TimeoutError(f"The call is not complete after {seconds:g} s.")
        if self._timeout_guard and not self._done.is_set():
            self._timeout_guard(self._done.wait)
        while not self._done.wait(_SIGNAL_POLL_SECONDS):
            pass
        if self._error:
            raise self._error
        transfer.wait(self._queued, self._device)
        return True

    def is_completed(self) -> bool:
        return self._done.is_set() and (self._queued is None or bool(self._queued.query()))

    def is_success(self) -> bool:
        return self._done.is_set() and not self._error

    def exception(self) -> BaseException | None:
        self._is_watched = True
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self.tensors

    def get_future(self) -> Future[list[Tensor]]:
        self._is_watched = True
        return self._future

    def source_rank(self) -> int:
        """The sender of a received message, as a rank of the group."""
        self.wait()
        return int(self._source)

    _source_rank = source_rank

    def _complete(self, job: Callable[[], object]) -> None:
        try:
            self._source = reports_out_of_memory(job)()
            self._queued = transfer.mark(self._device)
        except Exception as error:
            self._error = error
        self._done.set()
        if self._error:
            self._future.set_exception(self._error)  # type: ignore[arg-type]
        else:
            self._future.set_result(self.tensors)


class WorkQueue:
    """Runs jobs in the order of their submission, on a thread that lives only while it has any."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._failed: list[Handle] = []

    @property
    def is_idle(self) -> bool:
        return self._thread is None

    @property
    def _runs_in_another_thread(self) -> bool:
        """A future's callback runs on the queue's own thread, which must not wait for itself."""
        return self._thread not in (None, threading.current_thread())

    def submit(
        self,
        job: Callable[[], object],
        tensors: Sequence[Tensor],
        device: torch.device,
        timeout_guard: TimeoutGuard | None = None,
    ) -> Handle:
        handle, ready = Handle(tensors, device, timeout_guard), transfer.mark(device)
        inference_mode = torch.is_inference_mode_enabled()

        def perform() -> object:
            try:
                transfer.wait(ready, HOST)
                with torch.inference_mode(inference_mode):
                    result = job()
                transfer.finish(device)
                return result
            except Exception:
                self._failed.append(handle)
                raise

        if self._thread is threading.current_thread():
            handle._complete(perform)
            return handle
        with self._lock:
            self._jobs.put(lambda: handle._complete(perform))
            if not self._thread:
                self._thread = threading.Thread(
                    target=self._serve, name="inspan-work-queue", daemon=True
                )
                self._thread.start()
        return handle

    def join(self, seconds: float) -> None:
        if self._runs_in_another_thread:
            deadline = time.monotonic() + seconds
            while (thread := self._thread) and time.monotonic() < deadline:
                thread.join(_SIGNAL_POLL_SECONDS)

    def drain(self, seconds: float = math.inf) -> None:
        """Waits for the queued jobs, and warns of failures that no caller has seen."""
        if self._thread:
            self.join(seconds)
        while self._failed:
            if not (handle := self._failed.pop())._is_watched:
                warnings.warn(
                    f"A call that nobody waited for failed: {handle._error}", stacklevel=1
                )

    def _serve(self) -> None:
        while True:
            with self._lock:
                if self._jobs.empty():
                    self._thread = None
                    return
            self._jobs.get()()


def on_side_stream(
    job: Callable[[], object],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    stream_key: object,
) -> Handle:
    """Queues `job` after the current stream's work. Each `stream_key` has a stream of its own."""
    device = (*outputs, *inputs)[0].device
    handle, ready, stream = (
        Handle(outputs, device),
        transfer.mark(device),
        _side_stream(device, stream_key),
    )
    with torch.get_device_module(device).stream(stream):
        transfer.wait(ready, device)
        for tensor in (*inputs, *outputs):  # the caller may drop them before the stream is done
            transfer.reserve(tensor)
        handle._complete(job)
    return handle


@cache
def _side_stream(device: torch.device, stream_key: object) -> Any:
    return torch.get_device_module(device).Stream(device)
