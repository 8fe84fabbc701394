"""Noise at the device's level, which PennyLane applies after its gradient transforms."""

import autograd
import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError, WireError
from pennylane.noise import insert, op_eq
from torch.autograd.functional import hessian, jacobian

from inspan.quantum import jit, metric_tensor
from tests.quantum.oracle import assert_close
from tests.quantum.plugin.noise.channels import mixed

ANGLE = 0.3
METHODS = pytest.mark.parametrize(
    "options",
    [
        {"diff_method": "parameter-shift"},
        {"diff_method": "finite-diff"},
        {"diff_method": "spsa"},
        {"diff_method": "hadamard", "gradient_kwargs": {"aux_wire": 2}},
        {"shots": 100},
    ],
    ids=str,
)


def copied(angle):
    qml.RY(angle, 0)
    qml.CNOT([0, 1])
    return qml.expval(qml.Z(1))


def after(gate, noise):
    return qml.NoiseModel({op_eq(gate): lambda op, **_: noise(op)})


def tensor(value):
    return torch.tensor(value, dtype=torch.float64)


def with_flips(**options):
    def energy(strength, angle):
        model = after(qml.CNOT, lambda _: qml.BitFlip(strength / 2, 1))
        return qml.QNode(copied, qml.add_noise(mixed(3), model), **options)(angle)

    return energy


@METHODS
def test_a_strength_that_shifts_would_miss_is_refused(options, jax):
    energy = with_flips(**options)
    for differentiate in (
        lambda: autograd.grad(energy)(0.1, ANGLE),
        lambda: autograd.grad(energy, (0, 1))(0.1, ANGLE),
        lambda: jacobian(energy, (tensor(0.1), tensor(ANGLE))),
        lambda: jax.grad(energy)(0.1, ANGLE),
        lambda: jax.jit(jax.grad(energy))(0.1, ANGLE),
        lambda: jax.grad(jax.jit(energy))(0.1, ANGLE),
    ):
        with pytest.raises(DeviceError, match="adds a trainable number"):
            differentiate()


@pytest.mark.filterwarnings("error:A transform of the device")
@pytest.mark.parametrize("method", ["parameter-shift", "finite-diff", "spsa"])
def test_shifts_go_through_constant_noise(method):
    slope = autograd.grad(with_flips(diff_method=method), 1)(0.1, ANGLE)
    assert_close(slope, -0.9 * np.sin(ANGLE), 1e-6)


def test_a_higher_max_diff_keeps_the_gradient_of_a_strength():
    assert_close(autograd.grad(with_flips(max_diff=2))(0.1, ANGLE), -np.cos(ANGLE))


@pytest.mark.filterwarnings("error:A transform of the device")
def test_noise_that_depends_on_a_trained_angle():
    device = qml.add_noise(mixed(2), after(qml.RY, lambda op: qml.RY(op.data[0] / 2, op.wires)))
    for options in {}, {"max_diff": 2}, {"diff_method": "finite-diff"}:
        slope = autograd.grad(qml.QNode(copied, device, **options))(ANGLE)
        assert_close(slope, -1.5 * np.sin(1.5 * ANGLE), 1e-6)
    with pytest.warns(UserWarning, match="uses a trainable angle again"):
        autograd.grad(qml.QNode(copied, device, diff_method="parameter-shift"))(ANGLE)


@pytest.mark.parametrize("level", ["user", "gradient", "device"])
def test_second_derivatives_at_each_level_have_the_noise(level):
    node = qml.QNode(copied, device := mixed(2), diff_method="parameter-shift")
    noisy = qml.add_noise(node, after(qml.CNOT, lambda _: qml.BitFlip(0.2, 1)), level=level)
    assert noisy.device is node.device is device
    assert_close(hessian(noisy, tensor(ANGLE)), -0.6 * np.cos(ANGLE))


def test_a_subclass_takes_noise_at_the_devices_level():
    class Subclass(type(mixed())):
        def preprocess_transforms(self, execution_config=None):
            return super().preprocess_transforms(execution_config)

    def circuit():
        qml.QFT([0, 1])
        return qml.expval(qml.X(0))

    model = after(qml.Hadamard, lambda op: qml.PhaseFlip(0.2, op.wires))
    ours, oracle = (
        qml.add_noise(qml.QNode(circuit, device), model, level="device")()
        for device in (Subclass(2, devices="cpu"), qml.device("default.mixed", wires=2))
    )
    assert_close(ours, oracle)


def test_a_transform_of_ones_own_sees_the_gates_of_default_mixed():
    @qml.transform
    def flips(tape):
        gates = [each for op in tape.operations for each in (op, qml.BitFlip(0.1, op.wires[0]))]
        return [tape.copy(operations=gates)], lambda results: results[0]

    def circuit():
        qml.IsingXX(ANGLE, [0, 1])
        return qml.state()

    devices = mixed(2), qml.device("default.mixed", wires=2)
    assert_close(*(qml.QNode(circuit, flips(device))() for device in devices))


def test_noise_on_a_wire_that_the_device_lacks():
    device = qml.add_noise(mixed(2), after(qml.CNOT, lambda _: qml.BitFlip(0.1, "1")))
    with pytest.raises(WireError, match="not found on the device"):
        qml.QNode(copied, device)(ANGLE)


def test_noise_that_measures():
    model = after(qml.CNOT, lambda _: qml.cond(qml.measure(0), qml.RX)(np.pi / 2, 1))
    slope = autograd.grad(qml.QNode(copied, qml.add_noise(mixed(2), model)))(ANGLE)
    assert_close(slope, -np.sin(ANGLE) / 2)


@pytest.mark.parametrize("wrap", [lambda node: node, jit], ids=["plain", "jit"])
@pytest.mark.parametrize("readout_prob", [0, 0.1])
def test_tree_traversal_has_the_same_noise_when_it_defers(readout_prob, wrap):
    def circuit(angle):
        qml.RY(angle, 0)
        qml.cond(qml.measure(0), qml.X)(1)
        qml.CNOT([2, 1])
        return qml.expval(qml.Z(1))

    model = after(qml.CNOT, lambda _: qml.BitFlip(0.1, 1))
    device = qml.add_noise(mixed(3, readout_prob=readout_prob), model)
    node = wrap(qml.QNode(circuit, device, diff_method="adjoint", mcm_method="tree-traversal"))
    expected = 0.8 * (1 - 2 * readout_prob) * np.cos(ANGLE)
    assert_close(node(ANGLE), expected)
    assert_close(autograd.value_and_grad(node)(ANGLE)[0], expected)


def test_the_metric_tensor_goes_through_the_devices_transforms():
    def circuit(angles):
        qml.RY(angles[0], 0)
        qml.RZ(angles[1], 0)
        return qml.expval(qml.Z(0))

    def metric(*noise):
        node = qml.QNode(circuit, insert(qml.device("inspan.qubit"), *noise))
        return metric_tensor(node)(qml.numpy.array([ANGLE, 0.2]))

    assert_close(metric(qml.RY, 0.8), np.diag([1, np.sin(ANGLE + 0.8) ** 2]) / 4)
    with pytest.raises(DeviceError, match="BitFlip"):
        metric(qml.BitFlip, 0.1)


@pytest.mark.filterwarnings("error:jit runs")
def test_jit_follows_what_the_methods_of_an_operator_read():
    settings = {"strength": 0.1, "turn": 0.0}

    class Flip(qml.operation.Channel):
        @staticmethod
        def compute_kraus_matrices():
            return qml.BitFlip.compute_kraus_matrices(settings["strength"])

    class Turn(qml.operation.Operation):
        def decomposition(self):
            return [qml.RY(settings["turn"], self.wires)]

    turn = Turn(0)

    @jit
    @qml.qnode(mixed())
    def node(angle):
        qml.RY(angle, 0)
        qml.apply(turn)
        Flip(0)
        return qml.expval(qml.Z(0))

    for change in {}, {"strength": 0.3}, {"turn": 0.5}:
        settings |= change
        expected = (1 - 2 * settings["strength"]) * np.cos(ANGLE + settings["turn"])
        assert_close(node(np.array(ANGLE)), expected)


@pytest.mark.parametrize("name", ["inspan.qubit", "inspan.mixed"])
@pytest.mark.parametrize(("shots", "tolerance"), [(None, 1e-10), (10_000, 0.03)])
def test_a_transform_that_empties_its_tape(name, shots, tolerance):
    device = qml.transforms.merge_rotations(qml.device(name, seed=0))
    node = qml.QNode(copied, device, diff_method="parameter-shift", shots=shots)
    assert_close(autograd.grad(node)(ANGLE), -np.sin(ANGLE), tolerance)


@pytest.mark.parametrize("kind", ["qubit", "mixed"])
def test_noise_follows_the_gates_of_pennylanes_device_of_that_kind(kind):
    """`default.mixed` decomposes the second and third of these, and `default.qubit` does not."""

    def circuit():
        qml.StronglyEntanglingLayers(np.ones((1, 3, 3)), range(3))
        qml.IsingZZ(0.3, [0, 1])
        qml.ctrl(qml.RY(0.3, 0), [1, 2])
        return qml.probs()

    model = qml.NoiseModel({qml.noise.op_eq(qml.CNOT): lambda op, **_: qml.RX(0.1, op.wires[0])})
    for noisy in lambda d: insert(d, qml.RX, 0.1), lambda d: qml.add_noise(d, model):
        devices = (qml.device(f"{family}.{kind}", wires=3) for family in ("inspan", "default"))
        assert_close(*(qml.QNode(circuit, noisy(device))() for device in devices))
