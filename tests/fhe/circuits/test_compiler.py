"""Simplifying, fusing and scheduling never change what a circuit computes."""

import gc
import weakref
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan import fhe
from inspan.fhe.circuits.compiler import Bit, plan_of, quickest_plan
from inspan.fhe.circuits.operations import Operation
from inspan.fhe.circuits.plan import Action
from tests.fhe.circuits.netlists import adder, bristol_text, plain_wires, random_gates


def circuit_of(inputs, outputs, gates):
    return fhe.Circuit.load(bristol_text([inputs], [outputs], gates).encode())


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    kinds=st.lists(st.sampled_from([*Bit, *[Bit.SECRET] * 8]), min_size=3, max_size=7),
)
def test_any_circuit_with_anything_known(seed, kinds):
    gates = random_gates(np.random.default_rng(seed), len(kinds), 80)
    choices = ([bool(kind)] if kind < Bit.PUBLIC else [False, True] for kind in kinds)
    bits = np.array(list(product(*choices))).T
    plan = plan_of(circuit_of(len(kinds), 30, gates)._netlist, (bytes(kinds),), fhe.DEFAULT, False)
    found = plan.evaluate(bits[np.array(kinds) >= Bit.PUBLIC])
    np.testing.assert_array_equal(found, plain_wires(gates, bits)[-30:])


def test_a_chain_of_xors_takes_a_bootstrap_for_each_five():
    gates = [("XOR", 0, 1)] + [("XOR", wire, 29 + wire) for wire in range(2, 31)]
    assert circuit_of(31, 1, gates).cost().bootstraps == 6


CARRIES = {
    "textbook": [("XOR", 0, 1), ("AND", 0, 1), ("AND", 3, 2), ("XOR", 4, 5)],
    "with OR": [
        ("XOR", 0, 1),
        ("AND", 0, 1),
        ("AND", 3, 2),
        ("INV", 4),
        ("INV", 5),
        ("AND", 6, 7),
        ("INV", 8),
    ],
    "one AND": [("XOR", 0, 2), ("XOR", 1, 2), ("AND", 3, 4), ("XOR", 5, 2)],
    "as a choice": [("XOR", 0, 1), ("XOR", 1, 2), ("INV", 4), ("AND", 3, 5), ("XOR", 6, 0)],
    "AND and OR": [
        ("INV", 0),
        ("INV", 1),
        ("AND", 3, 4),
        ("INV", 5),
        ("AND", 6, 2),
        ("AND", 0, 1),
        ("INV", 7),
        ("INV", 8),
        ("AND", 9, 10),
        ("INV", 11),
    ],
}


@pytest.mark.parametrize("name", CARRIES)
def test_a_carry_is_one_bootstrap_however_it_is_spelt(name):
    circuit, bits = (
        circuit_of(3, 1, CARRIES[name]),
        np.array(list(product((False, True), repeat=3))),
    )
    assert circuit.evaluate(bits)[0][:, 0].tolist() == (bits.sum(1) >= 2).tolist()
    assert circuit.cost() == (1, 1)


def test_constant_shared_and_dead_gates_cost_nothing():
    gates = [
        ("EQ", 1),
        ("AND", 0, 3),
        ("AND", 4, 1),
        ("AND", 1, 0),
        ("AND", 1, 2),
    ]  # the last is dead
    gates += [("XOR", 5, 6), ("XOR", 8, 2), ("AND", 5, 6)]
    assert circuit_of(3, 2, gates).cost() == (1, 1)


def test_plans_go_with_their_circuit():
    circuit = fhe.Circuit.load(adder(8).encode())
    assert circuit._plan(fhe.DEFAULT) is circuit._plan(fhe.DEFAULT)
    table = weakref.ref(circuit._plan(fhe.DEFAULT).inputs)
    del circuit
    gc.collect()
    assert table() is None


@pytest.mark.parametrize("was_on", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was(was_on):
    class Failing:
        def build(self, netlist, operands, shallow):
            raise KeyError(gc.isenabled())

    gc.enable() if was_on else gc.disable()
    try:
        with pytest.raises(KeyError, match="False"):
            plan_of(Failing(), (), fhe.DEFAULT, False)
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


def test_dead_wires_are_used_again():
    plan = fhe.Circuit.load(adder(200).encode())._plan(fhe.DEFAULT)
    assert plan.cost == (399, 200)
    assert plan.wires <= 402
    assert all(step.action is Action.BOOTSTRAP for step in plan.steps)


@pytest.mark.parametrize(("elements", "depth"), [(1, 7), (20, 7), (200, 64), (5000, 64)])
def test_carries_ripple_once_the_batch_fills_the_devices(elements, depth):
    addition = Operation("+", 64, False, ((0, False), (1, False)))
    signature = (bytes([Bit.SECRET]) * 64,) * 2

    def seconds(levels):
        return sum(max(gates * elements, 200) for gates in levels)

    plan = quickest_plan(addition, signature, fhe.DEFAULT, seconds)
    assert plan.cost.depth == depth
