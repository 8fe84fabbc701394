"""Each call reads the user's numbers as they are then, and a backward pass as they were."""

import numpy as np
import pennylane as qml
import pytest
import scipy.sparse
import torch

from tests.quantum.circuits import entangle, random_amplitudes, random_angles, random_hermitian
from tests.quantum.oracle import assert_close

ANGLES = random_angles(8)
XY, ZZ = qml.X(0) @ qml.Y(1), qml.Z(0) @ qml.Z(1)
FORMS = {
    "multiple": lambda a, b: qml.s_prod(a, qml.s_prod(b, XY)),
    "sum": lambda a, b: qml.sum(qml.s_prod(a, XY), qml.s_prod(b, qml.Z(1))),
    "hamiltonian": lambda a, b: qml.Hamiltonian([a, b], [XY, qml.Z(1)]),
    "repeated words": lambda a, b: qml.Hamiltonian(
        [a, b], [qml.Z(0) @ qml.X(0) @ qml.Y(1) @ qml.X(1), qml.Y(0) @ qml.Z(1)]
    ),
    "product": lambda a, b: qml.prod(qml.s_prod(a, qml.X(0)) + qml.Z(0), qml.s_prod(b, qml.Y(1))),
    "power": lambda a, b: qml.pow(qml.s_prod(a, XY) + qml.s_prod(b, ZZ), 3),
    "adjoint": lambda a, b: qml.adjoint(qml.s_prod(a, XY) + qml.s_prod(b, qml.Z(1))),
}
USES = {
    "expval": qml.expval,
    "var": qml.var,
    "evolve": lambda op: (qml.evolve(op, 0.4), qml.probs(wires=[0, 1]))[1],
    "controlled": lambda op: (qml.ctrl(qml.exp(op, 0.4j), 2), qml.probs(wires=[0, 1]))[1],
}


def run(device, use, op, shots=None):
    def circuit():
        entangle(ANGLES, range(4))
        return use(op)

    return qml.set_shots(qml.QNode(circuit, device), shots)()


def ours(**options):
    return qml.device("inspan.qubit", devices="cpu", **options)


def changed(form, how):
    a, b = np.array(0.3), np.array(0.5)
    op = FORMS[form](a, b) if how == "in place" else FORMS[form](0.3, 0.5)
    run(ours(), qml.expval, op)
    if how == "in place":
        a[...], b[...] = 0.9, -0.7
    else:
        op.data = (0.9, -0.7)
    return op


@pytest.mark.parametrize("how", ["in place", "data"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("form", FORMS)
def test_coefficients_changed_between_calls(form, use, how):
    fresh = FORMS[form](0.9, -0.7)
    fresh = qml.Hermitian(qml.matrix(fresh), fresh.wires)
    expected = run(qml.device("default.qubit"), USES[use], fresh)
    assert_close(run(ours(), USES[use], changed(form, how)), expected)


@pytest.mark.parametrize("how", ["in place", "data"])
@pytest.mark.parametrize("form", FORMS)
def test_samples_show_the_changed_eigenvalues(form, how):
    spectrum = np.linalg.eigvalsh(qml.matrix(FORMS[form](0.9, -0.7)))
    samples = run(ours(seed=1), qml.sample, changed(form, how), shots=50)
    assert np.abs(samples[:, None] - spectrum).min(axis=1).max() < 1e-12


def test_an_optimiser_may_change_the_coefficients_of_a_hamiltonian_built_once():
    weights = torch.tensor([0.3, 0.5], dtype=torch.float64, requires_grad=True)
    hamiltonian = qml.Hamiltonian(weights, [XY, qml.Z(1)])
    slopes = [run(qml.device("default.qubit"), qml.expval, word) for word in (XY, qml.Z(1))]
    optimiser = torch.optim.SGD([weights], lr=1)
    for step in range(3):
        optimiser.zero_grad()
        value = run(ours(), qml.expval, hamiltonian)
        value.backward()
        assert_close(value.item(), np.dot([0.3, 0.5] - step * np.array(slopes), slopes))
        assert_close(weights.grad, slopes)
        optimiser.step()


def make_array(kind):
    rng = np.random.default_rng(0)
    if kind == "vector":
        vector = random_amplitudes(4, rng)
        return qml.Projector(vector, range(4)), vector
    matrix = random_hermitian(4, rng)
    if kind == "dense":
        return qml.Hermitian(matrix, range(4)), matrix
    observable = qml.SparseHamiltonian(scipy.sparse.csr_matrix(matrix), range(4))
    return observable, observable.data[0].data


@pytest.mark.parametrize("device_vjp", [False, True])
@pytest.mark.parametrize("measure", [qml.expval, qml.var])
@pytest.mark.parametrize("kind", ["dense", "sparse", "vector"])
def test_a_backward_pass_uses_the_matrix_of_its_forward_pass(kind, measure, device_vjp):
    def circuit(angles, observable):
        entangle(angles, range(4))
        return measure(observable), qml.probs(wires=[0])

    observable, entries = make_array(kind)
    plain = qml.Hermitian(np.array(qml.matrix(observable)), range(4))
    angles = torch.tensor(ANGLES, requires_grad=True)
    value, _ = qml.QNode(circuit, ours(), device_vjp=device_vjp)(angles, observable)
    entries *= 2
    expected, _ = qml.QNode(circuit, qml.device("default.qubit"))(angles, plain)
    assert_close(*(torch.autograd.grad(each, angles)[0] for each in (value, expected)))


@pytest.mark.parametrize("kind", ["dense", "sparse", "vector"])
def test_a_preprocessed_tape_follows_its_matrix(kind):
    (observable, entries), device = make_array(kind), ours()
    tape = qml.tape.QuantumScript([qml.RY(0.4, 0)], [qml.expval(observable)])
    (tape,), _ = device.preprocess_transforms()([tape])
    tape.trainable_params = [0]
    before = device.execute(tape), device.compute_derivatives(tape)
    entries *= 2
    after = device.execute(tape), device.compute_derivatives(tape)
    assert_close(after, np.multiply(before, 4 if kind == "vector" else 2))


def test_a_template_follows_its_options():
    occupied = torch.tensor([1, 1, 0, 0])

    def circuit():
        qml.UCCSD(np.array([0.3]), range(4), s_wires=[[1, 2, 3]], init_state=occupied)
        return qml.probs(wires=range(4))

    for _ in range(2):
        expected = qml.QNode(circuit, qml.device("default.qubit"))()
        assert_close(qml.QNode(circuit, ours())(), expected)
        occupied[0] = 0


def test_data_may_be_set_to_another_row_of_the_same_tensor():
    schedule = torch.tensor([[0.3, 0.5], [0.9, -0.7]], dtype=torch.float64)
    hamiltonian = qml.Hamiltonian(schedule[0], [XY, qml.Z(1)])
    hamiltonian.data = tuple(schedule[1])
    expected = run(qml.device("default.qubit"), qml.expval, FORMS["sum"](0.9, -0.7))
    assert_close(run(ours(), qml.expval, hamiltonian), expected)
