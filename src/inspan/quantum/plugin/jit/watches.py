"""Noticing when something changes that a trace has taken for a constant."""

import operator
from collections import deque
from collections.abc import Callable, Hashable, Set
from functools import partial
from itertools import chain, groupby, repeat
from typing import Any

import numpy as np
import torch

from inspan.quantum.plugin.jit.reach import ATOMS, MISSING, Reach
from inspan.quantum.plugin.tracing.errors import GuardError, UnreplayableError

_CONTAINERS = list, set, deque
_MAX_COMPARED_BYTES = 1 << 12  # Up to here, comparing bytes is quicker than calling NumPy.


class Watches:
    """The present state of all that a search has reached, but for the `ignored` places and ids."""

    def __init__(self, reach: Reach, ignored: Set[Hashable] = frozenset()) -> None:
        places = (place for place in reach.places if place.identity not in ignored)
        self._places = sorted(places, key=lambda place: id(place.get))
        self._bound = [place.read() for place in self._places]
        objects = [each for key, each in reach.objects.items() if key not in ignored]
        self._contents = [(name, v, is_same) for name, v in objects if (is_same := _watch(v))]
        # A Hamiltonian has thousands of numbers, so a check first compares identities in bulk.
        self._columns = [
            (get, *list(zip(*group, strict=True))[2:])
            for get, group in groupby(self._places, operator.attrgetter("get"))
        ]
        self._containers = [value for _, value in objects if isinstance(value, _CONTAINERS)]
        self._lengths = list(map(len, self._containers))
        self._identities = [*self._bound, *chain.from_iterable(self._containers)]
        self._others = [each[2] for each in self._contents if not isinstance(each[1], _CONTAINERS)]

    def check(self) -> None:
        reads = [map(get, owners, keys, repeat(MISSING)) for get, owners, keys in self._columns]
        if (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, chain(*reads, *self._containers), self._identities))
            and all(map(operator.call, self._others))
        ):
            return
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
        before = {
            place.identity: bound for place, bound in zip(self._places, self._bound, strict=True)
        }
        logs: set[Hashable] = set()
        for place, new in zip(later._places, later._bound, strict=True):
            old = before.get(place.identity, MISSING)
            if place.is_size or _is_equal(new, old):
                continue
            if isinstance(new, int) and isinstance(old, int) and new > old:
                logs.add(place.identity)
            elif old is not MISSING and old is not None:
                raise UnreplayableError(f"it changes {place.name!r}, which a replay would not do")
        for name, value, is_same in self._contents:
            if is_same():
                continue
            if not isinstance(value, _CONTAINERS):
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
    return partial(_has_items, value, list(value)) if isinstance(value, _CONTAINERS) else None


def _has_items(container: Any, items: list[Any]) -> bool:
    return len(container) == len(items) and all(map(_is_equal, container, items))
