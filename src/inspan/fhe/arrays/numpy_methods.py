"""The methods of `numpy.ndarray` that only call one of NumPy's functions."""

import operator
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays import dispatch
from inspan.fhe.arrays.base import EncryptedArray

Axes: TypeAlias = int | tuple[int, ...] | None
Number: TypeAlias = EncryptedArray | ArrayLike

_Bits = TypeVar("_Bits", bound=EncryptedArray)
_Integers = TypeVar("_Integers", bound=EncryptedArray)


class NumpyMethods(EncryptedArray, Generic[_Bits, _Integers]):
    """Its parameters are its own two subclasses, which it returns and so cannot import."""

    @reports_out_of_memory
    def sum(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> _Integers:
        """Adds up the elements as `numpy.sum` does, inside `with evaluator:`.

        Args:
            axis: The axis or axes to sum over. By default, all of them.
            dtype: The integer type of the result, in which it wraps around. By default it has 64
                bits.
            keepdims: Whether the summed axes stay, with a length of 1.

        >>> from inspan import fhe
        >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
        >>> votes = secret.encrypt([True, False, True])
        >>> with fhe.Evaluator(cloud):
        ...     int(secret.decrypt(votes.sum()))
        2
        """
        return cast(_Integers, self._numpy(np.sum, axis, dtype, keepdims=keepdims))

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> _Bits:
        """Returns whether any element is not 0, as `numpy.any` does.

        Args:
            axis: The axis or axes to reduce. By default, all of them.
            keepdims: Whether the reduced axes stay, with a length of 1.
        """
        return cast(_Bits, self._numpy(np.any, axis, keepdims=keepdims))

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> _Bits:
        """Returns whether no element is 0, as `numpy.all` does.

        Args:
            axis: The axis or axes to reduce. By default, all of them.
            keepdims: Whether the reduced axes stay, with a length of 1.
        """
        return cast(_Bits, self._numpy(np.all, axis, keepdims=keepdims))

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Returns the smallest element, as `numpy.min` does.

        Args:
            axis: The axis or axes to reduce. By default, all of them.
            keepdims: Whether the reduced axes stay, with a length of 1.
        """
        return cast(Self, self._numpy(np.min, axis, keepdims=keepdims))

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Returns the largest element, as `numpy.max` does.

        Args:
            axis: The axis or axes to reduce. By default, all of them.
            keepdims: Whether the reduced axes stay, with a length of 1.
        """
        return cast(Self, self._numpy(np.max, axis, keepdims=keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> _Integers:
        """Returns the index of the first smallest element, as `numpy.argmin` does.

        Args:
            axis: The axis to search along. By default the array counts as flat.
            keepdims: Whether the reduced axes stay, with a length of 1.
        """
        return cast(_Integers, self._numpy(np.argmin, axis, keepdims=keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> _Integers:
        """Returns the index of the first largest element, as `numpy.argmax` does.

        Args:
            axis: The axis to search along. By default the array counts as flat.
            keepdims: Whether the reduced axes stay, with a length of 1.
        """
        return cast(_Integers, self._numpy(np.argmax, axis, keepdims=keepdims))

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> _Integers:
        """Returns the running sums, as `numpy.cumsum` does.

        Args:
            axis: The axis to sum along. By default the array counts as flat.
            dtype: The integer type of the result. By default it has 64 bits.
        """
        return cast(_Integers, self._numpy(np.cumsum, axis, dtype))

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sorts the array in place. `numpy.sort` gives a sorted copy.

        Args:
            axis: The axis to sort along.
            kind: Changes nothing, since equal elements cannot be told apart.
            stable: Likewise.
        """
        self._assign_result(self._numpy(np.sort, operator.index(axis)))

    def clip(self, min: Number | None = None, max: Number | None = None) -> _Bits | _Integers:
        """Returns the elements limited to a range, as `numpy.clip` does.

        Args:
            min: The lower bound, encrypted or plain, or None.
            max: The upper bound, likewise.
        """
        return cast("_Bits | _Integers", self._numpy(np.clip, min, max))

    def dot(self, b: Number) -> _Bits | _Integers:
        """Returns the product that `numpy.dot` gives.

        Args:
            b: The other factor, encrypted or plain.
        """
        return cast("_Bits | _Integers", self._numpy(np.dot, b))

    def take(self, indices: Number, axis: int | None = None) -> Self:
        """Returns the elements at `indices`, as `numpy.take` does.

        Args:
            indices: Plain or encrypted integers. An encrypted one beyond the axis gives 0.
            axis: The axis to take from. By default the array counts as flat.
        """
        return cast(Self, self._numpy(np.take, indices, axis))

    def __matmul__(self, other: Number) -> _Bits | _Integers:
        return cast("_Bits | _Integers", self._numpy(np.matmul, other))

    def __rmatmul__(self, other: Number) -> _Bits | _Integers:
        return cast("_Bits | _Integers", dispatch.call(np.matmul, (other, self), {}))

    def __imatmul__(self, other: Number) -> Self:
        return self._assign_checked("@", self @ other)

    def _numpy(self, function: object, *args: object, **kwargs: object) -> Any:
        """Calls our form of a NumPy function. Those are in `routines/`, which imports this file."""
        return dispatch.call(function, (self, *args), kwargs)

    def _assign_checked(self, symbol: str, result: EncryptedArray) -> Self:
        self._check_in_place(symbol, result.dtype, result.shape)
        return self._assign_result(result)

    def _check_in_place(self, symbol: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        if not np.can_cast(dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"The result of {symbol}= is {dtype}, which NumPy's rules do not cast to "
                f"{self.dtype}. Convert the right side with astype."
            )
        if shape != self.shape:
            raise ValueError(f"The result of {symbol}= has the shape {shape}, not {self.shape}.")
