"""Spreading a CPU kernel over the cores that belong to the calling member."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache

import torch

from inspan.core.member import current_task

_MAX_THREADS = 1024  # threads start only as they are needed


def core_count() -> int:
    """This member's share of `torch.get_num_threads()`."""
    context = current_task()
    return context.cores if context else torch.get_num_threads()


def spread(work: Callable[[int, int], None], chunks: int) -> None:
    """Covers `range(chunks)` with calls of `work(begin, end)`, which should release the GIL."""
    threads = min(core_count(), chunks)
    bounds = [chunks * thread // threads for thread in range(threads + 1)]
    futures: list[Future[None]] = []
    try:
        # An interpreter that is shutting down refuses new tasks; this thread then does them.
        with suppress(RuntimeError):
            for thread in range(threads - 1):
                futures.append(_executor(os.getpid()).submit(work, *bounds[thread : thread + 2]))
        work(bounds[len(futures)], chunks)
    finally:
        wait(futures)
    for future in futures:
        future.result()


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="inspan-core")
