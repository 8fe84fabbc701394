import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError, WireError

import inspan


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": "tpu"}, inspan.DeviceError, "Unknown device 'tpu'"),
        ({"devices": "cuda:99"}, inspan.DeviceError, "'cuda:99' is not available"),
        ({"c_dtype": np.float64}, TypeError, "complex128 or numpy.complex64"),
        ({"c_dtype": "fast"}, TypeError, "but got 'fast'"),
        ({"batch_obs": -1}, ValueError, "batch_obs"),
        ({"batch_obs": "yes"}, ValueError, "batch_obs"),
        ({"backend": "cuda"}, ValueError, "'reference', but got 'cuda'"),
        ({"seed": "lucky"}, ValueError, "but got 'lucky'"),
        ({"mpi": True, "devices": "cpu"}, ValueError, "each rank takes a device by itself"),
        ({"shard": 2}, TypeError, "True, False or None, but got 2"),
        ({"shard": True, "devices": "cpu,cpu,cpu"}, ValueError, "power of two.* there are 3"),
        ({"device": "cpu"}, TypeError, "unexpected keyword argument 'device'"),
        ({"wires": -2}, ValueError, "but got -2"),
        ({"wires": 2.5}, TypeError, "a count or a list of labels, but got 2.5"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        qml.device("inspan.qubit", **options)


def energy(*operations):
    return qml.expval(qml.Z(0))


@pytest.mark.parametrize(
    ("circuit", "error", "message"),
    [
        (lambda x: energy(qml.RX(x, 7)), WireError, r"not found on the device: \{7\}"),
        (
            lambda x: energy(qml.BitFlip(0.1, 0)),
            DeviceError,
            "BitFlip on wires .0. is not supported.*inspan.mixed",
        ),
        (lambda x: energy(qml.CNOT([0, 0])), ValueError, "must be different"),
        (lambda x: energy(qml.IsingXX(x, [1, 1])), WireError, "must be unique"),
        (
            lambda x: energy(qml.FermionicDoubleExcitation(x, [0, 1], [1, 0])),
            ValueError,
            "distinct",
        ),
        (lambda x: qml.probs([1, 1]), WireError, "must be unique"),
        (lambda x: qml.sample(qml.Z(0)), DeviceError, "SampleMP is not supported.*set_shots"),
        (
            lambda x: energy(qml.Projector(np.array([0.6, 0.8]), 0)),
            DeviceError,
            "any basis but the computational one",
        ),
        (lambda x: energy(qml.RX(0.1 + 1j, 0)), ValueError, "must be real"),
        (
            lambda x: energy(qml.RX(np.ones(2), 0), qml.RX(np.ones(3), 0)),
            ValueError,
            "3 elements.* 2",
        ),
        (lambda x: energy(qml.RX(np.ones((2, 2)), 0)), ValueError, r"shape \(2, 2\)"),
        (lambda x: energy(qml.RX(np.ones(0), 0)), ValueError, "at least one"),
        (
            lambda x: qml.measurements.ProbabilityMP(qml.Hermitian(x * torch.eye(2), 0)),
            DeviceError,
            "eigenbasis of Hermitian",
        ),
        (
            lambda x: energy(qml.RX(x, 0), qml.QubitUnitary(np.ones((2, 2)), 0)),
            ValueError,
            "singular",
        ),
    ],
)
def test_bad_circuits_leave_the_device_usable(circuit, error, message):
    device = qml.device("inspan.qubit", wires=2, devices="cpu")
    with pytest.raises(error, match=message):
        qml.QNode(circuit, device)(torch.tensor(0.3, requires_grad=True)).backward()
    assert qml.QNode(energy, device)() == 1


def test_options_that_only_lightning_needs_are_accepted():
    options = {"mcmc": True, "kernel_name": "Local", "num_burnin": 10, "mpi": False}
    assert qml.QNode(energy, qml.device("inspan.qubit", devices="cpu", **options), shots=20)() == 1


@pytest.mark.parametrize("angle", [np.nan, np.inf])
@pytest.mark.parametrize("gate", [qml.IsingZZ, qml.CRX, lambda x, wires: qml.RY(x, wires[1])])
def test_an_angle_that_is_no_number_spoils_only_its_sample(gate, angle, backend):
    @qml.qnode(qml.device("inspan.qubit", **backend))
    def circuit(x):
        qml.Hadamard(0)
        for wire in range(1, 5):
            gate(x, [0, wire])
        return qml.expval(qml.Z(1))

    assert np.isnan(circuit(np.array([0.1, angle]))).tolist() == [False, True]


@pytest.mark.parametrize(("c_dtype", "steps"), [(np.complex128, 20), (np.complex64, 3)])
def test_mild_matrices_that_together_cannot_be_undone(c_dtype, steps):
    def circuit(x):
        qml.CRY(x, [1, 0])
        for _ in range(steps):
            qml.exp(qml.X(0) + qml.Z(0), -0.7)
        return qml.expval(qml.Z(1))

    qnode = qml.QNode(circuit, qml.device("inspan.qubit", devices="cpu", c_dtype=c_dtype))
    with pytest.raises(ValueError, match="condition numbers multiply"):
        qml.grad(qnode)(qml.numpy.array(0.3))


@pytest.mark.parametrize(
    ("gate", "options"),
    [
        (lambda x: qml.evolve(qml.s_prod(x, qml.X(0)), 0.3), {"diff_method": "parameter-shift"}),
        (lambda x: qml.BasisRotation([0, 1], qml.math.real(qml.RY.compute_matrix(x))), {}),
    ],
)
def test_a_gradient_that_pennylane_would_lose(gate, options, interface):
    device = qml.device("inspan.qubit", devices="cpu")
    qnode = qml.QNode(lambda x: energy(qml.RX(x, 1), gate(x)), device, **options)
    traced = qnode if interface == "torch" else qml.grad(qnode)
    with pytest.raises(DeviceError, match="gradient"):
        traced((torch.tensor if interface == "torch" else qml.numpy.array)(0.3, requires_grad=True))


def test_a_gradient_without_an_interface():
    device = qml.device("inspan.qubit", devices="cpu")
    qnode = qml.QNode(lambda x: energy(qml.RX(x, 0)), device, interface=None)
    with pytest.raises(DeviceError, match="gradient would be lost"):
        qml.grad(qnode)(qml.numpy.array(0.3))
