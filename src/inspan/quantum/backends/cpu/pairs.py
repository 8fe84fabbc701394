"""Stages of one pair block.

The lanes' tiles may disagree on a stage's origin. Where they disagree only on which state of a pair
comes first, those lanes get the mirrored matrix. Otherwise each origin gets a round of its own, in
which the other lanes get the identity.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import Complex
from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import parity, splat, trailing_zeros
from inspan.quantum.backends.cpu.matrices import (
    Matrix,
    add_overlaps,
    dagger,
    matrix_at,
    multiplied,
    plus_crossings,
    plus_imaginary,
)
from inspan.quantum.backends.cpu.tile import Record, get, lanes_reading_one, put
from inspan.quantum.compiler.tables import PAIR, SKIP, WIRE_COUPLING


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
        position, active = next_origin(stage, masks, base, lanes, waiting)
        waiting &= ~active
        if position == SKIP:
            continue
        matrix = matrix_at(parameters, stage.parameters[0], mirrored, active)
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
        position, active = next_origin(stage, masks, base, lanes, waiting)
        waiting &= ~active
        if position == SKIP:
            continue
        matrix = dagger(matrix_at(parameters, stage.parameters[0], mirrored, active))
        upper = lower = splat(state, 0)
        crossings = upper, lower
        for step in range(1, (1 << stage.free_bits) + 1):
            x0, x1 = get(state, position), get(state, position ^ flip)
            l0, l1 = get(adjoint, position), get(adjoint, position ^ flip)
            upper, lower = plus_imaginary(upper, l0, x0), plus_imaginary(lower, l1, x1)
            crossings = plus_crossings(crossings, l0, l1, x0, x1)
            _apply_matrix(matrix, state, position, flip, x0, x1)
            _apply_matrix(matrix, adjoint, position, flip, l0, l1)
            position ^= free[trailing_zeros(step)]
        add_overlaps(overlaps, stage.overlaps[0], mirrored, active, upper, lower, crossings)


@routine
def are_idle(stages: np.ndarray, masks: np.ndarray, base: int, lanes: np.ndarray) -> bool:
    """Whether no lane's tile meets any stage's conditions, as is usual with many controls."""
    for stage in stages:
        if stage.kind != PAIR and stage.kind != WIRE_COUPLING:
            return False
        waiting = (1 << len(lanes)) - 1
        while waiting:
            position, active = next_origin(stage, masks, base, lanes, waiting)
            if position != SKIP:
                return False
            waiting &= ~active
    return True


@routine
def _apply_matrix(
    matrix: Matrix, buffer: np.ndarray, position: int, flip: int, x0: Complex, x1: Complex
) -> None:
    x0, x1 = multiplied(matrix, x0, x1)
    put(buffer, position, x0)
    put(buffer, position ^ flip, x1)


@routine
def next_origin(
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
