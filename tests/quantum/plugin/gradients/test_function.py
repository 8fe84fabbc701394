"""One `CircuitFunction`, called many times with operands of every kind."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.tape import make_qscript

from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.plugin.gradients.frameworks import call
from inspan.quantum.plugin.gradients.function import CircuitFunction
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.simulator import Simulator
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close, assert_same_derivatives, hessian_product

MEASUREMENTS = {
    "scalar": lambda: [qml.expval(qml.Y(0) @ qml.X(1))],
    "expectations": lambda: [qml.expval(pauli(0)) for pauli in (qml.X, qml.Y, qml.Z)],
    "arrays": lambda: [qml.expval(qml.Z(0)), qml.state(), qml.probs(1)],
    "host": lambda: [qml.expval(qml.Z(0)), qml.density_matrix([1])],
}
PLACES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def pair(measured, **options):
    """The function of three weights and one input, and its oracle."""

    def circuit(weights, x):
        qml.Rot(weights[0], weights[1], weights[2], 0)
        qml.RY(x, 1)
        qml.CRX(2 * weights[0] + 0.5, [0, 1])
        return MEASUREMENTS[measured]()

    device = qml.device("inspan.qubit", **{"devices": "cpu"} | options)
    job = ParsedTape(make_qscript(circuit)(np.zeros(3), 0.0), None, set(range(5))).job
    sources, scales = np.array([[0, 1, 2, 3, 0]]).T, np.array([[1.0, 1, 1, 1, 2]]).T
    gather = AngleGather(4, sources, scales, job.inputs.angles)
    function = CircuitFunction(device._simulator, job, gather, [], False, device.tracker)
    return lambda *operands: call(function, operands), qml.QNode(
        circuit, qml.device("default.qubit")
    )


@pytest.mark.parametrize("measured", MEASUREMENTS)
def test_first_and_second_derivatives(measured, interface, backend):
    ours, oracle = pair(measured, **backend)
    for seed in range(2):
        arguments = random_angles(3, seed), random_angles((), seed + 2)
        assert_same_derivatives(ours, oracle, arguments, interface)
        products = (hessian_product(each, arguments, interface) for each in (ours, oracle))
        for found, expected in zip(*products, strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("measured", MEASUREMENTS)
@pytest.mark.parametrize("c_dtype", [np.complex128, np.complex64])
def test_backward_passes_use_their_own_numbers(measured, c_dtype, place):
    def loss(function, weights, x):
        results = function(weights, x)
        results[0] += 1  # as a penalty may be added
        return sum(((0.6 + 0.8j) * each).real.square().sum() for each in results)

    ours, oracle = pair(measured, devices=place, c_dtype=c_dtype)
    inputs = [2, np.float32(0.5), torch.tensor(1), torch.tensor(0.25, dtype=torch.bfloat16)]
    weights = [
        torch.tensor(random_angles(3, k), device=place, requires_grad=True) for k in range(4)
    ]
    copies = [each.detach().cpu().clone().requires_grad_() for each in weights]
    losses = [loss(ours, *operands) for operands in zip(weights, inputs, strict=True)]
    for each in weights:
        each.data += 1
    for index in (3, 0, 2, 1):
        assert losses[index].device == torch.device(place)
        assert losses[index].dtype == (torch.float32 if c_dtype == np.complex64 else torch.float64)
        (expected,) = torch.autograd.grad(
            loss(oracle, copies[index], float(inputs[index])), copies[index]
        )
        (found,) = torch.autograd.grad(losses[index], weights[index])
        assert_close(found.cpu(), expected, 1e-5 if c_dtype == np.complex64 else 1e-10)


@pytest.mark.parametrize("place", PLACES)
def test_torch_transforms(place):
    ours, oracle = pair("expectations", devices=place)
    weights = torch.tensor(random_angles((2, 3)))
    hessians = torch.vmap(torch.func.hessian(lambda w: torch.stack(ours(w, 0.3)).prod()))
    for found, each in zip(hessians(weights.to(place)), weights, strict=True):
        expected = torch.autograd.functional.hessian(
            lambda w: torch.stack(oracle(w, 0.3)).prod(), each
        )
        assert_close(found.cpu(), expected)


@pytest.mark.parametrize("measured", ["scalar", "arrays"])
def test_under_jax(measured, jax):
    def loss(function, weights):
        return sum(jax.numpy.sum(((0.6 + 0.8j) * each).real ** 2) for each in function(weights, 2))

    weights = jax.numpy.array(random_angles(3))
    ours, expected = (
        jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)(each, weights)
        for each in pair(measured)
    )
    for values in zip(ours, expected, strict=True):
        assert_close(*values)


def test_a_second_row_brings_the_whole_jacobian(interface, monkeypatch):
    calls, jacobians = [], Simulator.jacobians
    monkeypatch.setattr(Simulator, "jacobians", lambda *a: (calls.append(1), jacobians(*a))[1])
    weights = random_angles(3)
    ours, expected = (
        torch.autograd.functional.jacobian(
            lambda w, f=f: torch.stack(f(w, 0.3)), torch.tensor(weights)
        )
        if interface == "torch"
        else qml.jacobian(lambda w, f=f: qml.math.stack(f(w, 0.3)))(qml.numpy.array(weights))
        for f in pair("expectations")
    )
    assert_close(ours, expected)
    assert len(calls) == 1


def test_operands_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="4 reals, but got 3"):
        pair("scalar")[0](np.zeros(2), 0.0)


def test_only_a_training_loop_computes_a_large_gradient_with_its_result(monkeypatch):
    monkeypatch.setattr("inspan.quantum.plugin.gradients.point._MAX_EAGER_WIRES", {})
    calls, both = [], ResidentJob.results_and_gradient
    monkeypatch.setattr(
        ResidentJob, "results_and_gradient", lambda *a: (calls.append(1), both(*a))[1]
    )
    (ours, oracle), seen = pair("scalar"), []
    for seed, goes_back in enumerate([True, True, True, False, True, False]):
        weights = torch.tensor(random_angles(3, seed), requires_grad=True)
        losses = [f(weights, 0.3)[0] for f in (ours, oracle)]
        seen.append(len(calls))
        if goes_back:
            assert_close(*(torch.autograd.grad(loss, weights)[0] for loss in losses))
    assert seen == [0, 0, 1, 2, 2, 2]


def test_a_loop_of_jacobians_computes_each_with_its_results(monkeypatch):
    calls, results = [], ResidentJob.results
    monkeypatch.setattr(ResidentJob, "results", lambda *a: (calls.append(1), results(*a))[1])
    functions = [lambda w, f=f: qml.math.stack(f(w, 0.3)) for f in pair("expectations")]
    for seed in range(4):
        weights = qml.numpy.array(random_angles(3, seed))
        assert_close(*(qml.jacobian(f)(weights) for f in functions))
    assert len(calls) == 2
    assert_close(*(qml.grad(lambda w, f=f: f(w) @ f(w))(weights) for f in functions))
