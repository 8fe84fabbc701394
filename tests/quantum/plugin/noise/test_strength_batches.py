"""Batches of strengths under gradient transforms, which PennyLane does not see as batches."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError
from torch.autograd.functional import jacobian

from tests.quantum.oracle import assert_close
from tests.quantum.plugin.noise.channels import mixed

STRENGTHS, ANGLES = np.array([0.1, 0.2]), np.array([0.3, 0.9])
BY_STRENGTHS, BY_ANGLES = -2 * np.cos(ANGLES), (2 * STRENGTHS - 1) * np.sin(ANGLES)
FLIPS = {
    "plain": lambda p: qml.BitFlip(p, 0),
    "conditional": lambda p: qml.cond(~qml.measure(1), qml.BitFlip)(p, 0),
    "two strengths": lambda p: qml.ResetError(p, p, 0),
}
# Each with its options and its tolerance.
METHODS = {
    "shifts": ({"diff_method": "parameter-shift"}, 1e-6),
    "max_diff": ({"max_diff": 2}, 1e-10),
    "differences": ({"diff_method": "finite-diff"}, 1e-6),
}


def node_of(flip=FLIPS["plain"], device=None, **options):
    def circuit(strengths, angles):
        qml.RY(angles, 0)
        flip(strengths)
        return qml.expval(qml.Z(0))

    return qml.QNode(circuit, device or mixed(), **options)


@pytest.mark.parametrize("flip", FLIPS.values(), ids=FLIPS)
@pytest.mark.parametrize(("options", "tolerance"), METHODS.values(), ids=METHODS)
def test_each_element_has_its_own_gradient(options, tolerance, flip):
    node = node_of(flip, **options)
    by_strengths, by_angles = jacobian(node, (torch.tensor(STRENGTHS), torch.tensor(ANGLES)))
    assert_close(by_strengths, np.diag(BY_STRENGTHS), tolerance)
    assert_close(by_angles, np.diag(BY_ANGLES), tolerance)
    alone = qml.jacobian(node)(qml.numpy.array(STRENGTHS), ANGLES[0])
    assert_close(alone, BY_STRENGTHS[0] * np.eye(2), tolerance)
    alone = qml.jacobian(node)(STRENGTHS, qml.numpy.array(ANGLES))
    assert_close(alone, np.diag(BY_ANGLES), tolerance)


def test_another_gradient_transform():
    slopes = qml.jacobian(node_of(diff_method="spsa"))(qml.numpy.array(STRENGTHS), ANGLES[0])
    assert_close(slopes, BY_STRENGTHS[0] * np.eye(2), 1e-6)


def test_trajectories_under_jax(jax):
    node = node_of(device=qml.device("inspan.qubit", seed=0), shots=20_000)
    assert_close(jax.jit(node)(STRENGTHS, 0.3), (1 - 2 * STRENGTHS) * np.cos(0.3), 0.03)
    assert_close(jax.jit(jax.jacobian(node))(STRENGTHS, ANGLES), np.diag(BY_STRENGTHS), 0.04)


def test_a_batch_that_the_device_adds_to_a_trained_one():
    def slopes(method):
        device = qml.noise.insert(mixed(), qml.BitFlip, [STRENGTHS])
        node = node_of(lambda _: None, device, diff_method=method)
        return qml.jacobian(node)(None, qml.numpy.array(ANGLES))

    assert_close(slopes("adjoint"), np.diag(BY_ANGLES))
    with pytest.raises(DeviceError, match="adds a batch"):
        slopes("parameter-shift")
