"""Stages of two commuting pair blocks, on four amplitudes in registers.

One block at a time would be bound by the level-2 cache. Two are bound by arithmetic, which halves
if both rotate about X or both about Y. Such a rotation is real: it turns one vector of the buffer
toward another. About Y those are like parts of a pair's amplitudes, and about X unlike parts.
"""

import numpy as np

from inspan.core.cpu.jit import inlined, routine
from inspan.core.cpu.simd import Vector, lanes_of, load, splat, store, total, trailing_zeros
from inspan.quantum.backends.cpu.matrices import (
    Matrix,
    add_overlaps,
    dagger,
    matrix_at,
    multiplied,
    plus_crossings,
    plus_imaginary,
)
from inspan.quantum.backends.cpu.tile import Record, get, lanes_reading_one, negate_lanes, put
from inspan.quantum.compiler.rotations import AXIS_X
from inspan.quantum.compiler.tables import ANY_AXIS, UNMEASURED

AXES_PER_STAGE = 2

# A cosine, the sine for a pair whose first vector is a real part, and that for an imaginary part.
Turn = tuple[Vector, Vector, Vector]
Four = tuple[Vector, Vector, Vector, Vector]


@routine
def apply_axes(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
) -> None:
    mirrored_u = lanes_reading_one(masks[stage.first].mask, base, lanes)
    mirrored_v = lanes_reading_one(masks[stage.first + 1].mask, base, lanes)
    u, v, free, p = stage.flips[0], stage.flips[1], stage.free, 0
    at_u, at_v = stage.parameters[0], stage.parameters[1]
    steps = range(1, (1 << stage.free_bits) + 1)
    if stage.axis == ANY_AXIS:
        every = (1 << lanes_of(state)) - 1
        along_u = matrix_at(parameters, at_u, mirrored_u, every)
        along_v = matrix_at(parameters, at_v, mirrored_v, every)
        for step in steps:
            _multiply(along_u, along_v, state, p, u, v)
            p ^= free[trailing_zeros(step)]  # a Gray code
        return
    is_x = int(stage.axis == AXIS_X)
    turn_u = turn_at(parameters, at_u, is_x, mirrored_u)
    turn_v = turn_at(parameters, at_v, is_x, mirrored_v)
    for step in steps:
        _rotate(turn_u, turn_v, state, 2 * p, 2 * u + is_x, 2 * v + is_x)
        p ^= free[trailing_zeros(step)]


@routine
def undo_axes(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    adjoint: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    """The blocks commute, so both take their overlaps from the same amplitudes."""
    mirrored_u = lanes_reading_one(masks[stage.first].mask, base, lanes)
    mirrored_v = lanes_reading_one(masks[stage.first + 1].mask, base, lanes)
    u, v, free, p = stage.flips[0], stage.flips[1], stage.free, 0
    at_u, at_v = stage.parameters[0], stage.parameters[1]
    steps, every = range(1, (1 << stage.free_bits) + 1), (1 << lanes_of(state)) - 1
    d0 = d1 = d2 = d3 = splat(state, 0)
    if stage.axis == ANY_AXIS:
        along_u = dagger(matrix_at(parameters, at_u, mirrored_u, every))
        along_v = dagger(matrix_at(parameters, at_v, mirrored_v, every))
        of_u = of_v = d0, d0
        for step in steps:
            x0, x1 = get(state, p), get(state, p ^ u)
            l0, l1 = get(adjoint, p), get(adjoint, p ^ u)
            x2, x3 = get(state, p ^ v), get(state, p ^ u ^ v)
            l2, l3 = get(adjoint, p ^ v), get(adjoint, p ^ u ^ v)
            d0, d1 = plus_imaginary(d0, l0, x0), plus_imaginary(d1, l1, x1)
            d2, d3 = plus_imaginary(d2, l2, x2), plus_imaginary(d3, l3, x3)
            of_u = plus_crossings(plus_crossings(of_u, l0, l1, x0, x1), l2, l3, x2, x3)
            of_v = plus_crossings(plus_crossings(of_v, l0, l2, x0, x2), l1, l3, x1, x3)
            _multiply(along_u, along_v, state, p, u, v)
            _multiply(along_u, along_v, adjoint, p, u, v)
            p ^= free[trailing_zeros(step)]
        add_overlaps(overlaps, stage.overlaps[0], mirrored_u, every, d0 + d2, d1 + d3, of_u)
        add_overlaps(overlaps, stage.overlaps[1], mirrored_v, every, d0 + d1, d2 + d3, of_v)
        return
    is_x = int(stage.axis == AXIS_X)
    turn_u = inverse(turn_at(parameters, at_u, is_x, mirrored_u))
    turn_v = inverse(turn_at(parameters, at_v, is_x, mirrored_v))
    u, v = 2 * u + is_x, 2 * v + is_x
    for step in steps:
        d0, d1, d2, d3 = plus_turn_overlaps((d0, d1, d2, d3), state, adjoint, 2 * p, u, v)
        _rotate(turn_u, turn_v, state, 2 * p, u, v)
        _rotate(turn_u, turn_v, adjoint, 2 * p, u, v)
        p ^= free[trailing_zeros(step)]
    add_turn_overlap(overlaps, stage.overlaps[0], is_x, mirrored_u, d0, d1)
    add_turn_overlap(overlaps, stage.overlaps[1], is_x, mirrored_v, d2, d3)


@inlined
def plus_turn_overlaps(
    sums: Four, state: np.ndarray, adjoint: np.ndarray, first: int, u: int, v: int
) -> Four:
    d0, d1, d2, d3 = sums
    for at in range(first, first + 2):
        a0, a1 = load(state, at), load(state, at ^ u)
        b0, b1 = load(adjoint, at), load(adjoint, at ^ u)
        a2, a3 = load(state, at ^ v), load(state, at ^ u ^ v)
        b2, b3 = load(adjoint, at ^ v), load(adjoint, at ^ u ^ v)
        # The sums change places, since the real and the imaginary part have each other's sine.
        d1, d0 = d0 + b0 * a1 - b1 * a0, d1 + b2 * a3 - b3 * a2
        d3, d2 = d2 + b0 * a2 - b2 * a0, d3 + b1 * a3 - b3 * a1
    return d0, d1, d2, d3


@inlined
def _multiply(along_u: Matrix, along_v: Matrix, buffer: np.ndarray, p: int, u: int, v: int) -> None:
    x0, x1 = multiplied(along_u, get(buffer, p), get(buffer, p ^ u))
    x2, x3 = multiplied(along_u, get(buffer, p ^ v), get(buffer, p ^ u ^ v))
    x0, x2 = multiplied(along_v, x0, x2)
    put(buffer, p, x0)
    put(buffer, p ^ v, x2)
    x1, x3 = multiplied(along_v, x1, x3)
    put(buffer, p ^ u, x1)
    put(buffer, p ^ u ^ v, x3)


@inlined
def _rotate(turn_u: Turn, turn_v: Turn, buffer: np.ndarray, first: int, u: int, v: int) -> None:
    """Here `first`, `u` and `v` count vectors, not positions."""
    (cos_u, sin_u, other_u), (cos_v, sin_v, other_v) = turn_u, turn_v
    for at in range(first, first + 2):
        a0, a1 = load(buffer, at), load(buffer, at ^ u)
        a2, a3 = load(buffer, at ^ v), load(buffer, at ^ u ^ v)
        turns = (cos_u, sin_u, other_u), (cos_v, sin_v, other_v)
        store_turned(turns, buffer, at, u, v, (a0, a1, a2, a3))
        sin_u, other_u, sin_v, other_v = other_u, sin_u, other_v, sin_v


@routine
def store_turned(
    turns: tuple[Turn, Turn], buffer: np.ndarray, at: int, u: int, v: int, vectors: Four
) -> None:
    ((cos_u, sin_u, other_u), (cos_v, sin_v, other_v)), (a0, a1, a2, a3) = turns, vectors
    a0, a1 = cos_u * a0 - sin_u * a1, cos_u * a1 + sin_u * a0
    a2, a3 = cos_u * a2 - other_u * a3, cos_u * a3 + other_u * a2
    store(buffer, at, cos_v * a0 - sin_v * a2)
    store(buffer, at ^ v, cos_v * a2 + sin_v * a0)
    store(buffer, at ^ u, cos_v * a1 - other_v * a3)
    store(buffer, at ^ u ^ v, cos_v * a3 + other_v * a1)


@routine
def turn_at(parameters: np.ndarray, at: int, is_x: int, mirrored: int) -> Turn:
    cosine, sine = splat(parameters, parameters[at]), splat(parameters, parameters[at + 4 + is_x])
    if is_x:
        return cosine, sine, splat(sine, 0) - sine
    sine = negate_lanes(mirrored, sine)
    return cosine, sine, sine


@routine
def inverse(turn: Turn) -> Turn:
    zero = splat(turn[0], 0)
    return turn[0], zero - turn[1], zero - turn[2]


@routine
def add_turn_overlap(
    overlaps: np.ndarray, at: int, is_x: int, mirrored: int, of_real: Vector, of_imaginary: Vector
) -> None:
    """The derivative of a rotation about one axis needs only the overlap along that axis."""
    if at != UNMEASURED and is_x:
        overlaps[at + 2] += total(of_real - of_imaginary)
    elif at != UNMEASURED:
        overlaps[at + 3] -= total(negate_lanes(mirrored, of_real + of_imaginary))
