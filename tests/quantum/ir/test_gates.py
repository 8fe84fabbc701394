"""Each gate alone, then random circuits of all of them, on every back end."""

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.quantum.circuits import (
    KINDS,
    apply_kind,
    entangle,
    random_amplitudes,
    random_angles,
    random_gates,
    random_hamiltonian,
    random_unitary,
)
from tests.quantum.oracle import assert_close, assert_matches_oracle


def test_the_random_circuits_cover_every_gate_of_pennylane():
    aliases = {"H", "X", "Y", "Z", "SQISW", "CPhase"}
    tested_apart = {
        "BasisState",
        "StatePrep",
        "Barrier",
        "WireCut",
        "Snapshot",
        "QubitDensityMatrix",
    }
    gates = qml.ops.qubit.__ops__ | qml.ops.op_math.controlled_qubit_ops
    assert gates - aliases - tested_apart - {kind.name for kind in KINDS} == set()


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind.name}{kind.width}")
def test_gate_plain_inverted_and_controlled(kind, backend):
    width = kind.width + 2

    def circuit(first_layer, angles):
        rng = np.random.default_rng(1)
        entangle(first_layer, range(width))
        for index, (controls, inverse) in enumerate([(0, False), (0, True), (1, False), (2, True)]):
            apply_kind(kind, angles[index], rng.permutation(width).tolist(), rng, controls, inverse)
        return qml.state()

    arguments = random_angles(2 * width), random_angles((4, 3), seed=1)
    assert_matches_oracle(circuit, *arguments, wires=width, **backend)


@pytest.mark.parametrize("width", [1, 2, 3, 5, 7, 8, 9, 11, 12, 13, 15, 16])
@pytest.mark.slow
def test_random_circuit(width, backend):
    def circuit(angles):
        random_gates(angles, width, gates=70, seed=width)
        energy = random_hamiltonian(list(range(width)), 12, np.random.default_rng(width))
        return qml.expval(energy), qml.expval(qml.Z(width - 1)), qml.expval(qml.Y(0))

    assert_matches_oracle(circuit, random_angles(2 * width + 8), wires=width, **backend)


@pytest.mark.parametrize("width", [2, 9, 14])
def test_random_circuit_in_single_precision(width, backend):
    def circuit(angles):
        random_gates(angles, width, gates=70, seed=100 + width)
        energy = random_hamiltonian(list(range(width)), 6, np.random.default_rng(width))
        return qml.expval(energy), qml.probs(0), qml.state()

    angles = random_angles(2 * width + 8)
    assert_matches_oracle(
        circuit, angles, wires=width, tolerance=2e-5, c_dtype=np.complex64, **backend
    )


@settings(max_examples=40)
@given(width=st.integers(1, 6), seed=st.integers(0, 2**32), vjp=st.booleans())
def test_any_random_circuit(width, seed, vjp):
    def circuit(angles):
        random_gates(angles, width, gates=15, seed=seed)
        return qml.expval(qml.sum(*(qml.X(w) + qml.Y(w) + 0.5 * qml.Z(w) for w in range(width))))

    angles = random_angles(2 * width + 3, seed)
    assert_matches_oracle(circuit, angles, wires=width, device_vjp=vjp, devices="cpu")


@pytest.mark.parametrize("width", [6, 14])
def test_layers_of_phases(width, backend):
    """More terms than one phase block holds, with every kind of diagonal gate among them."""

    def circuit(angles):
        rng = np.random.default_rng(2)
        entangle(angles, range(width))
        for layer in range(2):
            for step in range(25):
                a, b, c, *others = rng.permutation(width).tolist()
                qml.MultiRZ(angles[step % 7], [a, *others[: step % 5]])
                qml.ctrl(qml.PhaseShift(angles[step % 5], a), [b, c], [step % 2, layer])
                qml.CNOT([a, c])
            qml.DiagonalQubitUnitary(np.exp(1j * rng.normal(size=64)), range(6))
            for wire in range(width):
                qml.RX(angles[layer], wire)
        return qml.state()

    assert_matches_oracle(circuit, random_angles(2 * width), wires=width, **backend)


@pytest.mark.slow
def test_more_controls_than_a_tile_has_bits(backend):
    def circuit(angles):
        entangle(angles, range(14))
        qml.ctrl(qml.RX(angles[0], 13), range(12), [0, 1, 1] * 4)
        qml.MultiControlledX(range(13, -1, -1))
        qml.ctrl(qml.SingleExcitation(angles[1], [3, 0]), range(4, 14))
        return qml.state()

    angles = random_angles(28) / 10 + np.pi / 2  # so that the controlled part has some weight
    assert_matches_oracle(circuit, angles, wires=14, **backend)


@pytest.mark.parametrize("seed", range(3))
def test_passes_in_which_most_tiles_meet_no_condition(seed, backend):
    def circuit(angles):
        rng = np.random.default_rng(seed)
        qml.AngleEmbedding(angles[:15], range(15), "Y")
        for angle in angles[15:]:
            target, *controls = rng.permutation(15)[:9].tolist()
            qml.ctrl(qml.RY(angle, target), controls, rng.integers(2, size=8).tolist())
        return qml.probs(range(0, 15, 3))

    assert_matches_oracle(circuit, random_angles(18) / 10 + np.pi / 2, wires=15, **backend)


def test_a_long_run_on_one_wire(backend):
    def circuit(angles):
        for step in range(150):
            (qml.RX, qml.RY, qml.RZ)[step % 3](angles[step % 11], 0)
        return qml.expval(qml.Z(0))

    assert_matches_oracle(circuit, random_angles(11), **backend)


def test_trainable_gates_after_many_fixed_ones(backend):
    def circuit(angles):
        random_gates(random_angles(20), 5, gates=40, seed=3)
        qml.QubitUnitary(np.diag([1.0, 0.0]), 2)  # has no inverse, and needs none
        entangle(angles, range(5))
        return qml.expval(qml.X(1) @ qml.Z(3))

    assert_matches_oracle(circuit, random_angles(10), **backend)


@pytest.mark.parametrize("prepared", [[0], [3, 1], [4, 2, 0, 1, 3]])
def test_state_preparation(prepared, backend, interface):
    def circuit(amplitudes, angles):
        qml.StatePrep(amplitudes, prepared)
        entangle(angles, range(5))
        return qml.expval(qml.X(0) @ qml.Y(3)), qml.probs([4, 1])

    amplitudes = random_amplitudes(len(prepared), np.random.default_rng(0))
    assert_matches_oracle(circuit, amplitudes, random_angles(10), interface=interface, **backend)


def test_preparations_and_markers_anywhere(backend):
    def circuit(angles):
        qml.BasisState(np.array([1, 0, 1]), [2, 0, 3])
        entangle(angles, range(3))
        qml.Barrier([0, 1])
        qml.WireCut(1)
        qml.Snapshot()
        qml.BasisState(qml.numpy.array([1, 1]), [3, 1])
        qml.ctrl(qml.BasisState(np.array([1, 0]), [0, 1]), 2)
        qml.StatePrep(random_amplitudes(2, np.random.default_rng(0)), [5, 4])
        qml.CRY(angles[0], [4, 0])
        return qml.state()

    assert_matches_oracle(circuit, random_angles(6), wires=6, interface="autograd", **backend)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_trainable_matrices(width, backend, interface):
    def circuit(matrix, diagonal, angles):
        entangle(angles, range(5))
        qml.QubitUnitary(matrix, range(width, 0, -1))
        qml.ctrl(qml.adjoint(qml.QubitUnitary(matrix, range(width))), 4, [0])
        qml.DiagonalQubitUnitary(diagonal, range(width))
        qml.CRX(angles[0], [0, 1])
        return qml.expval(qml.X(0) @ qml.Y(1)), qml.state()

    rng = np.random.default_rng(width)
    arguments = (
        random_unitary(width, rng),
        np.exp(1j * rng.normal(size=2**width)),
        random_angles(10),
    )
    assert_matches_oracle(circuit, *arguments, interface=interface, **backend)


def test_a_matrix_that_is_not_unitary_is_applied_as_it_is(backend):
    def circuit(angles):
        entangle(angles, range(2))
        qml.QubitUnitary(np.array([[0.7071, 0.7071], [0.7071, -0.9]]), 1)
        return qml.expval(qml.Z(1))

    assert_matches_oracle(circuit, random_angles(4), **backend)


@pytest.mark.parametrize("permutation", [[1, 0], [0, 2, 1, 3], [7, 0, 1, 2, 4, 3, 6, 5]])
def test_matrices_full_of_zeros(permutation):
    width = len(permutation).bit_length() - 1
    matrix = np.eye(len(permutation))[permutation] * 1j ** np.arange(len(permutation))
    amplitudes = random_amplitudes(width, np.random.default_rng(0))
    operations = [qml.StatePrep(amplitudes, range(width)), qml.QubitUnitary(matrix, range(width))]
    device = qml.device("inspan.qubit", devices="cpu")
    assert_close(
        device.execute(qml.tape.QuantumScript(operations, [qml.state()])), matrix @ amplitudes
    )


def test_permutation_gates_are_exact(backend):
    @qml.qnode(qml.device("inspan.qubit", wires=3, **backend))
    def circuit():
        qml.BasisState(np.array([1, 0, 0]), range(3))
        qml.X(1)
        qml.Toffoli([0, 1, 2])
        qml.CSWAP([2, 0, 1])
        return qml.state()

    assert circuit().tolist() == [0, 0, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("wrap", [np.array, qml.numpy.array, torch.tensor])
def test_control_values_survive_a_matrix_of_any_framework(wrap):
    def circuit(angles, matrix):
        entangle(angles, range(3))
        qml.ControlledQubitUnitary(matrix, [0, 1], control_values=[0])
        qml.adjoint(qml.ctrl(qml.QubitUnitary(matrix, 0), [1, 2], [1, 0]))
        qml.Select([qml.QubitUnitary(matrix, 2), qml.X(2)], 0)
        return qml.state()

    matrix = random_unitary(1, np.random.default_rng(0))
    ours = qml.QNode(circuit, qml.device("inspan.qubit", devices="cpu"))
    expected = qml.QNode(circuit, qml.device("default.qubit"))(random_angles(6), matrix)
    assert_close(np.asarray(ours(random_angles(6), wrap(matrix))), expected)


def test_a_trainable_special_unitary():
    def circuit(theta):
        entangle(random_angles(6), range(3))
        qml.SpecialUnitary(theta, [2, 1])
        return qml.state()

    assert_matches_oracle(circuit, random_angles(15), wires=3, devices="cpu")
