"""Kernels for the initial product state, and its gradient. The arrays of amplitudes are complex."""

import numpy as np

from inspan.core.cpu.jit import kernel
from inspan.quantum.backends.cpu.number_kernels import multiply_run
from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN


@kernel
def build_halves(
    runs: np.ndarray,
    axes: np.ndarray,
    thetas: np.ndarray,
    entries: np.ndarray,
    angles: np.ndarray,
    head: np.ndarray,
    split: int,
    upper: np.ndarray,
    lower: np.ndarray,
    first_element: int,
    end_element: int,
) -> None:
    """Each run doubles a half. It is built in double precision, and rounded once."""
    product = np.empty(max(upper.shape[1], lower.shape[1]), np.complex128)
    for element in range(first_element, end_element):
        for which in range(2):
            size = 1 if which else head.shape[1]
            for entry in range(size):
                product[entry] = 1 if which else head[element % len(head), entry]
            for run in runs[split:] if which else runs[:split]:
                phase, a, b = multiply_run(run, axes, thetas, entries, angles, element)
                zero, one = phase * a, phase * b
                for entry in range(size - 1, -1, -1):
                    product[2 * entry + 1] = product[entry] * one
                    product[2 * entry] = product[entry] * zero
                size *= 2
            half = lower if which else upper
            for entry in range(size):
                half[element, entry] = product[entry]


@kernel
def expand_product(
    upper: np.ndarray, lower: np.ndarray, states: np.ndarray, first_line: int, end_line: int
) -> None:
    """A line is one entry of `upper`, times all of `lower`. The last one is followed by padding."""
    height, width = upper.shape[1], lower.shape[1]
    for line in range(first_line, end_line):
        element, i = divmod(line, height)
        factor, others = upper[element % len(upper), i], lower[element % len(lower)]
        target = states[element, i * width :]
        for j in range(width):
            target[j] = factor * others[j]
        if i == height - 1:
            target[width:] = 0


@kernel
def contract_product(
    upper: np.ndarray,
    lower: np.ndarray,
    adjoints: np.ndarray,
    of_upper: np.ndarray,  # [row, batch, i]
    of_lower: np.ndarray,  # [row, batch, chunk, j]
    first_unit: int,
    end_unit: int,
) -> None:
    """Unlike in the passes, each Jacobian row has units of its own."""
    _, batch_size, chunks, width = of_lower.shape
    height = upper.shape[1] // chunks
    for unit in range(first_unit, end_unit):
        which, chunk = divmod(unit, chunks)
        row, element = divmod(which, batch_size)
        others, sums = lower[element % len(lower)], of_lower[row, element, chunk]
        sums[:] = 0
        for i in range(chunk * height, (chunk + 1) * height):
            factor, line = upper[element % len(upper), i], adjoints[row, element, i * width :]
            line_sum = 0j
            for j in range(width):
                weight = line[j].conjugate()
                line_sum += weight * others[j]
                sums[j] += weight * factor
            of_upper[row, element, i] = line_sum


@kernel
def factor_overlaps(
    upper: np.ndarray,
    lower: np.ndarray,
    of_upper: np.ndarray,
    of_lower: np.ndarray,
    split: int,
    overlaps: np.ndarray,  # [overlap, row, batch]
    first_unit: int,
    end_unit: int,
) -> None:
    """A unit is a row of a batch element. A run's pairs are the entries that differ in its bit."""
    runs = len(overlaps) // OVERLAPS_PER_RUN
    for unit in range(first_unit, end_unit):
        row, element = divmod(unit, overlaps.shape[2])
        for run in range(runs):
            half, weights = (upper, of_upper) if run < split else (lower, of_lower)
            side, own = 1 << (split if run < split else runs) - 1 - run, element % len(half)
            m00 = m01 = m10 = m11 = 0j
            for start in range(0, half.shape[1], 2 * side):
                for entry in range(start, start + side):
                    w0, w1 = weights[row, element, entry], weights[row, element, entry + side]
                    x0, x1 = half[own, entry], half[own, entry + side]
                    m00, m01, m10, m11 = m00 + w0 * x0, m01 + w0 * x1, m10 + w1 * x0, m11 + w1 * x1
            for at, value in enumerate((m00.imag, m11.imag, (m01 + m10).imag, (m10 - m01).real)):
                overlaps[OVERLAPS_PER_RUN * run + at, row, element] = value
