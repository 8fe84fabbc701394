"""Shapes, indexing and assignment, which encrypted bits and integers have in common.

An array is a NumPy array of element indices into an `LweList`, which its views share. An element's
bits are adjacent in that list, with the lowest first. Indexing, reshaping and broadcasting act on
the indices, and so follow NumPy's rules exactly.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays import dispatch, storage
from inspan.fhe.circuits.operands import Encrypted, EncryptedInput
from inspan.fhe.io import saving
from inspan.fhe.io.atomic import Destination
from inspan.fhe.io.saving import Saveable
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme.capacity import check_count
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import width_of

_BASIC_INDICES = int, slice  # these never select more elements than there are
_ADVANCED_INDICES = list, tuple, np.ndarray


class EncryptedArray(Saveable, EncryptedInput):
    __array_ufunc__ = dispatch.UfuncHook()

    def __init__(self, lwe_list: LweList, indices: np.ndarray, dtype: DTypeLike = bool) -> None:
        if not isinstance(lwe_list, LweList):
            raise TypeError("Encrypted arrays come from SecretKey.encrypt, a gate or fhe.load.")
        self._lwe_list = lwe_list
        self._indices = indices
        self._dtype = np.dtype(dtype)

    @classmethod
    def _of(cls, lwe_list: LweList, shape: tuple[int, ...], dtype: DTypeLike = bool) -> Self:
        """Wraps a whole list, whose elements are in C order."""
        indices = np.arange(len(lwe_list) // width_of(np.dtype(dtype))).reshape(shape)
        return cls(lwe_list, indices if shape else indices.copy(), dtype)  # a scalar is no view

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type of the plain values, which is `bool` for bits."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. The bits of an integer are not an axis."""
        return tuple(self._indices.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._indices.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._indices.size

    @property
    def parameters(self) -> Parameters:
        """The parameter set of the key that the array belongs to."""
        return self._lwe_list.identity.parameters

    @property
    def key_id(self) -> str | None:
        """The id of its key, or None for trivial ciphertexts that any key can decrypt."""
        return self._lwe_list.identity.key_id

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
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
        storage.check_writable(self._lwe_list)
        check_count(_selected_count(self._indices, key))
        value = value if value.dtype == self.dtype else value.astype(self.dtype)
        targets = np.asarray(self._indices[key])
        sources = np.empty_like(targets)
        sources[...] = value._indices
        # If an index repeats, its last value wins, as in NumPy.
        targets, lasts = np.unique(targets.ravel()[::-1], return_index=True)
        sources = sources.ravel()[::-1][lasts]
        targets, sources = (self._flat_indices(each) for each in (targets, sources))
        lwe_list = value._lwe_list
        if lwe_list is self._lwe_list:  # source and target may overlap
            lwe_list, sources = (
                storage.gathered(identity, [lwe_list], sources),
                np.arange(len(sources)),
            )
        self._lwe_list.identity = identity
        try:
            self._lwe_list.write(targets, lwe_list, sources)
        except KeyboardInterrupt:  # finish first, or the array would be silently half assigned
            self._lwe_list.write(targets, lwe_list, sources)
            raise

    @reports_out_of_memory
    def reshape(self, *shape: Any) -> Self:
        """Returns the elements in a new shape, as a view wherever NumPy would give one.

        Args:
            *shape: The new lengths, or a tuple of them. One of them may be −1.
        """
        return self._rearranged(self._indices.reshape(*shape))

    def transpose(self, *axes: Any) -> Self:
        """Returns a view with the axes permuted.

        Args:
            *axes: The new order of the axes, or a tuple of them. By default they are reversed.
        """
        return self._rearranged(self._indices.transpose(*axes))

    @reports_out_of_memory
    def copy(self) -> Self:
        """Returns an array with the same ciphertexts, in memory of its own."""
        return self._gathered(self._indices)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    @abstractmethod
    def astype(self, dtype: DTypeLike) -> "EncryptedArray": ...

    @reports_out_of_memory
    def save(self, file: Destination) -> None:
        """Writes the array to `file`, from which `fhe.load` reads it.

        Args:
            file: A path, which is written atomically, or an open binary file.
        """
        saving.save_array(file, self._lwe_list, self._flat_indices(), self.shape, self.dtype)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Encrypted values have no truth value that Python could see. Use fhe.where for 'if', "
            "and &, | and ~ for 'and', 'or' and 'not'; or decrypt them."
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "An encrypted value cannot become a Python integer, an index or an element of a plain "
            "array. Collect results with fhe.stack, read a table with fhe.lookup, or decrypt it."
        )

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "Encrypted values cannot become a NumPy array, or serve as plain values or as an "
            "index. Join them with fhe.stack or fhe.concatenate, read a table at them with "
            "fhe.lookup, or decrypt them."
        )

    def __array_function__(
        self, function: Any, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return dispatch.call(function, args, kwargs)

    def _require_capacity(self, elements: int, dtype: np.dtype | None = None) -> None:
        """Refuses a result of this many elements, of our type or `dtype`, if it cannot fit."""
        width = width_of(self.dtype if dtype is None else dtype)
        storage.require_capacity(self._lwe_list.identity, elements * width)

    def _as_operand(self) -> Encrypted:
        return Encrypted(self._lwe_list, self._bit_indices())

    def _bit_indices(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Returns [..., bit] of indices into the LWE list, for these elements or for all."""
        indices, width = self._indices if indices is None else indices, width_of(self.dtype)
        check_count(indices.size * width)
        return np.asarray(indices[..., None] * width + np.arange(width))

    def _flat_indices(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Returns `_bit_indices` flattened. It adds no axis, so it works at NumPy's limit too."""
        return self._bit_indices((self._indices if indices is None else indices).ravel()).ravel()

    @reports_out_of_memory
    def _assign_result(self, result: "EncryptedArray") -> Self:
        """Assigns a new result in place. If both are whole lists, the shards move with no copy."""
        storage.check_writable(self._lwe_list)
        alike = (result.shape, result.dtype) == (self.shape, self.dtype)
        if alike and all(each._lwe_list.is_all(each._flat_indices()) for each in (self, result)):
            self._lwe_list.take_over(result._lwe_list)
        else:
            self[...] = result
        return self

    def _rearranged(self, indices: np.ndarray) -> Self:
        """Returns a view if NumPy made `indices` as one, and otherwise a copy."""
        if np.may_share_memory(indices, self._indices):
            return type(self)(self._lwe_list, indices, self.dtype)
        return self._gathered(indices)

    def _gathered(self, indices: np.ndarray) -> Self:
        """Returns a new array of these elements."""
        self._require_capacity(indices.size)
        own = self._lwe_list
        lwe_list = storage.gathered(own.identity, [own], self._flat_indices(indices))
        return self._of(lwe_list, indices.shape, self.dtype)


def _selected_count(indices: np.ndarray, key: Any) -> int:
    """Counts the elements that integer arrays in `key` select, without indexing.

    Only such an index can select more elements than there are. For any other, this returns 0.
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
