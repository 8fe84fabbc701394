"""Where PennyLane's own gradients by shifts are silently wrong."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError

from tests.quantum.circuits import hermitian, random_angles
from tests.quantum.oracle import assert_same_derivatives


def node(circuit, **options):
    return qml.QNode(circuit, qml.device("inspan.qubit", seed=0), **options)


def variances(x):
    qml.RY(x, 0)
    qml.CRX(2 * x, [0, 1])
    observables = qml.Z(0) + qml.Y(1), 2 * qml.Z(0), qml.Z(0) @ qml.Y(1), 0.5 * hermitian(1, 0)
    return *map(qml.var, observables), qml.probs(1)


def conditions(x):
    qml.RY(x, 0)
    first = qml.measure(0)
    qml.cond(first, qml.RX)(2 * x, 1)
    qml.cond(~first, qml.CRY)(x, [1, 2])
    qml.cond(first, qml.evolve)(qml.X(1) @ qml.X(2), x)
    qml.cond(~first, qml.AngleEmbedding)(qml.math.stack([x, x]), [1, 2])
    second = qml.measure(1)
    return qml.expval(qml.Z(1) @ qml.Z(2) + qml.Z(1)), qml.var(first + second)


@pytest.mark.parametrize(("shots", "tolerance"), [(None, 1e-9), (100_000, 0.05)])
@pytest.mark.parametrize(
    ("circuit", "method"),
    [(variances, None), (conditions, "tree-traversal"), (conditions, "deferred")],
)
def test_what_is_rewritten(circuit, method, shots, tolerance, interface):
    ours = node(circuit, diff_method="parameter-shift", shots=shots, mcm_method=method)
    oracle = qml.QNode(circuit, qml.device("default.qubit"))
    assert_same_derivatives(ours, oracle, [np.array(1.0)], interface, tolerance)


def batches(x, weights):
    qml.AngleEmbedding(x, [0, 1])
    qml.Rot(x[:, 0], *weights, 1)
    qml.CRY(weights[0], [1, 0])
    return qml.expval(qml.Z(0)), qml.probs(1), qml.var(qml.Z(0) + qml.X(1))


@pytest.mark.parametrize(
    ("method", "shots", "tolerance"),
    [("parameter-shift", None, 1e-9), ("best", 100_000, 0.05), ("finite-diff", None, 1e-5)],
)
def test_a_trainable_batch(method, shots, tolerance, interface):
    ours = node(batches, diff_method=method, shots=shots)
    oracle = qml.QNode(batches, qml.device("default.qubit"))
    arguments = [random_angles((3, 2)), random_angles(2, 1)]
    assert_same_derivatives(ours, oracle, arguments, interface, tolerance)


def test_the_variance_of_a_sum_under_a_shot_vector():
    qnode = node(lambda x: (qml.RY(x, 0), qml.var(qml.Z(0) + qml.X(1)))[1], shots=(40_000,) * 2)
    slopes = qml.jacobian(lambda x: qml.math.stack(qnode(x)))(qml.numpy.array(1.0))
    np.testing.assert_allclose(slopes, [np.sin(2.0)] * 2, atol=0.05)


class Opaque(qml.operation.Operation):
    @staticmethod
    def compute_matrix(x):
        return qml.RX.compute_matrix(x)


def z(*operations):
    return qml.expval(qml.Z(0))


SHIFT, FINITE = {"diff_method": "parameter-shift"}, {"diff_method": "finite-diff"}


@pytest.mark.parametrize(
    ("circuit", "options", "message"),
    [
        (lambda x: (qml.IsingXX(x, [0, 1]), qml.purity(0))[1], SHIFT, "do not hold for purity"),
        (lambda x: z(Opaque(x, 0)), {"shots": 10}, "Opaque has no shift rule"),
        (lambda x: z(qml.exp(qml.X(0), -0.5j * x)), {"shots": 10}, "cannot differentiate Exp"),
        (lambda x: z(qml.exp(qml.X(0), -0.5j * x)), FINITE, "cannot differentiate Exp"),
        (lambda x: z(qml.evolve(qml.X(0) + qml.Z(0), x)), SHIFT, "commuting Pauli words"),
        (lambda x: qml.expval(qml.Hermitian(x * np.eye(2), 0)), SHIFT, "entries of Hermitian"),
        (lambda x: qml.expval(qml.Hermitian(x * np.eye(2), 0)), FINITE, "entries of Hermitian"),
        (lambda x: z(qml.SpecialUnitary(x * np.ones(3), 0)), {}, "torch or JAX"),
    ],
)
def test_what_is_refused(circuit, options, message):
    assert np.isfinite(node(circuit, **options)(0.3))
    with pytest.raises(DeviceError, match=message):
        qml.grad(node(circuit, **options))(qml.numpy.array(0.3))


def test_the_best_gradient_of_a_purity_is_not_by_shifts():
    def circuit(x):
        qml.IsingXX(x, [0, 1])
        qml.measure(2)
        return qml.purity(0)

    slope = qml.grad(node(circuit, mcm_method="tree-traversal"))(qml.numpy.array(1.0))
    assert slope == pytest.approx(-np.sin(2.0) / 2)


def test_under_torch_only_a_recorded_pass_is_refused():
    x = torch.tensor(0.3, requires_grad=True)
    for qnode in (
        node(lambda x: z(qml.BlockEncode(x, 0))),
        node(lambda x: z(qml.evolve(qml.s_prod(x, qml.X(0)), 0.3)), shots=10),
    ):
        with torch.no_grad():
            assert abs(qnode(x)) <= 1
        with pytest.raises(DeviceError, match="gradient"):
            qnode(x)
