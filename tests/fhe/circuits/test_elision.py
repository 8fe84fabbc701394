"""Eliding bootstraps keeps a circuit's values and its safety, and never adds to its cost."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan import fhe
from inspan.fhe.circuits import budget
from inspan.fhe.circuits.arithmetic import Arithmetic
from inspan.fhe.circuits.compiler import Bit, plan_of
from inspan.fhe.circuits.operations import Operation, Summation
from inspan.fhe.scheme import noise
from inspan.fhe.scheme.plaintext import bits_of
from tests.fhe.circuits.audit import audit
from tests.fhe.circuits.netlists import bristol_text, random_gates
from tests.fhe.pairs import SECURE


class Written(NamedTuple):
    """A generator from a function of a netlist and its input bits."""

    write: object

    def build(self, netlist, operands, shallow):
        return self.write(netlist, operands[0])


class PlainGates:
    """A netlist's methods, on arrays of booleans."""

    and_, xor = np.logical_and, np.logical_xor

    def majority(self, a, b, c):
        return a & b | a & c | b & c

    def one_of(self, bits):
        assert np.sum(bits, 0).max() <= 1
        return np.any(bits, 0)


def plan_for(write, inputs, parameters=fhe.DEFAULT):
    return plan_of(Written(write), (bytes([Bit.SECRET]) * inputs,), parameters, False)


def worst_log2(plan, parameters):
    sums = {
        (sum(map(abs, each.coherent)), tuple(sorted(map(abs, each.independent))), each.margin)
        for level in audit(plan)
        for each in level
    }
    risks = (noise.failure_log2(parameters, [c], m, i, noise.HEADROOM) for c, i, m in sums)
    return max(risks, default=-np.inf)


def one_hot(gates, bits):
    if len(bits) == 1:
        return [bits[0] ^ True, bits[0]]
    low, high = one_hot(gates, bits[: len(bits) // 2]), one_hot(gates, bits[len(bits) // 2 :])
    return [gates.and_(a, b) for b in high for a in low]


def random_logic(seed, gates, inputs):
    """Adders, decoders and plain gates, on signals that often are equal, opposite or constant."""
    rng, wires = np.random.default_rng(seed), list(inputs)

    def pick(count):
        places = np.minimum(rng.geometric(0.2, count), len(wires))
        return [wires[-place] ^ (rng.random() < 0.3) for place in places]

    for kind in rng.integers(6, size=40):
        a, b, c = pick(3)
        if kind <= 1:
            wires += [gates.xor(gates.xor(a, b), c), gates.majority(a, b, c)]
        elif kind == 2:
            wires += [gates.xor(a, b), gates.and_(a, b ^ True), gates.and_(a, b)]
        elif kind == 3:
            wires += [gates.majority(a, b ^ True, c), gates.majority(a ^ True, b, c)]
        elif kind == 4:
            wires += [gates.xor(a, b), gates.xor(gates.xor(gates.xor(a, c), b), a)]
        else:
            decoded = one_hot(gates, pick(rng.integers(1, 5)))
            chosen = rng.permutation(len(decoded))[: rng.integers(1, len(decoded) + 1)]
            wires.append(gates.one_of([decoded[place] for place in chosen]))
    return pick(6)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    kinds=st.lists(st.sampled_from([*Bit, *[Bit.SECRET] * 12]), min_size=4, max_size=9),
    parameters=st.sampled_from([fhe.DEFAULT, fhe.LOW_FAILURE]),
)
def test_any_logic_keeps_its_values_and_is_safe(seed, kinds, parameters):
    choices = ([bool(kind)] if kind < Bit.PUBLIC else [False, True] for kind in kinds)
    bits = np.array(list(product(*choices))).T
    generator = Written(lambda netlist, inputs: random_logic(seed, netlist, inputs))
    plan = plan_of(generator, (bytes(kinds),), parameters, False)
    found = plan.evaluate(bits[np.array(kinds) >= Bit.PUBLIC])
    np.testing.assert_array_equal(found, random_logic(seed, PlainGates(), bits))
    assert worst_log2(plan, parameters) < (-165 if parameters == fhe.LOW_FAILURE else -128)


# Wires 9 and 12 are 0, as only fusion finds. Their AND then joins a sum of five bits.
HIDDEN_CONSTANTS = [("XOR", 0, 1), ("XOR", 7, 0), ("XOR", 8, 1), ("XOR", 0, 2), ("XOR", 10, 0)]
HIDDEN_CONSTANTS += [("XOR", 11, 2), ("AND", 9, 12), *(("XOR", 2 + k, 13 + k) for k in range(5))]


@pytest.mark.parametrize("parameters", SECURE)
def test_every_sum_is_within_the_noise_bound_and_the_widest_is_near_it(parameters):
    files = [
        (200, 300, random_gates(np.random.default_rng(0), 200, 3000)),
        (7, 1, HIDDEN_CONSTANTS),
    ]
    files += [(6, 8, random_gates(np.random.default_rng(seed), 6, 60)) for seed in range(50)]
    texts = (bristol_text([inputs], [outputs], gates) for inputs, outputs, gates in files)
    plans = [fhe.Circuit.load(text.encode())._plan(parameters) for text in texts]
    secret = bytes([Bit.SECRET]) * 16
    for name, shallow, kind in product(["*", "//", "minimum", ">>"], [False, True], [2, 3]):
        operation = Operation(name, 16, True, ((0, True), (1, True)))
        plans.append(plan_of(operation, (secret, bytes([kind]) * 16), parameters, shallow))
    plans.append(plan_of(Summation(16, True, 21), (secret * 32,), parameters, False))
    bound = -165 if parameters == fhe.LOW_FAILURE else -128
    assert bound - 3 < max(worst_log2(plan, parameters) for plan in plans) < bound


def test_a_full_adder_takes_one_bootstrap_unless_its_sum_is_an_output():
    def adders(netlist, bits):
        total, *carries = bits[:1]
        for a, b in zip(bits[1::2], bits[2::2], strict=True):
            carries.append(netlist.majority(total, a, b))
            total = netlist.xor(netlist.xor(total, a), b)
        return [total, *carries]

    def of_products(netlist, bits):
        return adders(netlist, list(map(netlist.and_, bits[::2], bits[1::2])))

    assert plan_for(adders, 3).cost == (2, 1)
    assert plan_for(of_products, 10).cost == (5 + 2 + 1, 3)


def test_a_table_of_256_bytes():
    table = np.random.default_rng(0).integers(256, size=256)
    entries = bits_of(table, 8).reshape(16, 16, 8)

    def look_up(netlist, index):
        low, high = one_hot(netlist, index[:4]), one_hot(netlist, index[4:])
        return [
            netlist.one_of(
                netlist.and_(upper, netlist.one_of(low[each] for each in np.flatnonzero(row)))
                for upper, row in zip(high, entries[..., place], strict=True)
            )
            for place in range(8)
        ]

    plan = plan_for(look_up, 8)
    found = plan.evaluate(bits_of(np.arange(256), 8).T)
    np.testing.assert_array_equal(found.T, bits_of(table, 8))
    assert plan.cost.bootstraps <= 185
    assert plan.cost.depth == 4
    assert worst_log2(plan, fhe.DEFAULT) < -128


def test_plans_that_are_safe_without_tags_have_none():
    assert plan_for(lambda n, bits: Arithmetic(n, False).add(bits[:8], bits[8:]), 16).zeros == 0


SHAPES = {
    "a long sum": lambda n, bits: Arithmetic(n, False).weighted_sum(((b, 1) for b in bits), 16),
    "a wide OR": lambda n, bits: [n.one_of(n.and_(bit, bits[0]) for bit in bits[1:])],
    "one sum with many readers": lambda n, bits: [
        n.and_(bit, n.one_of([n.and_(*bits[:2]), n.and_(*bits[2:4])])) for bit in bits
    ],
}


@pytest.mark.parametrize("name", SHAPES)
def test_planning_grows_linearly(name, monkeypatch):
    """Counts the terms of all the sums that the planner weighs."""
    allows, terms = budget.Budget.allows, []

    def counted(self, gate):
        terms[-1] += len(gate.sources)
        return allows(self, gate)

    monkeypatch.setattr(budget.Budget, "allows", counted)
    for inputs in 250, 2000:
        terms.append(0)
        plan_for(lambda n, bits: SHAPES[name](n, bits), inputs)  # a new function is not cached
    assert 7 * terms[0] < terms[1] < 9 * terms[0]
