"""`EncryptedBits`, `EncryptedIntegers` and their operators.

They share a module because each returns the other: comparisons give bits, and sums of bits give
integers.
"""

import operator
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias, cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays import dispatch, storage
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.arrays.numpy_methods import Number, NumpyMethods
from inspan.fhe.arrays.promotion import call_of, lowered, result_count
from inspan.fhe.circuits.operands import Encrypted
from inspan.fhe.scheme.lwe_list import LweList, chunks
from inspan.fhe.scheme.plaintext import as_array, common_shape, common_type, width_of

Operand: TypeAlias = "EncryptedBits | ArrayLike"
BitsOrIntegers: TypeAlias = "EncryptedBits | EncryptedIntegers"
BoolType: TypeAlias = type[bool] | type[np.bool_]
IntegerType: TypeAlias = type[int] | type[np.integer]
_Operator: TypeAlias = Callable[["EncryptedIntegers", Number], "EncryptedIntegers"]


class _Array(NumpyMethods["EncryptedBits", "EncryptedIntegers"]):
    """The cast, which makes an array of either class."""

    @overload
    def astype(self, dtype: BoolType) -> "EncryptedBits": ...  # type: ignore[overload-overlap]
    @overload
    def astype(self, dtype: IntegerType) -> "EncryptedIntegers": ...
    @overload
    def astype(self, dtype: DTypeLike) -> BitsOrIntegers: ...
    @reports_out_of_memory
    def astype(self, dtype: DTypeLike) -> EncryptedArray:
        """Returns a copy of another type, converted as NumPy would.

        Args:
            dtype: `bool` or an integer type. Only a cast from integers to `bool` takes gates, and
                so needs `with evaluator:`.

        >>> import numpy as np
        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> secret.decrypt(secret.encrypt(np.int8(-1)).astype(np.uint16))
        array(65535, dtype=uint16)
        """
        dtype = common_type(np.dtype(dtype))
        if dtype == self.dtype:
            return self.copy()
        if dtype.kind == "b":
            return compute("!=", self, 0)[0]
        self._require_capacity(self.size, dtype)
        lwe_list = storage.resized(self._as_operand(), width_of(dtype), self.dtype.kind == "i")
        return EncryptedIntegers._of(lwe_list, self.shape, dtype)


def _in_place_arithmetic(
    symbol: str, operation: Callable[[Any, Any], Any]
) -> Callable[[Any, Any], Any]:
    """Makes an operator such as `+=`, which warns if the bits cannot hold its result.

    Without one, Python would silently bind the name to a new array, and leave the views stale.
    """

    def method(self: "EncryptedBits", other: Any) -> Any:
        result = operation(self, other)
        if not self.ndim and self._indices.base is None:
            return result  # a lone bit that is no view is replaced, like a NumPy scalar
        if isinstance(result, EncryptedBits) and result.shape == self.shape:
            return self._assign_result(result)
        warnings.warn(
            f"{symbol}= leaves these bits of shape {self.shape} and their views unchanged, since "
            f"they cannot hold its result, which is {result.dtype} of shape {result.shape}. "
            f"Write x = x {symbol} y.",
            RuntimeWarning,
            stacklevel=2,
        )
        return result

    return method


class EncryptedBits(_Array):
    """An array of encrypted bits, from `SecretKey.encrypt`, a gate or `load`.

    It has NumPy's shapes, indexing and broadcasting. Slices are views, and can be assigned to.
    Inside `with evaluator:`, the operators `&`, `|`, `^`, `~`, `==` and `!=` are gates, and the
    other operand may be plain.

    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> bits = secret.encrypt([True, True, False])
    >>> with fhe.Evaluator(cloud):
    ...     secret.decrypt(bits & ~bits[::-1])
    array([ True, False, False])
    """

    def __repr__(self) -> str:
        return f"<EncryptedBits of shape {self.shape}, {self._lwe_list.identity}>"

    @reports_out_of_memory
    def to_integers(self, dtype: DTypeLike) -> "EncryptedIntegers":
        """Returns the integers whose bits are on the last axis, with the lowest first.

        This takes no gate. It is a view if each integer's bits lie together, and else a copy.

        Args:
            dtype: An integer type. If it is wider than the axis, the bits are extended with zeros,
                or for a signed type with copies of the last.

        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> secret.decrypt(secret.encrypt([False, True, True]).to_integers("uint8"))
        array(6, dtype=uint8)
        """
        dtype = common_type(np.dtype(dtype))
        if dtype.kind == "b":
            raise TypeError("Expected an integer type, but got bool.")
        width, indices = width_of(dtype), self._indices
        if not (self.ndim and 0 < self.shape[-1] <= width):
            raise ValueError(
                f"{dtype} takes from 1 to {width} bits on the last axis, but got bits of shape "
                f"{self.shape}."
            )
        view = EncryptedIntegers(self._lwe_list, np.asarray(indices[..., 0] // width), dtype)
        if not len(self._lwe_list) % width and np.array_equal(view._bit_indices(), indices):
            return view
        self._require_capacity(view.size, dtype)
        lwe_list = storage.resized(Encrypted(self._lwe_list, indices), width, dtype.kind == "i")
        return EncryptedIntegers._of(lwe_list, view.shape, dtype)

    def __add__(self, other: Number) -> BitsOrIntegers:
        return compute("+", self, other)[0]

    def __mul__(self, other: Number) -> BitsOrIntegers:
        return compute("*", self, other)[0]

    def __sub__(self, other: Number) -> "EncryptedIntegers":
        return _integers("-", self, other)

    def __rsub__(self, other: Number) -> "EncryptedIntegers":
        return _integers("-", other, self)

    __radd__, __rmul__ = __add__, __mul__
    __iadd__ = _in_place_arithmetic("+", operator.add)
    __isub__ = _in_place_arithmetic("-", operator.sub)
    __imul__ = _in_place_arithmetic("*", operator.mul)
    __ifloordiv__ = _in_place_arithmetic("//", operator.floordiv)
    __imod__ = _in_place_arithmetic("%", operator.mod)
    __ilshift__ = _in_place_arithmetic("<<", operator.lshift)
    __irshift__ = _in_place_arithmetic(">>", operator.rshift)

    def __invert__(self) -> "EncryptedBits":
        return cast(EncryptedBits, current_evaluator("~")._apply("not", self))

    @overload
    def __and__(self, other: "EncryptedIntegers") -> "EncryptedIntegers": ...  # type: ignore[overload-overlap]
    @overload
    def __and__(self, other: Operand) -> "EncryptedBits": ...
    def __and__(self, other: Operand) -> BitsOrIntegers:
        return self._gate("&", "and", other)

    @overload
    def __or__(self, other: "EncryptedIntegers") -> "EncryptedIntegers": ...  # type: ignore[overload-overlap]
    @overload
    def __or__(self, other: Operand) -> "EncryptedBits": ...
    def __or__(self, other: Operand) -> BitsOrIntegers:
        return self._gate("|", "or", other)

    @overload
    def __xor__(self, other: "EncryptedIntegers") -> "EncryptedIntegers": ...  # type: ignore[overload-overlap]
    @overload
    def __xor__(self, other: Operand) -> "EncryptedBits": ...
    def __xor__(self, other: Operand) -> BitsOrIntegers:
        return self._gate("^", "xor", other)

    def __eq__(self, other: Operand) -> "EncryptedBits":  # type: ignore[override]
        return self._gate("==", "xnor", other)

    def __ne__(self, other: Operand) -> "EncryptedBits":  # type: ignore[override]
        return self._gate("!=", "xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __iand__(self, other: Operand) -> Self:  # type: ignore[misc]
        return self._gate_in_place("&=", "and", other)

    def __ior__(self, other: Operand) -> Self:  # type: ignore[misc]
        return self._gate_in_place("|=", "or", other)

    def __ixor__(self, other: Operand) -> Self:  # type: ignore[misc]
        return self._gate_in_place("^=", "xor", other)

    def _gate(self, symbol: str, gate: str, other: Operand) -> "EncryptedBits":
        if isinstance(other, EncryptedIntegers):  # their operator takes bits as 0 and 1
            return NotImplemented  # type: ignore[no-any-return]
        return cast(EncryptedBits, current_evaluator(symbol)._apply(gate, self, other))

    @reports_out_of_memory
    def _gate_in_place(self, symbol: str, gate: str, other: Operand) -> Self:
        shape = common_shape([self.shape, shape_of(other)], symbol)
        if shape != (1,) * (len(shape) - self.ndim) + self.shape:
            raise ValueError(f"The result of {symbol} has the shape {shape}, not {self.shape}.")
        return self._assign_result(current_evaluator(symbol)._apply(gate, self, other))

    @reports_out_of_memory
    def _has_same_ciphertexts(self, other: "EncryptedBits") -> bool:
        ours, theirs = self._indices.ravel(), other._indices.ravel()
        return (self.shape, self.parameters) == (other.shape, other.parameters) and all(
            np.array_equal(
                self._lwe_list.read(ours[p], HOST), other._lwe_list.read(theirs[p], HOST)
            )
            for p in chunks(self.size)
        )


def _operators(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """Makes the forward, reflected and in-place methods of a binary operator."""

    def forward(self: "EncryptedIntegers", other: Number) -> "EncryptedIntegers":
        return _integers(name, self, other)

    def reflected(self: "EncryptedIntegers", other: Number) -> "EncryptedIntegers":
        return _integers(name, other, self)

    @reports_out_of_memory
    def in_place(self: "EncryptedIntegers", other: Number) -> "EncryptedIntegers":
        call = call_of(name, (self, other))
        self._check_in_place(name, call.dtype, call.shape)
        return self._assign_result(forward(self, other))

    return forward, reflected, in_place


def _comparison(name: str) -> Callable[["EncryptedIntegers", Number], EncryptedBits]:
    return lambda self, other: cast(EncryptedBits, compute(name, self, other)[0])


class EncryptedIntegers(_Array):
    """An array of encrypted integers, from `SecretKey.encrypt`, arithmetic or `load`.

    It has NumPy's shapes, indexing, broadcasting and types. Inside `with evaluator:` its operators
    work as NumPy's do, and the other operand may be plain. Results wrap around, and division by
    zero gives 0.

    >>> import numpy as np
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> x = secret.encrypt(np.array([200, 7], np.uint8))
    >>> with fhe.Evaluator(cloud):
    ...     secret.decrypt(x + 100), secret.decrypt(x > 100)
    (array([ 44, 107], dtype=uint8), array([ True, False]))
    """

    def __repr__(self) -> str:
        identity = self._lwe_list.identity
        return f"<EncryptedIntegers of {self.dtype} and shape {self.shape}, {identity}>"

    @reports_out_of_memory
    def to_bits(self) -> EncryptedBits:
        """Returns a view with a new last axis for each integer's bits, with the lowest first.

        >>> import numpy as np
        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> secret.decrypt(secret.encrypt(np.uint8(6)).to_bits()[:4])
        array([False,  True,  True, False])
        """
        return EncryptedBits(self._lwe_list, self._bit_indices())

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
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __divmod__(self, other: Number) -> tuple["EncryptedIntegers", "EncryptedIntegers"]:
        return _divmod(self, other)

    def __rdivmod__(self, other: Number) -> tuple["EncryptedIntegers", "EncryptedIntegers"]:
        return _divmod(other, self)

    def __pow__(self, power: ArrayLike) -> "EncryptedIntegers":
        return cast(EncryptedIntegers, self._numpy(np.power, power))

    def __rpow__(self, base: ArrayLike) -> "EncryptedIntegers":
        return cast(EncryptedIntegers, dispatch.call(np.power, (base, self), {}))

    def __ipow__(self, power: ArrayLike) -> Self:
        return self._assign_checked("**", self**power)

    def __neg__(self) -> "EncryptedIntegers":
        return _integers("negative", self)

    def __pos__(self) -> "EncryptedIntegers":
        return self.copy()

    def __abs__(self) -> "EncryptedIntegers":
        return _integers("abs", self)

    def __invert__(self) -> "EncryptedIntegers":
        return _integers("~", self)

    def __truediv__(self, other: Number) -> NoReturn:
        raise TypeError("Encrypted integers have no true division, which gives floats. Use //.")

    __rtruediv__ = __truediv__


def array_of(lwe_list: LweList, shape: tuple[int, ...], dtype: np.dtype) -> BitsOrIntegers:
    kind = EncryptedBits if dtype.kind == "b" else EncryptedIntegers
    return kind._of(lwe_list, shape, dtype)


def shape_of(operand: Operand) -> tuple[int, ...]:
    return (operand if isinstance(operand, EncryptedArray) else as_array(operand)).shape


@reports_out_of_memory
def compute(name: str, *values: Number) -> list[BitsOrIntegers]:
    """Runs an operation of `circuits/operations.py` on the current evaluator."""
    call = call_of(name, values)
    widths = [width_of(call.dtype)] * result_count(name)
    outputs, shape = current_evaluator(name)._compute(*lowered(call), widths, name)
    return [array_of(lwe_list, shape, call.dtype) for lwe_list in outputs]


def _integers(name: str, *values: Number) -> EncryptedIntegers:
    return cast(EncryptedIntegers, compute(name, *values)[0])


def _divmod(x: Number, y: Number) -> tuple[EncryptedIntegers, EncryptedIntegers]:
    quotient, remainder = cast(list[EncryptedIntegers], compute("divmod", x, y))
    return quotient, remainder
