"""The FFT of negacyclic_fft.py, in three passes over complex vectors.

The outer pass splits a polynomial into B blocks of 64 points, where B is four or eight. The middle
pass splits a block into eight parts, and the inner pass a part into its points. Entry m of part i
of block b is then the value at root b + B(i + 8m).

A spectrum has a gap after each block. The streams of a pass then fall into different cache sets,
and no load falsely aliases an earlier store.
"""

import numpy as np

from inspan.core.cpu.complex_vectors import Complex
from inspan.core.cpu.jit import inlined, routine
from inspan.core.cpu.simd import aligned_empty
from inspan.fhe.backends.cpu.butterflies import (
    Four,
    forward_eight,
    forward_four,
    get_eight,
    get_four,
    inverse_eight,
    inverse_four,
    put_eight,
    put_four,
)
from inspan.fhe.backends.cpu.intrinsics import (
    LANES,
    REGISTER_LANES,
    REGISTERS,
    load_field,
    store_nearest,
)

RADIX = 8
BLOCK_POINTS = RADIX * RADIX
GAP = 2  # vectors


def twiddle_table(points: int, parts_in_lanes: bool) -> np.ndarray:
    """Returns sets of eight complex vectors: the outer pass's, each block's, then each part's."""
    blocks = points // BLOCK_POINTS
    roots = (4 * np.arange(blocks * RADIX).reshape(RADIX, blocks).T + 1) / (2 * points)
    inner = roots if parts_in_lanes else roots.reshape(-1, 1)
    passes = BLOCK_POINTS * roots[:1, :1], RADIX * roots[:, :1], inner
    half_turns = np.vstack([each * np.ones(LANES) for each in passes])
    angles = np.pi * (half_turns[:, None] * np.arange(RADIX)[:, None] % 2)
    table = aligned_empty((len(angles), RADIX, 2, LANES), np.dtype(np.float64))
    return np.stack([np.cos(angles), np.sin(angles)], 2, out=table)


def empty_spectra(rows: int, blocks: int, span: int) -> np.ndarray:
    """Allocates `rows` spectra, whose blocks have `span` vectors each."""
    return aligned_empty((rows, blocks * (span + GAP) * 2 * LANES), np.dtype(np.float64))


@inlined
def forward_outer(
    digits: np.ndarray, field: tuple[int, int], table: np.ndarray, spectrum: np.ndarray, span: int
) -> None:
    """The outer pass over one level of digits. `field` is the shift and width of that level."""
    stride, pitch = span * LANES, span + GAP
    for first in range(0, stride, REGISTER_LANES):
        at, register = divmod(first // REGISTER_LANES, REGISTERS)
        x = _fields(digits, first, stride, field)
        if len(digits) == 2 * 4 * stride:
            put_four(
                spectrum, at, pitch, register, forward_four(x, get_four(table, 0, 1, register))
            )
        else:
            y = x + _fields(digits, first + 4 * stride, stride, field)
            put_eight(
                spectrum, at, pitch, register, forward_eight(y, get_eight(table, 0, 1, register))
            )


@inlined
def inverse_outer(spectrum: np.ndarray, span: int, table: np.ndarray, words: np.ndarray) -> None:
    stride, pitch = span * LANES, span + GAP
    for first in range(0, stride, REGISTER_LANES):
        at, register = divmod(first // REGISTER_LANES, REGISTERS)
        if len(words) == 2 * 4 * stride:
            x = inverse_four(
                get_four(spectrum, at, pitch, register), get_four(table, 0, 1, register)
            )
            _round(words, first, stride, x)
        else:
            y = inverse_eight(
                get_eight(spectrum, at, pitch, register), get_eight(table, 0, 1, register)
            )
            _round(words, first, stride, y[:4])
            _round(words, first + 4 * stride, stride, y[4:])


@inlined
def forward_pass(
    spectra: np.ndarray, firsts: range, stride: int, table: np.ndarray, number: int
) -> None:
    """Transforms eight vectors from each of `firsts`, in place, with one set of twiddles."""
    for first in firsts:
        for register in range(REGISTERS):
            x = get_eight(spectra, first, stride, register)
            twiddles = get_eight(table, number * RADIX, 1, register)
            put_eight(spectra, first, stride, register, forward_eight(x, twiddles))


@inlined
def inverse_pass(
    spectra: np.ndarray, firsts: range, stride: int, table: np.ndarray, number: int
) -> None:
    for first in firsts:
        for register in range(REGISTERS):
            x = get_eight(spectra, first, stride, register)
            twiddles = get_eight(table, number * RADIX, 1, register)
            put_eight(spectra, first, stride, register, inverse_eight(x, twiddles))


@routine
def _field(digits: np.ndarray, first: int, field: tuple[int, int]) -> Complex:
    return load_field(digits, first, *field), load_field(digits, len(digits) // 2 + first, *field)


@routine
def _fields(digits: np.ndarray, first: int, stride: int, field: tuple[int, int]) -> Four:
    return (
        _field(digits, first, field),
        _field(digits, first + stride, field),
        _field(digits, first + 2 * stride, field),
        _field(digits, first + 3 * stride, field),
    )


@routine
def _round(words: np.ndarray, first: int, stride: int, x: Four) -> None:
    for m in range(4):
        store_nearest(words, first + m * stride, x[m][0])
        store_nearest(words, len(words) // 2 + first + m * stride, x[m][1])
