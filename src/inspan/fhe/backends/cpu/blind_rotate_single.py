"""Blind rotation for latency: one ciphertext at a time, with adjacent points in the lanes.

A core takes this kernel for four ciphertexts or fewer. Even one must read all the evaluation keys,
which are 130 MB, so the next block of the bootstrap key is prefetched.

An FFT block is eight vectors. They are transposed for the inner pass, so that it too runs across
vectors.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import plus_times
from inspan.core.cpu.jit import kernel, routine
from inspan.core.cpu.simd import aligned_empty, prefetch, splat
from inspan.fhe.backends.cpu.butterflies import get, put_four
from inspan.fhe.backends.cpu.decomposition import accumulate, decompose
from inspan.fhe.backends.cpu.fft import (
    BLOCK_POINTS,
    GAP,
    RADIX,
    empty_spectra,
    forward_outer,
    forward_pass,
    inverse_outer,
    inverse_pass,
)
from inspan.fhe.backends.cpu.interleaving import interleave
from inspan.fhe.backends.cpu.intrinsics import LANES, REGISTERS, load_from

_SPAN = BLOCK_POINTS // LANES


def scratch(key: np.ndarray) -> tuple[np.ndarray, ...]:
    _, blocks, _, rows = key.shape[:4]
    words = aligned_empty((2 * blocks * BLOCK_POINTS,), np.dtype(np.int32))
    return empty_spectra(rows, blocks, _SPAN), words


@kernel
def blind_rotate(
    accumulators: np.ndarray,  # [ciphertext, polynomial, word]
    powers: np.ndarray,  # [ciphertext, step]
    key: np.ndarray,  # [step, block, part, row, output, real or imaginary, entry]
    table: np.ndarray,
    gadget: tuple[int, int, int],
    spectra: np.ndarray,
    words: np.ndarray,
) -> None:
    """Each step is a CMUX, which adds GGSW ⊡ ((X^power − 1) × accumulator) in place."""
    bits, levels, offset = gadget
    steps, blocks, _, rows, polynomials = key.shape[:5]
    pitch = blocks * (_SPAN + GAP)
    for step in range(steps):
        for ciphertext in range(len(accumulators)):
            for p in range(polynomials):
                decompose(accumulators[ciphertext, p], powers[ciphertext, step], offset, words)
                for level in range(levels):
                    field = 32 - bits * (level + 1), bits
                    forward_outer(words, field, table, spectra[p * levels + level], _SPAN)
            for block in range(blocks):
                at, own = block * (_SPAN + GAP), key[step, block]
                sets = 1 + block, 1 + blocks + block
                inputs = range(at, rows * pitch, pitch)
                outputs = range(at, polynomials * pitch, pitch)
                for half in range(2):
                    forward_pass(spectra, inputs, 1, table, sets[half])
                    _transpose(spectra, inputs, own, half)
                _multiply_by_ggsw(spectra, at, pitch, own)
                for half in range(2):
                    _transpose(spectra, outputs, own, 2 + half)
                    inverse_pass(spectra, outputs, 1, table, sets[1 - half])
            for p in range(polynomials):
                inverse_outer(spectra[p], _SPAN, table, words)
                accumulate(accumulators[ciphertext, p], words)


@routine
def _transpose(spectra: np.ndarray, firsts: range, key: np.ndarray, quarter: int) -> None:
    """Transposes each block, and meanwhile prefetches a quarter of the next block's key."""
    each = key.size // (4 * 2 * len(firsts))
    ahead = key.size + quarter * key.size // 4
    for first in firsts:
        for vector in range(2 * first, 2 * first + 2):
            for element in range(ahead, ahead + each, LANES):
                prefetch(key, element)
            ahead += each
            interleave(spectra, (vector, 2), spectra, (vector, 2))


@routine
def _multiply_by_ggsw(spectra: np.ndarray, first: int, pitch: int, key: np.ndarray) -> None:
    """The pointwise stage of the external product. Its k + 1 outputs replace the first rows."""
    _, rows, outputs = key.shape[:3]
    zero = splat(load_from(key, 0), 0.0)
    for number in range(RADIX * REGISTERS):
        part, register = divmod(number, REGISTERS)
        a = b = c = d = zero, zero
        for row in range(rows):
            x = get(spectra, first + part + row * pitch, register)
            at = (part * rows + row) * outputs
            a = plus_times(a, x, get(key, at, register))
            b = plus_times(b, x, get(key, at + 1, register))
            c = plus_times(c, x, get(key, at + 2, register))
            if outputs == 4:
                d = plus_times(d, x, get(key, at + 3, register))
        put_four(spectra, first + part, pitch, register, (a, b, c, d))
