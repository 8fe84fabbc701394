"""PennyLane's result cache must tell apart all circuits that differ, however slightly."""

import numpy as np
import pennylane as qml
import pytest
import torch

from tests.quantum.circuits import entangle, hermitian, random_angles
from tests.quantum.oracle import assert_close

WIRES = range(6)
WORDS = [qml.X(0) @ qml.Y(1), qml.Z(1), qml.X(1) @ qml.X(2)]


def with_middle(shape, change):
    """Too many entries for NumPy to print them all."""
    array = random_angles(shape)
    array.flat[array.size // 2] += change
    return array


def symmetric(change):
    matrix = with_middle((64, 64), 0) + change * np.diag(np.arange(64) == 32)
    return matrix + matrix.T


def conditional(change):
    outcome = qml.measure(0)
    qml.cond(outcome == bool(change), qml.X)(1)


GATES = {
    "layers": lambda c: qml.StronglyEntanglingLayers(with_middle((60, 6, 3), c), WIRES),
    "basic layers": lambda c: qml.BasicEntanglerLayers(with_middle((201, 6), c), WIRES),
    "embedding": lambda c: qml.AngleEmbedding(with_middle((200, 6), c), WIRES),
    "batch": lambda c: qml.RX(with_middle(1200, c), 0),
    "trotter": lambda c: qml.TrotterProduct(qml.dot([0.3, 0.4 + c, 0.2], WORDS), 0.7, n=2),
    "exponential": lambda c: qml.evolve(qml.Hermitian(symmetric(c), WIRES), 0.1),
    "power": lambda c: qml.pow(qml.prod(qml.RY(0.3 + c, 0), qml.CNOT([0, 1])), -1),
    "a full turn": lambda c: qml.ctrl(qml.RX(0.3 + 2 * np.pi * bool(c), 1), [0, 2]),
    "condition": conditional,
}
OBSERVABLES = {
    "matrix": lambda c: qml.Hermitian(symmetric(c), WIRES),
    "sum": lambda c: qml.dot(np.array([0.3, 0.4 + c, 0.2]), WORDS),
    "multiple": lambda c: qml.s_prod(np.array(0.3 + c), hermitian(0, 1)),
    "sparse": lambda c: qml.SparseHamiltonian(
        qml.dot([0.3, 0.4 + c, 0.2], WORDS).sparse_matrix(), range(3)
    ),
}


def assert_told_apart(circuit, change, **options):
    cached = qml.QNode(circuit, qml.device("inspan.qubit", devices="cpu"), cache={}, **options)
    oracle = qml.QNode(circuit, qml.device("default.qubit"))
    difference = (cached(change) - cached(0.0)) / change
    expected = (oracle(change) - oracle(0.0)) / change
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(difference, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize("change", [1.0, 1e-9])
@pytest.mark.parametrize("name", GATES)
def test_gates_that_print_alike(name, change, diff_method):
    def circuit(change):
        entangle(random_angles(12), WIRES)
        GATES[name](change)
        entangle(random_angles(12, seed=1), WIRES)
        return qml.probs(wires=[0, 1])

    assert_told_apart(circuit, change, diff_method=diff_method)


@pytest.mark.parametrize("change", [1.0, 1e-9])
@pytest.mark.parametrize("name", OBSERVABLES)
def test_observables_that_print_alike(name, change):
    def circuit(change):
        entangle(random_angles(12), WIRES)
        return qml.expval(OBSERVABLES[name](change))

    assert_told_apart(circuit, change)


def test_equal_circuits_still_share_a_result():
    device = qml.device("inspan.qubit", devices="cpu")

    @qml.qnode(device, cache={})
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, WIRES)
        return qml.expval(qml.dot([0.3, 0.4, 0.2], WORDS))

    with qml.Tracker(device) as tracker:
        first, second = (circuit(torch.tensor(with_middle((2, 6, 3), 0))) for _ in range(2))
    assert (first, tracker.totals["simulations"]) == (second, 1)


@pytest.mark.filterwarnings("ignore:Cached execution with finite shots")
def test_samples_are_shared_only_by_equal_circuits():
    @qml.set_shots(20)
    @qml.qnode(qml.device("inspan.qubit", devices="cpu"), cache={})
    def circuit(angles, scale):
        qml.RX(angles, 0)
        return qml.sample(qml.s_prod(np.array(scale), qml.Z(0)))

    angles = np.full(1200, np.pi / 2)
    first = circuit(angles, 1.0)
    np.testing.assert_array_equal(circuit(angles.copy(), 1.0), first)
    assert (np.abs(circuit(angles, 1 + 1e-9)) == 1 + 1e-9).all()
    angles[600] = np.pi
    assert (circuit(angles, 1.0)[600] == -1).all()


@pytest.mark.parametrize("shots", [None, 50])
def test_the_eigenbasis_of_a_sum_is_its_own(shots):
    """PennyLane would reuse the first sum's for the second."""
    for middle in (-100.0, 100.0):
        matrix = np.diag(np.where(np.arange(64) == 32, middle, np.linspace(0, 1, 64)))

        @qml.set_shots(shots)
        @qml.qnode(qml.device("inspan.qubit", devices="cpu"))
        def circuit(observable):
            qml.X(0)
            return qml.probs(op=observable), qml.expval(observable), qml.var(observable)

        probabilities, mean, variance = circuit(qml.Hermitian(matrix, WIRES) + qml.Z(0))
        assert_close(probabilities, np.eye(64)[0 if middle < 0 else -1])
        assert_close([mean, variance], [middle - 1, 0])
        if shots:
            sample = qml.set_shots(
                qml.QNode(lambda o: (qml.X(0), qml.sample(o))[1], circuit.device), shots
            )
            assert_close(sample(qml.Hermitian(matrix, WIRES) + qml.Z(0)), [middle - 1] * shots)
