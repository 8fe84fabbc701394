"""Frameworks, `jit`, teams, noise models and error mitigation on inspan.mixed."""

import pickle

import autograd
import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.noise import fold_global, op_eq, partial_wires, richardson_extrapolate

from inspan.quantum import jit
from tests.quantum.circuits import entangle, random_angles
from tests.quantum.jitting import pennylane_calls
from tests.quantum.oracle import assert_close, hessian_product
from tests.quantum.plugin.noise.channels import (
    Leak,
    assert_agree,
    assert_matches_default,
    default,
    mixed,
    share,
)

pytestmark = pytest.mark.filterwarnings("error:jit runs")

ANGLES = random_angles(10)
WRAPS = pytest.mark.parametrize("wrap", [lambda node: node, jit], ids=["plain", "jit"])


def noisy(angles):
    entangle(angles, range(3))
    qml.DepolarizingChannel(share(angles[6]), 0)
    qml.ThermalRelaxationError(0.2, 1.0, 1 + share(angles[7]), share(angles[8]), 1)
    qml.PauliError("XY", share(angles[9]), [2, 1])
    qml.AmplitudeDamping(0.1, 2)
    entangle(angles, range(3))
    return qml.expval(qml.Z(0) @ qml.X(2)), qml.probs([1])


def with_fixed_noise(angles):
    entangle(angles, range(5))
    for wire in range(5):
        qml.GeneralizedAmplitudeDamping(0.1, 0.3, wire)
    qml.QubitChannel(Leak.compute_kraus_matrices(0.3), 0)
    entangle(angles, range(5))
    return qml.expval(qml.Z(0) @ qml.X(4) + qml.Y(1))


def ideal(angles):
    qml.StronglyEntanglingLayers(qml.math.reshape(angles[:9], (1, 3, 3)), range(3))
    qml.IsingXX(angles[9], [0, 2])  # `default.mixed` decomposes this.
    qml.RY(angles[0], 1)
    return qml.expval(qml.Z(0) @ qml.X(2) + qml.Z(1))


def noise_model(strength=0.05):
    def depolarise(gate, **metadata):
        qml.DepolarizingChannel(metadata["strength"], gate.wires[-1])

    rules = {op_eq(qml.CNOT): depolarise, op_eq(qml.RY): partial_wires(qml.PhaseDamping, 0.1)}
    readout = {qml.noise.meas_eq(qml.expval): partial_wires(qml.BitFlip, 0.02)}
    return qml.NoiseModel(rules, readout, strength=strength)


def mitigated(node):
    return qml.noise.mitigate_with_zne(node, [1, 2, 3], fold_global, richardson_extrapolate)


def insert(target):
    return qml.noise.insert(target, qml.AmplitudeDamping, 0.04)


# Each makes a QNode of `ideal` on a device.
NOISE_TRANSFORMS = {
    "add_noise": lambda device: qml.add_noise(qml.QNode(ideal, device), noise_model()),
    "at the device's level": lambda device: qml.add_noise(
        qml.QNode(ideal, device), noise_model(), level="device"
    ),
    "insert": lambda device: insert(qml.QNode(ideal, device)),
    "noisy device": lambda device: qml.QNode(ideal, qml.add_noise(device, noise_model())),
    "twice noisy device": lambda device: qml.QNode(ideal, insert(insert(device))),
    "zne, then noise": lambda device: insert(mitigated(qml.QNode(ideal, device))),
    "zne on a device": lambda device: mitigated(qml.QNode(ideal, insert(device))),
}


@pytest.mark.parametrize("circuit", [noisy, with_fixed_noise])
def test_jit_replays_without_pennylane(circuit, interface, backend):
    fast = jit(qml.QNode(circuit, mixed(**backend)))
    for seed in range(3):
        assert_agree(fast, default(circuit), [random_angles(10, seed)], interface)
    angles = torch.tensor(ANGLES, requires_grad=True)
    fast(angles)
    with pennylane_calls() as calls:
        fast(angles)
    assert not calls


@WRAPS
@pytest.mark.parametrize("make", NOISE_TRANSFORMS.values(), ids=NOISE_TRANSFORMS)
def test_noise_transforms(make, wrap, interface):
    ours, oracle = wrap(make(mixed(3))), make(qml.device("default.mixed", wires=3))
    for seed in range(1 + (wrap is jit)):
        assert_agree(ours, oracle, [random_angles(10, seed)], interface)


@pytest.mark.parametrize("name", ["add_noise", "noisy device", "zne on a device"])
def test_noise_transforms_under_jax(name, jax):
    make = NOISE_TRANSFORMS[name]
    oracle, angles = make(qml.device("default.mixed", wires=3)), qml.numpy.array(ANGLES)
    value, gradient = jax.jit(jax.value_and_grad(make(mixed(3))))(ANGLES)
    assert_close(value, oracle(angles))
    assert_close(gradient, qml.grad(oracle)(angles))


def test_noise_at_the_devices_level_with_a_named_interface(jax):
    ours, oracle = (
        qml.add_noise(qml.QNode(ideal, device, interface="jax"), noise_model(), level="device")
        for device in (mixed(3), qml.device("default.mixed", wires=3))
    )
    assert_close(jax.value_and_grad(ours)(ANGLES)[0], oracle(ANGLES))


@pytest.mark.parametrize("on_device", [False, True])
def test_jit_follows_a_noise_model(on_device):
    def make(device, model):
        if on_device:
            return qml.QNode(ideal, qml.add_noise(device, model))
        return qml.add_noise(qml.QNode(ideal, device), model)

    def expected(strength):
        return make(qml.device("default.mixed"), noise_model(strength))(ANGLES)

    fast = jit(make(mixed(), model := noise_model()))
    assert_close(fast(ANGLES), expected(0.05))
    model.metadata["strength"] = 0.2
    assert_close(fast(ANGLES), expected(0.2))
    model.metadata["strength"] = trained = torch.tensor(0.3, dtype=float, requires_grad=True)
    for _ in range(2):
        (slope,) = torch.autograd.grad(fast(torch.tensor(ANGLES)), trained)
        assert_close(slope, (expected(0.30001) - expected(0.29999)) / 2e-5, 1e-8)


@pytest.mark.parametrize("framework", ["autograd", "torch", "jax"])
def test_training_only_the_noise_of_a_device(framework, request):
    def energy(strength, device):
        return qml.QNode(ideal, qml.noise.insert(device, qml.BitFlip, strength))(ANGLES)

    if framework == "torch":
        slope = torch.autograd.functional.jacobian(
            lambda strength: energy(strength, mixed()), torch.tensor(0.02, dtype=float)
        )
    else:
        grad = request.getfixturevalue("jax").grad if framework == "jax" else autograd.grad
        slope = grad(energy)(0.02, mixed())
    ends = [energy(0.02 + step, qml.device("default.mixed")) for step in (1e-6, -1e-6)]
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-7)


@WRAPS
def test_a_transform_of_the_state_vector_device_is_not_skipped(wrap, jax):
    def make(device):
        return qml.QNode(ideal, qml.noise.insert(device, qml.RX, 0.3, position="end"))

    ours, oracle = wrap(make(qml.device("inspan.qubit"))), make(qml.device("default.qubit"))
    assert_agree(ours, oracle, [ANGLES])
    assert_close(jax.grad(ours)(jax.numpy.array(ANGLES)), qml.grad(oracle)(qml.numpy.array(ANGLES)))


def flat(node):
    return lambda angles: qml.math.hstack(node(angles))


@pytest.mark.slow
def test_jacobians_under_jax(jax):
    ours = flat(qml.QNode(noisy, mixed()))
    points = np.array([ANGLES, random_angles(10, 1)])
    expected = [qml.jacobian(flat(default(noisy)))(qml.numpy.array(each)) for each in points]
    assert_close(jax.jacrev(ours)(points[0]), expected[0])
    assert_close(jax.jit(jax.jacfwd(ours))(points[0]), expected[0])
    assert_close(jax.jit(jax.vmap(jax.jacrev(ours)))(points), expected)


def test_forward_derivatives_of_complex_results_and_arrays():
    def circuit(angles):
        entangle(angles, range(2))
        Leak(angles[4], 0)
        return qml.state()

    node, angles = qml.QNode(circuit, mixed(2)), torch.tensor(ANGLES)
    direction = torch.tensor(random_angles(10, 1))
    _, change = torch.func.jvp(node, (angles,), (direction,))
    ends = [node(angles + step * direction) for step in (1e-6, -1e-6)]
    assert_close(change, (ends[0] - ends[1]) / 2e-6, 1e-8)


def test_the_devices_own_jacobian_of_probabilities():
    tape = qml.tape.QuantumScript([qml.RY(0.4, 0), qml.BitFlip(0.1, 0)], [qml.probs(0)])
    by_angle, by_strength = mixed().compute_derivatives(tape)
    assert_close(by_angle, 0.4 * np.sin(0.4) * np.array([-1, 1]))
    assert_close(by_strength, np.cos(0.4) * np.array([-1, 1]))


@pytest.mark.parametrize("method", ["best", "backprop"])
def test_second_derivatives_by_shifts(method, interface):
    def circuit(angles):
        entangle(angles, range(2))
        qml.BitFlip(share(angles[4]), 0)
        qml.AmplitudeDamping(0.2, 1)
        return qml.expval(qml.Z(0) @ qml.X(1))

    ours = qml.QNode(circuit, mixed(), diff_method=method, max_diff=2)
    expected = hessian_product(default(circuit), [ANGLES[:5]], "autograd")
    assert_close(hessian_product(ours, [ANGLES[:5]], interface), expected)


@WRAPS
def test_a_torch_layer(wrap):
    def circuit(inputs, weights, strengths):
        qml.AngleEmbedding(inputs, range(2))
        qml.BasicEntanglerLayers(weights, range(2))
        for wire in range(2):
            qml.PhaseDamping(share(strengths[wire]), wire)
            qml.H(wire)
        return [qml.expval(qml.Z(wire)) for wire in range(2)]

    shapes = {"weights": (2, 2), "strengths": 2}
    ours, oracle = (
        qml.qnn.TorchLayer(node, shapes).double()
        for node in (qml.QNode(circuit, mixed(2)), default(circuit, 2))
    )
    oracle.load_state_dict(ours.state_dict())
    inputs, found = torch.tensor(random_angles((5, 2))), []
    for layer in wrap(ours), oracle:
        outputs = layer(inputs)
        slopes = torch.autograd.grad(outputs.square().sum(), list(layer.parameters()))
        found.append(torch.cat([each.flatten() for each in (outputs.detach(), *slopes)]))
    assert_close(*found)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    "devices", ["cpu,cpu", pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu)]
)
@pytest.mark.usefixtures("partition_small_jobs")
def test_teams(devices, shard):
    def circuit(angles, inputs):
        qml.RX(inputs, 0)
        qml.BitFlip(share(angles[0]), 3)
        return with_fixed_noise(angles), qml.probs([0, 3])

    arguments = ANGLES, random_angles(4, 1)
    assert_matches_default(circuit, *arguments, devices=devices, shard=shard)
    fast = jit(qml.QNode(circuit, mixed(devices=devices, shard=shard)))
    for _ in range(2):
        assert_agree(fast, default(circuit), arguments)


def test_a_pickled_device_keeps_its_readout_error():
    device = pickle.loads(pickle.dumps(mixed(1, readout_prob=0.25)))
    assert_close(qml.QNode(qml.probs, device)(), [0.75, 0.25])
