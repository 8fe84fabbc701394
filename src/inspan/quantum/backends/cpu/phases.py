"""Signed sums of terms over a tile, and the stages of phase blocks.

Σ_k ±c_k at every position is the Walsh-Hadamard transform of the table that has c_k at term k's
local mask. So it costs the same for hundreds of terms as for a few.
"""

from math import factorial, pi

import numpy as np

from inspan.core.cpu.complex_vectors import Complex, times
from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import Vector, load, nearest_integer, polynomial, splat, store, total
from inspan.quantum.backends.cpu.tile import (
    Record,
    get,
    lanes_reading_one,
    negate_lanes,
    put,
)
from inspan.quantum.compiler.tables import UNMEASURED

# Taylor series of cos(πx/2) and sin(πx/2) / x in x², exact in float64 for |x| ≤ 1.
_COSINE = tuple((-1) ** k * (pi / 2) ** (2 * k) / factorial(2 * k) for k in range(10, -1, -1))
_SINE = tuple((-1) ** k * (pi / 2) ** (2 * k + 1) / factorial(2 * k + 1) for k in range(10, -1, -1))


@routine
def period_of(terms: np.ndarray) -> int:
    """No term reads a bit of a position from this one up."""
    period = 1
    for term in terms:
        while period <= term.local:
            period *= 2
    return period


@routine
def signed_sums(
    terms: np.ndarray, coefficients: np.ndarray, base: int, lanes: np.ndarray, table: np.ndarray
) -> int:
    """The sums are periodic. Returns `wrap`, and leaves that of position p in table[p & wrap]."""
    period = period_of(terms)
    for position in range(period):
        store(table, position, splat(table, 0))
    for index, term in enumerate(terms):
        negative = lanes_reading_one(term.mask, base, lanes)
        signed = negate_lanes(negative, splat(table, coefficients[index]))
        store(table, term.local, load(table, term.local) + signed)
    walsh_hadamard(table, period)
    return period - 1


@routine
def apply_phases(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    table: np.ndarray,
) -> None:
    terms = masks[stage.first : stage.end]
    wrap = signed_sums(terms, parameters[stage.parameters[0] :], base, lanes, table)
    for first in range(wrap + 1):
        factor = _phasor(load(table, first))
        for position in range(first, len(table) // len(lanes), wrap + 1):
            put(state, position, times(factor, get(state, position)))


@routine
def undo_phases(
    stage: Record,
    masks: np.ndarray,
    parameters: np.ndarray,
    base: int,
    lanes: np.ndarray,
    state: np.ndarray,
    adjoint: np.ndarray,
    table: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    terms = masks[stage.first : stage.end]
    wrap = signed_sums(terms, parameters[stage.parameters[0] :], base, lanes, table)
    zero = splat(table, 0)
    for first in range(wrap + 1):
        factor = _phasor(zero - load(table, first))
        overlap = zero
        for position in range(first, len(table) // len(lanes), wrap + 1):
            x, adjoint_x = get(state, position), get(adjoint, position)
            overlap = overlap + adjoint_x[0] * x[1] - adjoint_x[1] * x[0]
            put(state, position, times(factor, x))
            put(adjoint, position, times(factor, adjoint_x))
        store(table, first, overlap)
    at = stage.overlaps[0]
    if at != UNMEASURED:
        walsh_hadamard(table, wrap + 1)
        for index, term in enumerate(terms):
            negative = lanes_reading_one(term.mask, base, lanes)
            overlaps[at + index] += total(negate_lanes(negative, load(table, term.local)))


@routine
def _phasor(phase: Vector) -> Complex:
    """exp(iπ phase), as the square of exp(iπ x / 2) for an x within ±1."""
    whole = nearest_integer(phase * splat(phase, 0.5))
    x = phase - (whole + whole)
    square = x * x
    cosine, sine = polynomial(square, _COSINE), polynomial(square, _SINE) * x
    return cosine * cosine - sine * sine, (sine + sine) * cosine


@routine
def walsh_hadamard(table: np.ndarray, size: int) -> None:
    step = 1
    while 4 * step <= size:  # two levels for each trip through the table
        for block in range(0, size, 4 * step):
            for at in range(block, block + step):
                a, b = load(table, at), load(table, at + step)
                c, d = load(table, at + 2 * step), load(table, at + 3 * step)
                a, b, c, d = a + b, a - b, c + d, c - d
                store(table, at, a + c)
                store(table, at + step, b + d)
                store(table, at + 2 * step, a - c)
                store(table, at + 3 * step, b - d)
        step *= 4
    if step < size:
        for at in range(step):
            a, b = load(table, at), load(table, at + step)
            store(table, at, a + b)
            store(table, at + step, a - b)
