"""One property over everything that varies: gates, observables, wires, batches, what is trained."""

from functools import partial

import numpy as np
import pennylane as qml
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.quantum.circuits import KINDS, apply_kind, entangle, hermitian, random_angles
from tests.quantum.oracle import assert_close, hessian_product, value_and_gradients

LABELS = [0, 1, 2, 7, "a", "b", (0,), (0, 1), ("a", (1, 2)), frozenset({1, 7})]


def labels(wires, is_oracle):
    """default.qubit splits tuples in places, so it gets each of those as a string."""
    return [repr(w) if is_oracle and not isinstance(w, int | str) else w for w in wires]


def factors(width):
    def on(count, make):
        orders = st.permutations(range(width))
        return orders.map(lambda order: lambda wires: make([wires[k] for k in order[:count]]))

    return st.one_of(
        *(on(1, make) for make in (qml.X, qml.Y, qml.Z, qml.Hadamard)),
        *(on(count, lambda some: hermitian(*some)) for count in (2, 4)),
        on(4, lambda some: qml.Projector(np.arange(len(some)) % 2, some)),
    )


def observables(width):
    def compose(inner):
        pairs = st.tuples(inner, inner)
        return st.one_of(
            pairs.map(lambda p: lambda w: qml.sum(p[0](w), p[1](w))),
            pairs.map(lambda p: lambda w: qml.prod(p[0](w), p[1](w), p[0](w))),  # Hermitian again
            inner.map(lambda make: lambda w: qml.s_prod(-0.7, make(w))),
        )

    return st.recursive(factors(width), compose, max_leaves=3)


@st.composite
def cases(draw):
    wires = draw(st.permutations(LABELS))[: draw(st.integers(2, 5))]
    subsets = st.permutations(wires).flatmap(lambda p: st.integers(1, len(p)).map(lambda k: p[:k]))
    of_wires = st.tuples(st.sampled_from([qml.probs, qml.density_matrix, qml.purity]), subsets)
    of_observables = st.tuples(st.sampled_from([qml.expval, qml.var]), observables(len(wires)))
    return {
        "wires": wires,
        "device_wires": draw(st.none() | st.permutations([*wires, "idle"])),
        "measured": draw(st.lists(of_observables | of_wires, min_size=1, max_size=3)),
        "with_state": draw(st.booleans()),
        "batch": draw(st.sampled_from([(), (1,), (3,)])),
        "trained": draw(st.lists(st.integers(0, 2), min_size=1, unique=True)),
        "interface": draw(st.sampled_from(["autograd", "torch"])),
        "seed": draw(st.integers(0, 2**32)),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@settings(max_examples=60)
@given(case=cases())
def test_any_circuit_matches_default_qubit(device, case):
    ours, oracle, arguments = nodes_of(case, device)
    expected, slopes = value_and_gradients(oracle, arguments, case["interface"])
    assume(max(np.abs(slope).max() for slope in slopes) > 1e-6)
    values, gradients = value_and_gradients(ours, arguments, case["interface"])
    for pair in zip([values, *gradients], [expected, *slopes], strict=True):
        assert_close(*pair, 1e-9)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("examples", [6, pytest.param(80, marks=pytest.mark.slow)])
def test_any_second_derivative_matches_default_qubit(device, examples):
    @settings(max_examples=examples)
    @given(case=cases())
    def check(case):
        ours, oracle, arguments = nodes_of(case, device)
        expected = hessian_product(oracle, arguments, case["interface"])
        assume(max(np.abs(product).max() for product in expected) > 1e-6)
        found = hessian_product(ours, arguments, case["interface"])
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, 1e-8)

    check()


def nodes_of(case, device):
    """Our QNode and its oracle, with their arguments."""
    seed = case["seed"]
    given = [random_angles(shape, seed) for shape in (10, case["batch"], 3)]

    def circuit(is_oracle, *trained):
        wires = labels(case["wires"], is_oracle)
        values = dict(enumerate(given)) | dict(zip(case["trained"], trained, strict=True))
        rng = np.random.default_rng(seed)
        kinds = [kind for kind in KINDS if kind.width <= len(wires)]
        entangle(values[0], wires)
        qml.IsingXX(values[1], wires[:2])
        for kind in (kinds[k] for k in rng.integers(len(kinds), size=6)):
            order = [wires[k] for k in rng.permutation(len(wires))]
            apply_kind(
                kind, values[2], order, rng, int(kind.width < len(wires) and rng.integers(2))
            )
        qml.Rot(*values[2], wires[:1])
        results = []
        for measure, subject in case["measured"]:
            if callable(subject):
                with qml.QueuingManager.stop_recording():
                    subject = subject(wires)
                    subject = (
                        qml.Hermitian(subject.matrix(), subject.wires) if is_oracle else subject
                    )
            else:
                subject = labels(subject, is_oracle)
            results.append(measure(subject))
        return [*results, qml.state()] if case["with_state"] else results

    ours = qml.QNode(
        circuit, qml.device("inspan.qubit", wires=case["device_wires"], devices=device)
    )
    oracle_wires = case["device_wires"] and labels(case["device_wires"], is_oracle=True)
    oracle = qml.QNode(circuit, qml.device("default.qubit", wires=oracle_wires))
    arguments = [np.array(given[index]) for index in case["trained"]]
    return partial(ours, False), partial(oracle, True), arguments
