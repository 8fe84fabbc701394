"""`metric_tensor` against PennyLane's own, and against the Jacobian of `default.qubit`'s state."""

from functools import wraps

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError, QuantumFunctionError, WireError

import inspan
from inspan.quantum import jit, metric_tensor
from inspan.quantum.scheduling import metric
from tests.quantum.circuits import (
    entangle,
    random_amplitudes,
    random_angles,
    random_gates,
    random_unitary,
)
from tests.quantum.oracle import assert_close


def node_of(gates, device="inspan.qubit", **options):
    def circuit(*args, **kwargs):
        gates(*args, **kwargs)
        return qml.expval(qml.Z(0))

    return qml.QNode(circuit, qml.device(device, **options))


def trainable(array, interface):
    return (
        qml.numpy.array(array) if interface == "autograd" else torch.tensor(array).requires_grad_()
    )


def numbers(tensor):
    return qml.math.to_numpy(tensor)


def from_the_state(gates, argument):
    """The definition, from backpropagation through `default.qubit`."""

    @qml.qnode(qml.device("default.qubit"))
    def state(x):
        gates(x)
        return qml.state()

    x = torch.tensor(argument)
    parts = torch.autograd.functional.jacobian(lambda x: torch.view_as_real(state(x)), x)
    tangents = (parts[:, 0] + 1j * parts[:, 1]).flatten(1).numpy()
    along = state(x).numpy().conj() @ tangents
    tensor = (tangents.conj().T @ tangents - np.outer(along.conj(), along)).real
    assert np.abs(tensor).max() > 0.01, "a trivial test"
    return tensor.reshape(argument.shape * 2)


def assert_matches_definition(gates, argument, interface="torch", tolerance=1e-10, **options):
    tensor = metric_tensor(node_of(gates, **options))(trainable(argument, interface))
    assert_close(numbers(tensor), from_the_state(gates, argument), tolerance)


def layers(weights):
    qml.StronglyEntanglingLayers(weights, range(weights.shape[1]))


def two_arguments(x, data, y, scale=1.0):
    qml.RX(data[0], 1)
    qml.RY(qml.math.sin(x[0]) * y[0, 1], 0)
    qml.CNOT([0, 1])
    qml.RX(scale * x[1] ** 2, 1)
    qml.IsingZZ(y[0, 0] + x[0], [0, 1])


@pytest.fixture
def groups(monkeypatch):
    """Makes groups free for the host. Lists the sizes of the chunks that ran."""
    monkeypatch.setattr(metric, "_JOBS_PER_GROUP", 0)
    return spy_on_chunks(monkeypatch)


def spy_on_chunks(monkeypatch):
    sizes, products = [], metric.metric_products

    def spy(worker, job, coupled):
        sizes.append(coupled.inputs.batch_size)
        return products(worker, job, coupled)

    monkeypatch.setattr(metric, "metric_products", spy)
    return sizes


def test_a_template_matches_pennylane(backend, interface):
    weights = trainable(random_angles((1, 2, 3)), interface)
    expected = qml.metric_tensor(node_of(layers, "default.qubit", wires=3), approx=None)(weights)
    tensor = metric_tensor(node_of(layers, wires=2, **backend))(weights)
    assert qml.math.get_interface(tensor) == qml.math.get_interface(expected)
    assert_close(numbers(tensor), numbers(expected))


def test_several_arguments_match_pennylane(interface):
    x, data, y = random_angles(2), np.array([0.3]), random_angles((1, 2), 1)
    reference = qml.metric_tensor(node_of(two_arguments, "default.qubit", wires=3), approx=None)
    expected = reference(qml.numpy.array(x), data, qml.numpy.array(y), scale=2.0)
    arguments = trainable(x, interface), data, trainable(y, interface)
    tensors = metric_tensor(node_of(two_arguments))(*arguments, scale=2.0)
    assert isinstance(tensors, tuple)
    for tensor, block in zip(tensors, expected, strict=True):
        assert_close(numbers(tensor), block)
    only_y = metric_tensor(node_of(two_arguments), argnums=2)(*arguments, scale=2.0)
    assert_close(numbers(only_y), expected[1])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]
)
@pytest.mark.parametrize("in_groups", [False, True])
def test_random_circuits(backend, seed, in_groups, request):
    width = 2 + seed % 4
    sizes = request.getfixturevalue("groups") if in_groups else [0, 0]

    def gates(angles):
        random_gates(qml.math.sin(angles) * angles[0], width, gates=12, seed=seed)

    assert_matches_definition(gates, random_angles(2 * width + 1, seed), **backend)
    assert len(sizes) > 1


def test_arguments_are_the_directions_where_gates_outnumber_them(backend, interface, monkeypatch):
    def qaoa(angles):
        for wire in range(4):
            qml.Hadamard(wire)
        for step in range(2):
            for wire in range(4):
                qml.IsingZZ(angles[step, 0], [wire, (wire + 1) % 4])
            for wire in range(4):
                qml.RX(angles[step, 1], wire)

    sizes = spy_on_chunks(monkeypatch)
    assert_matches_definition(qaoa, random_angles((2, 2)), interface, **backend)
    assert sizes == [4]


def test_angles_are_the_directions_where_arguments_outnumber_them(interface, monkeypatch):
    def gates(weights):
        entangle(qml.math.tanh(qml.math.sum(weights, axis=1) / 4), range(2))

    sizes = spy_on_chunks(monkeypatch)
    assert_matches_definition(gates, random_angles((4, 5)), interface)
    assert sizes == [4]


def test_x_gates_before_and_after_the_coupling(backend, groups):
    def gates(angles):
        for wire in range(3):
            qml.RY(angles[wire], wire)
            qml.X(wire)
        entangle(angles[3:], range(3))

    assert_matches_definition(gates, random_angles(9), **backend)


def test_trainable_matrices_and_amplitudes(backend, interface):
    rng = np.random.default_rng(0)
    amplitudes, matrix = random_amplitudes(2, rng), random_unitary(1, rng)

    def gates(x):
        phases = qml.math.exp(1j * x[:4])
        qml.StatePrep(phases * qml.math.convert_like(amplitudes, x), [1, 0])
        qml.CRY(x[4], [0, 2])
        qml.adjoint(qml.QubitUnitary(phases[:2] * qml.math.convert_like(matrix, x), 2))
        qml.DiagonalQubitUnitary(phases, [2, 1])
        qml.GlobalPhase(x[5])

    assert_matches_definition(gates, random_angles(6), interface, **backend)


def test_single_precision(backend):
    weights = random_angles((2, 3, 3))
    assert_matches_definition(layers, weights, tolerance=1e-5, c_dtype=np.complex64, **backend)


def test_scalars_and_unused_arguments(interface):
    def gates(x, unused):
        qml.RX(3 * x, 0)

    arguments = (trainable(each, interface) for each in (np.array(0.4), np.ones(2)))
    of_x, of_unused = metric_tensor(node_of(gates))(*arguments)
    assert_close(numbers(of_x), np.array(2.25))
    assert_close(numbers(of_unused), np.zeros((2, 2)))
    constant = metric_tensor(node_of(lambda x: qml.H(0)))(trainable(np.ones(2), interface))
    assert_close(numbers(constant), np.zeros((2, 2)))


def test_transforms_apply():
    @qml.transform
    def doubled(tape):
        return [tape.copy(operations=tape.operations * 2)], lambda results: results[0]

    @qml.transforms.split_non_commuting
    @doubled
    @qml.qnode(qml.device("inspan.qubit"))
    def circuit(weights):
        layers(weights)
        return qml.expval(qml.X(0)), qml.expval(qml.Z(0))

    weights = random_angles((1, 2, 3))
    expected = from_the_state(lambda w: (layers(w), layers(w)), weights)
    assert_close(metric_tensor(circuit)(qml.numpy.array(weights)), expected)


def test_a_jitted_qnode():
    node, weights = node_of(layers), qml.numpy.array(random_angles((1, 2, 3)))
    assert_close(metric_tensor(jit(node))(weights), metric_tensor(node)(weights))


def test_a_backward_pass_that_takes_no_batch():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, g: torch.from_numpy(2 * g.numpy()))

    assert_matches_definition(lambda w: layers(Double.apply(w)), random_angles((1, 2, 3)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_while_torch_records_nothing(mode):
    weights = random_angles((1, 2, 3))
    argument = trainable(weights, "torch")
    with mode():
        tensor = metric_tensor(node_of(layers))(argument)
    assert_close(tensor.numpy(), from_the_state(layers, weights))


@pytest.mark.parametrize("optimizer", [qml.QNGOptimizer, qml.MomentumQNGOptimizer])
def test_natural_gradient_steps(optimizer):
    def gates(x, y):
        two_arguments(x, [0.3], y)

    def descend(node, tensor_fn):
        arguments = qml.numpy.array([0.4, 0.7]), qml.numpy.array([[0.2, 0.9]])
        descent = optimizer(0.05, approx=None, lam=0.01)
        for _ in range(2):
            arguments = descent.step(node, *arguments, metric_tensor_fn=tensor_fn)
        return np.concatenate([each.ravel() for each in arguments])

    node = node_of(gates, wires=2)
    expected = descend(node_of(gates, "default.qubit", wires=3), None)
    assert_close(descend(node, metric_tensor(node)), expected)


@pytest.mark.usefixtures("partition_small_jobs")
def test_pools(devices, monkeypatch):
    sizes = spy_on_chunks(monkeypatch)
    assert_matches_definition(layers, random_angles((2, 3, 3)), devices=devices)
    assert sum(sizes) == 18
    assert len(sizes) >= len(devices)


def test_tangent_states_are_cut_to_fit(limit_memory, monkeypatch):
    weights = qml.numpy.array(random_angles((1, 9, 3)))
    tensor_of = metric_tensor(node_of(layers, devices="cpu"))
    expected, sizes = tensor_of(weights), spy_on_chunks(monkeypatch)
    limit_memory(20 * 16 << 9)
    assert_close(tensor_of(weights), expected)
    assert (sum(sizes), max(sizes)) == (27, 2)
    limit_memory(3 * 16 << 9)
    with pytest.raises(inspan.OutOfMemoryError, match="metric tensor of 9 qubits"):
        tensor_of(weights)


class TestJax:
    @pytest.mark.parametrize("compiled", [False, True])
    @pytest.mark.parametrize("backend", [None, "reference"])
    def test_arguments_and_traced_data(self, jax, backend, compiled):
        """On the CPU alone, since JAX's CUDA back end would break other tests' graph captures."""
        arrays = random_angles(2), np.array([0.3]), random_angles((1, 2), 1)
        expected = metric_tensor(node_of(two_arguments), argnums=[0, 2])(*arrays)
        wrap = jax.jit if compiled else lambda function: function
        node, arguments = (
            node_of(two_arguments, devices="cpu", backend=backend),
            list(map(jax.numpy.array, arrays)),
        )
        first = wrap(metric_tensor(node))(*arguments)
        assert isinstance(first, jax.Array)
        assert_close(first, expected[0])
        assert_close(wrap(metric_tensor(node, argnums=[0, 2]))(*arguments)[1], expected[1])

    def test_vmap(self, jax):
        batch = random_angles((2, 1, 2, 3))
        tensors = jax.vmap(metric_tensor(node_of(layers)))(jax.numpy.array(batch))
        assert_close(tensors, [from_the_state(layers, weights) for weights in batch])

    def test_a_derivative_is_refused(self, jax):
        tensor_of = metric_tensor(node_of(layers))
        with pytest.raises(QuantumFunctionError, match="has no derivatives"):
            jax.grad(lambda w: tensor_of(w).sum())(jax.numpy.ones((1, 2, 3)))


class TestRefusals:
    WEIGHTS = qml.numpy.ones((1, 2, 3))

    @pytest.mark.parametrize("by_closure", [False, True])
    def test_a_derivative(self, interface, by_closure):
        def total(x):
            if by_closure:
                node = node_of(lambda w: (layers(x), layers(w)))
                return metric_tensor(node)(trainable(np.ones((1, 2, 3)), interface)).sum()
            return metric_tensor(node_of(layers))(x).sum()

        x = trainable(np.ones((1, 2, 3)), interface)
        with pytest.raises(QuantumFunctionError, match="has no derivatives"):
            total(x).backward() if interface == "torch" else qml.grad(total)(x)

    def test_forward_mode_and_transforms_of_torch(self):
        tensor_of, x = metric_tensor(node_of(layers), argnums=0), torch.ones(1, 2, 3)
        with pytest.raises(QuantumFunctionError, match="has no derivatives"):
            torch.func.jvp(tensor_of, (x,), (x,))
        with pytest.raises(QuantumFunctionError, match=r"torch\.vmap"):
            torch.vmap(tensor_of)(x[None])
        forward = torch.autograd.forward_ad
        with forward.dual_level(), pytest.raises(QuantumFunctionError, match="has no derivatives"):
            tensor_of(forward.make_dual(x, x))

    def test_what_is_no_qnode_of_ours(self):
        with pytest.raises(TypeError, match="Expected a QNode, but got function"):
            metric_tensor(layers)
        node = node_of(layers)
        doubled = wraps(node)(lambda weights: node(2 * weights))
        for wrapper in (doubled, jit(doubled)):
            with pytest.raises(TypeError, match="Expected a QNode, but got function"):
                metric_tensor(wrapper)
        with pytest.raises(TypeError, match=r"its device is default\.qubit"):
            metric_tensor(node_of(layers, "default.qubit"))

    @pytest.mark.parametrize(
        ("node", "error", "message"),
        [
            (lambda: qml.set_shots(node_of(layers), 10), DeviceError, "is exact"),
            (lambda: node_of(lambda w: qml.measure(0)), DeviceError, "state is mixed"),
            (lambda: node_of(lambda w: qml.RX(w[0, 0], 0)), ValueError, "a batch of 3"),
            (lambda: qml.gradients.param_shift(node_of(layers)), ValueError, "transforms"),
            (lambda: node_of(layers, wires=1), WireError, "not found on the device"),
        ],
    )
    def test_circuits(self, node, error, message):
        with pytest.raises(error, match=message):
            metric_tensor(node())(self.WEIGHTS)

    @pytest.mark.parametrize(
        ("argument", "argnums", "error", "message"),
        [
            (np.ones((1, 2, 3)), None, QuantumFunctionError, "No trainable"),
            (WEIGHTS, 1, ValueError, "distinct positions"),
            (WEIGHTS, [0, 0], ValueError, "distinct positions"),
            ({}, 0, TypeError, "to be an array"),
            (WEIGHTS * 1j, None, TypeError, "to be real"),
            (np.ones(10**6), 0, inspan.OutOfMemoryError, "1,000,000 numbers"),
        ],
    )
    def test_arguments(self, argument, argnums, error, message):
        with pytest.raises(error, match=message):
            metric_tensor(node_of(layers), argnums=argnums)(argument)
