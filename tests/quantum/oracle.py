"""Comparing values and gradients with those of `default.qubit` under backpropagation."""

import autograd
import numpy as np
import pennylane as qml
import torch


def value_and_gradients(qnode, arguments, interface):
    """The flat results, and the gradients of a fixed random mix of them."""

    def flat(*values):
        results = qnode(*values)
        parts = results if isinstance(results, tuple | list) else [results]
        parts = [qml.math.reshape(part, (-1,)) for part in parts]
        parts += [qml.math.imag(part + 0j) for part in parts]
        return qml.math.concatenate([qml.math.real(part) for part in parts])

    def mix(values):
        weights = np.random.default_rng(7).normal(size=len(values)) / np.sqrt(len(values))
        return qml.math.sum(values * qml.math.convert_like(weights, values))

    if interface == "torch":
        tensors = [torch.tensor(argument, requires_grad=True) for argument in arguments]
        values = flat(*tensors)
        gradients = torch.autograd.grad(mix(values), tensors, materialize_grads=True)
        return values.numpy(force=True), [gradient.numpy(force=True) for gradient in gradients]

    def loss(*values):
        values = flat(*values)
        return mix(values), values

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
