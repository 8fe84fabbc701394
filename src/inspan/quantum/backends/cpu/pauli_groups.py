"""Applying groups of Pauli terms to a tile.

A group's weights are periodic over the tile, and most periods are short. So as many groups as have
room in the table share one trip through the image.
"""

import numpy as np

from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import lanes_of, load
from inspan.quantum.backends.cpu.phases import period_of, signed_sums
from inspan.quantum.backends.cpu.tile import get, put

GROUPS_PER_TRIP = 16


@routine
def add_groups(
    groups: np.ndarray,
    masks: np.ndarray,
    coefficients: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    image: np.ndarray,
    table: np.ndarray,
    starts: np.ndarray,  # room for where a trip's weights begin in the table, and for their end
) -> None:
    first, width = 0, lanes_of(table)
    while first < len(groups):
        count = starts[0] = 0
        for group in groups[first : first + GROUPS_PER_TRIP]:
            terms = masks[group.first : group.end]
            starts[count + 1] = starts[count] + period_of(terms)
            if starts[count + 1] * width > len(table):
                break
            weights = table[starts[count] * width :]
            signed_sums(terms, coefficients[group.first :], base, lanes, weights)
            count += 1
        _add_weighted(groups[first : first + count], starts, table, state, image)
        first += count


@routine
def _add_weighted(
    groups: np.ndarray, starts: np.ndarray, table: np.ndarray, state: np.ndarray, image: np.ndarray
) -> None:
    """Takes two positions at a time, so that their sums do not wait for each other."""
    for p in range(0, len(table) // lanes_of(table), 2):
        (re0, im0), (re1, im1) = get(image, p), get(image, p + 1)
        for index in range(len(groups)):
            start, flip = starts[index], groups[index].flip
            wrap = starts[index + 1] - start - 1
            w0, w1 = load(table, start + (p & wrap)), load(table, start + (p + 1 & wrap))
            x0, x1 = get(state, p ^ flip), get(state, p + 1 ^ flip)
            if groups[index].imaginary:
                re0, im0 = re0 - w0 * x0[1], im0 + w0 * x0[0]
                re1, im1 = re1 - w1 * x1[1], im1 + w1 * x1[0]
            else:
                re0, im0 = re0 + w0 * x0[0], im0 + w0 * x0[1]
                re1, im1 = re1 + w1 * x1[0], im1 + w1 * x1[1]
        put(image, p, (re0, im0))
        put(image, p + 1, (re1, im1))
