"""Bounded caches for structures. Plans hang on those objects, and go when they do."""

from collections.abc import Callable, Hashable, Sized
from threading import RLock
from typing import Any, TypeVar, cast

from cachetools import LRUCache, cached

from inspan.core.forks import hold_over_forks

Function = TypeVar("Function", bound=Callable[..., Sized])

_CAPACITY = 1 << 19  # gates or Pauli words, for each cache
_ENTRY_OVERHEAD = 1 << 8  # so that the number of small entries is bounded too

_lock = RLock()  # held for a look-up or an insertion, never while a value is made
hold_over_forks(_lock)


def interned(key: Callable[..., Hashable] = lambda *args: args) -> Callable[[Function], Function]:
    """Returns the same object for the same key, while there is room for it."""

    def weight(value: Any) -> int:
        return min(len(value) + _ENTRY_OVERHEAD, _CAPACITY)  # a giant gets the cache to itself

    cache = cached(LRUCache(_CAPACITY, weight), key, _lock)
    return cast(Callable[[Function], Function], cache)
