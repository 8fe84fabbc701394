"""Preparing the operands of NumPy's functions."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits_and_integers import array_of
from inspan.fhe.arrays.numpy_methods import Axes
from inspan.fhe.arrays.storage import SignalList
from inspan.fhe.scheme.plaintext import as_integers_or_booleans, common_type, constant_bits

# An encrypted or a plain array. Which it is, and of bits or integers, is known only at run time.
Array: TypeAlias = Any


def as_operand(value: object) -> Array:
    if isinstance(value, EncryptedArray):
        return value
    array = as_integers_or_booleans(value)  # type: ignore[arg-type]
    return array.astype(common_type(array.dtype), copy=False)


def constant(like: EncryptedArray, value: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """In a trace, returns an array that is full of one value."""
    like._require_capacity(math.prod(shape), dtype)
    signals = np.tile(constant_bits(value, dtype).astype(np.int64), math.prod(shape))
    return array_of(SignalList(like._lwe_list.identity, signals), shape, dtype)


def with_axis(array: Array, axis: int | None) -> tuple[Array, int]:
    """Flattens an array that is given no axis or has none, and counts the axis from the front."""
    if axis is None or not array.ndim:
        array = array.reshape(-1)
    return array, 0 if axis is None else normalize_axis_index(axis, array.ndim)


class Rows(NamedTuple):
    """An array with the axes to reduce last, as one. The others lead, and so stay a batch."""

    array: Array
    shape: tuple[int, ...]  # of the result


def rows_of(array: Array, axis: Axes, keepdims: bool) -> Rows:
    chosen: Iterable[int] | int = range(array.ndim) if axis is None else axis
    if not array.ndim and axis in (0, -1):  # NumPy allows these of a scalar
        chosen = ()
    axes = normalize_axis_tuple(chosen, array.ndim)
    kept = [each for each in range(array.ndim) if each not in axes]
    sizes = tuple(array.shape[each] for each in kept)
    rows = array.transpose([*kept, *axes]).reshape(*sizes, math.prod(array.shape[a] for a in axes))
    ones = tuple(1 if each in axes else size for each, size in enumerate(array.shape))
    return Rows(rows, ones if keepdims else sizes)
