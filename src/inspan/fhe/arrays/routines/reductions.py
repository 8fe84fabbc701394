"""Sums, extremes and truth along axes, as trees whose levels are each one batch."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from inspan.fhe.arrays import storage
from inspan.fhe.arrays.bits_and_integers import EncryptedIntegers, compute
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.arrays.dispatch import implements
from inspan.fhe.arrays.joining import concatenate, stack
from inspan.fhe.arrays.numpy_methods import Axes
from inspan.fhe.arrays.routines.operands import Array, as_operand, constant, rows_of, with_axis
from inspan.fhe.arrays.tracing.jit import traced
from inspan.fhe.circuits.operands import Encrypted
from inspan.fhe.circuits.operations import Summation
from inspan.fhe.scheme.plaintext import common_type, width_of

# The addends of one circuit. More would need fewer rounds, but take longer to compile than they
# save.
_MAX_ADDENDS = 128
# A longer running sum is halved first, which doubles its adders but keeps its depth logarithmic.
_MAX_CHAIN = 16


@implements(np.sum)
@traced("sum")
def sum_(
    a: Array, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    dtype = _sum_type(a, dtype)
    rows, shape = rows_of(a, axis, keepdims)
    if not rows.size:
        return constant(a, 0, shape, dtype)
    signed, most = a.dtype.kind == "i", width_of(dtype)
    lwe_list, indices = rows._lwe_list, rows._bit_indices()[..., :most]
    while indices.shape[-2] > 1:
        *batch, count, width = indices.shape
        rounds = math.ceil(math.log(count, _MAX_ADDENDS))
        size = math.ceil(count ** (1 / rounds))  # groups of about one size in every round
        groups, result_width = -(-count // size), min(width + (size - 1).bit_length(), most)
        padding = [*[(0, 0)] * len(batch), (0, groups * size - count), (0, 0)]
        lwe_list = storage.padded(
            lwe_list, np.pad(indices, padding, constant_values=storage.PADDING)
        )
        addends = Encrypted(lwe_list, np.arange(len(lwe_list)).reshape(*batch, groups, -1))
        (lwe_list,), _ = current_evaluator("sum")._compute(
            Summation(width, signed, result_width), [addends], [result_width], "sum"
        )
        indices = np.arange(len(lwe_list)).reshape(*batch, groups, result_width)
    total = storage.resized(Encrypted(lwe_list, indices), most, signed)
    return EncryptedIntegers._of(total, shape, dtype)


@implements(np.cumsum)
@traced("cumsum")
def cumsum(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    a, axis = with_axis(a.astype(_sum_type(a, dtype)), axis)
    return np.moveaxis(_running(np.moveaxis(a, axis, -1)), -1, axis) if a.size else a


@implements(np.any)
@traced("any")
def any_(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _reduced("|", a.astype(bool), axis, keepdims, empty=False)


@implements(np.all)
@traced("all")
def all_(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _reduced("&", a.astype(bool), axis, keepdims, empty=True)


@implements(np.array_equal)
@traced("array_equal")
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Array:
    a, b = as_operand(a1), as_operand(a2)
    if a.shape != b.shape:
        return constant(b if isinstance(a, np.ndarray) else a, False, (), np.dtype(bool))
    return all_(compute("==", a, b)[0])


@implements(np.min, np.amin)
@traced("min")
def min_(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _reduced("&" if a.dtype == bool else "minimum", a, axis, keepdims)


@implements(np.max, np.amax)
@traced("max")
def max_(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _reduced("|" if a.dtype == bool else "maximum", a, axis, keepdims)


@implements(np.argmin)
@traced("argmin")
def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _winner("<", a, axis, keepdims)


@implements(np.argmax)
@traced("argmax")
def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _winner(">", a, axis, keepdims)


def _sum_type(a: Array, given: DTypeLike | None) -> np.dtype:
    dtype = common_type(np.zeros(0, a.dtype).sum().dtype if given is None else np.dtype(given))
    if dtype.kind == "b":
        raise TypeError("Expected an integer type for a sum, but got bool.")
    return dtype


def _running(a: Array) -> Array:
    """The running sums along the last axis."""
    count = a.shape[-1]
    if count <= _MAX_CHAIN:
        totals = [a[..., 0]]
        for place in range(1, count):
            totals.append(totals[-1] + a[..., place])
        return stack(totals, -1)
    odd, result = _running(a[..., : count - 1 : 2] + a[..., 1::2]), a.copy()
    result[..., 1::2] = odd
    result[..., 2::2] = odd[..., : (count - 1) // 2] + a[..., 2::2]
    return result


def _reduced(name: str, a: Array, axis: Axes, keepdims: bool, empty: bool | None = None) -> Array:
    rows, shape = rows_of(a, axis, keepdims)
    if not rows.shape[-1] and empty is not None:
        return constant(a, empty, shape, a.dtype)
    _require_elements(rows)
    while rows.shape[-1] > 1:
        rows = _paired(rows, lambda left, right: compute(name, left, right)[0])
    return rows.reshape(shape)


def _winner(comparison: str, a: Array, axis: int | None, keepdims: bool) -> Array:
    """A knockout tournament, in which the earlier wins a tie. A round adds a bit to the index."""
    rows, shape = rows_of(a, None if axis is None else operator.index(axis), keepdims)
    _require_elements(rows)
    places = constant(a, 0, rows.shape, np.min_scalar_type(rows.shape[-1]))
    bit = places.dtype.type(1)
    while (count := rows.shape[-1]) > 1:
        upset = compute(comparison, rows[..., 1::2], rows[..., : count - 1 : 2])[0]

        def choose(left: Array, right: Array, upset: Array = upset) -> Any:
            return compute("where", upset, right, left)[0]

        rows, places = _paired(rows, choose), _paired(places, choose)
        places[..., : count // 2] |= compute("where", upset, bit, 0)[0]
        bit = bit << 1
    return places.astype(np.intp).reshape(shape)


def _paired(rows: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Combines neighbours along the last axis. An odd one out stays last."""
    end = rows.shape[-1] & ~1
    return concatenate([combine(rows[..., :end:2], rows[..., 1::2]), rows[..., end:]], -1)


def _require_elements(rows: Array) -> None:
    if not rows.shape[-1]:
        raise ValueError("An axis with no elements has no smallest or largest one.")
