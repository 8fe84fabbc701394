"""Compiling in background threads, ahead of a kernel's first launch.

NVRTC releases the GIL. These threads must never load a module or call the driver, which would
break a graph that another thread is capturing.
"""

import atexit
import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from inspan.core.cuda import nvrtc
from inspan.core.cuda.nvrtc import Source
from inspan.core.forks import in_forked_children

_MAX_THREADS = 16

_Job = tuple[Source, int]  # with its architecture


class Compiler:
    """Compiles each source once. Threads exist only while there is work."""

    def __init__(self, threads: int) -> None:
        self._max_threads = threads
        self._finished: dict[_Job, bytes | None] = {}  # None after an error
        self._reset()

    def request(self, sources: Iterable[Source], architecture: int, urgent: bool) -> None:
        """Queues the sources. Those in the disk cache are ready on return."""
        for source in sources:
            job = source, architecture
            is_known = job in self._finished or job in self._running or job in self._queue
            code = None if is_known else nvrtc.load_compiled(*job)
            with self._changed:
                if code is not None:
                    self._finished[job] = code
                elif job not in self._finished and job not in self._running:
                    self._queue[job] = urgent or self._queue.get(job, False)
                    self._dispatch()

    def is_ready(self, sources: Iterable[Source], architecture: int) -> bool:
        """Whether compiling has ended for all of them. If it failed, `code` raises the error."""
        return all((source, architecture) in self._finished for source in sources)

    def is_idle(self) -> bool:
        return not (self._queue or self._running)

    def code(self, source: Source, architecture: int) -> bytes:
        """Waits for a thread that is compiling the source, or else compiles it in this one."""
        job = source, architecture
        with self._changed:
            was_queued = self._queue.pop(job, None) is not None
            self._changed.wait_for(lambda: job not in self._running)
        code = None
        try:
            code = self._finished.get(job) or nvrtc.compile_source(*job)
            return code
        finally:
            if was_queued:  # whoever requested it is still asking `is_ready`
                self._finished[job] = code

    def close(self) -> None:
        """Waits for the running jobs, since NVRTC crashes if the process exits under them."""
        with self._changed:
            self._max_threads = 0
            self._changed.wait_for(lambda: not self._running)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: dict[_Job, bool] = {}  # whether each is urgent, in the order of requests
        self._running: dict[_Job, bool] = {}

    def _dispatch(self) -> None:
        """Jobs that are not urgent wait for the others, and take a quarter of the threads."""
        for job, urgent in sorted(self._queue.items(), key=lambda item: not item[1]):
            limit = self._max_threads if urgent else (self._max_threads + 3) // 4
            if len(self._running) >= limit or (not urgent and any(self._running.values())):
                return
            thread = threading.Thread(None, self._compile, "inspan-compiler", [job], daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the process has too many threads, or is exiting
                self._finished[job] = None
            else:
                self._running[job] = urgent
            del self._queue[job]

    def _compile(self, job: _Job) -> None:
        code = None
        with suppress(Exception):
            code = nvrtc.compile_source(*job)
        with self._changed:
            self._finished[job] = code
            self._running.pop(job, None)
            self._dispatch()
            self._changed.notify_all()


def _spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) - 1, 1)


compiler = Compiler(min(_spare_cores(), _MAX_THREADS))
atexit.register(compiler.close)
in_forked_children(compiler._reset)
