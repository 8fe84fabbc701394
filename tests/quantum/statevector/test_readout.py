import numpy as np
import pennylane as qml
import pytest

from tests.quantum.circuits import (
    entangle,
    hermitian,
    random_angles,
)
from tests.quantum.oracle import assert_close, assert_matches_oracle


@pytest.mark.parametrize("chunk_bits", [3, 21])
def test_probabilities_and_state_together(chunk_bits, backend, interface, monkeypatch):
    monkeypatch.setattr("inspan.quantum.backends.indexing.CHUNK_BITS", chunk_bits)

    def circuit(angles):
        entangle(angles, range(6))
        qml.X(2)
        qml.SWAP([1, 5])
        qml.QubitUnitary(qml.matrix(qml.QFT(range(4))), [5, 0, 3, 2])
        marginals = qml.probs(4), qml.probs([5, 0, 3, 1]), qml.probs()
        return *marginals, qml.expval(hermitian(4, 0, 2, 1)), qml.state()

    assert_matches_oracle(circuit, random_angles(12), wires=7, interface=interface, **backend)


def test_probabilities_in_an_observables_basis(interface):
    def circuit(angles):
        entangle(angles, range(3))
        return qml.probs(op=qml.X(2) @ qml.Y(0)), qml.expval(qml.Z(0)), qml.probs(op=qml.Y(1))

    assert_matches_oracle(circuit, random_angles(6), interface=interface, devices="cpu")


@pytest.mark.parametrize(
    ("wires", "used"),
    [
        (None, [2, 0, 1]),
        (None, [5, 0, "a"]),
        (["b", 3, "idle", "a"], ["a", "b", 3]),
        (4, [3, 0, 1]),
    ],
)
def test_wire_labels(wires, used):
    def circuit(angles):
        entangle(angles, used)
        return qml.state(), qml.probs(used[:2]), qml.expval(qml.X(used[0]) @ qml.Z(used[2]))

    assert_matches_oracle(circuit, random_angles(6), wires=wires, devices="cpu")


def test_circuits_without_gates(backend):
    def run(*measurements, wires=None):
        device = qml.device("inspan.qubit", wires=wires, **backend)
        return qml.execute([qml.tape.QuantumScript([], measurements)], device)[0]

    assert run(qml.expval(qml.Z(3))) == 1
    assert run(qml.expval(qml.Identity(0))) == 1
    assert run(qml.expval(0 * qml.X(0))) == 0
    assert run(qml.state(), wires=2).tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("c_dtype", "real"), [(np.complex128, np.float64), (np.complex64, np.float32)]
)
def test_results_have_the_devices_precision(c_dtype, real, backend):
    @qml.qnode(qml.device("inspan.qubit", wires=2, c_dtype=c_dtype, **backend))
    def circuit():
        qml.Hadamard(0)
        return qml.expval(qml.X(0)), qml.probs(), qml.state()

    assert [result.dtype for result in circuit()] == [real, real, c_dtype]


def test_the_order_of_wires_is_that_of_the_circuit_as_written():
    def circuit(x):
        qml.BasisEmbedding([0, 1], ["a", "b"])
        qml.RY(x, "a")
        return qml.probs(), qml.probs(op=qml.X("c")), qml.state()

    assert_matches_oracle(circuit, np.array(0.4), devices="cpu")


@pytest.mark.parametrize("chunk_bits", [3, 21])
def test_density_matrices_and_their_functions(chunk_bits, backend, interface, monkeypatch):
    monkeypatch.setattr("inspan.quantum.backends.indexing.CHUNK_BITS", chunk_bits)

    def circuit(angles):
        entangle(angles, range(5))
        entangle(0.7 * angles, [2, 0, 4, 1, 3])
        return (
            qml.density_matrix([3, 0]),
            qml.purity([4, 1, 2]),
            qml.purity(range(5)),
            qml.vn_entropy([1]),
            qml.vn_entropy([4, 2], log_base=2),
            qml.mutual_info([0], [3], log_base=10),
        )

    assert_matches_oracle(circuit, random_angles(10), interface=interface, **backend)


def test_entropies_of_most_wires_need_no_large_matrix(interface):
    """Any part of cos(x/2) |0…0> + sin(x/2) |1…1> has the entropy of a coin, and the whole none."""

    def circuit(x, width=18):
        qml.RY(x, 0)
        for wire in range(1, width):
            qml.CNOT([0, wire])
        return qml.vn_entropy(range(1, width)), qml.mutual_info([0], range(1, width))

    def oracle(x):
        qml.RY(x, 0)
        qml.CNOT([0, 1])
        qml.CNOT([0, 2])
        return qml.vn_entropy([1]), qml.vn_entropy([0], log_base=np.exp(0.5))

    assert_matches_oracle(circuit, np.array(0.8), oracle=oracle, interface=interface, devices="cpu")


def test_every_measurement_on_a_bare_tape_and_a_batch(backend):
    class Peak(qml.measurements.StateMeasurement):
        def process_state(self, state, wire_order):
            return np.abs(state).max(axis=-1)

    measurements = [
        qml.var(qml.X(0) + qml.Z(1)),
        qml.purity(0),
        qml.vn_entropy([0]),
        qml.mutual_info([0], [2]),
        qml.density_matrix([2, 0]),
        qml.probs(op=qml.Y(1)),
        qml.measurements.VarianceMP(eigvals=np.array([0.0, 1, 5, 2]), wires=[2, 1]),
        Peak(),
    ]
    operations = [qml.RY(random_angles(3), 0), qml.CRX(0.7, [0, 1]), qml.ECR([1, 2])]
    tape = qml.tape.QuantumScript(operations, measurements)
    expected = qml.execute([tape], qml.device("default.qubit"))[0]
    for ours, theirs in zip(
        qml.device("inspan.qubit", **backend).execute(tape), expected, strict=True
    ):
        assert_close(ours, theirs)
