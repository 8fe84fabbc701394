"""Arrays of encrypted bits."""

import operator
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.scheme.lwe_list import pieces
from inspan.fhe.scheme.plaintext import as_array, common_shape

if TYPE_CHECKING:
    from inspan.fhe.arrays.integers import Axes, EncryptedIntegers

Operand: TypeAlias = "EncryptedBits | ArrayLike"


def _in_place(symbol: str, compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Without such a method, Python would silently bind the name to a new array."""

    def method(self: "EncryptedBits", other: Any) -> Any:
        result = compute(self, other)
        if not self.ndim and self._numbers.base is None:
            return result  # one bit that is no view is replaced, as a scalar of NumPy is
        if isinstance(result, EncryptedBits) and result.shape == self.shape:
            return self._become(result)
        warnings.warn(
            f"{symbol}= leaves these bits of shape {self.shape} and their views unchanged, since "
            f"they cannot hold its result, which is {result.dtype} of shape {result.shape}. "
            f"Write x = x {symbol} y.",
            RuntimeWarning,
            stacklevel=2,
        )
        return result

    return method


class EncryptedBits(EncryptedArray):
    """An array of encrypted bits, from `SecretKey.encrypt`, a gate or `load`.

    It has NumPy's shapes, indexing and broadcasting. Slices are views, and can be assigned to.
    Inside `with evaluator:`, the operators `&`, `|`, `^`, `~`, `==` and `!=` are gates.
    """

    def __repr__(self) -> str:
        return f"<EncryptedBits of shape {self.shape}, {self._rows.identity}>"

    def astype(self, dtype: DTypeLike) -> Any:
        """As integers, which are 0 or 1. This takes no evaluator."""
        from inspan.fhe.arrays.integers import converted

        return converted(self, dtype)

    def sum(
        self, axis: "Axes" = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> "EncryptedIntegers":
        """How many are true, as `numpy.sum` counts them."""
        from inspan.fhe.arrays.integers import summed

        return summed(self, axis, dtype, keepdims)

    def __add__(self, other: Any) -> Any:
        return _arithmetic("+", self, other)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic("*", self, other)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic("-", other, self)

    __radd__, __rmul__ = __add__, __mul__
    __iadd__ = _in_place("+", operator.add)
    __isub__ = _in_place("-", operator.sub)
    __imul__ = _in_place("*", operator.mul)
    __ifloordiv__ = _in_place("//", operator.floordiv)
    __imod__ = _in_place("%", operator.mod)
    __ilshift__ = _in_place("<<", operator.lshift)
    __irshift__ = _in_place(">>", operator.rshift)

    def __invert__(self) -> "EncryptedBits":
        return current_evaluator("~")._apply("not", self)

    def __and__(self, other: Operand) -> "EncryptedBits":
        return self._gate("&", "and", other)

    def __or__(self, other: Operand) -> "EncryptedBits":
        return self._gate("|", "or", other)

    def __xor__(self, other: Operand) -> "EncryptedBits":
        return self._gate("^", "xor", other)

    def __eq__(self, other: Operand) -> "EncryptedBits":  # type: ignore[override]
        return self._gate("==", "xnor", other)

    def __ne__(self, other: Operand) -> "EncryptedBits":  # type: ignore[override]
        return self._gate("!=", "xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __iand__(self, other: Operand) -> Self:
        return self._gate_in_place("&=", "and", other)

    def __ior__(self, other: Operand) -> Self:
        return self._gate_in_place("|=", "or", other)

    def __ixor__(self, other: Operand) -> Self:
        return self._gate_in_place("^=", "xor", other)

    def _gate(self, symbol: str, gate: str, other: Operand) -> "EncryptedBits":
        if isinstance(other, EncryptedArray) and not isinstance(other, EncryptedBits):
            return NotImplemented  # type: ignore[no-any-return]  # integers take bits as 0 and 1
        return current_evaluator(symbol)._apply(gate, self, other)

    @reports_out_of_memory
    def _gate_in_place(self, symbol: str, gate: str, other: Operand) -> Self:
        shape = common_shape([self.shape, shape_of(other)], symbol)
        if shape != (1,) * (len(shape) - self.ndim) + self.shape:
            raise ValueError(f"The result of {symbol} has the shape {shape}, not {self.shape}.")
        return self._become(current_evaluator(symbol)._apply(gate, self, other))

    @reports_out_of_memory
    def _has_samples_of(self, other: "EncryptedBits") -> bool:
        ours, theirs = self._numbers.ravel(), other._numbers.ravel()
        return (self.shape, self.parameters) == (other.shape, other.parameters) and all(
            np.array_equal(self._rows.read(ours[p], HOST), other._rows.read(theirs[p], HOST))
            for p in pieces(self.size)
        )


def shape_of(operand: Operand) -> tuple[int, ...]:
    return (operand if isinstance(operand, EncryptedArray) else as_array(operand)).shape


def _arithmetic(name: str, *operands: Any) -> Any:
    from inspan.fhe.arrays.integers import computed

    return computed(name, *operands)[0]
