"""The circuits of integer operations, evaluated without encryption, against NumPy."""

import operator
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan import fhe
from inspan.fhe.circuits.arithmetic import Arithmetic
from inspan.fhe.circuits.compiler import Bit, plan_of
from inspan.fhe.circuits.netlist import TRUE, Netlist
from inspan.fhe.circuits.operations import COMPARISONS, Operation
from inspan.fhe.scheme.plaintext import bits_of, integers_of

BINARY = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
UNARY = {"negative": np.negative, "abs": np.abs, "~": np.invert}

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def plan_for(name, dtype, signature, shallow=False):
    signed, width = np.dtype(dtype).kind == "i", 8 * np.dtype(dtype).itemsize
    operation = Operation(name, width, signed, tuple((k, signed) for k in range(len(signature))))
    return plan_of(operation, signature, fhe.DEFAULT, shallow)


def assert_agrees(name, operands, kinds, shallow):
    """Each operand is an array that is secret or public, or a constant scalar."""
    dtype, width = operands[0].dtype, 8 * operands[0].itemsize
    bits = [bits_of(np.atleast_1d(operand), width).T for operand in operands]
    signature = tuple(
        bytes([kind]) * width if kind else own.tobytes()
        for own, kind in zip(bits, kinds, strict=True)
    )
    inputs = np.vstack([own for own, kind in zip(bits, kinds, strict=True) if kind])
    found = plan_for(name, dtype, signature, shallow).evaluate(inputs).T
    found = found[:, 0] if name in COMPARISONS else integers_of(found, dtype)
    np.testing.assert_array_equal(found, (BINARY | UNARY)[name](*operands), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", BINARY | UNARY)
def test_every_value_of_eight_bits(name, dtype):
    operands = list(np.indices((256, 256)).reshape(2, -1).astype(dtype))[: 1 + (name in BINARY)]
    secret, public = Bit.SECRET, Bit.PUBLIC
    for kinds, shallow in [
        ((secret, secret), False),
        ((secret, secret), True),
        ((secret, public), True),
        ((public, secret), False),
    ]:
        assert_agrees(name, operands, kinds[: len(operands)], shallow)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", BINARY)
def test_constants_on_either_side(name, dtype):
    values = np.arange(256).astype(dtype)
    for number, constant in enumerate(values[[0, 1, 2, 3, 7, 8, 10, 64, 127, 128, 129, 254, 255]]):
        assert_agrees(name, [values, constant], (Bit.SECRET, None), number % 2)
        assert_agrees(name, [constant, values], (None, Bit.SECRET), number % 2)


def numbers(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    edges = [n for n in (low, low + 1, -2, -1, 0, 1, 2, 15, 16, 63, 64, high - 1, high) if n >= low]
    return st.sampled_from(edges) | st.integers(low, high)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64])
@settings(max_examples=4)
@given(data=st.data())
@pytest.mark.slow
def test_wider_values(dtype, data):
    pairs = data.draw(st.lists(st.tuples(numbers(dtype), numbers(dtype)), min_size=40, max_size=40))
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    scattered = rng.integers(0, 2**64, (2, 200), np.uint64).astype(dtype)
    scattered >>= rng.integers(0, 8 * scattered.itemsize, scattered.shape).astype(dtype)
    a, b = np.hstack([np.array(pairs, dtype).T, scattered])
    for name in BINARY | UNARY:
        operands = [a, b][: 1 + (name in BINARY)]
        for shallow in (False, True):
            assert_agrees(name, operands, [Bit.SECRET] * len(operands), shallow)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64])
@settings(max_examples=10)
@given(data=st.data(), shallow=st.booleans())
def test_products_by_booths_digits(dtype, data, shallow):
    """Each place also gets every three bits that a digit is read from, among zeros or ones."""
    width = 8 * np.dtype(dtype).itemsize
    netlist = Netlist()
    words = ([netlist.input() for _ in range(width)] for _ in range(2))
    assert Arithmetic(netlist, shallow).booth_terms(*words)
    drawn = np.array(data.draw(st.lists(numbers(dtype), min_size=1, max_size=6)), dtype)
    digits = (np.arange(8, dtype=np.uint64)[:, None] << np.arange(width, dtype=np.uint64)).ravel()
    factors = np.concatenate([drawn, digits.astype(dtype), ~digits.astype(dtype)])
    a, b = (each.ravel() for each in np.meshgrid(drawn, factors))
    assert_agrees("*", [np.append(a, b), np.append(b, a)], [Bit.SECRET] * 2, shallow)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, z: x * y + y * z,
        lambda x, y, z: -(x * y) * z,
        lambda x, y, z: (x + z) * ~y,
        lambda x, y, z: (x * y).astype(np.int64) - z.astype(np.int64),
    ],
)
@pytest.mark.parametrize("dtypes", ["i2 i2 i2", "u2 i2 u2", "u4 u4 u2"])
def test_recoded_products_within_traced_sums(function, dtypes, secret):
    dtypes = dtypes.split()
    circuit = fhe.jit(function).circuit(*(secret.encrypt(np.zeros((), each)) for each in dtypes))

    @settings(max_examples=10)
    @given(st.lists(st.tuples(*map(numbers, dtypes)), min_size=10, max_size=10))
    def agrees(rows):
        values = list(map(np.array, zip(*rows, strict=True), dtypes))
        expected = function(*values)
        np.testing.assert_array_equal(circuit.evaluate(*values)[0].view(expected.dtype), expected)

    agrees()


class WeightedSum(NamedTuple):
    terms: tuple  # the inputs' literals are 2, 4 and so on
    width: int
    constant: int

    def build(self, netlist, operands, shallow):
        terms = [*self.terms, (TRUE, self.constant)]
        return Arithmetic(netlist, shallow).weighted_sum(terms, self.width)


@settings(max_examples=200)
@given(
    terms=st.lists(st.tuples(st.integers(0, 17), st.integers(-300, 300)), max_size=20),
    width=st.integers(1, 16),
    constant=st.integers(-2000, 2000),
    shallow=st.booleans(),
)
def test_any_weighted_sum(terms, width, constant, shallow):
    bits = bits_of(np.arange(256), 8).T
    values = np.vstack([np.zeros(256, int), bits])
    expected = sum(((values[x >> 1] ^ x & 1) * w for x, w in terms), np.full(256, constant))
    generator = WeightedSum(tuple(terms), width, constant)
    plan = plan_of(generator, (bytes([Bit.SECRET]) * 8,), fhe.DEFAULT, shallow)
    np.testing.assert_array_equal(plan.evaluate(bits).T, bits_of(expected % 2**width, width))


@settings(max_examples=60)
@given(heights=st.lists(st.integers(0, 40), min_size=1, max_size=5), seed=st.integers(0, 2**32))
def test_tall_columns_of_inputs(heights, seed):
    """Their adders are chains, whose lengths depend on the carries of the column before."""
    rng, places = np.random.default_rng(seed), np.repeat(np.arange(len(heights)), heights)
    weights = np.append(rng.choice([-1, 1], len(places)) << places, 1)
    bits = rng.random((len(weights), 200)) < np.linspace(0, 1, 200)
    terms = tuple((2 + 2 * place, weight) for place, weight in enumerate(weights.tolist()))
    plan = plan_of(
        WeightedSum(terms, 16, 0), (bytes([Bit.SECRET]) * len(bits),), fhe.DEFAULT, False
    )
    np.testing.assert_array_equal(
        integers_of(plan.evaluate(bits).T, np.dtype("i2")), weights @ bits
    )


SECRET = bytes([Bit.SECRET]) * 64


@pytest.mark.parametrize(
    ("name", "bootstraps", "shallow_depth"),
    [("+", 127, 7), ("<", 64, 7), ("minimum", 192, 8), ("*", 3450, 17), ("//", 6400, 470)],
)
def test_costs_at_64_bits(name, bootstraps, shallow_depth):
    assert plan_for(name, np.uint64, (SECRET, SECRET)).cost.bootstraps <= bootstraps
    assert plan_for(name, np.uint64, (SECRET, SECRET), shallow=True).cost.depth <= shallow_depth


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.int64])
def test_a_traced_product_is_recoded_too(dtype, secret):
    a, b, c = np.random.default_rng(0).integers(0, 2**64, (3, 500), np.uint64).astype(dtype)
    x, y, z = (secret.encrypt(each[0]) for each in (a, b, c))
    signature = (SECRET[: 8 * a.itemsize],) * 2
    assert fhe.jit(operator.mul).cost(x, y) == plan_for("*", dtype, signature).cost
    (found,) = fhe.jit(lambda x, y, z: z - x * y).circuit(x, y, z).evaluate(a, b, c)
    np.testing.assert_array_equal(found.astype(dtype), c - a * b)


@pytest.mark.parametrize(
    ("name", "constant", "bootstraps"),
    [
        ("&", 0xF0F, 0),
        ("<<", 5, 0),
        ("*", 8, 0),
        ("//", 16, 0),
        ("%", 16, 0),
        ("+", 1 << 60, 5),
        ("*", 10, 125),
        ("*", 255, 125),
        ("*", -1, 125),
        ("==", 7, 63),
        ("//", 10, 500),
    ],
)
def test_a_constant_makes_the_circuit_smaller(name, constant, bootstraps):
    signature = SECRET, bits_of(np.array(constant), 64).tobytes()
    assert plan_for(name, np.uint64, signature).cost.bootstraps <= bootstraps


@pytest.mark.parametrize(("name", "bootstraps"), [("^", 0), ("|", 0), (">>", 0), ("*", 2600)])
def test_so_do_plain_values_that_differ(name, bootstraps):
    signature = SECRET, bytes([Bit.PUBLIC]) * 64
    assert plan_for(name, np.int64, signature).cost.bootstraps <= bootstraps
