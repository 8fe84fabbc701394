"""What arrays of encrypted bits and of encrypted integers have in common.

An array is a NumPy array of element numbers over shared `Rows`, in which each element has its bits
next to each other, the lowest first. Indexing, reshaping and broadcasting happen to those numbers,
and so follow NumPy's rules exactly.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from inspan.core.out_of_memory import (
    reports_out_of_memory,
)
from inspan.fhe.circuits.operands import Encrypted, EncryptedInput
from inspan.fhe.io import saving
from inspan.fhe.io.atomic import Destination
from inspan.fhe.io.saving import Saveable
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme.capacity import (
    check_count,
    require_capacity,
)
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import width_of

_BASIC_INDICES = int, slice  # these never select more elements than there are
_ADVANCED_INDICES = list, tuple, np.ndarray


class EncryptedArray(Saveable, EncryptedInput):
    __array_ufunc__ = None  # so that `plain + encrypted` comes here

    def __init__(self, lwe_list: LweList, indices: np.ndarray, dtype: DTypeLike = bool) -> None:
        if not isinstance(lwe_list, LweList):
            raise TypeError("Encrypted arrays come from SecretKey.encrypt, a gate or fhe.load.")
        self._lwe_list = lwe_list
        self._indices = indices
        self._dtype = np.dtype(dtype)

    @classmethod
    def _of(cls, lwe_list: LweList, shape: tuple[int, ...], dtype: DTypeLike = bool) -> Self:
        indices = np.arange(len(lwe_list) // width_of(np.dtype(dtype))).reshape(shape)
        return cls(lwe_list, indices if shape else indices.copy(), dtype)  # a scalar is no view

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._indices.shape)

    @property
    def ndim(self) -> int:
        return self._indices.ndim

    @property
    def size(self) -> int:
        return self._indices.size

    @property
    def parameters(self) -> Parameters:
        return self._lwe_list.identity.parameters

    @property
    def key_id(self) -> str | None:
        return self._lwe_list.identity.key_id

    @property
    def T(self) -> Self:
        return self.transpose()

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    @reports_out_of_memory
    def __getitem__(self, key: Any) -> Self:
        if not isinstance(key, _BASIC_INDICES):
            self._require_capacity(_selected_count(self._indices, key))
        return self._rearranged(np.asarray(self._indices[key]))

    @reports_out_of_memory
    def __setitem__(self, key: Any, value: "EncryptedArray") -> None:
        identity = common_identity([self, value])
        check_count(_selected_count(self._indices, key))
        value = value if value.dtype == self.dtype else value.astype(self.dtype)
        targets = np.asarray(self._indices[key])
        sources = np.empty_like(targets)
        sources[...] = value._indices
        # Of several values for one place, the last counts.
        targets, lasts = np.unique(targets.ravel()[::-1], return_index=True)
        sources = sources.ravel()[::-1][lasts]
        targets, sources = (self._flat_indices(each) for each in (targets, sources))
        lwe_list = value._lwe_list
        if lwe_list is self._lwe_list:  # they may overlap
            lwe_list, sources = lwe_list.gather(sources), np.arange(len(sources))
        self._lwe_list.identity = identity
        try:
            self._lwe_list.write(targets, lwe_list, sources)
        except KeyboardInterrupt:  # half an assignment would look like a whole one
            self._lwe_list.write(targets, lwe_list, sources)
            raise

    @reports_out_of_memory
    def reshape(self, *shape: Any) -> Self:
        return self._rearranged(self._indices.reshape(*shape))

    def transpose(self, *axes: Any) -> Self:
        return self._rearranged(self._indices.transpose(*axes))

    @reports_out_of_memory
    def copy(self) -> Self:
        return self._gathered(self._lwe_list, self._indices)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    @abstractmethod
    def astype(self, dtype: DTypeLike) -> "EncryptedArray": ...

    @reports_out_of_memory
    def save(self, file: Destination) -> None:
        """Writes to a path, atomically, or to an open binary file. `fhe.load` reads it."""
        saving.save_array(file, self._lwe_list, self._flat_indices(), self.shape, self.dtype)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Encrypted values have no truth value that Python could see. Use fhe.where for 'if', "
            "and &, | and ~ for 'and', 'or' and 'not'; or decrypt them."
        )

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "Encrypted values cannot become a NumPy array, or serve as plain values or as an "
            "index. Join them with fhe.stack or fhe.concatenate, or decrypt them."
        )

    def __array_function__(self, function: Any, *details: object) -> NoReturn:
        raise TypeError(
            f"numpy.{function.__name__} does not take encrypted bits or integers. Use their own "
            "methods, or fhe.concatenate, fhe.stack, fhe.roll, fhe.where, fhe.minimum or "
            "fhe.maximum."
        )

    def _require_capacity(self, elements: int, dtype: np.dtype | None = None) -> None:
        """For a result of this type, or of `dtype`."""
        require_capacity(
            self.parameters, elements * width_of(self.dtype if dtype is None else dtype)
        )

    def _as_operand(self) -> Encrypted:
        return Encrypted(self._lwe_list, self._bit_indices())

    def _bit_indices(self, indices: np.ndarray | None = None) -> np.ndarray:
        """[..., bit] of the rows of these elements, or of all."""
        indices, width = self._indices if indices is None else indices, width_of(self.dtype)
        check_count(indices.size * width)
        return np.asarray(indices[..., None] * width + np.arange(width))

    def _flat_indices(self, indices: np.ndarray | None = None) -> np.ndarray:
        """The same, flat. This also works for arrays with as many axes as NumPy allows."""
        return self._bit_indices((self._indices if indices is None else indices).ravel()).ravel()

    @reports_out_of_memory
    def _assign_result(self, result: "EncryptedArray") -> Self:
        """Assigns a new result. A whole array takes its rows over, on their devices."""
        alike = (result.shape, result.dtype) == (self.shape, self.dtype)
        if alike and self._lwe_list.is_all(self._flat_indices()):
            self._lwe_list.take_over(result._lwe_list)
        else:
            self[...] = result
        return self

    def _rearranged(self, indices: np.ndarray) -> Self:
        """A view if NumPy made one, and otherwise a copy."""
        if np.may_share_memory(indices, self._indices):
            return type(self)(self._lwe_list, indices, self.dtype)
        return self._gathered(self._lwe_list, indices)

    def _gathered(self, lwe_list: LweList, indices: np.ndarray) -> Self:
        """A new array of this type, from these elements of `rows`."""
        self._require_capacity(indices.size)
        return self._of(lwe_list.gather(self._flat_indices(indices)), indices.shape, self.dtype)


def _selected_count(indices: np.ndarray, key: Any) -> int:
    """The elements that an index with arrays of integers picks, without picking them; or else 0.

    Only such an index can pick more elements than there are.
    """
    parts = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(part, _ADVANCED_INDICES) for part in parts):
        return 0
    with suppress(ValueError, IndexError):  # NumPy itself will say what is wrong with the index
        arrays = {place: np.asarray(part) for place, part in enumerate(parts) if np.ndim(part)}
        if all(each.dtype.kind in "iu" for each in arrays.values()):
            picks = math.prod(np.broadcast_shapes(*(each.shape for each in arrays.values())))
            first = tuple(0 if place in arrays else part for place, part in enumerate(parts))
            return picks * int(indices[first].size)
    return 0


def common_identity(arrays: Sequence[object]) -> Identity:
    identity = None
    for each in arrays:
        if not isinstance(each, EncryptedArray):
            raise TypeError(
                f"Expected an encrypted array, but got {type(each).__name__}. Encrypt plain "
                "values first; or if anyone may read them, use evaluator.constant(values, dtype)."
            )
        theirs = each._lwe_list.identity
        identity = identity.merged(theirs, "the other bits") if identity else theirs
    if identity is None:
        raise ValueError("Expected at least one array of encrypted values, but got none.")
    return identity
