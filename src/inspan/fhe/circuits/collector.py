"""Pausing the garbage collector while a circuit is planned.

That makes many small containers and no cycles. Each full collection that they would set off visits
every object of the process, torch's too, and frees nothing.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from inspan.core.forks import in_forked_children

_pauses: list[None] = []  # those that turned the collector off


@contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


in_forked_children(_resume)  # the thread that paused may not be there
