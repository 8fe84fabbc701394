"""`torch.func` and torch's other ways to differentiate, against backpropagation."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import QuantumFunctionError
from torch import func
from torch.autograd import forward_ad, functional

from inspan.quantum.statevector.adjoint import FinalStates
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close

FEATURES = torch.tensor(random_angles((2, 2), 1))
X = torch.tensor(random_angles(3))


def circuit(x):
    qml.AngleEmbedding(FEATURES, [0, 1])
    qml.Rot(*x, 0)
    qml.CRX(x[0] * x[1], [0, 1])
    return qml.expval(qml.X(0)), qml.expval(x[2] * qml.Z(1))


def outputs(name):
    qnode = qml.QNode(circuit, qml.device(name))
    return lambda x: torch.cat(qnode(x)).sin()


def loss(name):
    function = outputs(name)
    return lambda x: function(x).prod()


def dual_tangent(function):
    def along_ones(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x**0))).tangent

    return along_ones


def recorded_gradient(function):
    def gradient(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, create_graph=True)[0]

    return gradient


@pytest.mark.parametrize(
    "jacobian",
    [
        func.jacrev,
        func.jacfwd,
        lambda f: lambda x: functional.jacobian(f, x, vectorize=True),
        lambda f: lambda x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    ],
    ids=["jacrev", "jacfwd", "vectorized", "vectorized forward"],
)
def test_jacobians(jacobian):
    assert_close(
        jacobian(outputs("inspan.qubit"))(X), functional.jacobian(outputs("default.qubit"), X)
    )


HESSIANS = {
    "hessian": func.hessian,
    "reverse twice": lambda f: func.jacrev(func.grad(f)),
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(f)),
    "vectorized": lambda f: lambda x: functional.hessian(f, x, vectorize=True),
    "autograd over func": lambda f: lambda x: functional.jacobian(func.grad(f), x),
}
PRODUCTS = {
    "hvp": lambda f: lambda x: functional.hvp(f, x, x**0)[1],
    "vhp": lambda f: lambda x: functional.vhp(f, x, x**0)[1],
    "forward over backward": lambda f: dual_tangent(recorded_gradient(f)),
}


@pytest.mark.parametrize("name", HESSIANS | PRODUCTS)
def test_second_derivatives(name):
    expected = functional.hessian(loss("default.qubit"), X)
    found = (HESSIANS | PRODUCTS)[name](loss("inspan.qubit"))(X).detach()
    assert_close(found, expected if name in HESSIANS else expected.sum(0))


@pytest.mark.parametrize(
    "third",
    [
        lambda f: func.jacrev(func.hessian(f)),
        lambda f: func.jacfwd(func.hessian(f)),
        lambda f: func.jacfwd(func.jacfwd(func.jacfwd(f))),
        lambda f: recorded_gradient(
            lambda x: recorded_gradient(lambda y: recorded_gradient(f)(y).sum())(x).sum()
        ),
    ],
    ids=["reverse", "forward", "forward thrice", "create_graph"],
)
def test_a_third_derivative_is_an_error(third):
    with pytest.raises(QuantumFunctionError, match="first and second derivatives only"):
        third(loss("inspan.qubit"))(X)


def test_vmap_runs_one_batch(monkeypatch):
    runs, start = [], FinalStates.__init__
    monkeypatch.setattr(FinalStates, "__init__", lambda *given: runs.append(start(*given)))
    many = torch.tensor(random_angles((4, 5, 3)))
    slopes, values = func.vmap(func.vmap(func.grad_and_value(loss("inspan.qubit"))), 1)(many)
    assert len(runs) == 1
    oracle = loss("default.qubit")
    assert_close(values[4, 1], oracle(many[1, 4]))
    assert_close(slopes[2, 3], functional.jacobian(oracle, many[3, 2]))


def test_vmap_over_integers_and_matrices_with_a_closed_over_weight():
    weight = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)

    def mapped(counts, matrix):
        qml.AngleEmbedding(counts, [0, 1])
        qml.QubitUnitary(matrix, 0)
        qml.IsingXY(weight, [0, 1])
        return qml.probs(1)

    counts, matrices = torch.tensor([[0, 1], [1, 0], [1, 1]]), qml.RX.compute_matrix(X)
    ours, oracle = (qml.QNode(mapped, qml.device(n)) for n in ("inspan.qubit", "default.qubit"))
    found = func.vmap(ours)(counts, matrices)
    expected = torch.stack(list(map(oracle, counts.double(), matrices)))
    assert_close(found.detach(), expected.detach())
    assert_close(*(torch.autograd.grad(each[:, 0].prod(), weight)[0] for each in (found, expected)))


def test_a_constant_circuit_inside_a_transform():
    angle = torch.tensor(0.5)
    qnode = qml.QNode(lambda: (qml.RX(angle, 0), qml.probs(0))[1], qml.device("inspan.qubit"))
    assert_close(func.grad(lambda x: x * qnode()[0])(X[0]), np.cos(0.25) ** 2)


def test_per_sample_gradients():
    def layered(inputs, weights):
        qml.AngleEmbedding(inputs, [0, 1])
        qml.BasicEntanglerLayers(weights, [0, 1])
        return qml.expval(qml.Z(1))

    weights = torch.tensor(random_angles((2, 2)))
    ours, oracle = (qml.QNode(layered, qml.device(n)) for n in ("inspan.qubit", "default.qubit"))
    expected = functional.jacobian(lambda w: oracle(FEATURES, w), weights)
    gradient = func.grad(ours, argnums=1)
    assert_close(func.vmap(gradient, (0, None))(FEATURES, weights), expected)
