"""Kernels that address a state by its wires: probabilities, amplitudes, traces, and adjoints.

Position p of a grid is the index origin ^ (the vectors that p's bits select), and its top bits are
the outcome. Going from p to p + 1 XORs in steps[trailing zeros of p + 1]. A unit is 2^unit_bits
positions of one batch element. States are complex, and results and cotangents real.
"""

import numpy as np

from inspan.core.cpu.jit import kernel, routine
from inspan.core.cpu.simd import parity, trailing_zeros
from inspan.quantum.ir.gf2 import ONE

# The origin, the steps and a spare one, and the bits of an outcome's span and of a unit.
Walk = tuple[int, np.ndarray, int, int]


@routine
def _start(walk: Walk, unit: int) -> tuple[int, int, int, int]:
    """A unit's batch element, its first position and the end, and its first index."""
    index, steps, _, unit_bits = walk
    bits = len(steps) - 1
    element, first = divmod(unit << unit_bits, 1 << bits)
    gray = first ^ first >> 1
    for bit in range(bits):
        if gray >> bit & 1:
            index ^= steps[bit]
    return element, first, first + (1 << unit_bits), index


@kernel
def probabilities(
    walk: Walk, states: np.ndarray, sums: np.ndarray, first_unit: int, end_unit: int
) -> None:
    """`sums` is [batch, outcome], or [batch, unit] if an outcome spans several units."""
    _, steps, rest_bits, unit_bits = walk
    bits = min(rest_bits, unit_bits)
    for unit in range(first_unit, end_unit):
        element, first, end, index = _start(walk, unit)
        for part in range(first >> bits, end >> bits):
            total = 0.0
            for position in range(part << bits, part + 1 << bits):
                x = states[element, index]
                total += x.real * x.real + x.imag * x.imag
                index ^= steps[trailing_zeros(position + 1)]
            sums[element, part] = total


@kernel
def add_probabilities_adjoint(
    walk: Walk,
    states: np.ndarray,
    cotangents: np.ndarray,
    adjoints: np.ndarray,
    first_unit: int,
    end_unit: int,
) -> None:
    _, steps, rest_bits, _ = walk
    for unit in range(first_unit, end_unit):
        element, first, end, index = _start(walk, unit)
        for position in range(first, end):
            weight, x = cotangents[element, position >> rest_bits], states[element, index]
            adjoints[element, index] += complex(weight * x.real, weight * x.imag)
            index ^= steps[trailing_zeros(position + 1)]


@kernel
def amplitudes(
    walk: Walk, states: np.ndarray, results: np.ndarray, first_unit: int, end_unit: int
) -> None:
    steps = walk[1]
    for unit in range(first_unit, end_unit):
        element, first, end, index = _start(walk, unit)
        for position in range(first, end):
            x = states[element, index]
            results[element, 2 * position], results[element, 2 * position + 1] = x.real, x.imag
            index ^= steps[trailing_zeros(position + 1)]


@kernel
def add_amplitudes_adjoint(
    walk: Walk, cotangents: np.ndarray, adjoints: np.ndarray, first_unit: int, end_unit: int
) -> None:
    steps = walk[1]
    for unit in range(first_unit, end_unit):
        element, first, end, index = _start(walk, unit)
        own = cotangents[element]
        for position in range(first, end):
            adjoints[element, index] += complex(own[2 * position] / 2, -own[2 * position + 1] / 2)
            index ^= steps[trailing_zeros(position + 1)]


@kernel
def traces(
    walk: Walk,
    terms: np.ndarray,
    coefficients: np.ndarray,
    strides: tuple[int, int],
    states: np.ndarray,
    results: np.ndarray,
    first_unit: int,
    end_unit: int,
) -> None:
    """A unit is one term of one outcome."""
    _, steps, rest_bits, _ = walk
    for unit in range(first_unit, end_unit):
        outcome, number = divmod(unit, len(terms))
        element, first, end, index = _start(walk, outcome)
        term, total = terms[number], 0j
        index ^= term.offset
        for position in range(first, end):
            x = states[element, index]
            total += -x if parity(term.mask & (index | ONE)) else x
            index ^= steps[trailing_zeros(position + 1)]
        at = element * strides[0] + ((first >> rest_bits) * len(terms) + number) * strides[1]
        part = total.imag if term.imaginary else total.real
        results[at] = coefficients[element % len(coefficients), number] * part


@kernel
def add_traces_adjoint(
    walk: Walk,
    terms: np.ndarray,
    coefficients: np.ndarray,
    strides: tuple[int, int],
    bounds: np.ndarray,
    cotangents: np.ndarray,  # empty if all are 1
    adjoints: np.ndarray,
    first_unit: int,
    end_unit: int,
) -> None:
    """A unit is one group of terms of one outcome."""
    _, steps, rest_bits, _ = walk
    for unit in range(first_unit, end_unit):
        outcome, group = divmod(unit, len(bounds) - 1)
        element, first, end, origin = _start(walk, outcome)
        for number in range(bounds[group], bounds[group + 1]):
            term = terms[number]
            at = element * strides[0] + ((first >> rest_bits) * len(terms) + number) * strides[1]
            weight = coefficients[element % len(coefficients), number] / 2
            weight *= cotangents[at] if len(cotangents) else 1
            image = complex(0, weight) if term.imaginary else complex(weight, 0)
            index = origin ^ term.offset
            for position in range(first, end):
                adjoints[element, index] += -image if parity(term.mask & (index | ONE)) else image
                index ^= steps[trailing_zeros(position + 1)]
