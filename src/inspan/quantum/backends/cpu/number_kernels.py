"""Kernels for the arithmetic around the passes: on angles, overlaps and coefficients.

Each covers the units from `first` to `end`. The tables are those of rotations.py and sparse.py.
"""

import math

import numpy as np

from inspan.core.cpu.jit import inlined, kernel
from inspan.quantum.backends.cpu.tile import Record
from inspan.quantum.compiler.rotations import (
    AXIS_I,
    AXIS_OF_TERM,
    AXIS_X,
    AXIS_Y,
    AXIS_Z,
    RESIDUE,
)


@inlined
def _value(output: Record, entries: np.ndarray, source: np.ndarray, column: int) -> float:
    value = 0.0
    for at in range(output.first, output.end):
        value += entries[at].weight * source[entries[at].row, column]
    return float(value + output.offset)


@inlined
def multiply_run(
    run: Record,
    axes: np.ndarray,
    thetas: np.ndarray,
    entries: np.ndarray,
    angles: np.ndarray,
    element: int,
) -> tuple[complex, complex, complex]:
    """The phase, a and b for which the run's matrix is phase × [[a, -conj b], [b, conj a]]."""
    phase, a, b = 1 + 0j, 1 + 0j, 0j
    for at in range(run.first, run.end):
        half = _value(thetas[at], entries, angles, element) / 2
        cos, sin = math.cos(half), math.sin(half)
        cos = 0.0 if abs(cos) < RESIDUE else cos
        sin = 0.0 if abs(sin) < RESIDUE and cos < 0 else sin
        if axes[at] == AXIS_X:
            a, b = cos * a - 1j * sin * b, cos * b - 1j * sin * a
        elif axes[at] == AXIS_Y:
            a, b = cos * a - sin * b, cos * b + sin * a
        elif axes[at] == AXIS_Z:
            a, b = complex(cos, -sin) * a, complex(cos, sin) * b
        else:
            phase *= complex(cos, -sin)
    return phase, a, b


@kernel
def combine(
    outputs: np.ndarray,
    entries: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    first: int,
    end: int,
) -> None:
    """A unit is an output."""
    for at in range(first, end):
        output = outputs[at]
        for column in range(target.shape[1]):
            target[output.row, column] = _value(output, entries, source, column)


@kernel
def bind(
    runs: np.ndarray,
    axes: np.ndarray,
    thetas: np.ndarray,
    entries: np.ndarray,
    angles: np.ndarray,
    parameters: np.ndarray,
    first: int,
    end: int,
) -> None:
    """A unit is a batch element."""
    for element in range(first, end):
        for run in runs:
            at = run.parameter
            if run.first < run.end and axes[run.first] == AXIS_OF_TERM:
                turns = _value(thetas[run.first], entries, angles, element) / (-2 * math.pi)
                # Small phases keep their sum precise.
                parameters[element, at] = turns - 2 * np.rint(turns / 2)
                continue
            phase, a, b = multiply_run(run, axes, thetas, entries, angles, element)
            for entry in (phase * a, -phase * b.conjugate(), phase * b, phase * a.conjugate()):
                parameters[element, at], parameters[element, at + 1] = entry.real, entry.imag
                at += 2


@kernel
def differentiate(
    runs: np.ndarray,
    axes: np.ndarray,
    thetas: np.ndarray,
    entries: np.ndarray,
    angles: np.ndarray,
    overlaps: np.ndarray,  # [overlap, row, batch]
    weights: np.ndarray,  # [batch], or empty
    derivatives: np.ndarray,  # [rotation, row, batch]
    first: int,
    end: int,
) -> None:
    """A unit is a run. Its overlaps make a vector, which turns back through the run's rotations.

    The derivative by each θ is then the vector's component along that axis.
    """
    _, rows, batch_size = overlaps.shape
    vectors = np.empty((4, rows, batch_size))
    for run in runs[first:end]:
        if run.first == run.end:
            continue
        at, is_term = run.overlap, axes[run.first] == AXIS_OF_TERM
        for row in range(rows):
            for element in range(batch_size):
                weight = weights[element] if len(weights) else 1.0
                upper = weight * overlaps[at, row, element]
                if is_term:
                    derivatives[run.first, row, element] = upper
                    continue
                lower = weight * overlaps[at + 1, row, element]
                vectors[AXIS_X, row, element] = weight * overlaps[at + 2, row, element]
                vectors[AXIS_Y, row, element] = weight * overlaps[at + 3, row, element]
                vectors[AXIS_Z, row, element] = upper - lower
                vectors[AXIS_I, row, element] = upper + lower
        if is_term:
            continue
        for rotation in range(run.end - 1, run.first - 1, -1):
            axis = axes[rotation]
            for row in range(rows):
                for element in range(batch_size):
                    derivatives[rotation, row, element] = vectors[axis, row, element]
            if axis == AXIS_I or rotation == run.first:
                continue
            one, other = (axis + 1) % 3, (axis + 2) % 3
            last, cos, sin = 0.0, 1.0, 0.0
            for element in range(batch_size):
                theta = _value(thetas[rotation], entries, angles, element)
                if theta != last:  # Most angles are the same over the batch.
                    last, cos, sin = theta, math.cos(theta), math.sin(theta)
                for row in range(rows):
                    u, v = vectors[one, row, element], vectors[other, row, element]
                    vectors[one, row, element] = cos * u + sin * v
                    vectors[other, row, element] = cos * v - sin * u


@kernel
def collect_overlaps(
    sums: np.ndarray,  # [batch × chunk, row, overlap of some passes]
    places: np.ndarray,
    overlaps: np.ndarray,  # [overlap, row, batch]
    first: int,
    end: int,
) -> None:
    """A unit is a batch element."""
    chunks = len(sums) // overlaps.shape[2]
    for element in range(first, end):
        for row in range(overlaps.shape[1]):
            for at, place in enumerate(places):
                total = 0.0
                for unit in range(element * chunks, (element + 1) * chunks):
                    total += sums[unit, row, at]
                overlaps[place, row, element] = total


@kernel
def weigh(
    coefficients: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    weighted: np.ndarray,
    first: int,
    end: int,
) -> None:
    """A unit is a batch element."""
    for element in range(first, end):
        for term, row in enumerate(rows):
            weighted[element, term] = coefficients[term] * weights[row, element]
