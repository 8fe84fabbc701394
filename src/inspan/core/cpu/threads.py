"""Spreading a CPU kernel over the cores that belong to the calling member."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache

import torch

from inspan.core.member import current_duty

_MAX_HELPERS = 1024  # threads start only as they are needed


def core_count() -> int:
    """This member's share of `torch.get_num_threads()`."""
    duty = current_duty()
    return duty.cores if duty else torch.get_num_threads()


def spread(work: Callable[[int, int], None], chunks: int) -> None:
    """Covers `range(chunks)` with calls of `work(begin, end)`, which should release the GIL."""
    threads = min(core_count(), chunks)
    bounds = [chunks * thread // threads for thread in range(threads + 1)]
    helpers: list[Future[None]] = []
    try:
        # An interpreter that is shutting down refuses new tasks; this thread then does them.
        with suppress(RuntimeError):
            for thread in range(threads - 1):
                helpers.append(_helpers(os.getpid()).submit(work, *bounds[thread : thread + 2]))
        work(bounds[len(helpers)], chunks)
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_HELPERS, thread_name_prefix="inspan-core")
