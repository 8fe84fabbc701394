"""NumPy's own functions on encrypted arrays, eager and traced, against NumPy on plain ones."""

import operator

import numpy as np
import pytest

from inspan import fhe
from tests.fhe.arrays.test_integers import TYPES, assert_holds, edges, encrypt
from tests.fhe.clear import clear_evaluator
from tests.fhe.pairs import TUNED, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

BOOL = np.dtype(bool)
NARROW = [BOOL, *map(np.dtype, ["i1", "u1", "i1", "u1", "i2"])]
UFUNCS = [np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.divmod, np.square]
UFUNCS += [np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift]
UFUNCS += [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
UFUNCS += [np.logical_and, np.logical_or, np.logical_xor, np.logical_not]
UFUNCS += [np.minimum, np.maximum, np.negative, np.positive, np.absolute]
REDUCTIONS = ["any", "all", "min", "max", "sum"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def sample(rng, shape, dtype):
    """Often at the ends of the type, and with ties."""
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    spread = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, spread, rng.choice(edges(np.dtype(dtype)), shape))


def some_shape(rng, most=3):
    return tuple(pick(rng, [1, 2, 2, 3, 3, 5, 0]) for _ in range(rng.integers(most + 1)))


def check(function, *arguments, hidden=(0,), jit=False):
    """The same results as NumPy, or the same kind of error."""
    ours = [encrypt(each) if at in hidden else each for at, each in enumerate(arguments)]
    with clear_evaluator(shallow=jit)[0]:
        try:
            expected = function(*arguments)
        except (ValueError, TypeError, OverflowError, IndexError) as error:
            kinds = ValueError, TypeError, OverflowError, IndexError
            with pytest.raises(next(kind for kind in kinds if isinstance(error, kind))):
                function(*ours)
            return
        found = (fhe.jit(function) if jit else function)(*ours)
    pairs = zip(found, expected, strict=True) if type(expected) is tuple else [(found, expected)]
    for result, value in pairs:
        assert_holds(result, np.asarray(value))


@pytest.mark.parametrize("ufunc", UFUNCS)
def test_ufuncs(ufunc):
    rng = np.random.default_rng(UFUNCS.index(ufunc))
    for case, types in enumerate(["??", "bB", "Bb", "?B", "bb", "hb"]):
        arguments = sample(rng, (4, 1), np.dtype(types[0])), sample(rng, 5, np.dtype(types[1]))
        hidden = [(0, 1), (1,), (0,)][case % 3] if ufunc.nin == 2 else (0,)
        check(ufunc, *arguments[: ufunc.nin], hidden=hidden, jit=case > 3)


@pytest.mark.parametrize("name", [*REDUCTIONS, "argmin", "argmax", "cumsum", "sort"])
def test_along_axes(name):
    rng = np.random.default_rng(list(name.encode()))
    for case in range(30):
        values = sample(rng, some_shape(rng), pick(rng, NARROW if case > 2 else TYPES))
        axes = [None, *range(-values.ndim, values.ndim), values.ndim + 1]
        axes += [(), (0, -1)] * (name in REDUCTIONS)
        options = {"axis": pick(rng, axes)} if case % 5 else {}
        if name not in ("sort", "cumsum"):
            options["keepdims"] = case % 3 == 0
        if "sum" in name:
            options["dtype"] = pick(rng, [None, *TYPES])
        owner = np if case % 2 or name == "sort" else None

        def function(x, owner=owner, options=options):
            return getattr(owner, name)(x, **options) if owner else getattr(x, name)(**options)

        check(function, values, jit=case % 4 == 0)


@pytest.mark.parametrize("count", [6, 17, 33, 300])
def test_long_axes(count):
    values = sample(np.random.default_rng(count), count, np.int8)
    for function in np.argmax, np.argmin, np.cumsum, np.max:
        check(function, values)
    check(lambda x: np.sort(x[:70]), values)
    check(np.argmax, np.arange(count, dtype=np.int16))


@pytest.mark.parametrize("count", range(2, 11))
def test_the_network_sorts_every_sequence_of_bits(count):
    check(np.sort, np.arange(1 << count)[:, None] >> np.arange(count) & 1 == 1)


@pytest.mark.parametrize("function", [operator.matmul, np.dot])
def test_products(function):
    rng = np.random.default_rng(1)
    shapes = [(3,), (2, 3), (3, 3), (3, 2), (2, 3, 3), (2, 1, 2, 3), (3, 0), (0, 3), ()]
    for case in range(70):
        a, b = (sample(rng, pick(rng, shapes), pick(rng, NARROW[:5])) for _ in range(2))
        check(function, a, b, hidden=pick(rng, [(0,), (0,), (1,), (0, 1)]), jit=case % 4 == 0)


@pytest.mark.parametrize("types", ["bbi", "Bbh", "BBI", "bhb", "?bi", "Bll", "BLL"])
def test_plain_matrices_that_share_pairs(types):
    rng, (left, right, dtype) = np.random.default_rng(2), map(np.dtype, types)
    rows, columns = (70, 18) if types == "?bi" else (6, 5) if right.itemsize < 8 else (3, 2)
    x, weights = sample(rng, (9, rows), left), sample(rng, (rows, columns), right)
    check(lambda x, w: np.matmul(x, w, dtype=dtype), x, weights)


def test_a_matrix_too_large_to_fold_joins_the_batch(monkeypatch):
    monkeypatch.setattr("inspan.fhe.arrays.routines.products.MAX_GATES", 100)
    rng = np.random.default_rng(3)
    check(operator.matmul, sample(rng, (2, 5), np.int8), sample(rng, (5, 3), np.int16))


def test_powers_and_clipping():
    x = np.int8([[-128], [-3], [0], [1], [7], [127]])
    for power in 0, 1, 2, 5, 127, 128, -1, True, np.uint8([0, 3, 4]), np.int8([1, -1]), [2, 3]:
        check(operator.pow, x, power)
    for bounds in (-5, 5), (None, 3), (0, None), (5, -5), (0, 15), (np.uint8([1, 200]), 300):
        check(lambda x, low, high: np.clip(x, low, high), x, *bounds)
    check(lambda x, low, high: x.clip(low, high), x, x[::-1], x.T, hidden=(0, 1, 2))
    check(np.clip, x, np.int8(-1), np.uint8(9), hidden=(2,))
    with clear_evaluator()[0]:
        assert_holds(np.clip(encrypt(x), -1000, 1000), x)
        assert_holds(np.clip(encrypt(x), max=0), np.minimum(x, 0))


def test_array_equal():
    x = np.int8([[1, -2], [3, 4]])
    for other in x, x.astype(np.int16), x.astype(np.uint8), x.T, x[0], x.tolist():
        check(np.array_equal, x, other)
        check(np.array_equal, other, x, hidden=(1,))
    check(np.array_equal, x[:0], x[:0], hidden=(0, 1))


@pytest.mark.parametrize("entries", [0, 1, 2, 3, 7, 16, 100, 128, 200, 256, 300])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_lookup_at_every_index(entries, dtype):
    rng, index = np.random.default_rng(entries), np.arange(256).astype(dtype)
    table = sample(rng, (entries, *pick(rng, [(), (2,)])), pick(rng, NARROW[:3]))
    nothing = np.zeros(table.shape[1:], table.dtype)
    expected = np.array([table[i] if -entries <= i < entries else nothing for i in index.tolist()])
    with clear_evaluator()[0]:
        assert_holds(fhe.lookup(table, encrypt(index)), expected)
        if entries <= 16:
            assert_holds(fhe.lookup(encrypt(table), encrypt(index)), expected)
    assert_holds(fhe.lookup(encrypt(table), index), expected)
    np.testing.assert_array_equal(fhe.lookup(table, index), expected, strict=True)


def test_lookup_with_wide_indices_and_bits():
    table = np.int16([5, -6, 7])
    with clear_evaluator()[0]:
        for dtype in np.int64, np.uint64, np.int16:
            index = np.concatenate([edges(dtype), np.array([2, 258], dtype)])
            expected = [table[i] if -3 <= i < 3 else 0 for i in index.tolist()]
            assert_holds(fhe.lookup(table, encrypt(index)), np.int16(expected))
        assert_holds(fhe.lookup(table, encrypt(True)), np.array(-6, np.int16))
    assert_holds(fhe.lookup(encrypt(table), [1, 2**62, -(2**63)]), np.int16([-6, 0, 0]))


@pytest.mark.parametrize("hidden", [(0,), (0, 1)])
def test_take(hidden):
    x = sample(np.random.default_rng(4), (2, 3, 2), np.int8)
    for axis in None, 0, 1, -1, 3:
        for index in np.int8(1), np.int8([[0, -1, 1]]):
            check(lambda x, i, axis=axis: np.take(x, i, axis), x, index, hidden=hidden)
    check(lambda x, i: x.take(i), x, [12])


def test_rearranging_needs_no_evaluator_and_gives_views():
    def program(x):
        views = np.flip(x, 1), np.moveaxis(x, 0, -1), np.swapaxes(x, 0, 1), np.transpose(x)
        views += np.squeeze(x), np.expand_dims(x, 1), np.reshape(x, -1), np.ravel(x)
        copies = np.copy(x), np.roll(x, 1, axis=1), np.stack([x, x], 1), np.concatenate([x, x])
        copies += np.astype(x, np.int32), np.ravel(x[..., ::-1]), np.ravel(x[0, ::2, 0])
        x[0, 0] = x[1, 1]
        assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)) == ((2, 3, 1), 3, 6, 3)
        return views + copies

    x = np.arange(6, dtype=np.int8).reshape(2, 3, 1)
    for found, expected in zip(program(encrypt(x)), program(x), strict=True):
        assert_holds(found, expected)


def test_in_place_forms_write_through_views():
    def program(x):
        x = x.copy()
        view = x[:, ::-1]
        view.sort()
        view **= 2
        view @= np.int8([[1, 2], [3, -4]])
        return x

    for jit in False, True:
        check(program, np.int8([[3, -1], [2, 5]]), jit=jit)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sorting_in_place_along_each_axis(axis, jit):
    def program(x):
        x = x.copy()
        x.sort(axis, kind="stable")
        return x

    for dtype in np.int8, BOOL:
        check(program, sample(np.random.default_rng(5), (3, 2, 4), dtype), jit=jit)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sort(x, 0),
        lambda x: np.cumsum(x, 0, np.int8),
        lambda x: np.int8([[1, 2], [3, -4]]) @ x,
        lambda x: np.take(x, x[0] & 1, 1),
        lambda x: np.max(x, ()),
        lambda x: np.clip(x, None, None),
    ],
)
def test_results_are_new_arrays_in_c_order(function, jit):
    def program(x):
        result = function(x)
        result.reshape(-1)[1:3] += 50
        return result, x

    check(program, np.int8([[3, -2, 9], [2, 5, -7]]), jit=jit)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_bits_and_integers_are_views_of_each_other(dtype):
    values, width = edges(dtype), 8 * dtype.itemsize
    x = encrypt(values)
    bits = x[::-1].to_bits()
    assert_holds(
        bits, np.array([[v >> p & 1 for p in range(width)] for v in values.tolist()[::-1]], bool)
    )
    octets = bits.reshape(len(values), -1, 8).to_integers(np.uint8)
    bits[:, 0] = encrypt(True)
    values |= 1
    assert_holds(x, values)
    assert_holds(octets, values[::-1, None].astype(dtype.newbyteorder("<")).view(np.uint8))
    assert_holds(np.concatenate([octets[0], octets[0]]), np.tile(values[-1:].view("u1"), 2))
    three = (values[::-1] & 7).astype(np.int16)
    assert_holds(bits[:, :3].to_integers("u2"), three.astype(np.uint16))
    assert_holds(bits[:, :3].to_integers("i2"), (three ^ 4) - 4)


def test_integers_from_a_list_that_ends_in_the_middle_of_one():
    x = encrypt([True] * 8 + [False] * 3)[:8].to_integers(np.uint8)
    assert_holds(np.stack([x, encrypt(np.uint8(5))]), np.uint8([255, 5]))


def test_plain_left_operands_work_as_they_did_before_there_were_ufuncs():
    bits, x = np.array([True, False]), np.uint8([200, 7])
    with clear_evaluator()[0]:
        for plain in np.array([1, 1]), np.uint8(1), np.ma.array([1, 1]):
            assert_holds(plain & encrypt(bits), bits)
            assert_holds(plain ^ encrypt(bits), ~bits)
        assert_holds(np.array([1, 1]) == encrypt(bits), bits)
        assert_holds(np.ma.array(x) - encrypt(x), x - x)
        assert_holds(np.array([2**70, -1], object) > encrypt(x), bits)
        assert_holds(divmod(np.uint8(9), encrypt(x))[1], 9 % x)


@pytest.mark.parametrize("device", TUNED)
def test_under_real_encryption(device):
    x, weights = np.int8([[5, -128, 5], [0, 127, -9]]), np.int16([[3, -1], [0, 7], [-100, 2]])
    with fhe.Evaluator(pair()[1], device):
        for function in np.sort, np.argmin, lambda x: x @ weights:
            assert_holds(function(encrypt(x)), np.asarray(function(x)))
        table = np.arange(256, dtype=np.uint8) * 37
        assert_holds(fhe.lookup(table, encrypt(x)), table[x])


def test_misuse():
    x, plain = encrypt(np.uint8([200, 7])), np.uint8([1, 2])
    with pytest.raises(RuntimeError, match="argmax on encrypted values needs an evaluator"):
        x.argmax()
    for misuse, error, reason in [
        (lambda: np.median(x), TypeError, "numpy.median does not take encrypted"),
        (lambda: np.sqrt(x), TypeError, "numpy.sqrt does not take encrypted"),
        (lambda: np.add.reduce(x), TypeError, r"numpy.add.reduce does not take"),
        (lambda: np.max(x, initial=3), TypeError, r"only \(a, axis, keepdims\).*'initial'"),
        (lambda: np.any(x, 0, plain), TypeError, "too many"),
        (lambda: np.add(x, x, where=[True, False]), TypeError, "'where'"),
        (lambda: np.take(x, [5], mode="wrap"), TypeError, "'mode'"),
        (lambda: np.where(x), TypeError, "takes only"),
        (lambda: operator.iadd(plain, x), TypeError, r"'out'.*\+="),
        (lambda: np.take(plain, x), TypeError, r"fhe\.lookup"),
        (lambda: plain / x, TypeError, "Use //"),
        (lambda: x**x, TypeError, "power must be plain"),
        (lambda: plain**x, TypeError, "power must be plain"),
        (lambda: 2**x, TypeError, "power must be plain"),
        (lambda: plain.__setitem__(0, x[0]), TypeError, r"fhe\.stack"),
        (lambda: [5, 6][x[0]], TypeError, r"fhe\.lookup"),
        (lambda: int(x[0]), TypeError, "decrypt"),
        (lambda: np.take(x, 2**64 - 1), IndexError, "beyond"),
        (lambda: np.take(x, 0, axis=()), TypeError, "integer"),
        (lambda: np.cumsum(x, axis=()), TypeError, "integer"),
        (lambda: x**0.5, TypeError, "booleans or integers"),
        (lambda: x @ [0.5, 1], TypeError, "booleans or integers"),
        (lambda: np.matmul(x, np.int8([1, 2]), dtype="u4"), TypeError, "do not cast"),
        (lambda: fhe.lookup([0.5], x), TypeError, "booleans or integers"),
        (lambda: fhe.lookup(3, x), ValueError, "at least one axis"),
        (lambda: fhe.lookup(np.zeros(1 << 16, int), x), ValueError, "the limit is"),
        (lambda: x.to_bits().reshape(-1).to_integers("u1"), ValueError, "from 1 to 8 bits"),
        (lambda: x.to_bits().to_integers(bool), TypeError, "integer type"),
    ]:
        with clear_evaluator()[0], pytest.raises(error, match=reason):
            misuse()
