"""Comparing values and gradients with those of `default.qubit` under backpropagation."""

import autograd
import numpy as np
import pennylane as qml
import torch


def value_and_gradients(qnode, arguments, interface):
    """The flat results, and the gradients of a fixed random mix of them."""
    if interface == "torch":
        tensors = [torch.tensor(argument, requires_grad=True) for argument in arguments]
        values = _flat(qnode(*tensors))
        gradients = torch.autograd.grad(_mix(values), tensors, materialize_grads=True)
        return values.numpy(force=True), [gradient.numpy(force=True) for gradient in gradients]

    def loss(*values):
        values = _flat(qnode(*values))
        return _mix(values), values

    arrays = [np.array(argument) for argument in arguments]
    gradients, values = autograd.grad_and_aux(loss, tuple(range(len(arrays))))(*arrays)
    return values, gradients


def assert_matches_oracle(
    circuit,
    *arguments,
    oracle=None,
    wires=None,
    interface="torch",
    tolerance=1e-10,
    device_vjp=False,
    **options,
):
    """`oracle` is the circuit in another form, where `default.qubit` cannot differentiate it."""
    reference = qml.device("default.qubit", wires=wires)
    oracle = qml.QNode(oracle or circuit, reference, diff_method="backprop")
    device = qml.device("inspan.qubit", wires=wires, **options)
    ours = qml.QNode(circuit, device, diff_method="adjoint", device_vjp=device_vjp)
    assert_same_derivatives(ours, oracle, arguments, interface, tolerance)


def assert_same_derivatives(ours, oracle, arguments, interface, tolerance=1e-10):
    expected_values, expected_gradients = value_and_gradients(oracle, arguments, interface)
    values, gradients = value_and_gradients(ours, arguments, interface)

    assert max(np.abs(gradient).max() for gradient in expected_gradients) > 1e-5, "a trivial test"
    assert_close(values, expected_values, tolerance)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert_close(gradient, expected, tolerance)


def assert_close(actual, expected, tolerance=1e-10):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def hessian_product(qnode, arguments, interface):
    """How the gradients of a fixed loss, which is not linear, change along a fixed direction."""
    rng = np.random.default_rng(8)
    directions = [rng.normal(size=np.shape(argument)) for argument in arguments]
    directions = [
        each * (0.6 + 0.8j) if np.iscomplexobj(argument) else each
        for each, argument in zip(directions, arguments, strict=True)
    ]

    def loss(*values):
        results = _flat(qnode(*values))
        return _mix(results + results**2)

    if interface == "torch":
        tensors = [torch.tensor(argument, requires_grad=True) for argument in arguments]
        slopes = torch.autograd.grad(
            loss(*tensors), tensors, create_graph=True, materialize_grads=True
        )
        along = sum(
            (s * torch.tensor(d)).real.sum() for s, d in zip(slopes, directions, strict=True)
        )
        products = torch.autograd.grad(along, tensors, materialize_grads=True)
        return [product.numpy(force=True) for product in products]

    def along(*values):
        slopes = autograd.grad(loss, everything)(*values)
        return sum(qml.math.sum(qml.math.real(slopes[k] * directions[k])) for k in everything)

    everything = tuple(range(len(arguments)))
    return autograd.grad(along, everything)(*map(np.array, arguments))


def _flat(results):
    parts = results if isinstance(results, tuple | list) else [results]
    parts = [qml.math.reshape(part, (-1,)) for part in parts]
    parts += [qml.math.imag(part + 0j) for part in parts]
    return qml.math.concatenate([qml.math.real(part) for part in parts])


def _mix(values):
    weights = np.random.default_rng(7).normal(size=len(values)) / np.sqrt(len(values))
    return qml.math.sum(values * qml.math.convert_like(weights, values))
