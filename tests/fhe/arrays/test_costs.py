"""The bootstraps that whole functions really take, beside their results."""

import operator

import numpy as np
import pytest

from inspan import fhe
from tests.fhe.arrays.test_integers import assert_holds, encrypt
from tests.fhe.clear import clear_evaluator


def spent(function, *values):
    vm, backend = clear_evaluator()
    with vm:
        assert_holds(function(*map(encrypt, values)), np.asarray(function(*values)))
    return sum(backend.batches)


def test_a_table_of_256_bytes():
    table = np.random.default_rng(0).integers(256, size=256, dtype=np.uint8)
    assert spent(lambda x: fhe.lookup(table, x), np.arange(256, dtype=np.uint8)) <= 140 * 256


def test_a_plain_matrix_of_bytes():
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-128, 128, shape, np.int8) for shape in (64, (64, 10)))
    assert spent(lambda x: np.matmul(x, weights, dtype=np.int32), x) <= 25 * weights.size


def test_a_long_sum():
    x = np.random.default_rng(0).integers(1 << 16, size=1024, dtype=np.uint16)
    assert spent(lambda x: x.sum(dtype=np.uint32), x) <= 22_100


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, np.maximum])
@pytest.mark.parametrize("dtype", [np.int8, np.uint32])
def test_tracing_a_single_operator_loses_nothing(function, dtype):
    values = np.array(100, dtype), np.array(77, dtype)
    assert spent(fhe.jit(function), *values) <= spent(function, *values)
