"""Work dealt out over pools gives the results of one device."""

import copy
import threading

import numpy as np
import pennylane as qml
import pytest
import torch

import inspan
from inspan.core.faults import map_with_failover
from inspan.quantum.statevector.adjoint import FinalStates
from tests.quantum.circuits import entangle, random_angles, random_gates, random_hamiltonian
from tests.quantum.oracle import assert_close, assert_matches_oracle


@pytest.fixture
def hands(monkeypatch):
    """How many hands each call dealt out."""
    counts = []

    def spy(team, fn, items, *others):
        counts.append(len(items))
        return map_with_failover(team, fn, items, *others)

    monkeypatch.setattr("inspan.quantum.scheduling.dispatch.map_with_failover", spy)
    return counts


def observables_circuit(angles):
    random_gates(angles, 6, gates=25, seed=0)
    return [qml.expval(pauli(wire)) for wire in range(4) for pauli in (qml.X, qml.Z)]


def batch_circuit(features, angles):
    qml.AngleEmbedding(features, range(3))
    entangle(angles, range(3))
    return qml.expval(qml.X(0)), qml.probs([2, 1])


def energy_circuit(angles):
    entangle(angles, range(6))
    return qml.expval(random_hamiltonian(list(range(6)), 400, np.random.default_rng(0)))


def energies_circuit(angles):
    wide = qml.Hermitian(np.diag(np.arange(16.0)), range(4))
    return energy_circuit(angles), qml.expval(qml.Z(1)), qml.expval(wide)


@pytest.mark.usefixtures("partition_small_jobs")
class TestPartitioning:
    @pytest.mark.parametrize("width", [1, 4, 13])
    @pytest.mark.slow
    def test_random_circuit(self, devices, width):
        def circuit(angles):
            random_gates(angles, width, gates=40, seed=width)
            return [qml.expval(pauli(0)) for pauli in (qml.X, qml.Y, qml.Z)]

        def jacobian(device):
            qnode = qml.QNode(circuit, device)
            angles = torch.tensor(random_angles(2 * width + 4))
            return torch.autograd.functional.jacobian(lambda a: torch.stack(qnode(a)), angles)

        expected = jacobian(qml.device("default.qubit"))
        assert_close(jacobian(qml.device("inspan.qubit", devices=devices)), expected)

    @pytest.mark.parametrize(
        ("circuit", "shapes", "device_vjp"),
        [
            (batch_circuit, [(7, 3), 6], False),
            (energy_circuit, [12], False),
            (energy_circuit, [12], True),
            (energies_circuit, [12], False),
            (energies_circuit, [12], True),
        ],
    )
    @pytest.mark.slow
    def test_batch_elements_and_terms(self, devices, circuit, shapes, device_vjp, hands):
        arguments = map(random_angles, shapes)
        assert_matches_oracle(circuit, *arguments, devices=devices, device_vjp=device_vjp)
        assert min(hands) >= len(devices)

    def test_tapes(self, devices, hands):
        tapes = [
            qml.tape.make_qscript(observables_circuit)(random_angles(12, seed)) for seed in range(5)
        ]
        results = qml.execute(tapes, qml.device("inspan.qubit", devices=devices))
        assert_close(results, qml.execute(tapes, qml.device("default.qubit")))
        assert hands == [5]

    @pytest.mark.parametrize(
        ("batch_obs", "count", "most_rows"), [(True, 4, 2), (False, 1, 8), (1, 8, 1)]
    )
    def test_batch_obs(self, batch_obs, count, most_rows, hands, monkeypatch):
        def circuit(angles):
            entangle(angles, range(4))
            return [qml.expval(pauli(wire)) for wire in range(4) for pauli in (qml.X, qml.Z)]

        held = spy_on_rows(monkeypatch)
        pool = inspan.Pool(["cpu", "cpu"])
        assert_matches_oracle(circuit, random_angles(8), devices=pool, batch_obs=batch_obs)
        assert (hands, max(held)) == ([count], most_rows)

    @pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
    def test_a_run_repeats_exactly(self, name):
        def circuit(weights):
            qml.StronglyEntanglingLayers(weights, range(16))
            for wire in range(15):
                qml.IsingZZ(weights[0, wire, 0], [wire, wire + 1])
            return [qml.expval(qml.X(wire)) for wire in range(6)]

        qnode = qml.QNode(circuit, qml.device("inspan.qubit", devices=[name] * 3))
        weights = qml.numpy.array(random_angles((2, 16, 3)))
        runs = [qml.jacobian(lambda w: qml.math.stack(qnode(w)))(weights) for _ in range(3)]
        assert all(np.array_equal(run, runs[0]) for run in runs)


def spy_on_rows(monkeypatch):
    held = []
    seed_jacobian = FinalStates.seed_jacobian

    def spy(self, observables, share):
        held.append(len(observables))
        return seed_jacobian(self, observables, share)

    monkeypatch.setattr(FinalStates, "seed_jacobian", spy)
    return held


def test_a_small_job_stays_on_one_member(hands):
    pool = inspan.Pool(["cpu", "cpu"])
    assert_matches_oracle(batch_circuit, random_angles((7, 3)), random_angles(6), devices=pool)
    assert set(hands) == {1}


class TestMemory:
    STATE = 16 << 10

    @pytest.fixture
    def limit(self, limit_memory):
        return lambda states, **options: limit_memory(states * self.STATE, **options)

    @staticmethod
    def circuit(angles):
        entangle(angles, range(10))
        return [qml.expval(qml.X(wire)) for wire in range(7)]

    @pytest.mark.parametrize(("states", "members", "most_rows"), [(8, 1, 3), (2, 1, 1), (3, 2, 1)])
    def test_rows_are_cut_to_fit(self, limit, monkeypatch, states, members, most_rows):
        limit(states)
        held = spy_on_rows(monkeypatch)
        assert_matches_oracle(self.circuit, random_angles(20), devices=["cpu"] * members)
        assert (sum(held), max(held)) == (7, most_rows)

    def test_samples_are_cut_to_fit(self, limit, hands):
        def circuit(features):
            qml.AngleEmbedding(features, range(10))
            return qml.expval(qml.Z(0) @ qml.Y(9))

        limit(8)
        pool = inspan.Pool("cpu")
        assert_matches_oracle(circuit, random_angles((9, 10)), devices=pool)
        assert hands == [1, 1]  # small, so one hand of several chunks

    def test_a_gradient_is_refused_where_the_state_alone_fits(self, limit):
        free = limit(1.5)
        qnode = qml.QNode(self.circuit, qml.device("inspan.qubit", devices="cpu"))
        assert len(qnode(random_angles(20))) == 7
        with pytest.raises(
            inspan.OutOfMemoryError, match=f"{2 * self.STATE:,} bytes.*{free:,} bytes"
        ):
            qnode(torch.tensor(random_angles(20), requires_grad=True))

    @pytest.mark.parametrize(
        "operations",
        [[qml.StatePrep(np.eye(1024)[3], range(10))], [qml.CRX(0.1, [0, 1])] * 100],
        ids=["amplitudes", "tables"],
    )
    def test_what_goes_with_a_state_is_counted(self, limit, operations):
        limit(2, table_bytes=128)
        device = qml.device("inspan.qubit", wires=10, devices="cpu")
        assert device.execute(qml.tape.QuantumScript(operations[1:2], [qml.probs()]))[0] == 1
        with pytest.raises(inspan.OutOfMemoryError):
            device.execute(qml.tape.QuantumScript(operations, [qml.probs()]))

    @pytest.mark.parametrize("width", [40, 61, 5000])
    def test_an_impossible_job_is_refused(self, width, backend):
        @qml.qnode(qml.device("inspan.qubit", wires=width, **backend))
        def circuit():
            qml.AngleEmbedding(np.ones(width), range(width))
            return qml.expval(qml.Z(0))

        with pytest.raises(inspan.OutOfMemoryError, match=rf"{width} qubits.*needs.*bytes.*free"):
            circuit()


def test_threads_share_one_device(devices):
    qnode = qml.QNode(energy_circuit, qml.device("inspan.qubit", devices=devices), device_vjp=True)
    tapes = [qml.workflow.construct_tape(qnode)(random_angles(12, seed)) for seed in range(6)]
    expected = qml.execute(tapes, qml.device("default.qubit"))
    results = {}

    def work(index):
        results[index] = qnode.device.execute(tapes[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([results[index] for index in range(6)], expected)


def test_a_device_can_be_copied():
    qnode = qml.QNode(energy_circuit, qml.device("inspan.qubit", devices=["cpu", "cpu"]))
    expected = qnode(random_angles(12))
    assert qml.QNode(energy_circuit, copy.deepcopy(qnode.device))(random_angles(12)) == expected


def test_a_copy_is_made_from_the_arguments_that_the_first_release_stored():
    device = qml.device("inspan.qubit", devices="cpu,cpu", batch_obs=3, shard=True)
    rebuild, (team, *options, shard) = device._simulator.__reduce__()
    assert (options, shard) == ([torch.complex128, 3, None], True)
    assert rebuild(team, *options).dtype == torch.complex128
