"""The transforms of spectrum.py, on one polynomial in each SIMD lane, two stages to a pass.

`words` is [coefficient, lane]. A spectrum is [point, real or imaginary, lane], with a gap after
every 32 points, so that the four streams of a pass do not fall into the same sets of the cache.
"""

import numpy as np

from inspan.core.jit import routine
from inspan.core.simd import Vector, load, splat, store
from inspan.fhe.backends.cpu.words import load_field, store_nearest

Point = tuple[Vector, Vector]
Four = tuple[Point, Point, Point, Point]

GAP_BITS = 5


@routine
def get(spectrum: np.ndarray, point: int) -> Point:
    slot = point + (point >> GAP_BITS)
    return load(spectrum, 2 * slot), load(spectrum, 2 * slot + 1)


@routine
def put(spectrum: np.ndarray, point: int, value: Point) -> None:
    slot = point + (point >> GAP_BITS)
    store(spectrum, 2 * slot, value[0])
    store(spectrum, 2 * slot + 1, value[1])


@routine
def multiply_add(total: Point, x: Point, factor: complex) -> Point:
    re, im = splat(x[0], factor.real), splat(x[0], factor.imag)
    return total[0] + x[0] * re - x[1] * im, total[1] + x[0] * im + x[1] * re


@routine
def _split(a: Point, b: Point, twiddle: complex) -> tuple[Point, Point]:
    """a ± wb in six operations, since a − wb = 2a − (a + wb)."""
    total, two = multiply_add(a, b, twiddle), splat(a[0], 2.0)
    return total, (two * a[0] - total[0], two * a[1] - total[1])


@routine
def _join(a: Point, b: Point, twiddle: complex) -> tuple[Point, Point]:
    re, im = splat(a[0], twiddle.real), splat(a[0], twiddle.imag)
    x, y = a[0] - b[0], a[1] - b[1]
    return (a[0] + b[0], a[1] + b[1]), (x * re + y * im, y * re - x * im)


@routine
def _family(twiddles: np.ndarray, node: int) -> tuple[complex, complex, complex]:
    return twiddles[node], twiddles[2 * node], twiddles[2 * node + 1]


@routine
def _split_four(x: Four, family: tuple[complex, complex, complex]) -> Four:
    a, c = _split(x[0], x[2], family[0])
    b, d = _split(x[1], x[3], family[0])
    a, b = _split(a, b, family[1])
    c, d = _split(c, d, family[2])
    return a, b, c, d


@routine
def _join_four(x: Four, family: tuple[complex, complex, complex]) -> Four:
    a, b = _join(x[0], x[1], family[1])
    c, d = _join(x[2], x[3], family[2])
    a, c = _join(a, c, family[0])
    b, d = _join(b, d, family[0])
    return a, b, c, d


@routine
def _get_four(spectrum: np.ndarray, first: int, stride: int) -> Four:
    a, b = get(spectrum, first), get(spectrum, first + stride)
    return a, b, get(spectrum, first + 2 * stride), get(spectrum, first + 3 * stride)


@routine
def _put_four(spectrum: np.ndarray, first: int, stride: int, x: Four) -> None:
    put(spectrum, first, x[0])
    put(spectrum, first + stride, x[1])
    put(spectrum, first + 2 * stride, x[2])
    put(spectrum, first + 3 * stride, x[3])


@routine
def _digit(words: np.ndarray, point: int, points: int, shift: int, bits: int) -> Point:
    return load_field(words, point, shift, bits), load_field(words, points + point, shift, bits)


@routine
def _round(words: np.ndarray, point: int, points: int, value: Point) -> None:
    store_nearest(words, point, value[0])
    store_nearest(words, points + point, value[1])


@routine
def forward(
    words: np.ndarray, shift: int, bits: int, twiddles: np.ndarray, spectrum: np.ndarray
) -> None:
    """The spectrum of one signed field of the words."""
    points = len(twiddles)
    stride, family = points // 4, _family(twiddles, 1)
    for j in range(stride):
        x = (
            _digit(words, j, points, shift, bits),
            _digit(words, j + stride, points, shift, bits),
            _digit(words, j + 2 * stride, points, shift, bits),
            _digit(words, j + 3 * stride, points, shift, bits),
        )
        _put_four(spectrum, j, stride, _split_four(x, family))
    nodes = 4
    while stride >= 4:
        stride //= 4
        for node in range(nodes):
            family = _family(twiddles, nodes + node)
            for j in range(4 * stride * node, 4 * stride * node + stride):
                _put_four(spectrum, j, stride, _split_four(_get_four(spectrum, j, stride), family))
        nodes *= 4
    if stride == 2:
        for node in range(nodes):
            a, b = _split(
                get(spectrum, 2 * node), get(spectrum, 2 * node + 1), twiddles[nodes + node]
            )
            put(spectrum, 2 * node, a)
            put(spectrum, 2 * node + 1, b)


@routine
def inverse(spectrum: np.ndarray, twiddles: np.ndarray, words: np.ndarray) -> None:
    """Spoils the spectrum."""
    points = len(twiddles)
    nodes = 4
    while 4 * nodes <= points:
        nodes *= 4
    stride = points // nodes
    if stride == 2:
        for node in range(nodes):
            a, b = _join(
                get(spectrum, 2 * node), get(spectrum, 2 * node + 1), twiddles[nodes + node]
            )
            put(spectrum, 2 * node, a)
            put(spectrum, 2 * node + 1, b)
    while nodes > 4:
        nodes //= 4
        for node in range(nodes):
            family = _family(twiddles, nodes + node)
            for j in range(4 * stride * node, 4 * stride * node + stride):
                _put_four(spectrum, j, stride, _join_four(_get_four(spectrum, j, stride), family))
        stride *= 4
    family = _family(twiddles, 1)
    for j in range(stride):
        x = _join_four(_get_four(spectrum, j, stride), family)
        _round(words, j, points, x[0])
        _round(words, j + stride, points, x[1])
        _round(words, j + 2 * stride, points, x[2])
        _round(words, j + 3 * stride, points, x[3])
