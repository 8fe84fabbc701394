"""Splitting a call's arguments into the key of its trace and the values that are traced."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from autograd.builtins import DictBox, SequenceBox
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval
from pennylane.measurements import MeasurementProcess
from pennylane.operation import Operator

from inspan.quantum.plugin.convert.algebra import is_word
from inspan.quantum.plugin.tracing.graph import parts_of

_JAX = object()
_NUMBERS = {kind: ((), np.dtype(kind)) for kind in (bool, int, float, complex)}
# Their equality is approximate, or no truth value.
_KEYED_BY_IDENTITY = (Operator, MeasurementProcess, torch.Tensor)


class Arguments:
    """One call's arguments. Containers are opened, and what is no number or array is static."""

    def __init__(self, signature: "Signature", args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._signature, self._args, self._kwargs = signature, args, kwargs
        self.values: list[Any] = []
        self.statics: list[Any] = []
        self.uses_jax = False
        self.has_identities = False  # whether an argument is known only as an object
        static = signature.static
        self.key: Hashable = tuple(
            [
                (place, self._declared(place, value) if place in static else self._key_of(value))
                for place, value in (*enumerate(args), *kwargs.items())
            ]
        )

    def with_values(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with other values in the places of `values`."""
        rest, static = iter(values), self._signature.static

        def filled(place: int | str, value: Any) -> Any:
            return value if place in static else _filled(value, rest)

        args = [filled(place, value) for place, value in enumerate(self._args)]
        return args, {name: filled(name, value) for name, value in self._kwargs.items()}

    def forget_values(self) -> None:
        """Keeps just what `with_values` needs, and so lets go of the caller's arrays."""
        self.values = [0] * len(self.values)
        self._args, self._kwargs = self.with_values(self.values)

    def _key_of(self, value: Any) -> tuple[Any, ...]:
        if (key := _array_key(value)) is not None:
            self.values.append(value)
            self.uses_jax |= key[-1] is _JAX
            return key
        if (parts := _opened(value)) is not None:
            names = tuple(value.keys()) if isinstance(value, dict | DictBox) else None
            return type(getval(value)), names, *map(self._key_of, parts[1])
        return self._static_key(value)

    def _declared(self, place: int | str, value: Any) -> tuple[Any, ...]:
        try:
            hash(value)
        except TypeError as error:
            raise ValueError(
                f"The static argument {place!r} must be hashable, but got {error}. Pass a tuple in "
                "place of a list, and leave arrays out of static_argnums and static_argnames."
            ) from None
        if isinstance(value, ArrayBox | SequenceBox | DictBox):
            raise ValueError(f"The static argument {place!r} cannot be differentiated.")
        return self._static_key(value)

    def _static_key(self, value: Any) -> tuple[Any, ...]:
        """The trace keeps the value alive, so no other object can get its id."""
        if isinstance(value, tuple):
            return type(value), *map(self._static_key, value)
        self.statics.append(value)
        if not isinstance(value, _KEYED_BY_IDENTITY):
            with suppress(TypeError):
                hash(value)
                return type(value), value
        if is_word(value):  # It has no numbers.
            return type(value), value.wires.labels, *value.pauli_rep.items()
        self.has_identities = True
        return type(value), id(value)


class Signature:
    """Which arguments are static. As in JAX, a position implies its name, and the reverse."""

    def __init__(
        self, function: Callable[..., Any], numbers: int | Iterable[int], names: str | Iterable[str]
    ) -> None:
        numbers = list(numbers) if isinstance(numbers, Iterable) else [numbers]
        names = (
            list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        )
        if not all(isinstance(number, int) for number in numbers):
            raise TypeError(f"Expected static_argnums to hold integers, but got {numbers}.")
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"Expected static_argnames to hold strings, but got {names}.")
        parameters = inspect.signature(function).parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        positional = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL]
        is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        self.static: set[int | str] = set(names)
        for name in names:
            if name not in parameters and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ValueError(
                    f"static_argnames has {name!r}, but the parameters are {list(parameters)}."
                )
        for number in numbers:
            if not (-len(positional) <= number < len(positional) or is_variadic) or (
                is_variadic and number < 0
            ):
                raise ValueError(
                    f"static_argnums has {number}, which is none of the positions of {positional}."
                )
            self.static.add(number % len(positional) if number < 0 else number)
        for number, name in enumerate(positional):
            if {number, name} & self.static:
                self.static |= {number, name}
        if "shots" not in parameters:  # A QNode takes this keyword for itself.
            self.static.add("shots")


def _array_key(value: Any) -> tuple[Any, ...] | None:
    """None unless it is a number or an array of numbers."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.device
    if type(value) is ArrayBox:
        value = getval(value)
    if isinstance(value, np.ndarray | np.generic):
        return (value.shape, value.dtype) if value.dtype.kind in "biufc" else None
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        return value.shape, value.dtype, _JAX
    return _NUMBERS.get(type(value))


def _opened(value: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """As `parts_of`, also for the boxes that autograd puts around containers."""
    if type(value) is SequenceBox:
        value = type(getval(value))(value[index] for index in range(len(value)))
    elif type(value) is DictBox:
        value = dict(value.items())
    return None if type(value) is slice else parts_of(value)


def _filled(value: Any, values: Iterator[Any]) -> Any:
    if _array_key(value) is not None:
        return next(values)
    if (parts := _opened(value)) is None:
        return value
    return parts[0](*(_filled(child, values) for child in parts[1]))
