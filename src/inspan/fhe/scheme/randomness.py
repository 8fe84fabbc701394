"""Secret randomness, which comes from an `Entropy`, and public masks, which come from a seed."""

import hashlib
import math
import os
from collections.abc import Callable
from typing import Literal

import numpy as np

from inspan.fhe.parameters import TORUS_BITS

Use = Literal["key", "noise", "public"]
Entropy = Callable[[int, Use], bytes]
Purpose = Literal["bits", "bootstrap", "key switch", "public key"]

SEED_BYTES = 32
_BLOCK_WORDS = 1 << 18  # part of the file format
_FRACTION_BITS = 53


def system_entropy(count: int, use: Use) -> bytes:
    """The operating system's bytes. With no state of its own, it cannot repeat after a fork."""
    return os.urandom(count)


def hedged(entropy: Entropy, *secrets: np.ndarray) -> Entropy:
    """Mixes `secrets` into a source, so that one which is known or repeats does no harm.

    Known noise would reveal the key by linear algebra, and a mask that served two messages would
    reveal their difference. The operating system's source needs no hedging.
    """
    if entropy is system_entropy:
        return entropy
    context = hashlib.shake_256(b"inspan.fhe hedged")
    for secret in secrets:
        context.update(secret.nbytes.to_bytes(8, "little") + secret.tobytes())

    def draw(count: int, use: Use) -> bytes:
        stream = context.copy()
        stream.update(entropy(SEED_BYTES, use) + use.encode())
        return stream.digest(count)

    return draw


def secret_bits(entropy: Entropy, *shape: int) -> np.ndarray:
    return np.frombuffer(entropy(math.prod(shape), "key"), np.uint8).reshape(shape) & 1


def normal(entropy: Entropy, deviation: float, *shape: int) -> np.ndarray:
    """Gaussian floats, by the Box–Muller transform."""
    count = math.prod(shape)
    words = np.frombuffer(entropy(16 * -(-count // 2), "noise"), "<u8").reshape(2, -1)
    uniform = ((words >> (64 - _FRACTION_BITS)) + 1) * 2.0**-_FRACTION_BITS  # never 0
    radius = deviation * np.sqrt(-2 * np.log(uniform[0]))
    angle = 2 * np.pi * uniform[1]
    values: np.ndarray = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    return values[:count].reshape(shape)


def gaussian(entropy: Entropy, deviation: float, *shape: int) -> np.ndarray:
    """Rounded Gaussian noise as words of the torus."""
    noise: np.ndarray = np.rint(normal(entropy, deviation * 2.0**TORUS_BITS, *shape))
    return noise.astype(np.int32).view(np.uint32)


def masks(seed: bytes, purpose: Purpose, width: int, begin: int, end: int) -> np.ndarray:
    """Returns rows `begin` to `end` of the matrix of uniform words that a seed expands to.

    Anyone with the seed can compute these, so nothing secret may ever be added to them.
    """
    first, last = begin * width, end * width
    words = np.empty(last - first, np.uint32)
    for block in range(first // _BLOCK_WORDS, -(-last // _BLOCK_WORDS)):
        start = block * _BLOCK_WORDS
        low, high = max(first, start), min(last, start + _BLOCK_WORDS)
        label = f"inspan.fhe {purpose}\0".encode() + seed + block.to_bytes(8, "little")
        stream = np.frombuffer(hashlib.shake_128(label).digest(4 * (high - start)), "<u4")
        words[low - first : high - first] = stream[low - start :]
    return words.reshape(end - begin, width)
