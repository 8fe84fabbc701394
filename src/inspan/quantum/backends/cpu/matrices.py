"""A pair block's 2 × 2 matrix in every lane, and its overlaps (see rotations.py).

Lanes whose tiles disagree on which state of a pair comes first get the mirrored matrix.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import Complex, plus_times, times
from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import Vector, select, splat, total
from inspan.quantum.compiler.tables import UNMEASURED

Matrix = tuple[Complex, Complex, Complex, Complex]  # by rows
Crossings = tuple[Vector, Vector]  # Im (m_01 + m_10), and Re (m_10 - m_01)


@routine
def matrix_at(parameters: np.ndarray, at: int, mirrored: int, active: int) -> Matrix:
    """Lanes that are not active get the identity."""
    one, zero = splat(parameters, 1), splat(parameters, 0)
    return (
        _entry(parameters, at, at + 6, mirrored, active, one),
        _entry(parameters, at + 2, at + 4, mirrored, active, zero),
        _entry(parameters, at + 4, at + 2, mirrored, active, zero),
        _entry(parameters, at + 6, at, mirrored, active, one),
    )


@routine
def dagger(m: Matrix) -> Matrix:
    zero = splat(m[0][0], 0)
    return (
        (m[0][0], zero - m[0][1]),
        (m[2][0], zero - m[2][1]),
        (m[1][0], zero - m[1][1]),
        (m[3][0], zero - m[3][1]),
    )


@routine
def multiplied(m: Matrix, x0: Complex, x1: Complex) -> tuple[Complex, Complex]:
    return plus_times(times(m[0], x0), m[1], x1), plus_times(times(m[2], x0), m[3], x1)


@routine
def plus_imaginary(overlap: Vector, adjoint: Complex, state: Complex) -> Vector:
    return overlap + adjoint[0] * state[1] - adjoint[1] * state[0]


@routine
def plus_crossings(
    sums: Crossings, l0: Complex, l1: Complex, x0: Complex, x1: Complex
) -> Crossings:
    return (
        plus_imaginary(plus_imaginary(sums[0], l0, x1), l1, x0),
        sums[1] + l1[0] * x0[0] + l1[1] * x0[1] - l0[0] * x1[0] - l0[1] * x1[1],
    )


@routine
def add_overlaps(
    overlaps: np.ndarray,
    at: int,
    mirrored: int,
    active: int,
    upper: Vector,
    lower: Vector,
    crossings: Crossings,
) -> None:
    if at != UNMEASURED:
        zero, (across, twist) = splat(upper, 0), crossings
        overlaps[at] += total(select(active, select(mirrored, lower, upper), zero))
        overlaps[at + 1] += total(select(active, select(mirrored, upper, lower), zero))
        overlaps[at + 2] += total(select(active, across, zero))
        overlaps[at + 3] += total(select(active, select(mirrored, zero - twist, twist), zero))


@routine
def _entry(
    parameters: np.ndarray, at: int, mirror: int, mirrored: int, active: int, idle: Vector
) -> Complex:
    p = parameters
    real = select(mirrored, splat(p, p[mirror]), splat(p, p[at]))
    imaginary = select(mirrored, splat(p, p[mirror + 1]), splat(p, p[at + 1]))
    return select(active, real, idle), select(active, imaginary, splat(p, 0))
