"""Blind rotation and the key switch, for groups of `LANES` samples.

An accumulator is [polynomial, lane, coefficient], so that each lane can turn by its own power with
contiguous reads. It is transposed on its way to the transforms and back.
"""

import numpy as np

from inspan.core.jit import kernel, routine
from inspan.core.simd import prefetch, splat
from inspan.fhe.backends.cpu.transform import forward, get, inverse, multiply_add, put
from inspan.fhe.backends.cpu.words import LANES, store_digits, transpose

# After each row of coefficients. They also put rows in different sets of the cache.
SPARE_WORDS = 16


@routine
def _decompose(polynomial: np.ndarray, power: int, offset: int, digits: np.ndarray) -> None:
    """Words whose signed fields are the digits of (X^power − 1) × polynomial."""
    size = len(polynomial) - SPARE_WORDS
    for j in range(LANES):  # a read that wraps around then needs no care
        polynomial[size + j] = -polynomial[j]
    for vector in range(size // LANES):
        source = vector * LANES - power
        sign = -1 if source & size else 1
        store_digits(digits, vector, polynomial, source & (size - 1), sign, offset)


@routine
def _multiply(spectra: np.ndarray, key: np.ndarray, upcoming: np.ndarray) -> None:
    """The products replace the first spectra. There are three or four of them."""
    points, rows, outputs = key.shape
    zero = splat(spectra, 0.0), splat(spectra, 0.0)
    last = outputs - 1
    for point in range(points):
        a = b = c = d = zero
        for row in range(rows):
            prefetch(upcoming, (point * rows + row) * outputs)
            x = get(spectra[row], point)
            a = multiply_add(a, x, key[point, row, 0])
            b = multiply_add(b, x, key[point, row, 1])
            c = multiply_add(c, x, key[point, row, 2])
            if last == 3:
                d = multiply_add(d, x, key[point, row, 3])
        put(spectra[0], point, a)
        put(spectra[1], point, b)
        put(spectra[2], point, c)
        put(spectra[3], point, d)


@kernel
def rotate(
    accumulators: np.ndarray,
    powers: np.ndarray,
    key: np.ndarray,
    twiddles: np.ndarray,
    gadget: tuple[int, int, int],
    spectra: np.ndarray,
    by_lane: np.ndarray,
    by_coefficient: np.ndarray,
) -> None:
    """`powers` is [group, lane, step], `key` [step, point, row, output], and the last 3 scratch."""
    bits, levels, offset = gadget
    (groups, polynomials), size = accumulators.shape[:2], len(by_coefficient)
    squares, pitch = size // LANES, by_lane.shape[1] // LANES
    for step in range(len(key)):
        for group in range(groups):
            for p in range(polynomials):
                for lane in range(LANES):
                    polynomial, power = accumulators[group, p, lane], powers[group, lane, step]
                    _decompose(polynomial, power, offset, by_lane[lane])
                for square in range(squares):
                    transpose(by_coefficient, (square * LANES, 1), by_lane, (square, pitch))
                for level in range(levels):
                    shift = 32 - bits * (level + 1)
                    forward(by_coefficient, shift, bits, twiddles, spectra[p * levels + level])
            _multiply(spectra, key[step], key[min(step + 1, len(key) - 1)])
            for p in range(polynomials):
                inverse(spectra[p], twiddles, by_coefficient)
                for square in range(squares):
                    transpose(by_lane, (square, pitch), by_coefficient, (square * LANES, 1))
                for lane in range(LANES):
                    polynomial, change = accumulators[group, p, lane], by_lane[lane]
                    for j in range(size):
                        polynomial[j] += change[j]


@kernel
def subtract_rows(samples: np.ndarray, digits: np.ndarray, key: np.ndarray) -> None:
    """samples −= digits @ key, four rows of the key to a pass."""
    for row in range(0, len(key), 4):
        a, b, c, d = key[row], key[row + 1], key[row + 2], key[row + 3]
        for index in range(len(samples)):
            sample, own = samples[index], digits[index]
            p, q, r, s = own[row], own[row + 1], own[row + 2], own[row + 3]
            for j in range(len(sample)):
                sample[j] -= p * a[j] + q * b[j] + r * c[j] + s * d[j]
