"""Sums along axes, as a tree of circuits that each add up a few integers."""

import math
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.circuits.operands import Encrypted
from inspan.fhe.circuits.operations import Summation
from inspan.fhe.scheme.encryption import with_false
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import common_type, width_of

Axes: TypeAlias = int | tuple[int, ...] | None

# The addends of one circuit. More would need fewer rounds, but take longer to compile than they
# save.
_MAX_ADDENDS = 32


def summed(
    array: EncryptedArray, axis: Axes, dtype: DTypeLike | None, keepdims: bool
) -> tuple[LweList, tuple[int, ...], np.dtype]:
    """Returns the ciphertexts, the shape and the type of `numpy.sum`'s result."""
    dtype = common_type(np.zeros(0, array.dtype).sum().dtype if dtype is None else np.dtype(dtype))
    if dtype.kind == "b":
        raise TypeError("Expected an integer type for a sum, but got bool.")
    axes = normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)
    kept = [each for each in range(array.ndim) if each not in axes]
    sizes = [math.prod(array.shape[each] for each in some) for some in (kept, axes)]
    array._require_capacity(sizes[0], dtype)
    indices = array._indices.transpose(*kept, *axes).reshape(sizes)
    signed, width = array.dtype.kind == "i", width_of(dtype)
    addends = Encrypted(array._lwe_list, array._bit_indices(indices)[..., :width])
    total = _add_up(addends, signed, width)
    shape = [1 if each in axes else size for each, size in enumerate(array.shape)]
    shape = shape if keepdims else [shape[each] for each in kept]
    return total.resized(width, signed), tuple(shape), dtype


def _add_up(addends: Encrypted, signed: bool, max_width: int) -> Encrypted:
    """Reduces [element, addend, bit] to [element, bit], with only the bits that a sum can need."""
    lwe_list, indices = addends
    while indices.shape[1] != 1:
        elements, count, width = indices.shape
        lwe_list, false = with_false(lwe_list)
        if not count:
            return Encrypted(lwe_list, np.full((elements, 1), false))
        rounds = math.ceil(math.log(count, _MAX_ADDENDS))
        size = max(math.ceil(count ** (1 / rounds)), 2)
        groups, result_width = -(-count // size), min(width + (size - 1).bit_length(), max_width)
        padding = (0, 0), (0, groups * size - count), (0, 0)
        padded = np.pad(indices, padding, constant_values=false)
        operand = Encrypted(lwe_list, padded.reshape(elements, groups, size * width))
        summation, evaluator = Summation(width, signed, result_width), current_evaluator("sum")
        (lwe_list,), _ = evaluator._compute(summation, [operand], [result_width], "sum")
        indices = np.arange(len(lwe_list)).reshape(elements, groups, result_width)
    return Encrypted(lwe_list, indices[:, 0])
