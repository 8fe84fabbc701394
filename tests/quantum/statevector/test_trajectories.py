"""Mid-circuit measurements. The oracle defers them, on `default.qubit`."""

import tracemalloc

import numpy as np
import pennylane as qml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pennylane.exceptions import DeviceError

from inspan.core.memory import Memory
from inspan.quantum.statevector import states as allocation
from inspan.quantum.statevector.branching import BATCH_BYTES
from tests.quantum.circuits import KINDS, apply_kind, entangle, random_angles, random_unitary
from tests.quantum.oracle import assert_close, assert_matches_oracle
from tests.quantum.statistics import assert_drawn_from, assert_mean_within_noise

SAMPLED = ["deferred", "one-shot", "tree-traversal"]


def node(circuit, method, shots=None, mode=None, **options):
    device = qml.device("inspan.qubit", seed=0, **options)
    return qml.QNode(circuit, device, shots=shots, mcm_method=method, postselect_mode=mode)


def oracle(circuit):
    return qml.QNode(circuit, qml.device("default.qubit"), mcm_method="deferred")


def feedback(angles, postselect=None):
    entangle(angles, range(3))
    first = qml.measure(0, reset=True)
    qml.cond(first, qml.RX, qml.RY)(angles[0], 1)
    qml.CRY(angles[1], [1, 0])
    second = qml.measure(1, postselect=postselect)
    qml.cond(first != second, qml.CNOT)([2, 0])
    qml.cond(second, qml.Hadamard)(3)  # a wire that nothing has touched
    qml.cond(first, qml.QubitUnitary)(random_unitary(4, np.random.default_rng(0)), range(4))
    third = qml.measure(0)
    qml.cond(first + second + third == 2, qml.BasicEntanglerLayers)(angles[None, 2:4], [1, 2])
    return first, second, third


def exact_results(angles, postselect=None):
    first, second, third = feedback(angles, postselect)
    return (
        qml.expval(qml.X(0) @ qml.Z(1) + qml.Y(3)),
        qml.var(qml.Y(2) + qml.Z(0)),
        qml.probs([3, 0]),
        qml.density_matrix([1]),
        qml.purity([0, 1, 2]),
        qml.probs(op=[third, first]),
        qml.expval(2 * first - third),
        qml.var(second + third),
    )


@pytest.mark.parametrize("postselect", [None, 0, 1])
@pytest.mark.parametrize("method", ["deferred", "tree-traversal"])
def test_exact_results(method, postselect, backend):
    angles = random_angles(6)
    ours = node(exact_results, method, wires=4, **backend)(angles, postselect)
    for actual, expected in zip(ours, oracle(exact_results)(angles, postselect), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("postselect", [None, 1])
def test_adjoint_gradients_go_through_measurements(postselect, backend, interface):
    def circuit(angles):
        return exact_results(angles, postselect)

    assert_matches_oracle(circuit, random_angles(6), interface=interface, **backend)


@pytest.mark.parametrize("measure", [qml.state, lambda: qml.expval(qml.X(2))])
def test_gradients_through_projectors(measure, backend):
    def circuit(angles):
        entangle(angles, range(3))
        qml.Projector([1, 0], [2, 0])
        entangle(0.7 * angles, range(3))
        qml.Projector([1], 1)
        qml.CRY(angles[0], [0, 2])
        return measure()

    assert_matches_oracle(circuit, random_angles(6), **backend)


@pytest.mark.parametrize(("postselect", "vjps"), [(None, 0), (1, 1)])
def test_the_best_gradient_of_a_tree(postselect, vjps):
    """Shift rules keep the tree's memory, but would be wrong for postselection."""

    def circuit(x):
        qml.RY(x, 0)
        qml.CRX(0.9, [0, 1])
        qml.cond(qml.measure(1, postselect=postselect and 0), qml.RY)(2 * x, 0)
        return qml.expval(qml.Z(0))

    ours, x = node(circuit, "tree-traversal"), qml.numpy.array(0.7)
    with qml.Tracker(ours.device) as tracker:
        assert_close(qml.grad(ours)(x), qml.grad(oracle(circuit))(x), 1e-8)
    assert tracker.totals.get("vjps", 0) == vjps


def test_shift_rules_come_with_a_warning_under_postselection():
    def circuit(x):
        qml.RY(x, 0)
        qml.measure(0, postselect=1)
        return qml.expval(qml.Z(0))

    with pytest.warns(UserWarning, match="shift rules give wrong gradients"):
        qml.grad(node(circuit, "one-shot", shots=10))(qml.numpy.array(2.0))


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), batch=st.booleans())
def test_any_gate_under_any_condition(seed, batch):
    def circuit(angles):
        rng, outcomes = np.random.default_rng(seed), []
        kinds = [kind for kind in KINDS if kind.width <= 3]
        entangle(angles, range(4))
        qml.RX(angles[:2] if batch else angles[0], 1)
        for _ in range(3):
            outcomes.append(qml.measure(int(rng.integers(4)), reset=bool(rng.integers(2))))
            for kind in (kinds[k] for k in rng.integers(len(kinds), size=3)):
                condition = outcomes[-1] == (outcomes[0] if rng.integers(2) else 0)
                wires, modifiers = rng.permutation(4).tolist(), rng.integers(2, size=2).tolist()
                qml.cond(condition, apply_kind)(kind, angles, wires, rng, *modifiers)
        return qml.density_matrix(range(4))

    angles = random_angles(8, seed)
    assert_close(node(circuit, "tree-traversal")(angles), oracle(circuit)(angles))


@pytest.mark.parametrize("postselect", [None, 1])
@pytest.mark.parametrize("method", SAMPLED)
def test_outcomes_and_wires_are_drawn_together(method, postselect, backend):
    def sampled(angles):
        outcomes = feedback(angles, postselect)
        return qml.sample(list(outcomes)), qml.sample(wires=range(4)), qml.expval(qml.X(1))

    def joint(angles):
        for wire, outcome in enumerate(feedback(angles, postselect), 4):
            qml.cond(outcome, qml.X)(wire)
        return qml.probs([4, 5, 6, 0, 1, 2, 3]), qml.expval(qml.X(1))

    angles, shots = random_angles(6), 30_000
    outcomes, bits, mean = node(sampled, method, shots, **backend)(angles)
    probabilities, exact = oracle(joint)(angles)
    assert_drawn_from(np.hstack([outcomes, bits]), probabilities)
    assert_mean_within_noise(mean, exact, 1, len(bits))
    kept = oracle(lambda: qml.expval(feedback(angles)[1]))() if postselect else 1
    assert_mean_within_noise(len(bits) / shots, kept, kept * (1 - kept), shots)


@pytest.mark.parametrize("method", SAMPLED)
def test_statistics_of_outcomes_have_the_form_of_default_qubits(method):
    def circuit():
        qml.X(0)
        one, zero = qml.measure(0, reset=True), qml.measure(0)
        counts = qml.counts(one), qml.counts([one, zero]), qml.counts(zero, all_outcomes=True)
        arrays = qml.sample(one), qml.sample([zero, one]), qml.sample(3 * one - zero)
        return *counts, *arrays, qml.probs(op=one), qml.probs(op=[one, zero]), qml.expval(~zero)

    theirs = qml.QNode(circuit, qml.device("default.qubit"), shots=(4, 3), mcm_method="deferred")()
    for ours, expected in zip(node(circuit, method, (4, 3))(), theirs, strict=True):
        assert ours[:3] == expected[:3]
        for pair in zip(ours[3:], expected[3:], strict=True):
            assert_close(*pair)


def test_filled_shots_are_conditioned_on_later_outcomes_too():
    def circuit(measure):
        first, _, third = feedback(random_angles(6), postselect=1)
        return measure(op=[first, third])

    bits = node(circuit, "deferred", 20_000, "fill-shots")(qml.sample)
    assert len(bits) == 20_000
    assert_drawn_from(bits, oracle(circuit)(qml.probs))
    with pytest.raises(DeviceError, match="needs mcm_method='deferred'"):
        node(circuit, "one-shot", 10, "fill-shots")(qml.sample)


def impossible(*measurements):
    qml.RY(0.3, 0)
    qml.CRY(0.5, [0, 1])
    qml.CRY(-0.5, [0, 1])  # leaves only rounding errors
    qml.measure(1, postselect=1)
    return [measure() for measure in measurements]


@pytest.mark.parametrize("c_dtype", [np.complex128, np.complex64])
@pytest.mark.parametrize(
    ("method", "shots"), [("deferred", None), ("tree-traversal", None), *((m, 20) for m in SAMPLED)]
)
def test_an_impossible_postselection_gives_nan(method, shots, c_dtype):
    qnode = node(impossible, method, shots, c_dtype=c_dtype)
    mean, probabilities = qnode(lambda: qml.expval(qml.Z(0)), lambda: qml.probs(0))
    assert np.isnan([mean, *probabilities]).all()
    if shots:
        bits, counts = qnode(lambda: qml.sample(wires=0), lambda: qml.counts(wires=0))
        assert (bits.shape, counts) == ((0, 1), {})


def test_an_impossible_postselection_cannot_be_filled():
    with pytest.raises(ValueError, match="probability 0"):
        node(impossible, "deferred", 5, "fill-shots")(lambda: qml.sample(wires=0))


def test_nan_spreads_to_exact_results_and_stops_shots():
    def circuit(x):
        qml.RX(x, 0)
        return qml.expval(sum(qml.measure(0) for _ in range(3)))

    assert np.isnan(node(circuit, "tree-traversal")(np.array([np.nan, 1]))).tolist() == [
        True,
        False,
    ]
    with pytest.raises(ValueError, match="holds NaN"):
        node(circuit, "one-shot", 5)(np.nan)


def test_a_mixed_state_has_no_amplitudes():
    with pytest.raises(DeviceError, match=r"qml\.density_matrix"):
        node(lambda: (qml.measure(0), qml.state())[1], "tree-traversal")()


@pytest.mark.parametrize("c_dtype", [np.complex128, np.complex64])
@pytest.mark.parametrize(("method", "shots"), [("tree-traversal", None), ("one-shot", 200)])
def test_certain_outcomes_make_no_branches(method, shots, c_dtype, backend):
    """A repetition code, with 80 measurements that could never be deferred."""

    def circuit():
        qml.RY(np.pi, 0)
        qml.CNOT([0, 1])
        qml.CNOT([0, 2])
        for cycle in range(40):
            qml.RX(np.pi, cycle % 3)
            syndrome = []
            for pair in ((0, 1), (1, 2)):
                qml.Hadamard(3)
                for wire in pair:
                    qml.CZ([3, wire])
                qml.Hadamard(3)
                syndrome.append(qml.measure(3, reset=True))
            left, right = syndrome
            for wire, faulty in enumerate([left & ~right, left & right, ~left & right]):
                qml.cond(faulty, qml.X)(wire)
        return qml.probs(range(3))

    assert_close(node(circuit, method, shots, c_dtype=c_dtype, **backend)(), np.eye(8)[7], 1e-5)


@pytest.mark.parametrize("shots", [None, 300])
@pytest.mark.parametrize(("states", "restarts"), [(1, True), (6, True), (40, False)])
def test_little_memory_changes_no_result(states, restarts, shots, backend, monkeypatch):
    def circuit(x):
        qml.RX(x, 9)
        entangle(random_angles(20), range(10))
        for wire in range(5):
            outcome = qml.measure(wire, postselect=1 if wire == 2 else None)
            qml.cond(outcome, qml.RY)(x, wire + 1)
            if wire == 3:
                qml.Projector([0], 8)
        return qml.probs(range(4, 8)), qml.expval(outcome)

    x = np.array([0.4, 1.1])
    expected = node(circuit, "tree-traversal", shots, **backend)(x)
    starts, start = [], allocation.initial_states
    monkeypatch.setattr(
        allocation, "initial_states", lambda *given: starts.append(given[2]) or start(*given)
    )
    monkeypatch.setattr("inspan.quantum.scheduling.dispatch.SMALL_BYTES", 0)
    for name in ("compiler.tables._TABLE_BYTES", "scheduling.cost_model._TRAJECTORY_BYTES"):
        monkeypatch.setattr(f"inspan.quantum.{name}", 0)
    free = int(states * (16 << 10) * 8 / 7 + 8) * (6 if "backend" in backend else 1)
    monkeypatch.setattr("inspan.quantum.scheduling.memory.memory_of", lambda _: Memory(free, free))
    for pair in zip(node(circuit, "tree-traversal", shots, **backend)(x), expected, strict=True):
        assert_close(*pair)
    assert (sum(starts) > 2) == restarts


@pytest.mark.parametrize(
    ("method", "shots"), [("deferred", None), ("tree-traversal", None), ("one-shot", 5)]
)
def test_comparisons_add_up_and_conditions_nest(method, shots):
    def circuit():
        qml.BasisState(np.array([1, 1, 0]), range(3))
        a, b, zero = map(qml.measure, range(3))
        qml.cond((a == 1) + (b == 1) == 2, qml.X)(3)
        qml.cond(a, qml.cond(b, qml.X))(4)
        qml.cond(a, qml.cond(zero, qml.X))(5)
        qml.cond(zero, qml.cond(a, qml.X))(6)
        return qml.expval((a == 1) + (b == 1) - (zero == 0)), qml.probs(range(3, 7))

    total, probabilities = node(circuit, method, shots)()
    assert_close([total, probabilities[0b1100]], [1, 1])


def test_the_devices_own_derivatives_go_through_postselection(backend):
    def tape(x):
        operations = [qml.RY(x, 0), qml.CRX(0.9, [0, 1]), qml.Projector([0], 1)]
        operations.append(qml.QubitUnitary(np.array([[1, 0.2], [0, 0.8]]), 0))  # not normalised
        return qml.tape.QuantumScript(operations, [qml.expval(qml.Z(0))], trainable_params=[0])

    above, below = qml.execute([tape(0.7 + 1e-6), tape(0.7 - 1e-6)], qml.device("default.qubit"))
    device, ours = qml.device("inspan.qubit", **backend), tape(0.7)
    found = (
        device.compute_derivatives(ours),
        device.compute_jvp(ours, (1.0,)),
        *device.compute_vjp(ours, 1.0),
    )
    assert_close(found, [(above - below) / 2e-6] * 3, 1e-8)


def test_branches_share_the_tables_of_gates_without_a_condition():
    def circuit():
        for _ in range(12):
            qml.Hadamard(0)
            outcome = qml.measure(0)
        qml.cond(outcome, qml.RX)(0.3, 1)
        qml.StronglyEntanglingLayers(random_angles((100, 3, 3)), range(3))
        return qml.expval(qml.Z(1))

    qnode = node(circuit, "one-shot", 4000, devices="cpu")
    qnode()
    tracemalloc.start()
    qnode()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * BATCH_BYTES
