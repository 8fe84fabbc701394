"""PennyLane's own matrix of these is wrong under autograd, so the oracle here is SciPy."""

import autograd
import numpy as np
import pennylane as qml
import pytest
import scipy.linalg
import torch
from pennylane.exceptions import DeviceError

from tests.quantum.circuits import random_amplitudes
from tests.quantum.oracle import assert_close

START = random_amplitudes(2, np.random.default_rng(0))
OBSERVABLE = qml.Y(0) + 0.5 * qml.X(1)
ZZ, XX = qml.Z(0) @ qml.Z(1), qml.X(1) @ qml.X(0)

# The gate, and its exponent.
CASES = {
    "commuting": (lambda x: qml.evolve(ZZ - 0.4 * XX, x), lambda x: -1j * x * (ZZ - 0.4 * XX)),
    "not commuting": (lambda x: qml.evolve(ZZ + qml.X(0), x), lambda x: -1j * x * (ZZ + qml.X(0))),
    "trainable weight": (
        lambda x: qml.evolve(qml.s_prod(x, XX) + ZZ, 0.4),
        lambda x: -0.4j * (x * XX + ZZ),
    ),
    "squared": (
        lambda x: qml.pow(qml.evolve(ZZ + XX, x), 2, lazy=True),
        lambda x: -2j * x * (ZZ + XX),
    ),
    "real exponent": (lambda x: qml.exp(qml.Z(0), x), lambda x: x * qml.Z(0)),
    "controlled identity": (
        lambda x: qml.ctrl(qml.evolve(qml.Identity(), x), 0),
        lambda x: -0.5j * x * (qml.Identity(0) - qml.Z(0)),
    ),
}


def energy(gate, x):
    @qml.qnode(qml.device("inspan.qubit", devices="cpu"))
    def circuit():
        qml.StatePrep(START, [0, 1])
        gate(x)
        return qml.expval(OBSERVABLE)

    return circuit()


@pytest.mark.parametrize("at", [0.0, 0.3])
@pytest.mark.parametrize("name", CASES)
def test_value_and_derivative(name, at, interface):
    gate, exponent = CASES[name]

    def exact(x):
        state = scipy.linalg.expm(qml.matrix(exponent(x), [0, 1])) @ START
        return np.vdot(state, OBSERVABLE.matrix([0, 1]) @ state).real

    if interface == "autograd":
        value, slope = autograd.value_and_grad(lambda x: energy(gate, x))(at)
    else:
        x = torch.tensor(at, dtype=torch.float64, requires_grad=True)
        (value := energy(gate, x)).backward()
        value, slope = value.item(), x.grad
    assert_close(value, exact(at))
    assert_close(slope, (exact(at + 1e-5) - exact(at - 1e-5)) / 2e-5, 1e-8)


def test_a_hidden_weight_is_never_dropped():
    weight = torch.tensor(0.5, requires_grad=True)
    tapes = [
        qml.tape.QuantumScript([qml.evolve(qml.s_prod(k, qml.X(0)), 0.4)], [qml.expval(qml.Z(0))])
        for k in (0.1, weight)
    ]
    with pytest.raises(DeviceError, match="gradient would be lost"):
        qml.execute(tapes, qml.device("inspan.qubit", devices="cpu"), diff_method="adjoint")


def test_a_weight_that_is_real_only_for_the_moment():
    def along(x):
        return energy(lambda x: qml.evolve(qml.s_prod(1 + 1j * x, qml.X(0)), 0.4), x)

    x = torch.zeros((), dtype=torch.float64, requires_grad=True)
    along(x).backward()
    assert_close(x.grad, (along(1e-5) - along(-1e-5)) / 2e-5, 1e-8)
