"""Moving tiles between a state and a buffer in the cache.

Each SIMD lane works on a tile of its own, so no gate ever mixes lanes. Neighbouring tiles differ in
the lowest bits that their basis leaves out, so together the lanes read whole cache lines. Position
p of a buffer is two vectors: the real parts at 2p, and the imaginary parts at 2p + 1.
"""

from typing import Any

import numpy as np

from inspan.core.cpu.complex_vectors import Complex
from inspan.core.cpu.gathers import gather_complex, gather_lines, scatter_complex, scatter_lines
from inspan.core.cpu.jit import inlined, routine
from inspan.core.cpu.simd import (
    Vector,
    has_wide_registers,
    lanes_of,
    load,
    parity,
    prefetch,
    select,
    splat,
    store,
)

Record = Any  # a row of one of the tables; compiled code reads its fields as attributes

_PREFETCH_DISTANCE = 64  # positions
_LANES_PER_PREFETCH = 4
_MOVES_LINES = has_wide_registers()


@routine
def get(buffer: np.ndarray, position: int) -> Complex:
    return load(buffer, 2 * position), load(buffer, 2 * position + 1)


@routine
def put(buffer: np.ndarray, position: int, value: Complex) -> None:
    store(buffer, 2 * position, value[0])
    store(buffer, 2 * position + 1, value[1])


@routine
def tile_base(pivots: int, number: int) -> int:
    """The bits of `number`, spread over the places that are not pivots."""
    while pivots:
        below = (pivots & -pivots) - 1
        number = (number & ~below) << 1 | number & below
        pivots &= pivots - 1
    return number


@routine
def map_tile(tile: Record, positions: np.ndarray, lanes: np.ndarray) -> None:
    """Fills in how far each position, and each lane, is from the first base."""
    positions[0] = 0
    bit = 0
    while 1 << bit < len(positions):
        for position in range(1 << bit):
            positions[(1 << bit) + position] = positions[position] ^ tile.basis[bit]
        bit += 1
    for lane in range(len(lanes)):
        lanes[lane] = tile_base(tile.pivots, lane)


@routine
def lanes_reading_one(mask: int, base: int, lanes: np.ndarray) -> int:
    found = 0
    for lane in range(len(lanes)):
        found |= parity(mask & (base ^ lanes[lane])) << lane
    return found


@routine
def negate_lanes(lanes: int, vector: Vector) -> Vector:
    return select(lanes, splat(vector, 0) - vector, vector)


@routine
def load_tile(
    state: np.ndarray, base: int, positions: np.ndarray, lanes: np.ndarray, buffer: np.ndarray
) -> None:
    other = _other_line(state, lanes)
    for position in range(len(positions)):
        index = _fetching_ahead(state, base, positions, lanes, other, position)
        put(buffer, position, _read(state, index, lanes, other))


@routine
def store_tile(
    state: np.ndarray,
    base: int,
    positions: np.ndarray,
    lanes: np.ndarray,
    buffer: np.ndarray,
    adds: bool,
) -> None:
    """It prefetches too, since lines that are a power of two apart have evicted each other."""
    other = _other_line(state, lanes)
    for position in range(len(positions)):
        index = _fetching_ahead(state, base, positions, lanes, other, position)
        value = get(buffer, position)
        if adds:
            old = _read(state, index, lanes, other)
            value = old[0] + value[0], old[1] + value[1]
        if _MOVES_LINES and other:
            scatter_lines(state, index, other, value)
        else:
            scatter_complex(state, index, lanes, value)


@routine
def _other_line(state: np.ndarray, lanes: np.ndarray) -> int:
    """If the lanes of a position fill two cache lines, the offset of the second. Otherwise 0."""
    half = lanes_of(state) // 2
    return int(lanes[half]) if lanes[half - 1] == half - 1 else 0


@inlined
def _read(state: np.ndarray, index: int, lanes: np.ndarray, other: int) -> Complex:
    if _MOVES_LINES and other:
        real, imaginary = gather_lines(state, index, other)
    else:
        real, imaginary = gather_complex(state, index, lanes)
    return real, imaginary


@inlined
def _fetching_ahead(
    state: np.ndarray,
    base: int,
    positions: np.ndarray,
    lanes: np.ndarray,
    other: int,
    position: int,
) -> int:
    """The index of a position. A later one is prefetched, since hardware cannot foresee it.

    Neighbouring lanes share a cache line, or else neighbouring positions do, so lanes take turns.
    """
    ahead = base ^ positions[(position + _PREFETCH_DISTANCE) & (len(positions) - 1)]
    if _MOVES_LINES and other:
        prefetch(state, 2 * ahead)
        prefetch(state, 2 * (ahead ^ other))
    else:
        for lane in range(0, lanes_of(state), _LANES_PER_PREFETCH):
            prefetch(state, 2 * (ahead ^ lanes[lane + position % _LANES_PER_PREFETCH]))
    return base ^ int(positions[position])
