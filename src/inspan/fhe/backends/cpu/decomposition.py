"""The integer ends of a CMUX: gadget decomposition before the FFTs, and accumulation after."""

import numpy as np

from inspan.core.cpu.jit import inlined
from inspan.core.cpu.simd import load, splat, store
from inspan.fhe.backends.cpu.intrinsics import WORDS, flip_bits, load_from

# The padding after a polynomial's coefficients. It also spreads polynomials over the cache sets.
SPARE_WORDS = WORDS


@inlined
def decompose(polynomial: np.ndarray, power: int, offset: int, digits: np.ndarray) -> None:
    """Writes words whose signed bit fields are the digits of (X^power − 1) × polynomial."""
    size = len(polynomial) - SPARE_WORDS
    # The padding gets the negated first vector, so a load that wraps around needs no special case.
    store(polynomial, size // WORDS, splat(digits, 0) - load(polynomial, 0))
    # The offset's lowest set bit only rounds. XOR with its other bits makes each field signed.
    addend, biases = splat(digits, offset), splat(digits, offset & offset - 1)
    for vector in range(size // WORDS):
        source = vector * WORDS - power
        sign = splat(digits, -1 if source & size else 1)
        rotated = sign * load_from(polynomial, source & size - 1)
        store(digits, vector, flip_bits(rotated - load(polynomial, vector) + addend, biases))


@inlined
def accumulate(polynomial: np.ndarray, change: np.ndarray) -> None:
    for vector in range((len(polynomial) - SPARE_WORDS) // WORDS):
        store(polynomial, vector, load(polynomial, vector) + load(change, vector))
