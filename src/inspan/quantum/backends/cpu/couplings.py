"""Stages of forward mode's tiny blocks (see compiler/couplings.py).

A coupling adds T ψ to the tangent, for an anti-Hermitian T. Undoing it subtracts that again, and
subtracts T times the half of λ in which the ancilla is 1 from the other half.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import Complex, plus_times
from inspan.core.cpu.jit import inlined, routine
from inspan.core.cpu.simd import Vector, load, select, splat, store, trailing_zeros
from inspan.quantum.backends.cpu.axes import (
    Turn,
    add_turn_overlap,
    inverse,
    plus_turn_overlaps,
    store_turned,
    turn_at,
)
from inspan.quantum.backends.cpu.matrices import (
    add_overlaps,
    dagger,
    matrix_at,
    multiplied,
    plus_crossings,
    plus_imaginary,
)
from inspan.quantum.backends.cpu.pairs import next_origin
from inspan.quantum.backends.cpu.phases import period_of, walsh_hadamard
from inspan.quantum.backends.cpu.tile import Record, get, lanes_reading_one, negate_lanes, put
from inspan.quantum.compiler.rotations import AXIS_X
from inspan.quantum.compiler.tables import ABSENT, SKIP

# The imaginary parts of T's diagonal, and its lower left entry.
Generator = tuple[Vector, Vector, Complex]

_IN_PLANE, _ALONG_Z, _BEFORE = range(3)  # the stage's blocks
_LOWER_LEFT = 4  # among a matrix's parameters


@routine
def apply_wire_coupling(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
) -> None:
    """Lanes that disagree on the origin take turns, as in pairs.py."""
    mirrored = lanes_reading_one(masks[stage.first].mask, base, lanes)
    u, a, free, at = stage.flips[0], stage.flips[1], stage.free, stage.parameters[_BEFORE]
    waiting = (1 << len(lanes)) - 1
    while waiting:
        p, active = next_origin(stage, masks, base, lanes, waiting)
        waiting &= ~active
        if p == SKIP:
            continue
        matrix = matrix_at(parameters, max(at, 0), mirrored, active)
        generator = _generator_of(stage, parameters, mirrored, active, 1.0)
        for step in range(1, (1 << stage.free_bits) + 1):
            x0, x1 = get(state, p), get(state, p ^ u)
            t0, t1 = get(state, p ^ a), get(state, p ^ a ^ u)
            if at != ABSENT:
                x0, x1 = multiplied(matrix, x0, x1)
                t0, t1 = multiplied(matrix, t0, t1)
                put(state, p, x0)
                put(state, p ^ u, x1)
            t0, t1 = _coupled(t0, t1, generator, x0, x1)
            put(state, p ^ a, t0)
            put(state, p ^ a ^ u, t1)
            p ^= free[trailing_zeros(step)]  # a Gray code


@routine
def undo_wire_coupling(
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
    u, a, free, at = stage.flips[0], stage.flips[1], stage.free, stage.parameters[_BEFORE]
    waiting = (1 << len(lanes)) - 1
    while waiting:
        p, active = next_origin(stage, masks, base, lanes, waiting)
        waiting &= ~active
        if p == SKIP:
            continue
        matrix = dagger(matrix_at(parameters, max(at, 0), mirrored, active))
        generator = _generator_of(stage, parameters, mirrored, active, -1.0)
        zero = upper = lower = z_upper = z_lower = splat(state, 0)
        crossings = in_plane = zero, zero
        for step in range(1, (1 << stage.free_bits) + 1):
            x0, x1 = get(state, p), get(state, p ^ u)
            m0, m1 = get(adjoint, p ^ a), get(adjoint, p ^ a ^ u)
            z_upper, z_lower = plus_imaginary(z_upper, m0, x0), plus_imaginary(z_lower, m1, x1)
            in_plane = plus_crossings(in_plane, m0, m1, x0, x1)
            l0, l1 = _coupled(get(adjoint, p), get(adjoint, p ^ u), generator, m0, m1)
            t0, t1 = _coupled(get(state, p ^ a), get(state, p ^ a ^ u), generator, x0, x1)
            if at != ABSENT:
                upper = plus_imaginary(plus_imaginary(upper, l0, x0), m0, t0)
                lower = plus_imaginary(plus_imaginary(lower, l1, x1), m1, t1)
                crossings = plus_crossings(crossings, l0, l1, x0, x1)
                crossings = plus_crossings(crossings, m0, m1, t0, t1)
                x0, x1 = multiplied(matrix, x0, x1)
                put(state, p, x0)
                put(state, p ^ u, x1)
                m0, m1 = multiplied(matrix, m0, m1)
                put(adjoint, p ^ a, m0)
                put(adjoint, p ^ a ^ u, m1)
                t0, t1 = multiplied(matrix, t0, t1)
                l0, l1 = multiplied(matrix, l0, l1)
            put(state, p ^ a, t0)
            put(state, p ^ a ^ u, t1)
            put(adjoint, p, l0)
            put(adjoint, p ^ u, l1)
            p ^= free[trailing_zeros(step)]
        along_z = select(mirrored, z_upper, z_lower), zero
        add_overlaps(overlaps, stage.overlaps[_IN_PLANE], mirrored, active, zero, zero, in_plane)
        add_overlaps(overlaps, stage.overlaps[_ALONG_Z], mirrored, active, zero, zero, along_z)
        add_overlaps(overlaps, stage.overlaps[_BEFORE], mirrored, active, upper, lower, crossings)


@routine
def couple_axes(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    adjoint: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    """Undoes the stage, unless `adjoint` is empty. All four blocks commute."""
    mirrored_u = lanes_reading_one(masks[stage.first].mask, base, lanes)
    mirrored_v = lanes_reading_one(masks[stage.first + 1].mask, base, lanes)
    is_x, free, p = int(stage.axis == AXIS_X), stage.free, 0
    u, v, a = 2 * stage.flips[0] + is_x, 2 * stage.flips[1] + is_x, 2 * stage.flips[2]
    turn_u = turn_at(parameters, stage.parameters[0], is_x, mirrored_u)
    turn_v = turn_at(parameters, stage.parameters[1], is_x, mirrored_v)
    tiny_u = turn_at(parameters, stage.parameters[2], is_x, mirrored_u)
    tiny_v = turn_at(parameters, stage.parameters[3], is_x, mirrored_v)
    if len(adjoint):
        turn_u, turn_v, tiny_u, tiny_v = (
            inverse(turn_u),
            inverse(turn_v),
            inverse(tiny_u),
            inverse(tiny_v),
        )
    zero = splat(state, 0)
    sums = zero, zero, zero, zero
    for step in range(1, (1 << stage.free_bits) + 1):
        if len(adjoint):
            for first in (2 * p, 2 * p ^ a):
                sums = plus_turn_overlaps(sums, state, adjoint, first, u, v)
            _turn_both(turn_u, turn_v, tiny_u, tiny_v, adjoint, 2 * p ^ a, u, v, a)
        _turn_both(turn_u, turn_v, tiny_u, tiny_v, state, 2 * p, u, v, a)
        p ^= free[trailing_zeros(step)]
    if len(adjoint):
        add_turn_overlap(overlaps, stage.overlaps[0], is_x, mirrored_u, sums[0], sums[1])
        add_turn_overlap(overlaps, stage.overlaps[1], is_x, mirrored_v, sums[2], sums[3])


@routine
def couple_diagonals(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    table: np.ndarray,
    adjoint: np.ndarray,
) -> None:
    """Undoes the stage, unless `adjoint` is empty. A condition c is (1 + (-1)^c) / 2."""
    count, a = (stage.end - stage.first) // 2, stage.flips[0]
    terms, places = masks[stage.first :][:count], masks[stage.first + count :]
    period, half = period_of(terms), -0.5 if len(adjoint) else 0.5
    for position in range(period):
        store(table, position, splat(table, 0))
    for index, term in enumerate(terms):
        sine = splat(table, half * parameters[places[index].local + _LOWER_LEFT + 1])
        signed = negate_lanes(lanes_reading_one(term.mask, base, lanes), sine)
        store(table, 0, load(table, 0) + sine)
        store(table, term.local, load(table, term.local) + signed)
    walsh_hadamard(table, period)
    for p in range(len(table) // len(lanes)):
        if not p & a:
            sine = load(table, p & (period - 1))
            put(state, p ^ a, _plus_i_times(get(state, p ^ a), sine, get(state, p)))
            if len(adjoint):
                put(adjoint, p, _plus_i_times(get(adjoint, p), sine, get(adjoint, p ^ a)))


@routine
def _generator_of(
    stage: Record, parameters: np.ndarray, mirrored: int, active: int, sign: float
) -> Generator:
    zero = splat(parameters, 0)
    scale = select(active, splat(zero, sign), zero)
    at, at_z = stage.parameters[_IN_PLANE] + _LOWER_LEFT, stage.parameters[_ALONG_Z]
    real, imaginary = scale * splat(zero, parameters[at]), scale * splat(zero, parameters[at + 1])
    z = zero if at_z == ABSENT else scale * splat(zero, parameters[at_z + _LOWER_LEFT + 1])
    upper, lower = select(mirrored, z, zero), select(mirrored, zero, z)
    return upper, lower, (negate_lanes(mirrored, real), imaginary)


@inlined
def _turn_both(
    turn_u: Turn,
    turn_v: Turn,
    tiny_u: Turn,
    tiny_v: Turn,
    buffer: np.ndarray,
    first: int,
    u: int,
    v: int,
    a: int,
) -> None:
    """Turns the large half at `first`, and the small half, which gains the tiny turns of it."""
    (cos_u, sin_u, other_u), (cos_v, sin_v, other_v) = turn_u, turn_v
    (_, step_u, other_step_u), (_, step_v, other_step_v) = tiny_u, tiny_v
    for at in range(first, first + 2):
        x0, x1 = load(buffer, at), load(buffer, at ^ u)
        x2, x3 = load(buffer, at ^ v), load(buffer, at ^ u ^ v)
        t0 = load(buffer, at ^ a) - step_u * x1 - step_v * x2
        t1 = load(buffer, at ^ a ^ u) + step_u * x0 - other_step_v * x3
        t2 = load(buffer, at ^ a ^ v) - other_step_u * x3 + step_v * x0
        t3 = load(buffer, at ^ a ^ u ^ v) + other_step_u * x2 + other_step_v * x1
        turns = (cos_u, sin_u, other_u), (cos_v, sin_v, other_v)
        store_turned(turns, buffer, at, u, v, (x0, x1, x2, x3))
        store_turned(turns, buffer, at ^ a, u, v, (t0, t1, t2, t3))
        sin_u, other_u, sin_v, other_v = other_u, sin_u, other_v, sin_v
        step_u, other_step_u, step_v, other_step_v = other_step_u, step_u, other_step_v, step_v


@routine
def _coupled(
    t0: Complex, t1: Complex, generator: Generator, x0: Complex, x1: Complex
) -> tuple[Complex, Complex]:
    upper, lower, (real, imaginary) = generator
    t0 = _plus_i_times((t0[0] - real * x1[0], t0[1] - real * x1[1]), imaginary, x1)
    t1 = plus_times(t1, (real, imaginary), x0)
    return _plus_i_times(t0, upper, x0), _plus_i_times(t1, lower, x1)


@routine
def _plus_i_times(target: Complex, factor: Vector, source: Complex) -> Complex:
    return target[0] - factor * source[1], target[1] + factor * source[0]
