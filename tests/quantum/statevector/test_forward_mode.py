"""Forward derivatives, against torch's own through `default.qubit`."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.devices import ExecutionConfig
from pennylane.tape import QuantumScript, make_qscript

from tests.quantum.circuits import (
    KINDS,
    apply_kind,
    entangle,
    hermitian,
    random_amplitudes,
    random_angles,
    random_unitary,
)
from tests.quantum.oracle import assert_close


def assert_jvp_matches(circuit, tolerance=1e-10, size=1.0, **options):
    """Along a random tangent of every parameter that is a tensor."""
    device = qml.device("inspan.qubit", **options)
    config = device.setup_execution_config(ExecutionConfig(use_device_jacobian_product=True))
    (tape,), _ = device.preprocess_transforms(config)([make_qscript(circuit)()])
    data = tape.get_parameters(trainable_only=False, operations_only=True)
    tape.trainable_params = [k for k, value in enumerate(data) if isinstance(value, torch.Tensor)]
    values = tuple(value.detach() for value in tape.get_parameters())
    torch.manual_seed(0)
    tangents = tuple(torch.randn_like(value) for value in values)

    def oracle(*values):
        bound = tape.bind_new_parameters(values, tape.trainable_params)
        bound = QuantumScript(bound.operations, make_qscript(circuit)().measurements)
        return qml.execute([bound], qml.device("default.qubit"), "backprop")[0]

    _, expected = torch.autograd.functional.jvp(oracle, values, tangents)
    ours = device.compute_jvp(tape, tuple(size * tangent.numpy() for tangent in tangents))
    for actual, wanted in zip(ours, expected, strict=True):
        assert wanted.abs().max() > 1e-4, "a trivial test"
        assert_close(actual / size, wanted.resolve_conj(), tolerance)


def trainable(array):
    return torch.tensor(array, requires_grad=True)


def measurements():
    energy = qml.X(0) @ qml.Y(2) + hermitian(3, 0, 1, 2)
    return qml.state(), qml.probs([2, 0]), qml.density_matrix([1, 3]), qml.expval(energy)


def test_every_gate_with_angles(backend):
    def circuit():
        rng, angles = np.random.default_rng(0), trainable(random_angles(12))
        entangle(angles, range(6))
        for number, kind in enumerate(kind for kind in KINDS if kind.angles):
            apply_kind(
                kind, angles[number % 9 :], rng.permutation(6).tolist(), rng, number % 3, number % 2
            )
        qml.FermionicDoubleExcitation(angles[0], [0, 5, 1], [2, 4, 3])
        qml.GroverOperator(range(6))
        return measurements()

    assert_jvp_matches(circuit, 1e-9, **backend)


@pytest.mark.parametrize("width", [4, 12])
@pytest.mark.parametrize(("c_dtype", "tolerance"), [(np.complex128, 1e-10), (np.complex64, 1e-4)])
def test_arrays_and_batches(width, c_dtype, tolerance, backend):
    def circuit():
        rng = np.random.default_rng(0)
        qml.StatePrep(trainable(random_amplitudes(2, rng)), [0, 1])
        qml.StronglyEntanglingLayers(trainable(random_angles((1, width, 3))), range(width))
        qml.RY(trainable(random_angles(3)), 2)
        qml.ctrl(qml.adjoint(qml.QubitUnitary(trainable(random_unitary(2, rng)), [3, 0])), 1)
        qml.DiagonalQubitUnitary(trainable(np.exp(1j * random_angles(4))), [1, 2])
        return measurements()

    assert_jvp_matches(circuit, tolerance, c_dtype=c_dtype, **backend)


@pytest.mark.usefixtures("partition_small_jobs")
@pytest.mark.parametrize("size", [1e-40, 1e40])
def test_tangents_of_any_size_on_any_devices(size, devices):
    def circuit():
        qml.RX(trainable(random_angles(5)), 1)
        entangle(trainable(random_angles(8)), range(4))
        return measurements()

    assert_jvp_matches(circuit, size=size, devices=devices)


def test_a_tangent_of_zero_and_a_tape_with_nothing_to_train():
    device = qml.device("inspan.qubit", devices="cpu")
    tape = QuantumScript([qml.RY(0.4, 0)], [qml.probs(0)])
    tapes = tape, tape, tape.copy(trainable_params=[])
    results, products = device.execute_and_compute_jvp(tapes, [(0.0,), (2.0,), ()])
    assert_close(results, [[np.cos(0.2) ** 2, np.sin(0.2) ** 2]] * 3)
    assert_close(products, [[0, 0], [-np.sin(0.4), np.sin(0.4)], [0, 0]])


def test_the_device_jacobian_of_probabilities(backend):
    tape = make_qscript(
        lambda: (entangle(random_angles(6), range(3)), qml.probs([2, 0]), qml.expval(qml.X(1)))
    )()
    shifted, combine = qml.gradients.param_shift(tape)
    expected = combine(qml.execute(shifted, qml.device("default.qubit")))
    for pair in zip(
        qml.device("inspan.qubit", **backend).compute_derivatives(tape), expected, strict=True
    ):
        assert_close(*pair)
