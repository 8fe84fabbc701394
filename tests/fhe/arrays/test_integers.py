"""Encrypted integers as users hold them, against NumPy."""

import io
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

from inspan import fhe
from tests.fhe.circuits.test_arithmetic import BINARY, UNARY
from tests.fhe.clear import clear_evaluator
from tests.fhe.pairs import TUNED, pair

TYPES = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
OURS = BINARY | {"minimum": fhe.minimum, "maximum": fhe.maximum}
OURS |= {"negative": operator.neg, "abs": abs, "~": operator.invert}

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def encrypt(values):
    return pair()[0].encrypt(values)


def assert_holds(encrypted, expected):
    assert (encrypted.dtype, encrypted.shape) == (expected.dtype, expected.shape)
    assert_array_equal(pair()[0].decrypt(encrypted), expected, strict=True)


def edges(dtype):
    limits = np.iinfo(dtype)
    return np.unique(
        np.array([limits.min, -1, 0, 1, 3, limits.max], object).clip(limits.min).astype(dtype)
    )


@pytest.mark.parametrize("device", TUNED)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_every_operation_on_edge_values_under_encryption(dtype, device):
    a, b = edges(dtype)[:, None], edges(dtype)
    with fhe.Evaluator(pair()[1], device):
        for name, expected in BINARY.items():
            assert_holds(OURS[name](encrypt(a), encrypt(b)), expected(a, b))
        for name, expected in UNARY.items():
            assert_holds(OURS[name](encrypt(b)), expected(b))
        assert_holds(fhe.where(encrypt(a), encrypt(b), a), np.where(a, b, a))
        assert_holds(encrypt(b).sum(), b.sum())
        assert_holds(encrypt(b).astype(bool), b.astype(bool))


@pytest.mark.parametrize("device", TUNED)
def test_known_answers_at_full_security(device):
    secret, cloud = pair(fhe.DEFAULT)
    x, y = secret.encrypt(np.uint8([200, 7])), secret.encrypt(np.int32(-7))
    with fhe.Evaluator(cloud, device):
        results = fhe.where(x > 100, x + 100, x * x), y // 2, y % 2
    assert [secret.decrypt(each).tolist() for each in results] == [[44, 49], -4, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.uint64, np.int64])
def test_edge_values_of_64_bits_at_full_security(dtype):
    secret, cloud = pair(fhe.DEFAULT)
    a, b = edges(dtype)[:, None], edges(dtype)
    with fhe.Evaluator(cloud, "cuda:0"):
        for name in ("+", "*", "//", "%", ">>", "<", "maximum"):
            found = OURS[name](secret.encrypt(a), secret.encrypt(b))
            assert_array_equal(secret.decrypt(found), BINARY[name](a, b), strict=True)


SMALL_TYPES = st.sampled_from([*TYPES[:2], *TYPES[4:6]] * 4 + TYPES + [np.dtype(bool)])


@settings(max_examples=150)
@given(data=st.data(), name=st.sampled_from(list(BINARY)), shallow=st.booleans())
def test_any_types_shapes_and_plain_sides(data, name, shallow):
    shapes = data.draw(
        arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=2, max_side=3)
    )
    first = data.draw(
        arrays.arrays(SMALL_TYPES.filter(lambda t: t.kind != "b"), shapes.input_shapes[0])
    )
    second = data.draw(
        arrays.arrays(SMALL_TYPES, shapes.input_shapes[1]) | st.integers(-300, 300) | st.integers()
    )
    hidden = not isinstance(second, int) and data.draw(st.booleans())
    order = data.draw(st.sampled_from([slice(None), slice(None, None, -1)]))
    ours = [encrypt(first), encrypt(second) if hidden else second][order]
    try:
        expected = np.asarray(BINARY[name](*[first, second][order]))
    except (OverflowError, TypeError) as error:
        expected = type(error) if isinstance(error, OverflowError) else TypeError
    with clear_evaluator(shallow)[0]:
        if isinstance(expected, np.ndarray) and expected.dtype.kind != "f":
            assert_holds(OURS[name](*ours), expected)
        else:
            with pytest.raises(expected if isinstance(expected, type) else TypeError):
                OURS[name](*ours)


def test_comparisons_are_exact_across_all_types():
    a, b = edges(np.int64)[:, None], edges(np.uint64)
    with clear_evaluator()[0]:
        assert_holds(encrypt(a) < encrypt(b), a < b)
        assert_holds(encrypt(a) == b, a == b)
        for number in (-(2**70), -(2**63), 2**64 - 1, 2**64, 2**200):
            assert_holds(encrypt(b) >= number, b >= number)
            assert_holds(number != encrypt(a), number != a)
        assert_holds(
            encrypt([0, 2**64 - 1]) < [[2**70], [-1], [2**63]],
            np.array([[1, 1], [0, 0], [1, 0]], bool),
        )


def test_arithmetic_on_bits():
    a, b = np.array([[False], [True]]), np.array([False, True])
    with clear_evaluator()[0]:
        for compute in (
            lambda a, b: a * 5 - b,
            lambda a, b: a + b,
            lambda a, b: a * b,
            lambda a, b: np.int8(3) - a,
            lambda a, b: sum([a, b, b]),
        ):
            assert_holds(compute(encrypt(a), encrypt(b)), compute(a, b))
        with pytest.raises(TypeError, match="cannot be subtracted"):
            encrypt(a) - b


@pytest.mark.parametrize("source", [*TYPES, np.dtype(bool)], ids=str)
def test_casts_need_no_evaluator(source):
    values = np.array([True, False]) if source.kind == "b" else edges(source)
    for target in TYPES:
        assert_holds(encrypt(values)[::-1].astype(target), values[::-1].astype(target))


@settings(max_examples=60)
@given(data=st.data(), keepdims=st.booleans(), dtype=st.none() | st.sampled_from(TYPES))
def test_sums(data, keepdims, dtype):
    values = data.draw(
        arrays.arrays(SMALL_TYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    )
    axis = data.draw(st.none() | arrays.valid_tuple_axes(values.ndim))
    with clear_evaluator(keepdims)[0]:
        found = encrypt(values).sum(axis, dtype, keepdims=keepdims)
    assert_holds(found, np.asarray(values.sum(axis, dtype, keepdims=keepdims)))


@pytest.mark.parametrize("count", [33, 1100])
@pytest.mark.parametrize("value", [np.int8(-128), np.uint8(255), np.True_])
def test_long_sums_neither_overflow_nor_add_bits_that_cannot_be_set(count, value):
    values, (vm, backend) = np.full((count, 2), value), clear_evaluator()
    values[::3, 1] = 0
    with vm:
        assert_holds(encrypt(values).sum(0), values.sum(0))
    assert sum(backend.batches) < values.size * (4 if values.dtype == bool else 19)


def test_where(coins):
    mask, a, b = coins(3, 1), np.int8([-3, 100]), np.uint8([200, 0])
    vm, backend = clear_evaluator()
    with vm:
        assert_holds(fhe.where(mask, encrypt(a), encrypt(b)), np.where(mask, a, b))
        assert_holds(fhe.where(encrypt(mask), a, 5), np.where(mask, a, 5))
        assert_holds(fhe.where(encrypt(mask), 1, -1), np.where(mask, 1, -1))
        assert_holds(fhe.where(7, encrypt(a), 0), a)
        assert backend.batches == []
        assert_holds(fhe.where(encrypt(mask), encrypt(~mask), True), ~mask)
        bits = encrypt(mask)
        assert_holds(fhe.where(bits, bits, encrypt(b)), np.where(mask, mask, b))


def test_a_square_shares_its_gates_and_divmod_its_division():
    x, (vm, backend) = np.int16([-181, 300]), clear_evaluator()

    def cost(compute):
        backend.batches.clear()
        return compute(), sum(backend.batches)

    with vm:
        a, b = encrypt(x), encrypt(x[::-1])
        (square, of_square), (_, of_product) = cost(lambda: a * a), cost(lambda: a * b)
        (pair_, of_both), (_, of_remainder) = cost(lambda: divmod(a, b)), cost(lambda: a % b)
    assert_holds(square, x * x)
    assert_holds(fhe.stack(pair_), np.stack(divmod(x, x[::-1])))
    assert of_square < 0.6 * of_product
    assert of_both < 1.1 * of_remainder


def test_arrays_behave_as_numpys():
    def program(x, stack, concatenate, roll):
        view = x.T[1]
        x[0] = x[1, ::-1]
        x[:, 2] += 100
        view *= x[1, 0]
        x[1, :2] = (x[0, :2] > 3).astype(np.uint8)
        whole = x
        x -= np.int32([1, 2, 70_000])
        mixed = concatenate([x.reshape(-1), x[0].astype(np.uint16), x[0] < 0])
        return whole, view, mixed, roll(stack([x, x[[1, 0]]], -1), 1, 1), +x[None, ..., 0]

    values = np.int16([[1, -2, 3], [32700, 5, -6]])
    with clear_evaluator()[0]:
        ours = program(encrypt(values), fhe.stack, fhe.concatenate, fhe.roll)
    for pair_ in zip(ours, program(values, np.stack, np.concatenate, np.roll), strict=True):
        assert_holds(*pair_)


@pytest.mark.parametrize(
    "values",
    [
        5,
        [[1, -2]],
        2**63,
        np.array([1, 258], ">u2"),
        np.int8([]),
        torch.tensor([3], dtype=torch.int16),
    ],
)
def test_round_trips_through_files(values):
    expected = np.asarray(values)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    for encrypted in (encrypt(values), encrypt(values).astype(np.int64).astype(expected.dtype)):
        encrypted.save(file := io.BytesIO())
        assert_holds(fhe.load(file.getvalue(), fhe.EncryptedIntegers), expected)


def test_a_fresh_integer_takes_four_bytes_a_bit():
    encrypt(np.zeros(1000, np.uint16)).save(file := io.BytesIO())
    assert 64_000 < file.tell() < 65_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["u1", "i2", ">u4", "i8", "u8"])
def test_constants_can_be_assigned_and_joined(dtype, vm):
    limits = np.iinfo(dtype)
    given = np.array([[limits.min, limits.max], [5, 1]], dtype).T
    plain = given.astype(given.dtype.newbyteorder("="))
    for constant in vm.constant(given, dtype), vm.constant(given.tolist(), dtype):
        assert_holds(constant, plain)
    x = encrypt(plain)
    x[0, 0], plain[0, 0] = vm.constant(7, dtype), 7
    joined = fhe.concatenate([x, vm.constant([[1, 0]], dtype), vm.constant(given[:0], dtype)])
    assert_holds(joined, np.concatenate([plain, np.array([[1, 0]], plain.dtype)]))


@pytest.mark.filterwarnings("error")
def test_the_type_of_a_constant_is_never_guessed_quietly(vm):
    for bits in [1, 0], np.uint8([1, 0]), torch.tensor([1, 0]):
        assert_holds(vm.constant(bits), np.array([True, False]))
    assert_holds(vm.constant(np.int16(-5)), np.array(-5, np.int16))
    with pytest.warns(UserWarning, match="becomes a bit") as caught:
        assert_holds(vm.constant(np.uint8(1)), np.array(True))
    assert caught[0].filename == __file__
    for arguments, error, reason in [
        ((5,), ValueError, "give their type"),
        ((np.uint8([5, 1]),), ValueError, "give their type"),
        ((np.uint8(5), bool), ValueError, "other than 0 and 1"),
        ((256, np.uint8), OverflowError, "fit uint8"),
        (([-1, 2**63], np.uint64), OverflowError, "fit uint64"),
        ((1.5, np.uint8), TypeError, "booleans or integers"),
        ((1, float), TypeError, "bool or an integer type"),
    ]:
        with pytest.raises(error, match=reason):
            vm.constant(*arguments)


def test_misuse(vm):
    x = encrypt(np.uint8([200, 7]))
    with pytest.raises(RuntimeError, match="needs an evaluator"):
        x + 1
    for misuse, error, reason in [
        (lambda: bool(x[0]), TypeError, r"fhe\.where"),
        (lambda: max(x[0], x[1]), TypeError, r"fhe\.where"),
        (lambda: x + 256, OverflowError, "256 out of bounds for uint8"),
        (lambda: x + 0.5, TypeError, "booleans or integers, but got float"),
        (lambda: x / 2, TypeError, "Use //"),
        (lambda: x.astype(np.uint64) + np.int8(1), TypeError, "uint64 and int8 is float64"),
        (lambda: x.astype(float), TypeError, "integer type, but got float64"),
        (lambda: x + np.uint8([1, 2, 3]), ValueError, "do not broadcast"),
        (lambda: operator.iadd(x, np.int8(1)), TypeError, "int16.*uint8"),
        (lambda: operator.iadd(x, np.uint8([[1], [2]])), ValueError, r"\(2, 2\)"),
        (lambda: x.sum(1), np.exceptions.AxisError, "out of bounds"),
        (lambda: x.__setitem__(0, 5), TypeError, "Encrypt plain values first"),
        (lambda: np.mean(x), TypeError, "does not take encrypted"),
        (lambda: fhe.minimum(1, 2), TypeError, "needs an encrypted operand"),
        (lambda: vm.and_(x, x), TypeError, "takes bits"),
        (lambda: encrypt(2**64), OverflowError, "fit no type"),
        (lambda: encrypt([-1, 2**63]), OverflowError, "fit no type"),
    ]:
        with vm, pytest.raises(error, match=reason):
            misuse()
    assert_holds(x, np.uint8([200, 7]))
