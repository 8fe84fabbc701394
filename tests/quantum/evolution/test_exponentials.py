"""`qml.evolve` of words that do not commute. PennyLane's own derivative of it is no oracle."""

import _thread
import threading

import numpy as np
import pennylane as qml
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pennylane.exceptions import DeviceError
from scipy.sparse.linalg import expm_multiply

import inspan
from inspan.quantum import jit, metric_tensor
from inspan.quantum.statevector.evolution import Evolution
from inspan.quantum.statevector.evolution.action import PauliAction
from tests.quantum.circuits import entangle, hermitian, random_angles
from tests.quantum.evolution.nodes import ours, random_state
from tests.quantum.oracle import (
    assert_close,
    assert_same_derivatives,
    hessian_product,
    value_and_gradients,
)
from tests.quantum.statistics import assert_drawn_from

gpu = pytest.mark.gpu
WIRES = range(6)
OPERATORS = [
    qml.X(3) @ qml.Y(0) + 0.3 * qml.Z(1),
    qml.Z(0) @ qml.Z(3),
    qml.Y(1) - 0.7 * qml.Identity(0) + qml.Projector([1], 3) @ qml.X(0),
    hermitian(1, 3),
]
OWN = [0, 1, 3]
MATRICES = torch.tensor(np.array([qml.matrix(op, OWN) for op in OPERATORS]))
FIXED = np.array([0.8, -1.1, 0.5, 0.3])
MODIFIERS = {
    "plain": lambda op: op,
    "adjoint": qml.adjoint,
    "controlled": lambda op: qml.ctrl(op, [5, 2], [1, 0]),
    "both": lambda op: qml.ctrl(qml.adjoint(op), 4),
}


def evolve(weights, time):
    return qml.evolve(qml.dot([weights[k] for k in range(len(OPERATORS))], OPERATORS), time)


def exactly(weights, time):
    weights, time = torch.as_tensor(weights) + 0j, torch.as_tensor(time, dtype=torch.float64)
    exponent = -1j * time[..., None, None] * torch.tensordot(weights, MATRICES, 1)
    return qml.QubitUnitary(torch.linalg.matrix_exp(exponent), OWN)


def between_gates(gate, modifier="plain", trains_weights=True):
    def circuit(angles, weights, time):
        entangle(angles[0], WIRES)
        MODIFIERS[modifier](gate(weights if trains_weights else FIXED, time))
        entangle(angles[1], WIRES)
        return qml.expval(qml.X(0) @ qml.Z(2)), qml.expval(qml.Y(3)), qml.probs([1, 5])

    return circuit


def oracle(circuit):
    return qml.QNode(circuit, qml.device("default.qubit"), interface="torch")


def arguments(time=0.9):
    return random_angles((2, 2 * len(WIRES))), FIXED, np.array(time)


def assert_right(node, given, *options, interface="torch", tolerance=1e-11):
    expected = value_and_gradients(oracle(between_gates(exactly, *options)), given, "torch")
    values, gradients = value_and_gradients(node, given, interface)
    assert np.abs(expected[1][-1]).max() > 1e-4, "a trivial test"
    for actual, wanted in zip([values, *gradients], [expected[0], *expected[1]], strict=True):
        assert_close(actual, wanted, tolerance)


def heisenberg(width):
    bonds = [P(w) @ P(w + 1) for w in range(width - 1) for P in (qml.X, qml.Y, qml.Z)]
    words = [*bonds, *map(qml.Y, range(width))]
    return qml.Hamiltonian(random_angles(len(words)) / np.pi, words)


def wide_circuit(width, hamiltonian=None):
    start = random_state(width, 1)
    hamiltonian = hamiltonian or heisenberg(width)

    def circuit(time):
        qml.StatePrep(start, range(width))
        qml.evolve(hamiltonian, time)
        return qml.state()

    matrix = hamiltonian.sparse_matrix(range(width))
    return circuit, lambda time: expm_multiply(-1j * time * matrix, start), matrix


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.complex128, 1e-13), (np.complex64, 1e-5)])
def test_a_wide_state_and_its_slope_are_scipys(backend, dtype, tolerance):
    circuit, exact, matrix = wide_circuit(13)
    time = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    state, expected = ours(circuit, c_dtype=dtype, **backend)(time), exact(0.4)
    assert np.linalg.norm(state.numpy(force=True) - expected) < tolerance
    state.real.sum().backward()
    assert_close(time.grad, (-1j * matrix @ expected).real.sum(), 1000 * tolerance)


@pytest.mark.parametrize("modifier", MODIFIERS)
def test_gradients(modifier, method, backend):
    assert_right(ours(between_gates(evolve, modifier), **backend), arguments(), modifier)


@pytest.mark.parametrize("trains_weights", [True, False])
@pytest.mark.parametrize("time", [0.0, -2.0, [0.0, 0.3, -4.0]], ids=str)
def test_times_and_batches(time, trains_weights, method, interface):
    node = ours(between_gates(evolve, "both", trains_weights))
    assert_right(node, arguments(time), "both", trains_weights, interface=interface)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.complex128, 1e-9), (np.complex64, 2e-3)])
def test_a_long_time_takes_several_series(on_states, dtype, tolerance):
    node = ours(between_gates(evolve), c_dtype=dtype)
    assert_right(node, arguments(200.0 if dtype is np.complex128 else 30.0), tolerance=tolerance)


def test_narrow_weights_under_autograd():
    assert_right(ours(between_gates(evolve)), arguments(), interface="autograd")


def test_a_jacobian_of_several_rows(method):
    def jacobian(make, gate):
        node = make(between_gates(gate, "controlled"))
        tensors = tuple(map(torch.tensor, arguments()))
        return torch.autograd.functional.jacobian(lambda *x: torch.stack(node(*x)[:2]), tensors)

    def expectations(circuit):
        return ours(lambda *x: [qml.QueuingManager.remove((m := circuit(*x))[2]), m[:2]][1])

    pairs = zip(jacobian(expectations, evolve), jacobian(oracle, exactly), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected)


@pytest.mark.parametrize("time", [0.0, 0.9])
@pytest.mark.parametrize("trains_weights", [True, False])
def test_second_derivatives(time, trains_weights, method):
    node, wanted = (
        make(between_gates(gate, "both", trains_weights))
        for make, gate in ((ours, evolve), (oracle, exactly))
    )
    products = (hessian_product(each, arguments(time), "torch") for each in (node, wanted))
    for actual, expected in zip(*products, strict=True):
        assert_close(actual, expected)
    angles, weights, time = map(torch.tensor, arguments(time))
    forward = torch.func.jacfwd(torch.func.jacfwd(lambda t: node(angles, weights, t)[0]))(time)
    expected = torch.autograd.functional.hessian(lambda t: wanted(angles, weights, t)[0], time)
    assert_close(forward, expected)


def test_the_metric_tensor(method):
    def circuit(gate, x):
        entangle(random_angles(8), range(4))
        gate(x[:4], x[4])
        return qml.state()

    x, state = (
        torch.tensor([*FIXED, 0.9], requires_grad=True),
        oracle(lambda x: circuit(exactly, x)),
    )
    parts = torch.autograd.functional.jacobian(lambda x: torch.view_as_real(state(x)), x)
    tangents = torch.complex(parts[:, 0], parts[:, 1])
    along = state(x).detach().conj() @ tangents
    expected = (tangents.mH @ tangents - torch.outer(along.conj(), along)).real
    assert_close(metric_tensor(ours(lambda x: circuit(evolve, x)))(x).detach(), expected)


def test_jit_follows_the_time(in_engine, interface):
    traces = []
    circuit = between_gates(lambda *given: (traces.append(1), evolve(*given))[1], "both")
    node = jit(ours(circuit))
    for time in (0.1, 7.0, -3000.0):
        assert_right(node, arguments(time), "both", interface=interface, tolerance=1e-7)
    assert len(traces) == 1


def test_jit_follows_coefficients_that_it_closes_over(on_states):
    weights = torch.tensor(FIXED)
    node = jit(ours(lambda time: (evolve(weights, time), qml.probs(OWN))[1]))
    for _ in range(3):
        expected = oracle(lambda: (exactly(weights, 0.7), qml.probs(OWN))[1])()
        assert_close(node(torch.tensor(0.7, dtype=torch.float64)), expected)
        weights[1] += 1


def test_jax(jax, in_engine):
    node, (angles, weights, _) = ours(between_gates(evolve, "both")), arguments()
    gradient = jax.grad(lambda *x: node(*x)[0], (1, 2))
    times = np.array([0.2, 5.0])
    by_weights, by_times = jax.jit(jax.vmap(gradient, (None, None, 0)))(angles, weights, times)
    for at, time in enumerate(times):
        tensors = [torch.tensor(each, requires_grad=True) for each in (angles, weights, time)]
        oracle(between_gates(exactly, "both"))(*tensors)[0].backward()
        assert_close(by_weights[at], tensors[1].grad)
        assert_close(by_times[at], tensors[2].grad)


@pytest.mark.parametrize(
    "pool", ["cpu,cpu", "cpu,cpu,cpu,cpu", pytest.param("cuda:0,cuda:0", marks=gpu)]
)
@pytest.mark.parametrize("modifier", ["plain", "controlled"])
def test_shards(pool, modifier, method):
    node = ours(between_gates(evolve, modifier), pool, shard=True)
    assert_right(node, arguments([0.9, 0.2]), modifier)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["cpu,cpu,cpu,cpu", pytest.param("cpu,cuda:0", marks=gpu)])
def test_shards_with_flips_on_every_wire(pool, slabs_for_small_shards):
    circuit, exact, matrix = wide_circuit(13)
    time = torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    state, expected = ours(circuit, pool, shard=True)(time), exact(0.2)
    assert_close(state.detach(), expected, 1e-13)
    state.real.sum().backward()
    assert_close(time.grad, (-1j * matrix @ expected).real.sum())


def test_a_pool_shares_a_batch(method, partition_small_jobs):
    assert_right(ours(between_gates(evolve), "cpu,cpu"), arguments([0.1, 0.5, 2.0, 1.0]))


def test_shots_and_classical_control(method):
    def circuit():
        entangle(random_angles(8), range(4))
        qml.cond(qml.measure(2), lambda: evolve(FIXED, 0.9))()
        return qml.sample(wires=OWN)

    def deferred():
        entangle(random_angles(8), range(4))
        qml.ctrl(exactly(FIXED, 0.9), 2)
        return qml.probs(OWN)

    samples = qml.set_shots(ours(circuit, seed=1), 20_000)()
    assert_drawn_from(samples, oracle(deferred)().numpy())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.text("IXYZ", min_size=7, max_size=7), min_size=1, max_size=8), st.integers(0, 99)
)
def test_any_words_in_any_frame(texts, seed):
    rng, labels = np.random.default_rng(seed), ["a", 3, 0, "b", 7, 1, 2]
    words = [qml.prod(*(getattr(qml, p)(w) for p, w in zip(t, labels, strict=True))) for t in texts]
    hamiltonian, time = qml.dot(rng.normal(size=len(words)), words), rng.normal() * 3
    unitary = scipy.linalg.expm(-1j * time * qml.matrix(hamiltonian, labels))

    def circuit(gate):
        entangle(random_angles(14, seed), labels)
        qml.X(3), qml.SWAP(["a", 2])
        gate()
        return qml.state()

    actual = ours(circuit, wires=labels)(lambda: qml.evolve(hamiltonian, time))
    reference = qml.QNode(circuit, qml.device("default.qubit", wires=labels))
    assert_close(actual, reference(lambda: qml.QubitUnitary(unitary, labels)), 1e-12)


GENERATOR = qml.X(0) @ qml.Y(1) + 0.5 * qml.Z(1) @ qml.X(2) @ qml.Z(3)
FORMS = {
    "imaginary coefficient": (lambda: qml.exp(GENERATOR, 0.7j), -0.7),
    "imaginary base": (lambda: qml.exp(qml.s_prod(-1j, GENERATOR), 0.7), 0.7),
    "power": (lambda: qml.pow(qml.evolve(GENERATOR, 0.7), 3), 2.1),
    "batch of coefficients": (lambda: qml.exp(GENERATOR, np.array([0.7j, -1j])), [-0.7, 1]),
    "batch of weights": (lambda: qml.evolve(qml.s_prod(np.array([1, 2]), GENERATOR)), [1, 2]),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_need_no_matrix(form, on_states, monkeypatch):
    monkeypatch.delattr("inspan.quantum.plugin.convert.native.matrix_of")
    make, times = FORMS[form]
    unitaries = scipy.linalg.expm(np.multiply.outer(times, -1j * GENERATOR.matrix(range(4))))
    assert_close(ours(lambda: (make(), qml.state())[1], wires=4)(), unitaries[..., 0])


def test_nan_stays_in_its_batch_element(method):
    states = ours(lambda time: (evolve(FIXED, time), qml.probs(OWN))[1])(np.array([np.nan, 0.5]))
    assert np.isnan(states[0]).all()
    assert_close(states[1], oracle(lambda: (exactly(FIXED, 0.5), qml.probs(OWN))[1])())


def test_a_huge_time_takes_a_matrix_if_there_is_one():
    circuit, _, matrix = wide_circuit(7)
    energies, basis = np.linalg.eigh(matrix.toarray())
    expected = basis * np.exp(-1e7j * energies) @ basis.conj().T @ ours(circuit)(0.0)
    assert_close(ours(circuit)(1e7), expected, 1e-6)


@pytest.mark.parametrize("time", [1e7, 1e300])
def test_a_huge_time_is_refused_otherwise(time):
    with pytest.raises(ValueError, match="the limit is 1e"):
        ours(wide_circuit(13)[0])(time)


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_long_evolution_can_be_interrupted(devices, monkeypatch):
    circuit, exact, _ = wide_circuit(13)
    node, leapfrog, once = (
        ours(circuit, devices, shard=devices != "cpu"),
        PauliAction.leapfrog,
        threading.Lock(),
    )

    def interrupting(*given):
        if once.acquire(blocking=False):
            _thread.interrupt_main()
        return leapfrog(*given)

    monkeypatch.setattr(PauliAction, "leapfrog", interrupting)
    with pytest.raises(KeyboardInterrupt):
        node(1e5)
    assert_close(node(0.01), exact(0.01))


WIDE = heisenberg(13)


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        (lambda x: qml.exp(WIDE, 0.1 + 1j), "not unitary"),
        (lambda x: qml.exp(WIDE, 0.1), "not Hermitian"),
        (lambda x: qml.evolve(WIDE + 1j * qml.X(0), 0.1), "not Hermitian"),
        (lambda x: qml.exp(WIDE, 1j * x), r"write qml.evolve\(H, t\) with a real t"),
        (lambda x: qml.evolve(WIDE + qml.s_prod(x + 0j, qml.X(0))), "complex type"),
        (lambda x: qml.evolve(WIDE + qml.Hermitian(x * torch.eye(2), 0)), "entries of a matrix"),
        (lambda x: qml.evolve(WIDE + hermitian(0, 1, 2, 3)), "more than 3 wires"),
    ],
)
def test_refusals_name_the_cause(gate, cause):
    with pytest.raises(DeviceError, match=cause):
        ours(lambda x: (gate(x), qml.expval(qml.Z(0)))[1])(torch.tensor(0.5, requires_grad=True))


@pytest.mark.parametrize(("has_gradient", "states"), [(False, 3), (True, 8)])
def test_the_workspace_is_planned(has_gradient, states, limit_memory):
    def run():
        time = torch.tensor(0.01, requires_grad=has_gradient)
        return ours(lambda time: (qml.evolve(WIDE, time), qml.expval(qml.Z(0)))[1])(time)

    limit_memory(states * 16 << 13)
    assert 0.9 < run() < 1
    limit_memory((states * 16 << 13) - 1024)
    with pytest.raises(inspan.OutOfMemoryError):
        run()


@pytest.mark.parametrize("modifier", ["plain", "both"])
def test_density_matrices(modifier, method):
    node = qml.QNode(between_gates(evolve, modifier), qml.device("inspan.mixed", devices="cpu"))
    assert_right(node, arguments([0.9, -0.2]), modifier)


def test_jit_on_the_halves_of_a_noisy_circuit(in_engine):
    def circuit(gate, time):
        entangle(random_angles(8), range(4))
        qml.AmplitudeDamping(0.2, 1)
        gate(FIXED, time)
        qml.DepolarizingChannel(0.1, 3)
        return qml.expval(qml.Y(3) + qml.Z(0))

    def beside_idle_wires(time):
        entangle(random_angles(10), range(4, 9))
        return circuit(evolve, time), qml.expval(qml.Z(8))

    node = jit(qml.QNode(beside_idle_wires, qml.device("inspan.mixed", devices="cpu")))
    reference = qml.QNode(lambda time: circuit(exactly, time), qml.device("default.mixed"))
    for time in (0.3, 0.8, 1.1):
        assert_same_derivatives(lambda time: node(time)[0], reference, [np.array(time)], "torch")


def test_a_compiled_function_finds_a_constant_matrix_only_once(jax, monkeypatch):
    hamiltonian, steps, start = heisenberg(7), [], Evolution.__init__
    monkeypatch.setattr(Evolution, "__init__", lambda *given: steps.append(start(*given)))
    node = ours(lambda x: (qml.RX(x, 0), qml.evolve(hamiltonian), qml.expval(qml.Z(0)))[2])
    compiled = [jax.jit(node)(0.3).block_until_ready(), jit(node)(np.array(0.3))]
    assert not steps
    assert_close(compiled, [node(0.3)] * 2)
    assert steps


@pytest.mark.parametrize("form", ["sequence", "power", "power of control"])
@pytest.mark.parametrize("width", [3, 13])
def test_phase_estimation_trains_its_time(form, width):
    hamiltonian = qml.sum(*(qml.Z(w) @ qml.Z(w + 1) for w in range(width - 1)), qml.X(0))

    def circuit(time):
        qml.Hadamard("a")
        unitary = qml.evolve(hamiltonian, time)
        if form == "sequence":
            qml.ControlledSequence(unitary, ["a", "b"])
        elif form == "power":
            qml.ctrl(qml.pow(unitary, 2), "a")
        else:
            qml.pow(qml.ctrl(unitary, "a"), 2)
        return qml.expval(qml.X("a"))

    def exact(time):
        """Only wire 0 moves, under X + Z. The other couplings add their number to the energy."""
        angle, phase = 2 * 2**0.5 * time, 2 * (width - 2) * time
        return angle.cos() * phase.cos() - angle.sin() * phase.sin() / 2**0.5

    time = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    actual, expected = (
        [value.item(), torch.autograd.grad(value, time)[0].item()]
        for value in (ours(circuit)(time), exact(time))
    )
    assert_close(actual, expected)
