"""Complex arithmetic for Numba kernels, on a vector of real parts and one of imaginary parts."""

from inspan.core.cpu.jit import routine
from inspan.core.cpu.simd import Vector

Complex = tuple[Vector, Vector]


@routine
def times(a: Complex, x: Complex) -> Complex:
    return a[0] * x[0] - a[1] * x[1], a[0] * x[1] + a[1] * x[0]


@routine
def plus_times(total: Complex, a: Complex, x: Complex) -> Complex:
    return total[0] + a[0] * x[0] - a[1] * x[1], total[1] + a[0] * x[1] + a[1] * x[0]
