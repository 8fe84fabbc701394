"""Radix-4 and radix-8 butterflies on complex vectors, in registers.

Output f is Σ_m x_m w_m exp(2πi fm / size), with twiddles w_m and w_0 = 1. Most AMD cores have
separate units for additions and for fused multiply-adds, so the work is spread over both.
"""

from math import sqrt

import numpy as np

from inspan.core.cpu.complex_vectors import Complex, plus_times, times
from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import splat
from inspan.fhe.backends.cpu.intrinsics import LANES, REGISTER_LANES, load_from, store_register

Four = tuple[Complex, Complex, Complex, Complex]
Eight = tuple[Complex, Complex, Complex, Complex, Complex, Complex, Complex, Complex]

_HALF_ROOT = sqrt(0.5)


@routine
def get(array: np.ndarray, index: int, register: int) -> Complex:
    """A complex vector is stored as its real parts, and then its imaginary ones."""
    first = 2 * LANES * index + register * REGISTER_LANES
    return load_from(array, first), load_from(array, first + LANES)


@routine
def get_four(array: np.ndarray, first: int, stride: int, register: int) -> Four:
    a, b = get(array, first, register), get(array, first + stride, register)
    return a, b, get(array, first + 2 * stride, register), get(array, first + 3 * stride, register)


@routine
def get_eight(array: np.ndarray, first: int, stride: int, register: int) -> Eight:
    lower = get_four(array, first, stride, register)
    return lower + get_four(array, first + 4 * stride, stride, register)


@routine
def put_four(array: np.ndarray, first: int, stride: int, register: int, x: Four) -> None:
    for m in range(4):
        at = 2 * LANES * (first + m * stride) + register * REGISTER_LANES
        store_register(array, at, x[m][0])
        store_register(array, at + LANES, x[m][1])


@routine
def put_eight(array: np.ndarray, first: int, stride: int, register: int, x: Eight) -> None:
    put_four(array, first, stride, register, x[:4])
    put_four(array, first + 4 * stride, stride, register, x[4:])


@routine
def _over(x: Complex, w: Complex) -> Complex:
    return x[0] * w[0] + x[1] * w[1], x[1] * w[0] - x[0] * w[1]


@routine
def _two(a: Complex, b: Complex) -> tuple[Complex, Complex]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


@routine
def _twiddled_two(a: Complex, b: Complex, w: Complex) -> tuple[Complex, Complex]:
    """a ± wb in six operations, since a − wb = 2a − (a + wb)."""
    total, two = plus_times(a, b, w), splat(a[0], 2.0)
    return total, (two * a[0] - total[0], two * a[1] - total[1])


@routine
def _finish_four(even: tuple[Complex, Complex], odd: tuple[Complex, Complex]) -> Four:
    (a, b), (c, d) = even, odd
    first, third = _two(a, c)
    return first, (b[0] - d[1], b[1] + d[0]), third, (b[0] + d[1], b[1] - d[0])


@routine
def _finish_eight(even: Four, odd: Four) -> Eight:
    (a, b, c, d), (p, q, r, s) = even, odd
    scale = splat(a[0], _HALF_ROOT)
    y0, y4 = _two(a, p)
    re, im = (q[0] - q[1]) * scale, (q[0] + q[1]) * scale
    y1, y5 = (b[0] + re, b[1] + im), (b[0] - re, b[1] - im)
    y2, y6 = (c[0] - r[1], c[1] + r[0]), (c[0] + r[1], c[1] - r[0])
    re, im = (s[0] + s[1]) * scale, (s[0] - s[1]) * scale
    y3, y7 = (d[0] - re, d[1] + im), (d[0] + re, d[1] - im)
    return y0, y1, y2, y3, y4, y5, y6, y7


@routine
def forward_four(x: Four, w: Four) -> Four:
    even = _twiddled_two(x[0], x[2], w[2])
    odd = _twiddled_two(times(x[1], w[1]), x[3], w[3])
    return _finish_four(even, odd)


@routine
def forward_eight(x: Eight, w: Eight) -> Eight:
    first = _twiddled_two(x[0], x[4], w[4])
    even = _finish_four(first, _twiddled_two(times(x[2], w[2]), x[6], w[6]))
    odd = _finish_four(
        _twiddled_two(times(x[1], w[1]), x[5], w[5]), _twiddled_two(times(x[3], w[3]), x[7], w[7])
    )
    return _finish_eight(even, odd)


@routine
def inverse_four(y: Four, w: Four) -> Four:
    """The inverse, not divided by four. It is the forward butterfly with outputs reversed."""
    x = _finish_four(_two(y[0], y[2]), _two(y[1], y[3]))
    return (
        x[0],
        _over(x[3], w[1]),
        _over(x[2], w[2]),
        _over(x[1], w[3]),
    )


@routine
def inverse_eight(y: Eight, w: Eight) -> Eight:
    even = _finish_four(_two(y[0], y[4]), _two(y[2], y[6]))
    odd = _finish_four(_two(y[1], y[5]), _two(y[3], y[7]))
    x = _finish_eight(even, odd)
    return (
        x[0],
        _over(x[7], w[1]),
        _over(x[6], w[2]),
        _over(x[5], w[3]),
        _over(x[4], w[4]),
        _over(x[3], w[5]),
        _over(x[2], w[6]),
        _over(x[1], w[7]),
    )
