"""Readout error, shots, mid-circuit measurements and snapshots on inspan.mixed."""

import numpy as np
import pennylane as qml
import pytest

from inspan.quantum import jit
from tests.quantum.circuits import entangle, hermitian, random_angles
from tests.quantum.oracle import assert_close
from tests.quantum.plugin.noise.channels import (
    assert_agree,
    assert_matches_default,
    default,
    mixed,
    share,
)
from tests.quantum.statistics import assert_drawn_from, assert_mean_within_noise

ANGLES = random_angles(7)


def prepare(angles):
    entangle(angles, range(3))
    qml.AmplitudeDamping(share(angles[6]), 1)


def node_of(measure, device):
    def circuit(angles):
        prepare(angles)
        return measure()

    return qml.QNode(circuit, device)


def by_bit_flips(observable, chance):
    """The probabilities of the observable's eigenvalues, by explicit channels."""

    def measure():
        observable.diagonalizing_gates()
        for wire in observable.wires:
            qml.BitFlip(chance, wire)
        return qml.probs(observable.wires)

    return node_of(measure, qml.device("default.mixed"))


OBSERVABLES = {
    "word": qml.X(0) @ qml.Y(2),
    "sum": qml.X(1) + 0.5 * qml.Z(2),
    "one wire": hermitian(1),
    "product": hermitian(1) @ qml.X(0),
    "entangled": hermitian(2, 0),
    "projector": qml.Projector([1, 0], [2, 1]),
}


@pytest.mark.parametrize("chance", [0.1, 1])
@pytest.mark.parametrize("observable", OBSERVABLES.values(), ids=OBSERVABLES)
def test_readout_error_flips_each_measured_bit(observable, chance):
    def oracle(angles):
        probabilities = by_bit_flips(observable, chance)(angles)
        mean, square = (qml.math.sum(probabilities * observable.eigvals() ** k) for k in (1, 2))
        state = node_of(qml.state, qml.device("default.mixed", wires=3))(angles)
        return mean, state, square - mean**2, probabilities

    def measure():
        return qml.expval(observable), qml.state(), qml.var(observable), qml.probs(op=observable)

    assert_agree(node_of(measure, mixed(3, readout_prob=chance)), oracle, [ANGLES])


@pytest.mark.parametrize("wrap", [lambda node: node, jit], ids=["plain", "jit"])
def test_readout_error_applies_to_each_term_of_a_sum(wrap, interface):
    terms = [qml.X(0) @ qml.Y(2), qml.Z(0), hermitian(2, 0)]

    def oracle(angles, weights):
        means = [qml.math.sum(by_bit_flips(term, 0.2)(angles) * term.eigvals()) for term in terms]
        return qml.math.sum(weights * qml.math.stack(means))

    @qml.qnode(mixed(readout_prob=0.2))
    def circuit(angles, weights):
        prepare(angles)
        return qml.expval(qml.dot(weights, terms))

    assert_agree(wrap(circuit), oracle, [ANGLES, random_angles(3, 1)], interface)


def test_readout_error_applies_once_to_a_bare_or_a_preprocessed_tape():
    device = mixed(1, readout_prob=0.1)
    tape = qml.tape.QuantumScript([qml.X(0)], [qml.probs(), qml.state()])
    tapes, finish = device.preprocess_transforms()([tape])
    again = qml.execute(tapes, device)
    for probabilities, state in (
        device.execute(tape),
        *finish(device.execute(tapes)),
        *finish(again),
    ):
        assert_close(probabilities, [0.1, 0.9])
        assert_close(state, np.diag([0, 1]))


@pytest.mark.parametrize("wrap", [lambda node: node, jit], ids=["plain", "jit"])
@pytest.mark.parametrize("chance", [0, 0.15])
def test_shots_follow_the_exact_results(chance, wrap, backend):
    observable = qml.X(0) @ qml.Y(2) + hermitian(1, 0)
    device = mixed(3, readout_prob=chance, seed=3, **backend)
    sampled = node_of(lambda: (qml.sample(wires=[2, 0, 1]), qml.expval(observable)), device)
    bits, mean = wrap(qml.set_shots(sampled, 20_000))(ANGLES)
    assert_drawn_from(bits, by_bit_flips(qml.Z(2) @ qml.Z(0) @ qml.Z(1), chance)(ANGLES))
    exact = sum(by_bit_flips(term, chance)(ANGLES) @ term.eigvals() for term in observable)
    assert_mean_within_noise(mean, exact, variance=3, shots=20_000)


def with_feedback(angles):
    prepare(angles)
    outcome = qml.measure(0, reset=True)
    qml.cond(outcome, qml.RX)(angles[0], 1)
    qml.CRY(angles[1], [1, 0])
    qml.BitFlip(0.1, 0)
    return qml.expval(qml.Z(0) @ qml.X(1)), qml.probs(op=outcome), qml.probs([0, 2])


@pytest.mark.parametrize("method", ["deferred", "tree-traversal"])
def test_mid_circuit_measurements(method, backend):
    ours = qml.QNode(with_feedback, mixed(3, **backend), mcm_method=method)
    tolerance = 1e-10 if method == "deferred" else 1e-6  # Damping has no shift rule.
    assert_agree(ours, default(with_feedback), [ANGLES], "autograd", tolerance)


@pytest.mark.parametrize("method", ["deferred", "one-shot", "tree-traversal"])
@pytest.mark.parametrize("shots", [None, 20_000])
def test_conditions_see_true_outcomes_and_results_see_flipped_ones(method, shots):
    if method == "one-shot" and not shots:
        method = None

    @qml.qnode(mixed(readout_prob=0.1, seed=1), mcm_method=method, shots=shots)
    def circuit():
        qml.X(0)
        outcome = qml.measure(0)
        qml.cond(outcome, qml.BitFlip)(0.75, 1)
        qml.cond(outcome == 0, qml.AmplitudeDamping)(1.0, 1)
        return qml.expval(outcome), qml.probs(1)

    outcome, (_, one) = circuit()
    for found, exact in (outcome, 0.9), (one, 0.75 * 0.9 + 0.25 * 0.1):
        assert_mean_within_noise(found, exact, 0.25 * bool(shots), shots or 1)


def test_a_trained_channel_under_a_condition(interface):
    def circuit(angles):
        prepare(angles)
        qml.cond(qml.measure(0), qml.AmplitudeDamping)(share(angles[0]), 2)
        return qml.density_matrix([0, 2])

    def oracle(angles):
        def branch(gamma):
            measure = lambda: (qml.AmplitudeDamping(gamma, 2), qml.density_matrix([0, 2]))[1]  # noqa: E731
            return node_of(measure, qml.device("default.mixed"))(angles)

        zero, one = (np.kron(np.diag(bits), np.ones((2, 2))) for bits in np.eye(2))
        return zero * branch(0.0) + one * branch(share(angles[0]))

    assert_agree(qml.QNode(circuit, mixed()), oracle, [ANGLES], interface)


def test_postselection(backend):
    def circuit(angles):
        prepare(angles)
        qml.measure(1, postselect=1)
        return qml.probs([0, 2])

    def oracle(angles):
        kept = node_of(lambda: qml.probs([1, 0, 2]), qml.device("default.mixed"))(angles)[4:]
        return kept / qml.math.sum(kept)

    assert_agree(qml.QNode(circuit, mixed(**backend)), oracle, [ANGLES])


def test_measurements_that_nothing_reads_take_no_wires():
    def circuit(angles, rounds=2):
        for index in range(rounds):
            entangle(angles, range(2))
            qml.measure(index % 2, reset=index % 3 == 0)
        return qml.density_matrix([0, 1])

    assert_matches_default(circuit, ANGLES)
    assert_close(np.trace(qml.QNode(circuit, mixed(2))(ANGLES, 40)), 1)


def test_the_state_after_a_measurement():
    @qml.qnode(mixed(2))
    def circuit():
        qml.H(0)
        qml.cond(qml.measure(0), qml.X)(1)
        return qml.state()

    assert_close(circuit(), np.diag([0.5, 0, 0, 0.5]))


def test_snapshots():
    def circuit():
        qml.H(0)
        qml.Snapshot("pure")
        qml.PhaseFlip(0.2, 0)
        qml.CNOT([0, 1])
        qml.Snapshot("purity", qml.purity([0, 1]))
        qml.Snapshot()
        return qml.expval(qml.X(0) @ qml.X(1))

    ours, expected = (
        qml.snapshots(n)() for n in (qml.QNode(circuit, mixed(2)), default(circuit, 2))
    )
    assert ours.keys() == expected.keys()
    for tag in expected:
        assert_close(ours[tag], expected[tag])


def test_a_users_own_measurement_gets_the_density_matrix():
    class Corner(qml.measurements.StateMeasurement):
        def process_state(self, state, wire_order):
            raise AssertionError

        def process_density_matrix(self, density_matrix, wire_order):
            return qml.math.real(density_matrix[0, -1])

    assert_matches_default(
        lambda angles: (prepare(angles), Corner(wires=qml.wires.Wires([0, 1, 2])))[1], ANGLES
    )


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-10), ({"max_diff": 2}, 1e-10), ({"shots": [200_000] * 2}, 0.03)],
    ids=["shifts", "max_diff", "shot vector"],
)
def test_readout_error_of_an_entangled_variance_under_shifts(options, tolerance):
    def circuit(strength):
        qml.RY(0.5, 0)
        qml.BitFlip(strength, 0)
        return qml.expval(qml.Z(0)), qml.var(qml.Z(0) @ qml.Z(1) + qml.X(0) @ qml.X(1))

    def results(**options):
        node = qml.QNode(circuit, mixed(readout_prob=0.1, seed=0), **options)
        strength = qml.numpy.array(0.2)
        slopes = qml.jacobian(lambda p: qml.math.stack(qml.pytrees.flatten(node(p))[0]))(strength)
        return np.array([np.ravel(node(strength)), slopes]).reshape(2, -1, 2)

    found = results(diff_method="parameter-shift", **options)
    assert_close(found, np.broadcast_to(results(), found.shape), tolerance)
