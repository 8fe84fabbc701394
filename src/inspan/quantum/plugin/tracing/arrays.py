"""Tracing NumPy arrays, autograd's boxes and Python numbers.

The stand-in is no subclass of `ndarray`, since NumPy would then read its values unseen.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import autoray
import numpy as np
import pennylane as qml
from autograd.tracer import getval

from inspan.quantum.plugin.tracing.array_calls import (
    astype,
    converter_to,
    differentiable,
    getitem,
    item,
    plain_array,
    tolist,
)
from inspan.quantum.plugin.tracing.calls import METADATA, is_discrete, names_in, needs_gradient
from inspan.quantum.plugin.tracing.errors import UnreplayableError
from inspan.quantum.plugin.tracing.graph import Origin, Variable, mapped
from inspan.quantum.plugin.tracing.guards import Reader, current_reader, is_users
from inspan.quantum.plugin.tracing.tensors import record_torch_call
from inspan.quantum.plugin.tracing.trace import Proxy, Trace, active_trace, sample_of

_MAX_OBJECTS = 1 << 12  # Each entry of an array of objects is a call of its own.
_METHODS = names_in(
    "all any argmax argmin argsort clip conj conjugate copy cumprod cumsum diagonal dot max mean "
    "min nonzero prod ravel repeat round squeeze std sum swapaxes take trace var"
)
_OBSERVABLES = "Hermitian.", "StateVectorProjector."
_TYPE_TESTS = names_in("isinstance isscalar __class__")
_OPERATORS = names_in("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
_COMPARISONS = names_in("lt le gt ge eq ne")


def proxy_for(trace: Trace, variable: Variable, may_detach: bool) -> Proxy:
    """PennyLane's functions for NumPy trace better than those for autograd, so results get them.

    But `qml.math.detach` does nothing to NumPy's arrays. `may_detach` is whether it may be called.
    """
    is_result = variable.origin is Origin.SIMULATION and not may_detach
    is_autograd = needs_gradient(variable.sample) and not is_result
    return (TracedAutogradArray if is_autograd else TracedArray)(trace, variable)


class _NoSequenceError(AttributeError, TypeError):
    """It fits both `hasattr(x, "__len__")` and `len(x)`."""


def _if_it_is_an_array(method: Callable[..., Any]) -> Any:
    def bound(self: "TracedArray") -> Any:
        if not self.ndim:
            raise _NoSequenceError("A traced scalar has no length.")
        return partial(method, self)

    return property(bound)


class TracedArray(Proxy):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The user's `isinstance` sees the real type. Libraries would then read the value."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in ("isscalar", "__instancecheck__"):
            frame = frame.f_back
        is_asked = is_users(frame) and not _TYPE_TESTS.isdisjoint(frame.f_code.co_names)
        return self.trace.type_of(self) if is_asked and active_trace() is self.trace else type(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return plain_array(self.variable.sample).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return plain_array(self.variable.sample).size

    @property
    def dtype(self) -> np.dtype:
        return plain_array(self.variable.sample).dtype

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def real(self) -> Any:
        return np.real(self)

    @property
    def imag(self) -> Any:
        return np.imag(self)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return np.ravel(self)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return _call(astype, self, dtype)

    def view(self, kind: Any) -> "TracedArray":
        """Autograd casts some results to `ndarray` in this way."""
        if kind is not np.ndarray:
            raise TypeError("A traced array cannot be viewed as another type.")
        return self

    def unwrap(self) -> np.ndarray:
        """PennyLane's arrays call this on their operands, and defer to none that is an array."""
        return np.asarray(self)

    def item(self) -> Any:
        return self._read(item)

    def tolist(self) -> Any:
        return self._read(tolist)

    def __getattr__(self, name: str) -> Any:
        # NumPy applies a ufunc to an array of objects by calling their methods of its name.
        if name in _METHODS or isinstance(vars(np).get(name), np.ufunc):
            return partial(_call, differentiable(getattr(np, name)), self)
        raise AttributeError(f"A traced array has no attribute {name!r}")

    @_if_it_is_an_array
    def __len__(self) -> int:
        return len(plain_array(self.variable.sample))

    @_if_it_is_an_array
    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return _call(operator.getitem, self, index) if self.ndim else _call(getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        _call(operator.setitem, self, index, value)

    def __neg__(self) -> Any:
        return _call(operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _call(operator.abs, self)

    def __invert__(self) -> Any:
        return np.invert(self)

    def __bool__(self) -> bool:
        return bool(self._read(converter_to(bool)))

    def __float__(self) -> float:
        return float(self._read(converter_to(float)))

    def __complex__(self) -> complex:
        return complex(self._read(converter_to(complex)))

    def __int__(self) -> int:
        return int(self._read(converter_to(int)))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iub":  # NumPy asks, to tell an index from a value.
            raise TypeError("Only an integer scalar can be an index.")
        return int(self)

    def __hash__(self) -> int:
        return hash(self.item())

    def __repr__(self) -> str:
        trace = active_trace()
        return trace.describe(self) if trace is self.trace else repr(self.variable.sample)

    def __format__(self, specification: str) -> str:
        is_traced = active_trace() is self.trace
        return repr(self) if is_traced else format(self.variable.sample, specification)

    def __deepcopy__(self, memo: Any = None) -> "TracedArray":
        return self

    __copy__ = __deepcopy__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """An array of traced scalars, which is how `np.array([x, y])` stays traced."""
        trace = active_trace()
        if trace is not self.trace or dtype not in (None, object) or self._is_better_read():
            return np.array(self._read(plain_array), dtype)
        if self.size > _MAX_OBJECTS or self.dtype.kind not in "fi":
            trace.fail(UnreplayableError(f"it makes a NumPy array of {self!r}"))
        trace.has_object_arrays = True
        entries = np.empty(self.shape, object)
        for index in np.ndindex(self.shape):
            entries[index] = _as_entry(self[index] if index else self)
        return entries

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if (trace := active_trace()) and (method == "at" or "out" in kwargs):
            trace.fail(UnreplayableError("it writes traced values into a NumPy array"))
        function = differentiable(ufunc) if method == "__call__" else getattr(ufunc, method)
        return _call(function, *args, **kwargs)

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if function.__name__ in METADATA:
            return function(*mapped(_plain, tuple(args)), **kwargs)
        trace = active_trace()
        if trace and ("out" in kwargs or function in (np.copyto, np.put, np.place, np.putmask)):
            trace.fail(UnreplayableError("it writes traced values into a NumPy array"))
        return _call(differentiable(function), *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if trace := active_trace():
            return record_torch_call(trace, function, args, kwargs or {})
        return _call(function, *args, **kwargs or {})

    def _is_better_read(self) -> bool:
        """Whether a guard on its value serves better. Bits and observables take few values."""
        if self.trace.origin_of(self.variable) < Origin.ARGUMENT:
            return True
        (reader, name), sample = current_reader(), self.variable.sample
        is_observable = name.startswith(_OBSERVABLES) and not needs_gradient(sample)
        is_structure = is_observable or is_discrete(sample)
        return reader is Reader.BASIS_STATE or (reader is Reader.LIBRARY and is_structure)

    def _read(self, function: Callable[[Any], Any]) -> Any:
        trace = active_trace()
        return trace.read(function, self) if trace else function(self.variable.sample)


class TracedAutogradArray(TracedArray):
    """PennyLane takes it for one of autograd's arrays, so it knows which gates are trained."""

    __slots__ = ()
    requires_grad = True

    def numpy(self) -> Any:
        if current_reader()[0] is Reader.BASIS_STATE:
            return self._read(plain_array)
        return _call(plain_array, self)


class _Entry(TracedArray):
    """A scalar in an array of objects. PennyLane's arrays fail on entries that override ufuncs."""

    __slots__ = ()
    __array_ufunc__ = np.ndarray.__array_ufunc__  # type: ignore[assignment]


class _AutogradEntry(_Entry, TracedAutogradArray):
    __slots__ = ()


def _as_entry(value: Any) -> Any:
    if not isinstance(value, TracedArray) or value.ndim:
        return value
    kind = _AutogradEntry if isinstance(value, TracedAutogradArray) else _Entry
    return kind(value.trace, value.variable)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if trace := active_trace():
        result = trace.call(function, args, kwargs, keeps_numbers=True)
        return _as_entry(result) if any(isinstance(each, _Entry) for each in args) else result
    return function(*mapped(sample_of, args), **mapped(sample_of, kwargs))


def _plain(leaf: Any) -> Any:
    return getval(sample_of(leaf))


def _add_operators() -> None:
    def forward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: _operate(function, self, other)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: _operate(function, other, self)

    def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
        """For a scalar, Python falls back to the plain operator."""
        return lambda self, other: _operate(function, self, other) if self.ndim else NotImplemented

    for name in (*_OPERATORS, *_COMPARISONS):
        setattr(TracedArray, f"__{name}__", forward(getattr(operator, f"__{name}__")))
    for name in _OPERATORS:
        setattr(TracedArray, f"__r{name}__", reflected(getattr(operator, f"__{name}__")))
        setattr(TracedArray, f"__i{name}__", in_place(getattr(operator, f"__i{name}__")))


def _operate(function: Callable[..., Any], left: Any, right: Any) -> Any:
    traced: Any
    traced, other = (left, right) if isinstance(left, Proxy) else (right, left)
    if np.isscalar(other) or hasattr(other, "dtype") or isinstance(other, list | tuple):
        return _call(function, left, right)
    # PennyLane's operators take only the types that it knows for coefficients.
    if isinstance(other, qml.operation.Operator):
        if function is operator.mul:
            return qml.s_prod(traced, other, lazy=False)
        if function is operator.truediv and other is left:
            return qml.s_prod(1 / traced, other, lazy=False)
    return NotImplemented


_add_operators()
autoray.register_backend(TracedArray, "numpy")
autoray.register_backend(_Entry, "numpy")
autoray.register_backend(TracedAutogradArray, "autograd")
autoray.register_backend(_AutogradEntry, "autograd")
