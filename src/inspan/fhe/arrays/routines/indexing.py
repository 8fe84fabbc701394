"""Reading a table at an index, either of which may be encrypted."""

import math
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays import storage
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits_and_integers import BitsOrIntegers, array_of
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.arrays.dispatch import implements
from inspan.fhe.arrays.numpy_methods import Number
from inspan.fhe.arrays.routines.operands import Array, as_operand, constant, with_axis
from inspan.fhe.arrays.tracing.jit import traced
from inspan.fhe.circuits.lookup import Lookup
from inspan.fhe.circuits.operands import Encrypted, Operand
from inspan.fhe.circuits.stage import check_size
from inspan.fhe.scheme.plaintext import bits_of, width_of


@overload
def lookup(table: EncryptedArray, index: Number) -> BitsOrIntegers: ...  # type: ignore[overload-overlap]
@overload
def lookup(table: ArrayLike, index: EncryptedArray) -> BitsOrIntegers: ...  # type: ignore[overload-overlap]
@overload
def lookup(table: ArrayLike, index: ArrayLike) -> np.ndarray: ...
@reports_out_of_memory
def lookup(table: Number, index: Number) -> Array:
    """Returns `numpy.take(table, index, axis=0)`, where either may be encrypted or plain.

    An encrypted index needs `with evaluator:`.

    Args:
        table: Bits or integers, with an entry for each place on the first axis.
        index: Integers, or bits as 0 and 1. A negative one counts from the end. One beyond the
            table gives 0, since the server cannot see that it is wrong.

    >>> import numpy as np
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> index = secret.encrypt(np.uint8([2, 0, 9]))
    >>> with fhe.Evaluator(cloud):
    ...     secret.decrypt(fhe.lookup(np.int16([10, -20, 30]), index))
    array([30, 10,  0], dtype=int16)
    """
    entries, places = as_operand(table), as_operand(index)
    if not entries.ndim:
        raise ValueError("Expected a table with at least one axis, but got a single value.")
    if isinstance(places, EncryptedArray):
        return _at_encrypted_index(entries, places)
    count, shape = len(entries), places.shape + entries.shape[1:]
    places = places.astype(np.uint8) if places.dtype == bool else places
    inside = np.asarray((places >= -count) & (places < count))
    if isinstance(entries, np.ndarray):
        result = np.zeros(shape, entries.dtype)
        result[inside] = entries[places[inside].astype(np.intp)]
        return result
    entries._require_capacity(math.prod(shape))
    bits = np.full((*shape, width_of(entries.dtype)), storage.PADDING)
    bits[inside] = entries._bit_indices(entries._indices[places[inside].astype(np.intp)])
    return array_of(storage.padded(entries._lwe_list, bits), shape, entries.dtype)


@implements(np.take)
def take(a: Array, indices: Array, axis: int | None = None) -> Array:
    (a, axis), indices = with_axis(a, axis), as_operand(indices)
    if isinstance(indices, EncryptedArray):
        return _along_axis(a, indices, axis)
    if (indices > np.iinfo(np.intp).max).any():  # the cast would make it count from the end
        raise IndexError(f"The index {indices.max()} is beyond an axis of {a.shape[axis]}.")
    return a[(slice(None),) * axis + (indices.astype(np.intp),)]


@traced("take")
def _along_axis(a: Array, indices: EncryptedArray, axis: int) -> Array:
    found: Array = lookup(np.moveaxis(a, axis, 0), indices)
    return np.moveaxis(found, range(indices.ndim), range(axis, axis + indices.ndim))


@traced("lookup")
def _at_encrypted_index(table: Array, index: EncryptedArray) -> Array:
    shape, width = index.shape + table.shape[1:], width_of(table.dtype)
    if not table.size:
        return constant(index, 0, shape, table.dtype)
    operands: list[Operand] = [index._as_operand()]
    is_plain = isinstance(table, np.ndarray)
    check_size(table.size * width * (1 if is_plain else 3), "This look-up")
    if not is_plain:
        operands.append(Encrypted(table._lwe_list, table._flat_indices()))
    plain = bits_of(table, width).tobytes() if is_plain else None
    generator, row = Lookup(len(table), index.dtype.kind == "i", plain), table.size // len(table)
    (lwe_list,), _ = current_evaluator("lookup")._compute(
        generator, operands, [row * width], "lookup"
    )
    return array_of(lwe_list, shape, table.dtype)
