"""Higher derivatives by shifts, past the QNode's `max_diff`."""

import autograd
import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError
from torch.autograd import functional

from tests.quantum.oracle import assert_close, hessian_product

X = np.array([0.9, 0.7])


def branching(x):
    qml.RX(x[0], 0)
    qml.cond(qml.measure(0), qml.RY)(x[0] * x[1], 1)
    return qml.expval(qml.Z(1)), qml.probs(1)


def moments(x):
    qml.RY(x[0], 0)
    qml.CRX(x[1], [0, 1])
    return qml.var(qml.Z(0) + qml.Y(1)), qml.var(qml.Z(1)), qml.expval(qml.s_prod(x[0], qml.Z(1)))


def batch(x):
    qml.RX(x, 0)
    qml.RY(np.array([0.2, 0.5]), 0)
    return qml.probs(0)


def constant_batch(x):
    qml.RX(np.array([0.2, 0.5, 0.8]), 0)
    qml.RY(x[0], 0)
    qml.RZ(x[1], 1)
    return qml.probs(0)


def product(x):
    qml.RX(x[0], 0)
    qml.RY(x[1], 0)
    return qml.expval(qml.Z(0))


def nodes(circuit, **options):
    ours = qml.QNode(circuit, qml.device("inspan.qubit", seed=0), **options)
    return ours, qml.QNode(circuit, qml.device("default.qubit"))


SHIFT = {"diff_method": "parameter-shift"}


@pytest.mark.parametrize(
    ("circuit", "options", "tolerance"),
    [
        (branching, {"mcm_method": "tree-traversal"}, 1e-9),
        (branching, {"mcm_method": "tree-traversal", "max_diff": 2}, 1e-9),
        (branching, {"shots": 100_000}, 0.03),
        (moments, SHIFT, 1e-9),
        (batch, SHIFT, 1e-9),
        (constant_batch, SHIFT, 1e-9),
    ],
)
def test_a_hessian_product(circuit, options, tolerance, interface):
    found, expected = (hessian_product(f, [X], interface) for f in nodes(circuit, **options))
    assert np.abs(expected).max() > 0.05, "a trivial test"
    assert_close(found, expected, tolerance)


class Opaque(qml.operation.Operation):
    compute_matrix = staticmethod(qml.RX.compute_matrix)


@pytest.mark.parametrize(("gate", "method"), [(qml.RX, "finite-diff"), (Opaque, "parameter-shift")])
def test_a_finite_difference_has_no_derivative(gate, method, interface):
    ours, _ = nodes(lambda x: (gate(x[0], 0), qml.expval(qml.Z(0)))[1], diff_method=method)
    with pytest.raises(DeviceError, match="max_diff=2"):
        hessian_product(ours, [X], interface)
    x = torch.tensor(X, requires_grad=True)
    (slope,) = torch.autograd.grad(ours(x), x, create_graph=True)
    assert_close(slope.detach(), [-np.sin(X[0]), 0], 1e-6)


def test_a_shot_vector():
    ours, oracle = nodes(product, shots=(50_000, 50_000))
    found = functional.hessian(lambda x: torch.stack(ours(x)).prod(), torch.tensor(X))
    assert_close(found, functional.hessian(lambda x: oracle(x) ** 2, torch.tensor(X)), 0.05)


@pytest.mark.parametrize("derivative", [functional.hvp, functional.jvp])
def test_torch_products_that_differentiate_a_zero_cotangent(derivative):
    x = torch.tensor(X)
    found, expected = (derivative(f, x, x)[1] for f in nodes(product, **SHIFT))
    assert_close(found, expected)


def test_a_hessian_where_the_residual_vanishes():
    def loss(x):
        return (ours(x) - np.cos(X).prod()) ** 2

    ours, _ = nodes(product, **SHIFT)
    slope = -np.sin(X) * np.cos(X[::-1])
    assert_close(functional.hessian(loss, torch.tensor(X)), 2 * np.outer(slope, slope))
    assert_close(qml.jacobian(qml.grad(loss))(qml.numpy.array(X)), 2 * np.outer(slope, slope))


def test_a_gradient_as_a_function_of_its_cotangent():
    ours, _ = nodes(product, **SHIFT)
    found = autograd.grad(lambda a: autograd.grad(lambda x: a * ours(x))(X)[0])(2.0)
    assert_close(found, -np.sin(X[0]) * np.cos(X[1]))


@pytest.mark.parametrize("max_diff", [1, 2])
def test_a_third_derivative_under_torch(max_diff):
    x = torch.tensor(X, requires_grad=True)
    y = nodes(product, max_diff=max_diff, **SHIFT)[0](x)
    for _ in range(3):
        y = torch.autograd.grad(y, x, create_graph=True)[0][0]
    assert_close(y.item(), np.sin(X[0]) * np.cos(X[1]))


def test_create_graph_alone_runs_the_same_circuits():
    def gradient(create_graph):
        x, (ours, _) = torch.tensor(X, requires_grad=True), nodes(product, shots=100)
        with qml.Tracker(ours.device) as tracker:
            (slope,) = torch.autograd.grad(ours(x), x, create_graph=create_graph)
        return [*slope.tolist(), tracker.totals["executions"]]

    assert_close(gradient(True), gradient(False))
