"""One object for each structure. Compiled plans are cached on those objects, and die with them."""

from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from inspan.core.plan_cache import cached_plans

_P = ParamSpec("_P")
_Structure = TypeVar("_Structure")

_CAPACITY = 1 << 19  # gates or Pauli words, for each cache
_ENTRY_OVERHEAD = 1 << 8  # This bounds the number of small entries too.


def interned(
    key: Callable[..., Hashable] = lambda *arguments: arguments,
) -> Callable[[Callable[_P, _Structure]], Callable[_P, _Structure]]:
    """Makes a function return the same object for the same key, while the cache has room."""
    return cached_plans(_CAPACITY, lambda structure: len(structure) + _ENTRY_OVERHEAD, key)
