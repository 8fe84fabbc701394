"""Noticing when something changes that a trace has taken for a constant."""

import operator
from collections import deque
from collections.abc import Callable, Hashable, Set
from functools import partial
from typing import Any

import numpy as np
import torch

from inspan.quantum.plugin.jit.reach import ATOMS, MISSING, Reach
from inspan.quantum.plugin.tracing.errors import GuardError, UnreplayableError

_MAX_COMPARED_BYTES = 1 << 12  # Up to here, comparing bytes is quicker than calling NumPy.


class Watches:
    """The present state of all that a search has reached, but for the `ignored` keys and ids."""

    def __init__(self, reach: Reach, ignored: Set[Hashable] = frozenset()) -> None:
        self._places = [place for place in reach.places if place.key not in ignored]
        self._reads = [place.read for place in self._places]
        self._bound = list(map(operator.call, self._reads))
        self._contents = [
            (name, value, is_same)
            for key, (name, value) in reach.objects.items()
            if key not in ignored and (is_same := _watch(value))
        ]

    def check(self) -> None:
        if not all(map(operator.is_, map(operator.call, self._reads), self._bound)):
            for place, bound in zip(self._places, self._bound, strict=True):
                if not _is_equal(place.read(), bound):
                    raise GuardError(f"{place.name!r} changed")
        for name, _, is_same in self._contents:
            if not is_same():
                raise GuardError(f"{name!r} changed")

    def logs(self, later: "Watches") -> set[Hashable]:
        """The counters and lists that the function has added to, which are not to be watched.

        It may also have set what was unset. Any other change would have to happen in each replay.
        """
        before = {place.key: bound for place, bound in zip(self._places, self._bound, strict=True)}
        logs: set[Hashable] = set()
        for place, new in zip(later._places, later._bound, strict=True):
            old = before.get(place.key, MISSING)
            if place.is_size or _is_equal(new, old):
                continue
            if isinstance(new, int) and isinstance(old, int) and new > old:
                logs.add(place.key)
            elif old is not MISSING and old is not None:
                raise UnreplayableError(f"it changes {place.name!r}, which a replay would not do")
        for name, value, is_same in self._contents:
            if is_same():
                continue
            if not isinstance(value, list | set | deque):
                raise UnreplayableError(f"it changes {name!r}, which a replay would not do")
            logs.add(id(value))
        return logs


def _is_equal(found: Any, expected: Any) -> bool:
    if found is expected:
        return True
    return isinstance(found, ATOMS) and type(found) is type(expected) and bool(found == expected)


def _watch(value: Any) -> Callable[[], bool] | None:
    """A test for whether the object is still as it is now. None if it cannot change."""
    if isinstance(value, torch.Tensor):  # A replay reads its entries anew.
        form = value.shape, value.dtype, value.device
        return lambda: (value.shape, value.dtype, value.device) == form
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
        if array.nbytes <= _MAX_COMPARED_BYTES or array.dtype.kind not in "biufc":
            entries = array.tobytes()
            return lambda: array.tobytes() == entries
        copy = array.copy()
        return lambda: np.array_equal(array, copy) or array.tobytes() == copy.tobytes()  # for NaN
    is_container = isinstance(value, list | set | deque)
    return partial(_has_items, value, list(value)) if is_container else None


def _has_items(container: Any, items: list[Any]) -> bool:
    return len(container) == len(items) and (
        all(map(operator.is_, container, items)) or all(map(_is_equal, container, items))
    )
