"""Shots of noisy circuits, on both devices. The oracle is `default.mixed` without shots."""

import threading
from contextlib import nullcontext
from functools import partial, reduce

import numpy as np
import pennylane as qml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inspan
from inspan.core import member
from inspan.quantum.statevector import branching
from inspan.quantum.statevector import shots as sampling
from inspan.quantum.statevector import states as allocation
from inspan.quantum.statevector.noise import pauli_frames
from inspan.quantum.statevector.noise.jumps import KrausChannel
from tests.quantum.circuits import entangle, random_angles, random_unitary
from tests.quantum.oracle import assert_close
from tests.quantum.statistics import assert_drawn_from, assert_mean_within_noise, assert_shadow_of

SHOTS = 20_000
BOTH = pytest.mark.parametrize("name", ["inspan.qubit", "inspan.mixed"])


def run(prepare, measure, shots=SHOTS, method=None, mode=None, name="inspan.qubit", **options):
    def circuit():
        prepare()
        return measure()

    device = qml.device(name, seed=0, **options)
    return qml.QNode(circuit, device, shots=shots, mcm_method=method, postselect_mode=mode)()


def exact(prepare, measure):
    return run(prepare, measure, None, name="default.mixed")


def random_kraus(width, count, seed):
    isometry = random_unitary(width + count.bit_length() - 1, np.random.default_rng(seed))
    return list(isometry[:, : 2**width].reshape(count, 2**width, 2**width))


def mixture(chances, *operators):
    return [np.sqrt(p) * qml.matrix(op) for p, op in zip(chances, operators, strict=True)]


TWO_WIRE_PAULIS = mixture(
    [0.5, 0.3, 0.2], qml.I(0) @ qml.I(1), qml.Y(0) @ qml.Z(1), qml.X(0) @ qml.I(1)
)
ROTATIONS = mixture([0.6, 0.4], qml.RX(0.9, 0), qml.H(0))
CHANNELS = {
    "BitFlip": lambda w: qml.BitFlip(0.2, w[0]),
    "PhaseFlip": lambda w: qml.PhaseFlip(0.3, w[0]),
    "Depolarizing": lambda w: qml.DepolarizingChannel(0.25, w[0]),
    "PauliError": lambda w: qml.PauliError("YXZ", 0.3, w[:3]),
    "PhaseDamping": lambda w: qml.PhaseDamping(0.6, w[0]),
    "AmplitudeDamping": lambda w: qml.AmplitudeDamping(0.3, w[0]),
    "FullDamping": lambda w: qml.AmplitudeDamping(1.0, w[0]),
    "NoDamping": lambda w: qml.AmplitudeDamping(0.0, w[0]),
    "GeneralizedDamping": lambda w: qml.GeneralizedAmplitudeDamping(0.4, 0.3, w[0]),
    "ResetError": lambda w: qml.ResetError(0.1, 0.3, w[0]),
    "Relaxation": lambda w: qml.ThermalRelaxationError(0.2, 2.0, 1.0, 0.5, w[0]),
    "SlowDephasing": lambda w: qml.ThermalRelaxationError(0.2, 1.0, 1.6, 0.5, w[0]),
    "Kraus": lambda w: qml.QubitChannel(random_kraus(1, 4, 0), w[0]),
    "WideKraus": lambda w: qml.QubitChannel(random_kraus(2, 2, 1), w[:2]),
    "PauliKraus": lambda w: qml.QubitChannel(TWO_WIRE_PAULIS, w[:2]),
    "UnitaryKraus": lambda w: qml.QubitChannel(ROTATIONS, w[0]),
}
# Every gate that a Pauli frame goes through, and some that stop it.
GATES = [
    *(qml.X, qml.Y, qml.Z, qml.H, qml.S, qml.SX, qml.T, qml.CNOT, qml.CZ, qml.CY, qml.SWAP),
    *(qml.Toffoli, qml.RX, qml.RZ, qml.PhaseShift, qml.IsingZZ, qml.CRY, qml.CRZ, qml.CSWAP),
]


def shadow(width):
    return lambda: qml.classical_shadow(range(width), seed=1)


def density(width):
    return lambda: qml.density_matrix(range(width))


@pytest.mark.parametrize("channel", CHANNELS)
def test_every_channel(channel, backend):
    def prepare():
        entangle(random_angles(6), range(3))
        CHANNELS[channel]([1, 2, 0])
        qml.CRX(1.1, [1, 0])
        CHANNELS[channel]([0, 1, 2])

    snapshots, bits = run(prepare, lambda: (shadow(3)(), qml.sample(wires=range(3))), **backend)
    assert_shadow_of(snapshots, exact(prepare, density(3)))
    assert_drawn_from(bits, exact(prepare, lambda: qml.probs(range(3))))


@pytest.mark.parametrize("c_dtype", [np.complex128, np.complex64])
def test_draws_from_a_density_matrix(c_dtype, backend):
    def prepare():
        layers(qml.AmplitudeDamping, 0.1, 5)

    def measure():
        snapshots = qml.classical_shadow([3, 0, 4], seed=1)
        return snapshots, qml.sample(wires=range(5)), qml.expval(word)

    word = qml.X(1) @ qml.Y(3)
    snapshots, bits, mean = run(prepare, measure, name="inspan.mixed", c_dtype=c_dtype, **backend)
    assert_shadow_of(snapshots, exact(prepare, lambda: qml.density_matrix([3, 0, 4])))
    assert_drawn_from(bits, exact(prepare, lambda: qml.probs(range(5))))
    assert_mean_within_noise(mean, exact(prepare, lambda: qml.expval(word)), 1, SHOTS)


@BOTH
@settings(max_examples=15, derandomize=True)
@given(seed=st.integers(0, 2**32), c_dtype=st.sampled_from([np.complex128, np.complex64]))
def test_random_noisy_circuits(name, seed, c_dtype):
    def prepare():
        rng, channels = np.random.default_rng(seed), list(CHANNELS.values())
        entangle(random_angles(6, seed), range(3))
        for step in range(15):
            wires, gate = rng.permutation(3).tolist(), GATES[rng.integers(len(GATES))]
            if step % 5 == 0:
                channels[rng.integers(4 if step < 10 else len(channels))](wires)
            op = gate(*rng.normal(size=gate.num_params), wires=wires[: gate.num_wires])
            if rng.integers(4) == 0:
                qml.adjoint(op)

    word = qml.Y(0) @ qml.X(2)
    measure = lambda: (qml.probs(op=word), shadow(3)(), qml.sample(wires=range(3)))  # noqa: E731
    chances, snapshots, bits = run(prepare, measure, name=name, c_dtype=c_dtype)
    assert_shadow_of(snapshots, exact(prepare, density(3)))
    assert_drawn_from(bits, exact(prepare, lambda: qml.probs(range(3))))
    expected = exact(prepare, lambda: qml.expval(word))
    assert_mean_within_noise(chances @ [1, -1, -1, 1], expected, 1, SHOTS)


@pytest.mark.parametrize("gate", GATES)
def test_certain_errors_go_through_each_gate_exactly(gate):
    """The error is undone after the gate, so any slip shows in every shot."""

    def prepare(word):
        op = gate(*[0.7] * gate.num_params, wires=range(gate.num_wires))
        qml.QueuingManager.remove(op)
        entangle(random_angles(6), range(3))
        qml.PauliError(word, 1.0, range(3))
        qml.apply(op)
        with qml.QueuingManager.stop_recording():
            error = qml.pauli.string_to_pauli_word(word)
            start = qml.tape.make_qscript(entangle)(random_angles(6), range(3)).operations
            whole = qml.matrix(qml.tape.QuantumScript([*start, error, op]), range(3))
        qml.QubitUnitary(whole.conj().T, range(3))

    for word in ("XII", "ZII", "IXI", "IZI", "YZX"):
        assert not run(partial(prepare, word), lambda: qml.sample(wires=range(3)), 50).any()


def feedback(postselect):
    entangle(random_angles(6), range(3))
    qml.DepolarizingChannel(0.3, 0)
    qml.AmplitudeDamping(0.3, 1)
    first = qml.measure(0, reset=True)
    qml.cond(first, qml.RX)(1.2, 1)
    qml.cond(first, qml.BitFlip)(0.4, 2)
    qml.cond(first == 0, qml.AmplitudeDamping)(0.5, 2)
    qml.cond(first, qml.QubitChannel)(ROTATIONS, 0)
    qml.CRY(0.8, [2, 0])
    qml.BitFlip(0.2, 1)
    return first, qml.measure(1, postselect=postselect)


def feedback_by_hand():
    """Wire 3 holds the first outcome."""
    entangle(random_angles(6), range(3))
    qml.DepolarizingChannel(0.3, 0)
    qml.AmplitudeDamping(0.3, 1)
    qml.CNOT([0, 3])
    qml.CNOT([3, 0])
    qml.CRX(1.2, [3, 1])
    on, off = np.diag([0, 1]), np.diag([1, 0])
    flips, jumps = qml.BitFlip.compute_kraus_matrices, qml.AmplitudeDamping.compute_kraus_matrices
    kraus = [np.kron(on, k) for k in flips(0.4)] + [np.kron(off, k) for k in jumps(0.5)]
    qml.QubitChannel(kraus, [3, 2])
    qml.QubitChannel([np.kron(off, np.eye(2)), *(np.kron(on, k) for k in ROTATIONS)], [3, 0])
    qml.CRY(0.8, [2, 0])
    qml.BitFlip(0.2, 1)


def chances_of_feedback(postselect):
    """Of both outcomes and wires 0 and 2. They sum to the probability of the postselection."""
    chances = exact(feedback_by_hand, lambda: qml.probs([3, 1, 0, 2])).reshape(2, 2, 4)
    return (chances * [[not postselect], [1]]).ravel()


@BOTH
@pytest.mark.parametrize("postselect", [None, 1])
@pytest.mark.parametrize("method", ["deferred", "one-shot", "tree-traversal"])
def test_noise_with_mid_circuit_measurements(name, method, postselect, backend):
    def measure():
        return qml.sample(list(feedback(postselect))), qml.sample(wires=[0, 2])

    bits = np.hstack(run(lambda: None, measure, method=method, name=name, **backend))
    chances = chances_of_feedback(postselect)
    kept = chances.sum()
    assert_drawn_from(bits, chances / kept)
    assert_mean_within_noise(len(bits) / SHOTS, kept, abs(kept * (1 - kept)), SHOTS)


@pytest.mark.parametrize("postselect", [None, 1])
def test_every_path_of_a_density_matrix(postselect, backend):
    def measure():
        outcomes = feedback(postselect)
        return qml.probs(op=list(outcomes)), qml.probs([0, 2]), qml.expval(qml.Z(2))

    found = run(lambda: None, measure, None, "tree-traversal", name="inspan.mixed", **backend)
    chances = chances_of_feedback(postselect).reshape(4, 4)
    chances /= chances.sum()
    expected = chances.sum(1), chances.sum(0), chances.sum(0) @ [1, -1, 1, -1]
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_a_wide_pauli_error_needs_no_matrix_unless_it_has_a_condition():
    def error():
        qml.PauliError("X" * 17, 0.25, range(17))

    assert_drawn_from(run(error, lambda: qml.sample(wires=[0, 16])), np.array([0.75, 0, 0, 0.25]))
    with pytest.raises(ValueError, match="at most 8 wires, but got 17"):
        run(lambda: qml.cond(qml.measure(0), error)(), qml.sample)


def test_only_a_density_matrix_can_fill_postselected_shots():
    def filled(name):
        measure = lambda: (qml.sample(list(feedback(1))), qml.sample(wires=[0, 2]))  # noqa: E731
        return np.hstack(run(lambda: None, measure, SHOTS, "deferred", "fill-shots", name))

    bits, chances = filled("inspan.mixed"), chances_of_feedback(1)
    assert len(bits) == SHOTS
    assert_drawn_from(bits, chances / chances.sum())
    with pytest.raises(ValueError, match=r"fill-shots.*inspan\.mixed"):
        filled("inspan.qubit")


@pytest.mark.parametrize("method", ["deferred", "one-shot"])
def test_readout_error_flips_what_is_reported(method):
    def measure():
        return qml.sample(list(feedback(None))), qml.sample(wires=[0, 2]), shadow(1)()

    *bits, snapshots = run(
        lambda: None, measure, SHOTS, method, name="inspan.mixed", readout_prob=0.1
    )
    flips = reduce(np.kron, [np.array([[0.9, 0.1], [0.1, 0.9]])] * 4)
    assert_drawn_from(np.hstack(bits), flips @ chances_of_feedback(None))
    assert_shadow_of(snapshots, 0.8 * exact(feedback_by_hand, density(1)) + 0.1 * np.eye(2))


@BOTH
def test_a_batch_of_angles_and_strengths(name, backend):
    def prepare(x, p):
        qml.RY(x, 0)
        qml.BitFlip(p, 0)
        qml.CRX(1.0, [0, 1])
        qml.AmplitudeDamping(p, 1)

    xs, ps = np.array([0.3, 1.4, 2.5]), np.array([0.0, 0.2, 0.9])
    found = run(lambda: prepare(xs, ps), lambda: qml.sample(wires=[0, 1]), name=name, **backend)
    for bits, x, p in zip(found, xs, ps, strict=True):
        assert_drawn_from(bits, exact(lambda x=x, p=p: prepare(x, p), lambda: qml.probs([0, 1])))


@BOTH
def test_jit_replays_with_new_strengths(name):
    def node():
        def circuit(p):
            qml.RY(1.0, 0)
            qml.BitFlip(p, 0)
            qml.AmplitudeDamping(p, 0)
            return qml.sample(wires=0)

        return qml.QNode(circuit, qml.device(name, seed=0), shots=100)

    plain, jitted = node(), inspan.quantum.jit(node())
    for p in (0.0, 0.5, 0.2):
        assert np.array_equal(jitted(np.array(p)), plain(p))


@BOTH
def test_shift_gradients_of_angles_and_strengths(name):
    def circuit(x, p):
        qml.RY(x, 0)
        qml.DepolarizingChannel(p, 0)
        qml.CNOT([0, 1])
        qml.AmplitudeDamping(0.3, 1)
        return qml.expval(qml.Z(1))

    point = qml.numpy.array(0.9), qml.numpy.array(0.2)
    found = qml.grad(qml.QNode(circuit, qml.device(name, seed=0), shots=SHOTS))(*point)
    expected = -0.7 * np.sin(0.9) * (1 - 0.2 * 4 / 3), -0.7 * np.cos(0.9) * 4 / 3
    for pair in zip(found, expected, strict=True):
        assert_mean_within_noise(*pair, 2, SHOTS)


@pytest.mark.parametrize("c_dtype", [np.complex128, np.complex64])
def test_hundreds_of_jumps_neither_drift_nor_underflow(c_dtype):
    def prepare():
        for _ in range(300):
            qml.RX(0.4, 0)
            qml.GeneralizedAmplitudeDamping(0.05, 0.3, 0)

    assert_shadow_of(run(prepare, shadow(1), 1000, c_dtype=c_dtype), exact(prepare, density(1)))


def layers(channel, strength, width=10):
    for layer in range(2):
        for wire, angles in enumerate(random_angles((width, 3), layer)):
            qml.Rot(*angles, wire)
            channel(strength, wire)
        for wire in range(width):
            qml.CNOT([wire, (wire + layer + 1) % width])
            channel(strength, wire)


@pytest.fixture
def starts(monkeypatch):
    """The number of states in each batch that starts from the beginning."""
    sizes, start = [], allocation.initial_states
    monkeypatch.setattr(
        allocation, "initial_states", lambda *given: sizes.append(given[2]) or start(*given)
    )
    return sizes


def test_shots_with_the_same_errors_share_a_state(starts):
    run(lambda: layers(qml.DepolarizingChannel, 0.001), qml.sample, 1000)
    assert 1 < sum(starts) < 40  # Only the 20 channels before the last rotations make histories.


def test_pauli_errors_in_a_clifford_circuit_need_one_state(starts):
    def prepare():
        qml.Hadamard(0)
        for wire in range(3):
            qml.CNOT([wire, wire + 1])
            qml.DepolarizingChannel(0.2, wire)

    assert_drawn_from(run(prepare, qml.sample), exact(prepare, qml.probs))
    assert starts == [1]


def test_weak_jumps_seldom_look_at_the_state(monkeypatch):
    looks, look = [], KrausChannel._weights
    monkeypatch.setattr(KrausChannel, "_weights", lambda *given: looks.append(1) or look(*given))
    run(lambda: layers(qml.AmplitudeDamping, 0.001), qml.sample, 100)
    assert 0 < len(looks) < 12  # of 40 channels


def test_progress_counts_histories_and_not_shots(monkeypatch):
    steps = []
    monkeypatch.setattr(branching, "counting", lambda *_: nullcontext(steps.append))
    monkeypatch.setattr(branching, "BATCH_BYTES", 1)
    run(lambda: layers(qml.DepolarizingChannel, 0.001), qml.sample, 1000, devices="cpu")
    assert 0 < min(steps) <= max(steps) <= min(steps) + 1
    assert sum(steps) == pytest.approx(branching._PROGRESS_STEPS, abs=1)


def test_a_cancelled_member_stops_between_pauli_errors(monkeypatch):
    drawn, task = [], member.TaskContext(None, threading.Event(), 1)
    monkeypatch.setattr(member._current, "context", task)
    monkeypatch.setattr(pauli_frames, "_add_errors", lambda *_: drawn.append(task.cancelled.set()))
    tracker, shots = pauli_frames.PauliTracker(1, 0), np.arange(4)
    for _ in range(3):
        tracker.add_channel(pauli_frames.PauliChannel((0,), np.ones((1, 2, 1), bool), [[0.1]]))
    with pytest.raises(member.Cancelled):
        tracker.sample(None, shots, shots)
    assert len(drawn) == 1


def everything():
    qml.RX(np.array([0.3, 2.0]), 3)
    layers(qml.DepolarizingChannel, 0.02)
    qml.cond(qml.measure(0), qml.AmplitudeDamping)(0.4, 9)
    qml.QubitChannel(random_kraus(2, 2, 1), [0, 9])
    for wire in range(3):
        qml.GeneralizedAmplitudeDamping(0.2, 0.3, wire)
    qml.IsingXX(0.7, [0, 1])


def samples_of_everything(**options):
    measure = lambda: (qml.sample(wires=range(10)), qml.sample(qml.X(0) @ qml.Y(9)))  # noqa: E731
    return np.dstack(run(everything, measure, 60, **options))


@pytest.fixture(scope="module")
def expected():
    return samples_of_everything(devices="cpu")


class TestASeedGivesTheSameSamples:
    def test_on_every_back_end(self, expected, backend):
        assert np.array_equal(samples_of_everything(**backend), expected)

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
    def test_when_members_share_the_shots(
        self, device, expected, partition_small_jobs, monkeypatch
    ):
        shares, run_share = [], sampling.Sampling.run
        monkeypatch.setattr(
            sampling.Sampling, "run", lambda *given: shares.append(given[1]) or run_share(*given)
        )
        assert np.array_equal(samples_of_everything(devices=[device] * 5), expected)
        assert min(share.parts for share in shares) > 1

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
    @pytest.mark.parametrize("members", [2, 4])
    def test_on_shards(self, members, device, expected, monkeypatch):
        groups, start = set(), sampling.Sampling.__init__
        monkeypatch.setattr(
            sampling.Sampling,
            "__init__",
            lambda *given: groups.add(given[1].shard) or start(*given),
        )
        found = samples_of_everything(devices=[device] * members, shard=True)
        assert np.array_equal(found, expected)
        assert len(groups) == members

    @pytest.mark.parametrize("states", [2, 12])
    def test_in_little_memory(self, states, expected, limit_memory, starts):
        limit_memory(states * (16 << 10))
        assert np.array_equal(samples_of_everything(devices="cpu"), expected)
        assert max(starts) == 1

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
    @pytest.mark.parametrize("members", [2, 4])
    def test_on_shards_of_a_density_matrix(self, members, device):
        def measure():
            layers(qml.AmplitudeDamping, 0.1, 5)
            return qml.sample(list(feedback(None))), qml.sample(), qml.sample(qml.X(0) @ qml.Y(4))

        whole, sharded = (
            np.column_stack(run(lambda: None, measure, 200, name="inspan.mixed", **options))
            for options in ({"devices": "cpu"}, {"devices": [device] * members, "shard": True})
        )
        assert np.array_equal(whole, sharded)

    def test_in_rounds_of_few_shots(self, expected, monkeypatch):
        monkeypatch.setattr(sampling, "_ROUND_BYTES", 1500)
        assert np.array_equal(samples_of_everything(devices="cpu"), expected)
