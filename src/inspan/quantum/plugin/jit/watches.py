"""Noticing when something changes that a trace has taken for a constant."""

import io
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pennylane as qml
import torch
from autograd.tracer import isbox

from inspan.quantum.plugin.device import QubitDevice
from inspan.quantum.plugin.jit.reach import ATOMS, CONTAINERS, Reach
from inspan.quantum.plugin.tracing.graph import GuardError, leaves_of
from inspan.quantum.plugin.tracing.trace import UnreplayableError

_MAX_COMPARED_BYTES = 1 << 12  # Up to here, comparing bytes is quicker than calling NumPy.


class Watches:
    """Make it before a trace, call `settle` after it, and `check` before each replay."""

    def __init__(self, roots: Iterable[Any], replays_samples: bool) -> None:
        """`replays_samples` is whether a replay draws a device's samples anew."""
        reach = Reach(roots)
        self._objects = reach.objects
        self._names = [place.name for place in reach.places]
        self._reads = [place.read for place in reach.places]
        self._bound = list(map(operator.call, self._reads))
        self._contents = [
            (name, is_same) for name, value in self._objects.values() if (is_same := _watch(value))
        ]
        self._generators: list[Any] = [np.random, random]
        self.detaches = "detach" in reach.attributes
        for name, value in reach.named:
            if obstacle := _obstacle(name, value):
                raise UnreplayableError(obstacle)
        for _, value in self._objects.values():
            if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
                self._generators.append(value)
            elif isinstance(value, QubitDevice) and not replays_samples:
                self._generators.append(value._rng)
        self._states = list(map(_state_of, self._generators))

    def holds(self, value: Any) -> bool:
        return id(value) in self._objects

    def has_drawn_numbers(self) -> bool:
        states = leaves_of(self._states), leaves_of(list(map(_state_of, self._generators)))
        return not all(map(np.array_equal, *states))

    def settle(self) -> None:
        """Stops watching what the function itself has changed, such as a count of its calls."""
        kept = [at for at, read in enumerate(self._reads) if _is_equal(read(), self._bound[at])]
        self._names = [self._names[at] for at in kept]
        self._reads = [self._reads[at] for at in kept]
        self._bound = [self._bound[at] for at in kept]
        self._contents = [each for each in self._contents if each[1]()]
        self._objects, self._generators, self._states = {}, [], []

    def check(self) -> None:
        if not all(map(operator.is_, map(operator.call, self._reads), self._bound)):
            for name, read, bound in zip(self._names, self._reads, self._bound, strict=True):
                if not _is_equal(read(), bound):
                    raise GuardError(f"{name!r} changed")
        for name, is_same in self._contents:
            if not is_same():
                raise GuardError(f"{name!r} changed")


def _obstacle(name: str, value: Any) -> str | None:
    is_device = isinstance(value, qml.devices.Device | qml.devices.LegacyDevice)
    if is_device and not isinstance(value, QubitDevice):
        return f"it runs on {value.name}, which is not one of Inspan's devices"
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return f"it may take values from the iterator {name!r}"
    return f"it closes over {name!r}, which autograd is tracing" if isbox(value) else None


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
    if isinstance(value, dict):
        keys, values = list(value), list(value.values())
        return lambda: _has_items(value, keys) and _has_items(value.values(), values)
    return partial(_has_items, value, list(value)) if isinstance(value, CONTAINERS) else None


def _has_items(container: Any, items: list[Any]) -> bool:
    return len(container) == len(items) and (
        all(map(operator.is_, container, items)) or all(map(_is_equal, container, items))
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return hash(generator.getstate()) if hasattr(generator, "getstate") else generator.get_state()
