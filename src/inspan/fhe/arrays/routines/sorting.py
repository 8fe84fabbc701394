"""Sorting by a network, since the server cannot see how a comparison came out."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from inspan.fhe.arrays.bits_and_integers import compute
from inspan.fhe.arrays.dispatch import implements
from inspan.fhe.arrays.routines.operands import Array
from inspan.fhe.arrays.tracing.jit import traced


@implements(np.sort)
@traced("sort")
def sort(
    a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Array:
    """Equal integers cannot be told apart, so `kind` and `stable` change nothing."""
    a, axis = (a.reshape(-1), -1) if axis is None else (a, axis)
    rows: Array = np.moveaxis(a, normalize_axis_index(axis, a.ndim), -1).copy()
    for lower, upper in _merge_exchange(rows.shape[-1]):
        x, y = rows[..., lower], rows[..., upper]
        ordered = (x & y, x | y) if a.dtype == bool else compute("sort", x, y)
        rows[..., lower], rows[..., upper] = ordered
    return np.moveaxis(rows, -1, axis)


def _merge_exchange(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the disjoint pairs of each pass of Batcher's network, for any number of elements."""
    powers = [1 << place for place in reversed(range(max(count - 1, 0).bit_length()))]
    for run in powers:
        for distance, half in [(run, 0), *((span - run, run) for span in powers if span > run)]:
            lower = np.flatnonzero(np.arange(count - distance) & run == half)
            yield lower, lower + distance
