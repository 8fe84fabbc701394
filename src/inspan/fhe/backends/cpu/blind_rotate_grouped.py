"""Blind rotation for throughput, with one ciphertext in each SIMD lane.

The FFTs then need no shuffles, and up to 32 ciphertexts share each read of the bootstrap key. The
kernel is bound by the vector units, mostly in the FFTs.

An accumulator keeps its words contiguous, so that each can be multiplied by its own power of X with
plain vector loads. Words are interleaved across lanes before the FFTs, and separated after.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import Complex
from inspan.core.cpu.jit import inlined, kernel, routine
from inspan.core.cpu.simd import Vector, aligned_empty, load, prefetch, prefetch_close, splat, store
from inspan.fhe.backends.cpu.butterflies import get, put_four
from inspan.fhe.backends.cpu.decomposition import SPARE_WORDS, accumulate, decompose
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
from inspan.fhe.backends.cpu.interleaving import interleave, separate
from inspan.fhe.backends.cpu.intrinsics import LANES, REGISTERS, WORDS, load_from

_SPAN = BLOCK_POINTS

# Karatsuba's three real products for (a + ib)(c + id), which are ac, bd and (a + b)(c + d).
Products = tuple[Vector, Vector, Vector]


def scratch(key: np.ndarray) -> tuple[np.ndarray, ...]:
    _, blocks, _, rows, outputs = key.shape[:5]
    size, word = 2 * blocks * BLOCK_POINTS, np.dtype(np.int32)
    words = aligned_empty((size * LANES,), word), aligned_empty((LANES, size + SPARE_WORDS), word)
    key_sums = aligned_empty((rows * outputs * RADIX,), key.dtype)
    return empty_spectra(rows, blocks, _SPAN), *words, key_sums


@kernel
def blind_rotate(
    accumulators: np.ndarray,  # [ciphertext, polynomial, word], for whole groups
    powers: np.ndarray,  # [ciphertext, step]
    key: np.ndarray,  # [step, block, part, row, output, real or imaginary, entry]
    table: np.ndarray,
    gadget: tuple[int, int, int],
    spectra: np.ndarray,
    words: np.ndarray,
    by_lane: np.ndarray,
    key_sums: np.ndarray,
) -> None:
    """Each step is a CMUX, which adds GGSW ⊡ ((X^power − 1) × accumulator) in place."""
    bits, levels, offset = gadget
    steps, blocks, _, rows, polynomials = key.shape[:5]
    pitch = blocks * (_SPAN + GAP)
    squares, apart = len(words) // (LANES * WORDS), by_lane.shape[1] // WORDS
    for step in range(steps):
        for first in range(0, len(accumulators), LANES):
            for p in range(polynomials):
                for lane in range(LANES):
                    power = powers[first + lane, step]
                    decompose(accumulators[first + lane, p], power, offset, by_lane[lane])
                for square in range(squares):
                    interleave(words, (square * LANES, 1), by_lane, (square, apart))
                for level in range(levels):
                    field, spectrum = (32 - bits * (level + 1), bits), spectra[p * levels + level]
                    forward_outer(words, field, table, spectrum, _SPAN)
                    for block in range(blocks):
                        at = block * (_SPAN + GAP)
                        forward_pass(spectrum, range(at, at + RADIX), RADIX, table, 1 + block)
            # Each part stays in the L1 cache from its last forward pass to its first inverse one.
            for number in range(blocks * RADIX):
                block, part = divmod(number, RADIX)
                at, twiddles = number * RADIX + block * GAP, 1 + blocks + number
                forward_pass(spectra, range(at, rows * pitch, pitch), 1, table, twiddles)
                _multiply_by_ggsw(
                    spectra, at, pitch, key[step, block, part], key_sums, key.size // steps
                )
                inverse_pass(spectra, range(at, polynomials * pitch, pitch), 1, table, twiddles)
            for p in range(polynomials):
                for block in range(blocks):
                    at = block * (_SPAN + GAP)
                    inverse_pass(spectra[p], range(at, at + RADIX), RADIX, table, 1 + block)
                inverse_outer(spectra[p], _SPAN, table, words)
                for square in range(squares):
                    separate(by_lane, (square, apart), words, (square * LANES, 1))
                for lane in range(LANES):
                    accumulate(accumulators[first + lane, p], by_lane[lane])


@inlined
def _multiply_by_ggsw(
    spectra: np.ndarray, first: int, pitch: int, key: np.ndarray, sums: np.ndarray, next_step: int
) -> None:
    """The pointwise stage of the external product. Its k + 1 outputs replace the first rows."""
    rows, outputs = key.shape[:2]
    for pair in range(rows * outputs):
        for register in range(REGISTERS):
            at = 2 * pair * REGISTERS + register
            store(sums, pair * REGISTERS + register, load(key, at) + load(key, at + REGISTERS))
    zero = splat(load_from(key, 0), 0.0)
    for number in range(RADIX * REGISTERS):
        entry, register = divmod(number, REGISTERS)
        a = b = c = d = zero, zero, zero
        for row in range(rows):
            ahead = (entry * rows + row) * 2 * outputs
            prefetch(key, next_step + ahead)
            prefetch_close(key, key.size + ahead)
            x, pair = get(spectra, first + entry + row * pitch, register), row * outputs
            a = _add_products(a, x, key, sums, pair, entry)
            b = _add_products(b, x, key, sums, pair + 1, entry)
            c = _add_products(c, x, key, sums, pair + 2, entry)
            if outputs == 4:
                d = _add_products(d, x, key, sums, pair + 3, entry)
        put_four(
            spectra, first + entry, pitch, register, (_total(a), _total(b), _total(c), _total(d))
        )


@routine
def _add_products(
    total: Products, x: Complex, key: np.ndarray, sums: np.ndarray, pair: int, entry: int
) -> Products:
    return (
        total[0] + x[0] * splat(x[0], key.flat[2 * pair * RADIX + entry]),
        total[1] + x[1] * splat(x[0], key.flat[(2 * pair + 1) * RADIX + entry]),
        total[2] + (x[0] + x[1]) * splat(x[0], sums.flat[pair * RADIX + entry]),
    )


@routine
def _total(products: Products) -> Complex:
    return products[0] - products[1], products[2] - (products[0] + products[1])
