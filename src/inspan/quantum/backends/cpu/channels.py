"""Stages of channels, by the tables of mixed/sweep.py.

A corner's entries stay in the level-1 cache while each block goes through them. The lanes' tiles
may disagree on what a mask reads, so each lane gets its own matrix.
"""

import numpy as np

from inspan.core.cpu.jit import inlined, routine
from inspan.core.cpu.simd import Vector, load, parity, select, splat, store, trailing_zeros
from inspan.quantum.backends.cpu.tile import Record, lanes_reading_one

# The lines of a corner may all share one set of the cache, which holds few more than eight.
CHANNELS_PER_STAGE = 3


@routine
def apply_channels(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    ones: np.ndarray,  # scratch: for each mask, the lanes that read 1 at the first corner
    state: np.ndarray,
) -> None:
    for at in range(stage.masks[0], stage.masks[stage.blocks]):
        ones[at] = lanes_reading_one(masks[at].mask, base, lanes)
    position, pairs = 0, 1 << stage.blocks - 1
    for step in range(1 << stage.free_bits):
        corner = step ^ step >> 1  # a Gray code
        for block in range(stage.blocks):
            a, b, c, d = _matrix(stage, block, masks, ones, corner, parameters)
            first, flip = 2 * position, 2 * stage.flips[block]
            for pair in range(1, pairs + 1):
                for at in (first, first + 1):
                    x0, x1 = load(state, at), load(state, at ^ flip)
                    store(state, at, a * x0 + b * x1)
                    store(state, at ^ flip, c * x0 + d * x1)
                other = trailing_zeros(pair)
                first ^= 2 * stage.flips[other + (other >= block)]
        position ^= stage.free[trailing_zeros(step + 1)]


@inlined
def _matrix(
    stage: Record, block: int, masks: np.ndarray, ones: np.ndarray, corner: int, numbers: np.ndarray
) -> tuple[Vector, Vector, Vector, Vector]:
    first, at = stage.masks[block], stage.parameters[block]
    mirrored, odd = _reading(masks, ones, first, corner), _reading(masks, ones, first + 1, corner)
    a, b = _entry(numbers, at, odd), _entry(numbers, at + 1, odd)
    c, d = _entry(numbers, at + 2, odd), _entry(numbers, at + 3, odd)
    a, d = select(mirrored, d, a), select(mirrored, a, d)
    b, c = select(mirrored, c, b), select(mirrored, b, c)
    for condition in range(first + 2, stage.masks[block + 1]):
        idle, one, zero = _reading(masks, ones, condition, corner), splat(a, 1), splat(a, 0)
        a, d = select(idle, one, a), select(idle, one, d)
        b, c = select(idle, zero, b), select(idle, zero, c)
    return a, b, c, d


@inlined
def _reading(masks: np.ndarray, ones: np.ndarray, at: int, corner: int) -> int:
    """The lanes in which a mask reads 1."""
    return int(ones[at] ^ -parity(masks[at].local & corner))


@inlined
def _entry(numbers: np.ndarray, at: int, odd: int) -> Vector:
    return select(odd, splat(numbers, numbers[at + 4]), splat(numbers, numbers[at]))
