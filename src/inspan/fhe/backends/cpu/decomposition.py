"""What a step of a rotation does to an accumulator's words, before and after the transforms."""

import numpy as np

from inspan.core.cpu.jit import inlined
from inspan.core.cpu.simd import load, splat, store
from inspan.fhe.backends.cpu.intrinsics import WORDS, flip_bits, load_from

# A polynomial has this many words after its coefficients. They also spread rows over the cache.
SPARE_WORDS = WORDS


@inlined
def decompose(polynomial: np.ndarray, power: int, offset: int, digits: np.ndarray) -> None:
    """Words whose signed fields are the digits of (X^power − 1) × polynomial."""
    size = len(polynomial) - SPARE_WORDS
    # A read that wraps around then needs no care.
    store(polynomial, size // WORDS, splat(digits, 0) - load(polynomial, 0))
    # The offset's lowest bit only rounds. Flipping its others takes each field's bias out.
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
