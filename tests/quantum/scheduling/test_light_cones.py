"""Jobs that are cut down to their light cones give the results of the whole circuit."""

import numpy as np
import pennylane as qml
import pytest
import torch

import inspan
from inspan.quantum.ir.gf2 import set_bits
from inspan.quantum.ir.light_cones import light_cones, support_of
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.scheduling import cone_split
from inspan.quantum.scheduling.cone_split import Derivative, parts_of
from inspan.quantum.statevector.adjoint import FinalStates
from tests.quantum.circuits import (
    KINDS,
    apply_kind,
    hermitian,
    random_amplitudes,
    random_angles,
    random_unitary,
)
from tests.quantum.oracle import assert_close, assert_matches_oracle

WIDTH = 8
CLIFFORDS = [k for k in KINDS if k.name in ("CNOT", "CZ", "SWAP", "Hadamard", "PauliX", "PauliY")]


@pytest.fixture
def widths(monkeypatch):
    """Makes jobs free for the host, so that small ones are cut. Lists the cut jobs' wire counts."""
    monkeypatch.setattr("inspan.quantum.scheduling.roster.JOB_TIME_ON_CPU", 0)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.JOB_TIME_ON_GPU", 0)
    counts, cut = [], cone_split.cut

    def spy(*arguments):
        job = cut(*arguments)
        counts.append(job.circuit.wire_count)
        return job

    monkeypatch.setattr(cone_split, "cut", spy)
    return counts


def job_of(operations, *measurements):
    tape = qml.tape.QuantumScript(operations, measurements)
    return ParsedTape(tape, None, set(tape.trainable_params)).job


def shallow(angles, seed, gates=9):
    """Gates of every kind on neighbouring wires, so that the cones differ and few are full."""
    rng = np.random.default_rng(seed)
    for wire in range(WIDTH):
        qml.RY(angles[..., wire], wire)
        qml.RX(angles[..., wire - 1], wire)
    for _ in range(gates):
        kinds = CLIFFORDS if rng.random() < 0.4 else KINDS
        kind, controls = kinds[rng.integers(len(kinds))], int(rng.random() < 0.2)
        own = [angles[..., k] for k in rng.integers(WIDTH, size=kind.angles)]
        wires = (rng.integers(WIDTH) + rng.permutation(kind.width + controls)) % WIDTH
        apply_kind(kind, own, wires.tolist(), rng, controls, rng.random() < 0.2)


def paulis():
    return [qml.expval(pauli(wire)) for wire in range(WIDTH) for pauli in (qml.X, qml.Z)]


def jacobian(circuit, device, angles):
    qnode = qml.QNode(circuit, device)
    return torch.autograd.functional.jacobian(lambda a: torch.stack(qnode(a)), torch.tensor(angles))


@pytest.mark.parametrize(
    ("operations", "observable", "kept"),
    [
        ([qml.RX(1.0, 0), qml.RX(1.0, 1), qml.CNOT([0, 1])], qml.Z(0), [0]),
        ([qml.RX(1.0, 0), qml.RZ(1.0, 0), qml.CNOT([0, 1])], qml.Z(1), [0, 2]),
        ([qml.RZ(1.0, 1), qml.RX(1.0, 1), qml.CNOT([0, 1])], qml.X(1), [0]),
        ([qml.CZ([1, 2]), qml.CZ([0, 1]), qml.RY(1.0, 0)], qml.Z(0), [1, 2]),
        ([qml.IsingZZ(1.0, [1, 2]), qml.IsingZZ(1.0, [0, 1])], qml.X(0), [1]),
        ([qml.RZ(1.0, 0), qml.RX(1.0, 0), qml.H(0)], qml.Z(0), [0, 2]),
        ([qml.RY(1.0, 0), qml.RY(1.0, 1), qml.SWAP([0, 1])], qml.Z(0), [1, 2]),
        ([qml.CRY(1.0, [0, 1]), qml.Toffoli([0, 1, 2]), qml.GlobalPhase(1.0)], qml.Z(0), []),
    ],
)
def test_gates_that_commute_with_the_observable_drop_out(operations, observable, kept):
    job = job_of(operations, qml.expval(observable))
    (cone,) = light_cones(job.circuit, [support_of(job.measurements)])
    assert list(set_bits(cone.gates)) == kept


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]
)
def test_jacobians_of_random_circuits(backend, widths, seed):
    def circuit(angles):
        shallow(angles, seed)
        return paulis()

    angles = random_angles(WIDTH, seed)
    expected = jacobian(circuit, qml.device("default.qubit"), angles)
    assert_close(jacobian(circuit, qml.device("inspan.qubit", **backend), angles), expected)
    assert min(widths) < WIDTH


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind.name}{kind.width}")
@pytest.mark.slow
def test_every_gate_is_seen_by_what_it_changes(kind, widths):
    def circuit():
        shallow(random_angles(WIDTH), 0, gates=0)
        apply_kind(kind, [0.4, 0.9, 1.7], [3, 1, 4, 0], np.random.default_rng(1))
        return paulis()

    tape = qml.tape.make_qscript(circuit)()
    results = [qml.execute([tape], qml.device(name)) for name in ("inspan.qubit", "default.qubit")]
    assert_close(*results)
    assert widths


def test_every_kind_of_measurement(backend, interface, widths):
    def circuit(angles):
        shallow(angles, seed=1, gates=0)
        for pair in ([0, 1], [2, 3], [3, 5], [4, 6], [7, 6]):
            qml.IsingXY(angles[pair[0]], pair)
        return (
            qml.probs([5, 2]),
            qml.expval(qml.Y(6) @ qml.Z(7) + 0.5 * qml.X(7)),
            qml.density_matrix([3]),
            qml.var(qml.X(4) + qml.Z(5)),
            qml.expval(hermitian(7, 4, 6, 5)),
            qml.expval(qml.Projector([1, 0, 0, 1, 1], [6, 3, 5, 4, 7])),
            qml.expval(qml.Identity(0)),
        )

    assert_matches_oracle(circuit, random_angles(WIDTH), interface=interface, **backend)
    assert min(widths) < WIDTH


@pytest.mark.usefixtures("partition_small_jobs")
@pytest.mark.parametrize("shard", [False, True])
def test_batches_on_pools(devices, widths, shard):
    def circuit(features, weights):
        qml.AngleEmbedding(features, range(WIDTH))
        for wire in range(0, WIDTH, 4):
            qml.StronglyEntanglingLayers(weights, range(wire, wire + 4))
        return qml.expval(qml.Z(7)), qml.expval(qml.X(1)), qml.expval(qml.Y(5))

    arguments = random_angles((3, WIDTH)), random_angles((2, 4, 3))
    shard = shard and len(devices) == 2
    assert_matches_oracle(circuit, *arguments, devices=devices, shard=shard)
    assert max(widths) == 4


class TestWhatChangesTheNorm:
    """Each acts outside the observables' cones, and still changes their values."""

    @staticmethod
    def rest(angles):
        for wire in range(WIDTH):
            qml.RY(angles[wire], wire)
        qml.CNOT([0, 1])
        qml.CRX(angles[0], [6, 7])

    def test_a_matrix(self, backend, widths):
        def circuit(angles, matrix):
            self.rest(angles)
            qml.QubitUnitary(matrix, 7)
            return qml.expval(qml.Z(1)), qml.expval(qml.X(3))

        matrix = random_unitary(1, np.random.default_rng(0)) * [1, 1.5]
        assert_matches_oracle(circuit, random_angles(WIDTH), matrix, **backend)
        assert max(widths) < WIDTH

    def test_a_prepared_state(self, backend, widths):
        def circuit(angles, amplitudes):
            qml.StatePrep(amplitudes, [7, 4], validate_norm=False)
            self.rest(angles)
            return qml.expval(qml.Z(1)), qml.expval(qml.X(3))

        amplitudes = 1.5 * random_amplitudes(2, np.random.default_rng(0))
        assert_matches_oracle(circuit, random_angles(WIDTH), amplitudes, **backend)
        assert max(widths) < WIDTH

    def test_postselection(self, backend, widths):
        def circuit(angles):
            self.rest(angles)
            qml.CNOT([1, 7])
            qml.measure(7, postselect=1)
            return qml.expval(qml.Z(1)), qml.expval(qml.X(3))

        assert_matches_oracle(circuit, random_angles(WIDTH), **backend)
        assert max(widths) < WIDTH


def test_a_measurement_outside_the_cone_still_collapses_the_state(widths):
    @qml.qnode(qml.device("inspan.qubit"), mcm_method="tree-traversal")
    def circuit():
        qml.AngleEmbedding(np.ones(WIDTH), range(WIDTH), "Y")
        qml.cond(qml.measure(7), qml.X)(0)
        return qml.expval(qml.Z(0))

    assert_close(circuit(), np.cos(1) ** 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_outside_the_cone_spoils_its_batch_element(backend, widths, bad):
    @qml.qnode(qml.device("inspan.qubit", **backend))
    def circuit(features):
        qml.AngleEmbedding(features, range(WIDTH))
        return qml.expval(qml.Z(0))

    features = np.ones((2, WIDTH))
    assert_close(circuit(features), np.cos([1, 1]))
    assert widths == [1]
    features[1, 7] = bad
    np.testing.assert_allclose(circuit(features), [np.cos(1), np.nan])


def test_a_gradient_reuses_the_states_of_its_cone(widths, monkeypatch):
    def circuit(angles):
        TestWhatChangesTheNorm.rest(angles)
        return qml.expval(qml.Z(1))

    runs, run = [], FinalStates.__init__
    monkeypatch.setattr(FinalStates, "__init__", lambda *own: runs.append(run(*own)))
    assert_matches_oracle(circuit, random_angles(WIDTH), devices="cpu", device_vjp=True)
    assert (set(widths), len(runs)) == ({2}, 1)


def test_more_measurements_than_bundles(widths):
    def circuit(angles):
        shallow(angles, seed=2, gates=3)
        return [qml.expval(k * qml.Z(k // 10)) for k in range(10 * WIDTH)]

    assert_matches_oracle(circuit, random_angles(WIDTH))
    assert min(widths) < WIDTH


def test_a_job_that_does_not_fit_is_refused_whatever_its_cones(widths):
    job = job_of([qml.RX(1.0, wire) for wire in range(45)], qml.expval(qml.Z(0)))
    simulator = qml.device("inspan.qubit")._simulator
    for call in (simulator.evaluate, simulator.jacobians):
        with pytest.raises(inspan.OutOfMemoryError, match="45 qubits"):
            call([job])
    with pytest.raises(inspan.OutOfMemoryError, match="45 qubits"):
        simulator.vjps([job], [[np.ones(1)]])


def test_a_job_is_split_only_where_that_pays():
    def parts(layers, width):
        template = qml.StronglyEntanglingLayers(np.ones((layers, width, 3)), range(width))
        job = job_of([template], *(qml.expval(qml.Z(wire)) for wire in range(width)))
        return parts_of(job, Derivative.JACOBIAN, cone_split.JOB_TIME_ON_GPU)

    assert not parts(2, 14)
    assert not parts(12, 24)
    assert 2 < len(parts(2, 24)) < 12
