import subprocess
import sys

import numba
import numpy as np
import pytest

from inspan.core.cpu import gathers, simd


@numba.njit
def arithmetic(x, y, out):
    a, b = simd.load(x, 1), simd.load(y, 0)
    simd.store(out, 0, a * b - simd.splat(x, 2.0) + a)
    simd.store(out, 1, simd.select(0b1001, simd.nearest_integer(a), b))
    return simd.total(a), simd.lanes_of(x)


@numba.njit
def conjugate(numbers, index, offsets):
    simd.prefetch(numbers, 1 << 40)
    real, imaginary = gathers.gather_complex(numbers, index, offsets)
    gathers.scatter_complex(numbers, index, offsets, (real, simd.splat(real, 0) - imaginary))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic(dtype):
    lanes = simd.FLOAT_VECTOR_BYTES // dtype().itemsize
    x, y = np.random.default_rng(0).normal(size=(2, 2, lanes)).astype(dtype)
    out = simd.aligned_empty((2, lanes), np.dtype(dtype))
    assert arithmetic(x, y, out) == (pytest.approx(x[1].sum(), abs=1e-5), lanes)
    np.testing.assert_allclose(out[0], x[1] * y[0] - 2 + x[1], atol=20 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(
        out[1], np.where(np.isin(range(lanes), [0, 3]), np.rint(x[1]), y[0])
    )
    assert out.ctypes.data % simd.VECTOR_BYTES == 0


@numba.njit
def word_arithmetic(x, y, out):
    simd.store(out, 0, simd.load(x, 0) * simd.load(y, 0) - simd.splat(x, 7) + simd.load(x, 0))


def test_integers_wrap_around():
    x, y, out = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 16), np.int32)
    word_arithmetic(x, y, out)
    np.testing.assert_array_equal(out, x * y - 7 + x)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_gather_and_scatter(dtype):
    numbers = (np.arange(64) * (1 + 2j)).astype(dtype)
    offsets = np.random.default_rng(0).permutation(64)[
        : 2 * simd.FLOAT_VECTOR_BYTES // numbers.itemsize
    ]
    expected = np.where(np.isin(np.arange(64), offsets ^ 21), numbers.conj(), numbers)
    conjugate(numbers.view(numbers.real.dtype), 21, offsets)
    np.testing.assert_array_equal(numbers, expected)


@numba.njit
def move_lines(source, target, index, other, parts):
    real, imaginary = gathers.gather_lines(source, index, other)
    simd.store(parts, 0, real)
    simd.store(parts, 1, imaginary)
    gathers.scatter_lines(target, index, other, (real, imaginary))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_lines(dtype):
    lanes = simd.FLOAT_VECTOR_BYTES // dtype().itemsize
    source, parts = np.arange(1, 129, dtype=dtype).reshape(64, 2), np.empty((2, lanes), dtype)
    for index in range(64):
        target, places = np.zeros_like(source), index ^ np.r_[: lanes // 2, 32 : 32 + lanes // 2]
        move_lines(source, target, index, 32, parts)
        np.testing.assert_array_equal(parts.T, source[places])
        np.testing.assert_array_equal(target, source * np.isin(range(64), places)[:, None])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_polynomial(dtype):
    x = np.arange(simd.FLOAT_VECTOR_BYTES // dtype().itemsize, dtype=dtype)
    expected = np.polyval([2, -3, 0.5], x)
    numba.njit(lambda x: simd.store(x, 0, simd.polynomial(simd.load(x, 0), (2.0, -3.0, 0.5))))(x)
    np.testing.assert_array_equal(x, expected)


def test_bit_counts():
    counts = numba.njit(lambda n: (simd.parity(n), simd.trailing_zeros(n)))
    assert [counts(n) for n in (1, 12, 7 << 40)] == [(1, 0), (0, 2), (1, 40)]


@pytest.mark.slow
def test_the_kernel_cache_follows_routines_and_survives_damage(tmp_path):
    routine = "from inspan.core.cpu.jit import routine\n@routine\ndef offset():\n    return {}\n"
    (tmp_path / "entry.py").write_text(
        "from inspan.core.cpu.jit import kernel\nfrom helper import offset\n"
        "@kernel\ndef answer():\n    return 40 + offset()\n"
    )

    def run():
        code = "from entry import answer; print(answer(), len(answer.stats.cache_hits))"
        command = [sys.executable, "-B", "-c", code]
        return subprocess.check_output(command, cwd=tmp_path).split()

    (tmp_path / "helper.py").write_text(routine.format(2))
    assert [run(), run()] == [[b"42", b"0"], [b"42", b"1"]]
    (tmp_path / "helper.py").write_text(routine.format(3))
    assert run() == [b"43", b"0"]
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"damaged")
    assert [run(), run()] == [[b"43", b"0"], [b"43", b"1"]]
