import numpy as np
import pennylane as qml
import pytest
import torch

from tests.quantum.circuits import entangle, random_amplitudes, random_angles, random_unitary
from tests.quantum.oracle import assert_close, assert_matches_oracle


@pytest.mark.parametrize(("samples", "width"), [(1, 3), (5, 3), (3, 13), (300, 4)])
def test_a_trainable_batch_with_shared_weights(samples, width, backend):
    def circuit(features, weights):
        qml.AngleEmbedding(features, range(width))
        qml.StronglyEntanglingLayers(weights, range(width))
        qml.CRY(features[:, 0], [2, 0])
        for wire in range(width):
            qml.IsingZZ(features[:, wire], [wire, (wire + 1) % width])
            qml.PhaseShift(weights[0, wire, 0], wire)
        qml.Rot(weights[0, 0, 0], features[:, 1], 0.3, 1)
        return qml.expval(qml.X(1)), qml.expval(qml.Y(0) @ qml.Z(2) + qml.X(2)), qml.probs([2, 0])

    arguments = random_angles((samples, width)), random_angles((2, width, 3), 1)
    assert_matches_oracle(circuit, *arguments, wires=width, **backend)


def test_batches_of_amplitudes_and_matrices(backend, interface):
    rng = np.random.default_rng(0)
    fixed = np.stack([random_unitary(2, rng) for _ in range(3)])

    def circuit(amplitudes, matrices, shared, angles):
        qml.AmplitudeEmbedding(amplitudes, [2, 0])
        entangle(angles, range(3))
        qml.QubitUnitary(fixed, [1, 2])
        qml.QubitUnitary(matrices, 0)
        qml.QubitUnitary(shared, 1)
        qml.DiagonalQubitUnitary(np.exp(1j * fixed[:, 0].real), [0, 1])
        return qml.state()

    amplitudes = np.stack([random_amplitudes(2, rng) for _ in range(3)])
    matrices = np.stack([random_unitary(1, rng) for _ in range(3)])
    arguments = amplitudes, matrices, matrices[0], random_angles(6)
    assert_matches_oracle(circuit, *arguments, wires=3, interface=interface, **backend)


def test_a_batch_of_equal_samples_keeps_each_gradient(interface):
    def circuit(x):
        qml.Hadamard(0)
        qml.CRX(x, [0, 1])
        return qml.expval(qml.Z(1))

    assert_matches_oracle(circuit, np.full(3, 0.4), interface=interface, devices="cpu")


def test_a_batch_of_template_weights(interface):
    def circuit(weights):
        qml.BasicEntanglerLayers(weights, range(3))
        return qml.expval(qml.Z(1))

    assert_matches_oracle(circuit, random_angles((4, 2, 3)), interface=interface, devices="cpu")


def test_a_batch_is_one_simulation():
    device = qml.device("inspan.qubit", devices="cpu")
    circuit = qml.QNode(lambda x: (qml.RX(x, 0), qml.expval(qml.Z(0)))[1], device)
    with qml.Tracker(device) as tracker:
        circuit(torch.rand(50, requires_grad=True)).sum().backward()
    assert (tracker.totals["simulations"], tracker.totals["vjps"]) == (1, 1)


def test_the_jacobian_of_a_batch():
    def circuit(x, weights):
        qml.RX(x, 0)
        entangle(weights, range(2))
        return qml.expval(qml.Z(0)), qml.expval(qml.X(1))

    def jacobians(device):
        qnode = qml.QNode(circuit, device)
        arguments = qml.numpy.array([0.1, 0.5, 0.9]), qml.numpy.array(random_angles(4))
        return qml.jacobian(lambda *a: qml.math.stack(qnode(*a)))(*arguments)

    ours = jacobians(qml.device("inspan.qubit", devices="cpu"))
    for jacobian, expected in zip(ours, jacobians(qml.device("default.qubit")), strict=True):
        assert_close(jacobian, expected)


@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_classical_layer_feeds_the_circuit(home):
    def circuit(inputs, weights, bias):
        qml.AngleEmbedding(inputs, range(3))
        qml.StronglyEntanglingLayers(weights, range(3))
        qml.RY(bias, 1)
        return [qml.expval(qml.Z(wire)) for wire in range(3)]

    def gradients(device, home):
        torch.manual_seed(0)
        layer = qml.qnn.TorchLayer(qml.QNode(circuit, device), {"weights": (2, 3, 3), "bias": ()})
        model = torch.nn.Sequential(torch.nn.Linear(5, 3), layer, torch.nn.Linear(3, 1))
        model.to(home, torch.float64)
        model(torch.rand(7, 5, dtype=torch.float64).to(home)).square().sum().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()]).numpy(force=True)

    expected = gradients(qml.device("default.qubit"), "cpu")
    assert_close(gradients(qml.device("inspan.qubit", devices=home), home), expected)
