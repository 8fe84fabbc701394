from functools import partial

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError, QuantumFunctionError

from inspan.quantum.statevector.adjoint import FinalStates
from tests.quantum.circuits import entangle, random_amplitudes, random_angles, random_unitary
from tests.quantum.oracle import assert_close, value_and_gradients

jax = pytest.importorskip("jax")
# Its CUDA back end polls its streams from a thread, which would break other tests' graph captures.
jax.config.update("jax_platforms", "cpu")
jnp = jax.numpy
KEY = jax.random.key(0)
FRAMEWORKS = "inspan.quantum.plugin.gradients.frameworks"


@pytest.fixture(autouse=True)
def double_precision():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=[lambda function: function, jax.jit], ids=["eager", "jit"])
def compile(request):
    return request.param


def node(circuit, c_dtype=np.complex128, **options):
    device = qml.device("inspan.qubit", seed=KEY, c_dtype=c_dtype)
    return qml.QNode(circuit, device, **options)


def cosine(x):
    qml.RY(x, 0)
    return qml.expval(qml.Z(0))


def everything(angles, features, matrix, amplitudes, weights):
    qml.StatePrep(amplitudes, [0, 1])
    entangle(angles, range(3))
    qml.AngleEmbedding(features, [2, 1])
    qml.QubitUnitary(matrix, 1)
    qml.evolve(qml.X(0) @ qml.Y(2), angles[0])
    qml.TrotterProduct(qml.X(0) + qml.Z(0) @ qml.Z(1), angles[1], n=2)
    energy = qml.Hamiltonian(weights, [qml.X(0), qml.Y(1) @ qml.Z(2)])
    return (
        qml.expval(energy),
        qml.var(qml.X(1) + qml.Z(0)),
        qml.probs([2]),
        qml.purity(0),
        qml.state(),
    )


@pytest.mark.slow
def test_everything_forward_and_backward(compile):
    rng = np.random.default_rng(0)
    arguments = (
        random_angles(6),
        random_angles((3, 2)),
        random_unitary(1, rng),
        random_amplitudes(2, rng),
        random_angles(2),
    )
    oracle = qml.QNode(everything, qml.device("default.qubit"))
    values, slopes = value_and_gradients(oracle, arguments, "torch")

    def loss(*arguments):  # the mix that value_and_gradients makes
        parts = [jnp.ravel(part) for part in node(everything)(*arguments)]
        flat = jnp.concatenate([*map(jnp.real, parts), *map(jnp.imag, parts)])
        return flat @ np.random.default_rng(7).normal(size=len(flat)) / np.sqrt(len(flat)), flat

    arrays = tuple(map(jnp.asarray, arguments))
    gradients, flat = compile(jax.grad(loss, range(5), has_aux=True))(*arrays)
    assert_close(flat, values)
    for gradient, slope in zip(gradients, slopes, strict=True):
        assert_close(gradient, slope.conj())  # torch's convention is the conjugate of JAX's
    _, (along, _) = compile(lambda *a: jax.jvp(loss, a, a))(*arrays)
    assert_close(
        along, sum((s.conj() * a).real.sum() for s, a in zip(slopes, arguments, strict=True))
    )


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_mapped_over_broadcast_samples(jacobian, compile):
    def circuit(x, y):
        qml.RY(x, 0)
        qml.RY(y, 0)
        qml.RY(np.array([0.1, 0.2, 0.3]), 0)
        return qml.probs(0)

    x = random_angles((2, 4))
    slopes = compile(jax.vmap(jax.vmap(jacobian(node(circuit)), (0, None)), (1, None)))(x, 0.5)
    expected = np.sin(x.T[..., None] + np.array([0.6, 0.7, 0.8]))[..., None] * [-0.5, 0.5]
    assert_close(slopes, expected)


@pytest.mark.parametrize("device_vjp", [False, True])
@pytest.mark.parametrize(
    "second", [jax.hessian, lambda f: jax.grad(jax.grad(f)), lambda f: jax.jacfwd(jax.jacfwd(f))]
)
def test_second_derivatives(second, device_vjp, compile):
    assert_close(compile(second(node(cosine, device_vjp=device_vjp)))(0.4), -np.cos(0.4))


@pytest.mark.parametrize("diff_method", ["best", "parameter-shift"])
def test_a_max_diff_of_two(diff_method, compile):
    qnode = node(cosine, diff_method=diff_method, max_diff=2)
    assert_close(compile(jax.hessian(qnode))(0.4), -np.cos(0.4))


def two_results(x):
    qml.Rot(*x, 0)
    qml.CRX(x[0] * x[1], [0, 1])
    return qml.probs(1), qml.expval(qml.X(0))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_a_loss_in_every_order(outer, inner):
    def loss(qnode, x):
        probabilities, mean = qnode(x)
        return probabilities[0] ** 2 * mean

    x, oracle = random_angles(3), qml.QNode(two_results, qml.device("default.qubit"))
    expected = torch.autograd.functional.hessian(partial(loss, oracle), torch.tensor(x))
    assert_close(jax.jit(outer(inner(partial(loss, node(two_results)))))(x), expected)


@pytest.mark.parametrize("third", [jax.jacfwd, jax.jacrev])
def test_a_third_derivative_is_an_error(third):
    for function, x in (node(cosine), 0.4), (node(two_results), random_angles(3)):
        with pytest.raises(QuantumFunctionError, match="parameter-shift"):
            jax.jit(third(jax.hessian(function)))(x)


def test_shifts_of_a_trainable_batch(compile):
    qnode, x = node(cosine, diff_method="parameter-shift"), random_angles(3)
    assert_close(compile(jax.grad(lambda x: qnode(x).sum()))(x), -np.sin(x))


def test_a_jax_without_buffer_callbacks(monkeypatch):
    monkeypatch.setattr(f"{FRAMEWORKS}.jax_callbacks.buffer_callback", None)
    assert_close(jax.jit(jax.value_and_grad(node(cosine)))(0.4), (np.cos(0.4), -np.sin(0.4)))


def test_gradients_in_a_compiled_loop_use_their_own_numbers():
    def final(qnode, x):
        return jax.lax.scan(lambda x, _: (x + qnode(x)[0][0], None), x, length=3)[0].sum()

    x, oracle = random_angles(3), qml.QNode(two_results, qml.device("default.qubit"))
    ours, expected = (jax.jit(jax.grad(partial(final, f)))(x) for f in (node(two_results), oracle))
    assert_close(ours, expected)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_traced_key_gives_the_samples_of_its_value(make_key):
    def sampled(key, x):
        device = qml.device("inspan.qubit", seed=key)
        bits = qml.QNode(lambda: (qml.Hadamard(0), qml.sample())[1], device, shots=40)
        mean = qml.QNode(cosine, device, shots=2000)
        return bits(), bits(), *jax.value_and_grad(mean)(x)

    compiled, keys = jax.jit(sampled), [make_key(1), make_key(2)]
    together = jax.vmap(compiled, (0, None))(jnp.stack(keys), 0.8)
    for index, key in enumerate(keys):
        for eager, traced, mapped in zip(
            sampled(key, 0.8), compiled(key, 0.8), together, strict=True
        ):
            assert_close(traced, eager)
            assert_close(mapped[index], eager)
    first, second, means, slopes = together
    assert (first != second).any()
    assert (first[0] != first[1]).any()
    assert_close([means, slopes], [[np.cos(0.8)] * 2, [-np.sin(0.8)] * 2], 0.08)


@pytest.mark.parametrize(("backend", "starts"), [("reference", 2), (None, 1)])
def test_a_compiled_gradient_runs_the_circuit_once(backend, starts, monkeypatch):
    """The tuned kernels record their first run, and replay it for the second."""
    runs, start = [], FinalStates.__init__
    monkeypatch.setattr(FinalStates, "__init__", lambda *given: runs.append(start(*given)))
    qnode = qml.QNode(cosine, qml.device("inspan.qubit", devices="cpu", backend=backend))
    step = jax.jit(jax.value_and_grad(lambda x: qnode(x) ** 2))
    with qml.Tracker(qnode.device) as tracker:
        for x in (0.3, 0.4):
            assert_close(step(x), (np.cos(x) ** 2, -np.sin(2 * x)))
    assert (len(runs), tracker.totals["executions"], tracker.totals["vjps"]) == (starts, 2, 2)
    assert step.lower(0.3).as_text().count("custom_call") == 1


def test_traced_bits_matrices_and_postselection():
    def circuit(bits, matrix, x):
        qml.BasisState(bits, [0, 1])
        qml.RY(x, 0)
        qml.CRX(x, [0, 1])
        qml.cond(qml.measure(1, postselect=1), qml.RX)(x, 0)
        return qml.expval(qml.Hermitian(matrix, 0))

    arguments = jnp.array([0, 1]), jnp.array([[1, 2.0], [2, -3]]), 0.8
    oracle = qml.QNode(circuit, qml.device("default.qubit"))
    ours, expected = (
        jax.jit(jax.value_and_grad(f, 2))(*arguments) for f in (node(circuit), oracle)
    )
    assert_close(ours, expected)


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift", None])
@pytest.mark.parametrize(("x64", "c_dtype"), [(False, np.complex128), (True, np.complex64)])
def test_precisions_that_differ(x64, c_dtype, diff_method, compile):
    jax.config.update("jax_enable_x64", x64)
    result = compile(node(cosine, c_dtype, diff_method=diff_method))(jnp.array(0.4))
    assert isinstance(result, jax.Array)
    assert_close(result, np.cos(0.4), 1e-6)


@pytest.mark.parametrize("method", ["deferred", "one-shot"])
def test_shots_under_jit(method):
    def circuit(x):
        qml.RY(x, 0)
        qml.cond(outcome := qml.measure(0), qml.X)(1)
        return qml.sample(wires=[0, 1]), qml.sample(outcome), qml.sample(qml.Z(1)), qml.probs(1)

    bits, outcomes, values, probabilities = jax.jit(node(circuit, shots=50, mcm_method=method))(1.5)
    assert 10 < bits[:, 0].sum() == round(50 * probabilities[1]) < 40
    assert outcomes.ravel().tolist() == bits[:, 1].tolist() == (values == -1).tolist()


def test_discarded_shots_are_padded_as_pennylane_asks():
    def circuit(x):
        qml.RY(x, 0)
        qml.measure(0, postselect=1)
        return qml.sample(wires=0), qml.expval(qml.Z(0))

    bits, mean = jax.jit(node(circuit, shots=50, mcm_method="one-shot", diff_method=None))(1.5)
    assert (set(bits.ravel().tolist()), mean) == ({1, np.iinfo(np.int32).min}, -1)


def branching(x):
    qml.RX(x[0], 0)
    qml.cond(qml.measure(0), qml.RY)(x[1], 1)
    return qml.expval(qml.Z(1))


def test_a_hessian_by_shifts_needs_no_option(compile):
    ours = node(branching, mcm_method="tree-traversal")
    oracle, x = qml.QNode(branching, qml.device("default.qubit")), random_angles(2)
    found, expected = (compile(jax.hessian(lambda x, f=f: f(x) ** 2))(x) for f in (ours, oracle))
    assert_close(found, expected)
    assert_close(compile(jax.grad(ours))(x), jax.grad(oracle)(x), 1e-12)


def test_a_third_derivative_by_shifts():
    qnode = node(cosine, diff_method="parameter-shift")
    assert_close(jax.grad(jax.grad(jax.grad(qnode)))(0.4), np.sin(0.4))


def test_a_hessian_by_finite_differences_names_its_option():
    with pytest.raises(DeviceError, match="needs max_diff=2"):
        jax.hessian(node(cosine, diff_method="finite-diff"))(0.4)


def test_a_trained_tensor_is_a_constant():
    result = node(cosine, interface="jax")(torch.tensor(0.5, requires_grad=True))
    assert isinstance(result, jax.Array)
    assert_close(result, np.cos(0.5))
