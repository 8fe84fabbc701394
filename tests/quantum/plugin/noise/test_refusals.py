"""Numbers that make no channel, and circuits that a device cannot run."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError, QuantumFunctionError, TransformError

import inspan
from inspan.quantum import jit, metric_tensor
from tests.quantum.plugin.noise.channels import ONE_STRENGTH, Leak, mixed


class Scaled(qml.operation.Channel):
    """It preserves the trace only for a factor of 1."""

    @staticmethod
    def compute_kraus_matrices(factor):
        return [factor * qml.math.convert_like(np.eye(2), factor)]


def node_of(noise, device=None, **options):
    def circuit(value):
        qml.RY(0.3, 0)
        noise(value)
        return qml.expval(qml.Z(0))

    return qml.QNode(circuit, device or mixed(), **options)


def thermal(position):
    def apply(value):
        numbers = [0.1, 1.0, 1.0, 0.2]
        numbers[position] = value
        qml.ThermalRelaxationError(*numbers, 0)

    return apply


# Each with a good value, a bad one, and the cause that is named.
BAD_NUMBERS = [
    *((lambda p, n=n: getattr(qml, n)(p, 0), 0.1, 1.01, rf"{n}.*\[0, 1\]") for n in ONE_STRENGTH),
    (lambda p: qml.BitFlip(p, 0), 0.1, -1e-9, "but got -1e-09"),
    (lambda p: qml.BitFlip(2 * p, 0), 0.1, 0.6, "but got 1.2"),
    (lambda p: qml.PhaseDamping(p, 0), 0.1, np.nan, "but got nan"),
    (lambda p: qml.PauliError("X", p, 0), 0.1, 2.0, r"\[0, ?1\]"),
    (lambda p: qml.GeneralizedAmplitudeDamping(0.1, p, 0), 0.1, 2.0, r"\[0, 1\]"),
    (lambda p: qml.ResetError(0.5, p, 0), 0.1, 0.6, r"p0 \+ p1"),
    (lambda p: qml.cond(qml.measure(0), qml.BitFlip)(p, 1), 0.1, 2.0, r"\[0, 1\]"),
    (thermal(0), 0.1, 1.5, r"pe in \[0, 1\]"),
    (thermal(1), 1.0, -1.0, "t1"),
    (thermal(2), 1.0, 2.1, "at most 2 t1"),
    (thermal(2), 1.0, np.nan, "t2"),
    (thermal(3), 1.0, -0.1, "tg"),
    (lambda factor: Scaled(factor, wires=0), 1.0, 1.01, "preserve the trace.* 0.0201"),
    (lambda factor: Scaled(factor, wires=0), 1.0, np.nan, "preserve the trace"),
]


@pytest.mark.parametrize(("noise", "good", "bad", "cause"), BAD_NUMBERS)
def test_numbers_that_make_no_channel(noise, good, bad, cause):
    def trained(value):
        return torch.tensor(value, dtype=torch.float64, requires_grad=True)

    for node in node_of(noise), jit(node_of(noise)):
        for convert in float, trained:
            for _ in range(3):  # Later calls replay.
                node(convert(good))
            with pytest.raises(ValueError, match=cause):
                node(convert(bad))
    for device in mixed(), qml.device("inspan.qubit", devices="cpu"):
        with pytest.raises(ValueError, match=cause):
            node_of(noise, device, shots=5)(bad)


def test_a_strength_that_jax_traces(jax):
    node = jax.jit(node_of(lambda p: qml.BitFlip(p, 0)))
    node(0.1)
    with pytest.raises(Exception, match=r"BitFlip needs strengths in \[0, 1\], but got 1.5"):
        node(1.5).block_until_ready()


def test_a_closed_over_strength_that_leaves_its_range():
    strength = torch.tensor(0.1, dtype=torch.float64)
    fast = jit(node_of(lambda _: qml.BitFlip(strength, 0)))
    fast(0.0), fast(0.0)
    strength += 1
    with pytest.raises(ValueError, match=r"but got 1\.1"):
        fast(0.0)


@pytest.mark.parametrize(
    ("noise", "error", "cause"),
    [
        (lambda p: qml.adjoint(qml.BitFlip(p, 0)), DeviceError, "BitFlip is not unitary"),
        (lambda p: qml.ctrl(qml.BitFlip(p, 0), 1), DeviceError, "no controlled form"),
        (lambda p: qml.ctrl(qml.X(0) @ Leak(p, 0), 1), DeviceError, "no controlled form"),
        (lambda p: qml.QubitChannel([np.eye(2)], [0, 1]), ValueError, r"shape \(4, 4\)"),
        (lambda p: qml.QubitDensityMatrix(np.eye(4) / 4, 0), ValueError, r"shape \(2, 2\)"),
        (lambda p: qml.BitFlip(p + 1j, 0), ValueError, "must be real"),
    ],
)
def test_noise_that_means_nothing(noise, error, cause):
    with pytest.raises(error, match=cause):
        node_of(noise)(0.1)


@pytest.mark.parametrize("wrap", [lambda node: node, jit, qml.grad], ids=["plain", "jit", "grad"])
@pytest.mark.parametrize("kind", [qml.BitFlip, Leak])
def test_a_state_vector_takes_channels_only_with_shots(kind, wrap):
    node = node_of(lambda p: kind(p, 0), qml.device("inspan.qubit", devices="cpu"))
    with pytest.raises(DeviceError, match=rf"{kind.__name__} on wires \[0\].* Use inspan.mixed"):
        wrap(node)(qml.numpy.array(0.1))


def test_a_state_vector_takes_no_density_matrix():
    device = qml.device("inspan.qubit", devices="cpu")
    with pytest.raises(DeviceError, match=r"QubitDensityMatrix.* Use inspan\.mixed"):
        node_of(lambda _: qml.QubitDensityMatrix(np.eye(2) / 2, 0), device, shots=5)(0)


@pytest.mark.parametrize("wires", [22, 40])
@pytest.mark.parametrize("wrap", [lambda node: node, jit, qml.grad], ids=["plain", "jit", "grad"])
def test_a_matrix_too_large_for_the_team(wires, wrap):
    node = node_of(lambda p: [qml.BitFlip(p, wire) for wire in range(wires)])
    with pytest.raises(inspan.OutOfMemoryError, match=f"{wires} (qubits|wires)"):
        wrap(node)(qml.numpy.array(0.1))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"readout_prob": 1.5}, ValueError),
        ({"readout_prob": np.nan}, ValueError),
        ({"readout_prob": "0.1"}, TypeError),
        ({"readout": 0.1}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match="readout"):
        mixed(**options)


def test_derivatives_that_a_density_matrix_lacks():
    node, strength = node_of(lambda p: qml.AmplitudeDamping(p, 0)), qml.numpy.array(0.1)
    with pytest.raises(QuantumFunctionError, match="first derivatives only"):
        qml.grad(qml.grad(node))(strength)
    with pytest.raises(TypeError, match=r"its device is inspan\.mixed"):
        metric_tensor(node)


def test_a_gradient_transform_of_the_device():
    with pytest.raises(TransformError, match="not a device"):
        qml.gradients.param_shift(mixed())
