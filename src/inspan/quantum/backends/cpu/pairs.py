"""Stages of one pair block.

The lanes' tiles may disagree on a stage's origin. Where they disagree only on which state of a pair
comes first, those lanes get the mirrored matrix. Otherwise each origin gets a round of its own, in
which the other lanes get the identity.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import Complex, plus_times, times
from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import Vector, parity, select, splat, total, trailing_zeros
from inspan.quantum.backends.cpu.tile import (
    Record,
    get,
    lanes_reading_one,
    negate_lanes,
    put,
)
from inspan.quantum.compiler.tables import PAIR, SKIP, UNMEASURED

Matrix = tuple[Complex, Complex, Complex, Complex]  # by rows


@routine
def apply_pairs(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
) -> None:
    mirrored = lanes_reading_one(masks[stage.first].mask, base, lanes)
    flip, free = stage.flips[0], stage.free
    waiting = (1 << len(lanes)) - 1
    while waiting:
        position, active = _next_origin(stage, masks, base, lanes, waiting)
        waiting &= ~active
        if position == SKIP:
            continue
        matrix = _matrix(parameters, stage.parameters[0], mirrored, active)
        for step in range(1, (1 << stage.free_bits) + 1):
            _apply_matrix(
                matrix, state, position, flip, get(state, position), get(state, position ^ flip)
            )
            position ^= free[trailing_zeros(step)]  # a Gray code


@routine
def undo_pairs(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    adjoint: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    mirrored = lanes_reading_one(masks[stage.first].mask, base, lanes)
    flip, free = stage.flips[0], stage.free
    waiting = (1 << len(lanes)) - 1
    while waiting:
        position, active = _next_origin(stage, masks, base, lanes, waiting)
        waiting &= ~active
        if position == SKIP:
            continue
        matrix = _dagger(_matrix(parameters, stage.parameters[0], mirrored, active))
        zero = upper = lower = across = twist = splat(state, 0)
        for step in range(1, (1 << stage.free_bits) + 1):
            x0, x1 = get(state, position), get(state, position ^ flip)
            l0, l1 = get(adjoint, position), get(adjoint, position ^ flip)
            upper = upper + _imaginary_overlap(l0, x0)
            lower = lower + _imaginary_overlap(l1, x1)
            across = across + (_imaginary_overlap(l0, x1) + l1[0] * x0[1] - l1[1] * x0[0])
            twist = twist + (l1[0] * x0[0] + l1[1] * x0[1] - l0[0] * x1[0] - l0[1] * x1[1])
            _apply_matrix(matrix, state, position, flip, x0, x1)
            _apply_matrix(matrix, adjoint, position, flip, l0, l1)
            position ^= free[trailing_zeros(step)]
        at = stage.overlaps[0]
        if at != UNMEASURED:
            overlaps[at] += total(select(active, select(mirrored, lower, upper), zero))
            overlaps[at + 1] += total(select(active, select(mirrored, upper, lower), zero))
            overlaps[at + 2] += total(select(active, across, zero))
            overlaps[at + 3] += total(select(active, negate_lanes(mirrored, twist), zero))


@routine
def are_idle(stages: np.ndarray, masks: np.ndarray, base: int, lanes: np.ndarray) -> bool:
    """Whether no lane's tile meets any stage's conditions, as is usual with many controls."""
    for stage in stages:
        if stage.kind != PAIR:
            return False
        waiting = (1 << len(lanes)) - 1
        while waiting:
            position, active = _next_origin(stage, masks, base, lanes, waiting)
            if position != SKIP:
                return False
            waiting &= ~active
    return True


@routine
def _imaginary_overlap(adjoint: Complex, state: Complex) -> Vector:
    return adjoint[0] * state[1] - adjoint[1] * state[0]


@routine
def _apply_matrix(
    matrix: Matrix, buffer: np.ndarray, position: int, flip: int, x0: Complex, x1: Complex
) -> None:
    put(buffer, position, plus_times(times(matrix[0], x0), matrix[1], x1))
    put(buffer, position ^ flip, plus_times(times(matrix[2], x0), matrix[3], x1))


@routine
def _next_origin(
    stage: Record, masks: np.ndarray, base: int, lanes: np.ndarray, waiting: int
) -> tuple[int, int]:
    """The origin of the first waiting lane, or SKIP; and the waiting lanes that share it."""
    leader = base ^ lanes[trailing_zeros(waiting)]
    origin = 0
    for shift in masks[stage.first + 1 : stage.end]:
        ones = lanes_reading_one(shift.mask, base, lanes)
        if not parity(shift.mask & leader):
            waiting &= ~ones
        elif shift.local == SKIP:
            return SKIP, waiting & ones
        else:
            waiting &= ones
            origin ^= shift.local
    return origin, waiting


@routine
def _matrix(parameters: np.ndarray, at: int, mirrored: int, active: int) -> Matrix:
    return (
        _entry(parameters, at, at + 6, mirrored, active, 1.0),
        _entry(parameters, at + 2, at + 4, mirrored, active, 0.0),
        _entry(parameters, at + 4, at + 2, mirrored, active, 0.0),
        _entry(parameters, at + 6, at, mirrored, active, 1.0),
    )


@routine
def _entry(
    parameters: np.ndarray, at: int, mirror: int, mirrored: int, active: int, idle: float
) -> Complex:
    p = parameters
    real = select(mirrored, splat(p, p[mirror]), splat(p, p[at]))
    imaginary = select(mirrored, splat(p, p[mirror + 1]), splat(p, p[at + 1]))
    return select(active, real, splat(p, idle)), select(active, imaginary, splat(p, 0))


@routine
def _dagger(m: Matrix) -> Matrix:
    zero = splat(m[0][0], 0)
    return (
        (m[0][0], zero - m[0][1]),
        (m[2][0], zero - m[2][1]),
        (m[1][0], zero - m[1][1]),
        (m[3][0], zero - m[3][1]),
    )
