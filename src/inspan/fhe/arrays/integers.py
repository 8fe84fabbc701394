"""Arrays of encrypted integers, with NumPy's arithmetic."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays import reductions as totals
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits import EncryptedBits
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.arrays.promotion import Call, call_of, lowered
from inspan.fhe.circuits.operands import Secret
from inspan.fhe.scheme.lwe_list import Rows
from inspan.fhe.scheme.plaintext import as_integers_or_booleans, common_type, width_of

Axes: TypeAlias = int | tuple[int, ...] | None
Number: TypeAlias = EncryptedArray | ArrayLike
_Operator: TypeAlias = Callable[["EncryptedIntegers", Number], "EncryptedIntegers"]


def _operators(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """The plain, the reflected and the in-place method."""

    def forward(self: "EncryptedIntegers", other: Number) -> Any:
        return computed(name, self, other)[0]

    def reflected(self: "EncryptedIntegers", other: Number) -> Any:
        return computed(name, other, self)[0]

    @reports_out_of_memory
    def in_place(self: "EncryptedIntegers", other: Number) -> "EncryptedIntegers":
        call = call_of(name, (self, other))
        if not np.can_cast(call.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"The result of {name}= is {call.dtype}, which NumPy's rules do not cast to "
                f"{self.dtype}. Convert the right side with astype."
            )
        if call.shape != self.shape:
            raise ValueError(f"The result of {name}= has the shape {call.shape}, not {self.shape}.")
        return self._become(forward(self, other))

    return forward, reflected, in_place


def _comparison(name: str) -> Callable[["EncryptedIntegers", Any], Any]:
    return lambda self, other: computed(name, self, other)[0]


class EncryptedIntegers(EncryptedArray):
    """An array of encrypted integers, from `SecretKey.encrypt`, arithmetic or `load`.

    It has NumPy's shapes, indexing, broadcasting and types. Inside `with evaluator:` its operators
    work as NumPy's do, and the other operand may be plain. Division by zero gives 0.
    """

    def __repr__(self) -> str:
        return f"<EncryptedIntegers of {self.dtype} and shape {self.shape}, {self._rows.identity}>"

    def astype(self, dtype: DTypeLike) -> Any:
        """As another type. Only `bool` takes gates, and so an evaluator."""
        return converted(self, dtype)

    def sum(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> "EncryptedIntegers":
        """As `numpy.sum`, which by default has 64 bits."""
        return summed(self, axis, dtype, keepdims)

    __add__, __radd__, __iadd__ = _operators("+")
    __sub__, __rsub__, __isub__ = _operators("-")
    __mul__, __rmul__, __imul__ = _operators("*")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("//")
    __mod__, __rmod__, __imod__ = _operators("%")
    __and__, __rand__, __iand__ = _operators("&")
    __or__, __ror__, __ior__ = _operators("|")
    __xor__, __rxor__, __ixor__ = _operators("^")
    __lshift__, __rlshift__, __ilshift__ = _operators("<<")
    __rshift__, __rrshift__, __irshift__ = _operators(">>")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")

    def __divmod__(self, other: Number) -> tuple[Any, ...]:
        return computed("divmod", self, other)

    def __rdivmod__(self, other: Number) -> tuple[Any, ...]:
        return computed("divmod", other, self)

    def __neg__(self) -> Any:
        return computed("negative", self)[0]

    def __pos__(self) -> "EncryptedIntegers":
        return self.copy()

    def __abs__(self) -> Any:
        return computed("abs", self)[0]

    def __invert__(self) -> Any:
        return computed("~", self)[0]

    def __truediv__(self, other: Number) -> NoReturn:
        raise TypeError("Encrypted integers have no true division, which gives floats. Use //.")

    __rtruediv__ = __truediv__


@reports_out_of_memory
def where(condition: Number, x: Number, y: Number) -> Any:
    """As `numpy.where`: `x` where the condition is not 0, and `y` elsewhere. Any may be plain."""
    _checked_call("where", (condition, x, y))  # before any work on the condition
    if isinstance(condition, EncryptedIntegers):
        condition = condition != 0
    elif not isinstance(condition, EncryptedBits):
        condition = np.asarray(as_integers_or_booleans(condition) != 0)
    return computed("where", condition, x, y)[0]


def minimum(x: Number, y: Number) -> Any:
    """As `numpy.minimum`. Either may be plain."""
    return computed("minimum", x, y)[0]


def maximum(x: Number, y: Number) -> Any:
    """As `numpy.maximum`. Either may be plain."""
    return computed("maximum", x, y)[0]


def array_of(rows: Rows, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return (EncryptedBits if dtype.kind == "b" else EncryptedIntegers)._of(rows, shape, dtype)


@reports_out_of_memory
def converted(array: EncryptedArray, dtype: DTypeLike) -> Any:
    dtype = common_type(np.dtype(dtype))
    if dtype == array.dtype:
        return array.copy()
    if dtype.kind == "b":
        return computed("!=", array, 0)[0]
    array._require_room(array.size, dtype)
    word = Secret(array._rows, array._bit_numbers())
    rows = totals.with_width(word, width_of(dtype), array.dtype.kind == "i")
    return array_of(rows, array.shape, dtype)


@reports_out_of_memory
def summed(
    array: EncryptedArray, axis: Axes, dtype: DTypeLike | None, keepdims: bool
) -> EncryptedIntegers:
    dtype = common_type(np.zeros(0, array.dtype).sum().dtype if dtype is None else np.dtype(dtype))
    if dtype.kind == "b":
        raise TypeError("Expected an integer type for a sum, but got bool.")
    axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    kept = [each for each in range(array.ndim) if each not in axes]
    sizes = [math.prod(array.shape[each] for each in some) for some in (kept, axes)]
    array._require_room(sizes[0], dtype)
    numbers = array._numbers.transpose(*kept, *axes).reshape(sizes)
    signed, width = array.dtype.kind == "i", width_of(dtype)
    total = totals.total_of(
        Secret(array._rows, array._bit_numbers(numbers)[..., :width]), signed, width
    )
    shape = [1 if each in axes else size for each, size in enumerate(array.shape)]
    shape = shape if keepdims else [shape[each] for each in kept]
    return EncryptedIntegers._of(totals.with_width(total, width, signed), tuple(shape), dtype)


@reports_out_of_memory
def computed(name: str, *values: Any) -> tuple[Any, ...]:
    call = _checked_call(name, values)
    widths = [width_of(call.dtype)] * (2 if name == "divmod" else 1)
    outputs, shape = current_evaluator(name)._compute(*lowered(call), widths, name)
    return tuple(array_of(rows, shape, call.dtype) for rows in outputs)


def _checked_call(name: str, values: tuple[Any, ...]) -> Call:
    if not any(isinstance(value, EncryptedArray) for value in values):
        raise TypeError(f"fhe.{name} needs an encrypted operand. For plain ones, use NumPy's.")
    return call_of(name, values)
