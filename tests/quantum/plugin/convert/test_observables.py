from functools import partial

import numpy as np
import pennylane as qml
import pytest
import scipy.sparse
import torch

from tests.quantum.circuits import (
    entangle,
    hermitian,
    random_amplitudes,
    random_angles,
    random_hamiltonian,
)
from tests.quantum.oracle import assert_close, assert_matches_oracle, assert_same_derivatives


def projector(*wires):
    return qml.Projector(np.arange(len(wires)) % 3 % 2, wires)


def vector_projector(*wires):
    return qml.Projector(random_amplitudes(len(wires), np.random.default_rng(0)), wires)


def sparse(*wires):
    matrix = scipy.sparse.random(2 ** len(wires), 2 ** len(wires), 0.2, dtype=complex, rng=0)
    return qml.SparseHamiltonian((matrix + matrix.conj().T).tocsr(), wires)


def as_matrix(observable):
    matrix = observable.matrix() if observable.has_matrix else observable.sparse_matrix().toarray()
    return (matrix + matrix.conj().T) / 2, observable.wires


OBSERVABLES = {
    "word": lambda: qml.Y(4) @ qml.X(0) @ qml.Y(2) @ qml.Z(1) @ qml.Y(3),
    "overlapping product": lambda: qml.X(0) @ qml.Z(1) @ qml.Y(0) @ qml.X(0),
    "with identity": lambda: qml.X(1) + 2.5 * qml.Identity(3),
    "nested": lambda: 0.3 * (qml.X(0) - qml.Y(1)) @ (qml.Z(2) + 2 * qml.Z(4)),
    "Hadamard": lambda: qml.Hadamard(2),
    "Hermitian": lambda: hermitian(3, 1),
    "wide Hermitian": lambda: hermitian(4, 0, 2, 1),
    "Hermitian in a product": lambda: hermitian(3) @ qml.Y(0) @ hermitian(4, 1),
    "Hermitians in a sum": lambda: qml.Hamiltonian(
        [0.5, -1.0, 2.0], [hermitian(0, 1, 2, 3) @ qml.X(4), qml.Z(2), hermitian(2)]
    ),
    "tiny entries": lambda: qml.Hermitian(np.array([[1, 4e-9], [4e-9, -1]]), 2),
    "Projector": lambda: qml.Projector(np.array([1, 0]), [3, 0]),
    "wide Projector": lambda: projector(1, 4, 0, 2),
    "Projector beside a word": lambda: projector(1, 4, 0, 2) @ qml.Y(3),
    "Projector under a word": lambda: qml.X(0) @ projector(1, 4, 0, 2) @ qml.X(0),
    "Projector on a vector": lambda: vector_projector(3, 1, 0, 4) - 0.5 * qml.Z(2),
    "wide factors": lambda: vector_projector(3, 1, 0, 4) @ qml.Y(2) + qml.X(0) @ qml.Z(1),
    "Exp": lambda: qml.exp(qml.X(0) @ qml.Z(1) @ qml.Y(3) @ qml.Z(4) + qml.Y(0), 0.4),
    "sparse": lambda: sparse(3, 0, 4, 1),
    "narrow sparse": lambda: sparse(2, 0),
    "sparse in a sum and a product": lambda: 2 * sparse(3, 0, 4, 1) @ qml.X(2) + qml.Z(0),
    "factors that do not commute": lambda: sparse(3, 0, 4, 1) @ vector_projector(2, 1, 0, 4),
    "power": lambda: (qml.X(0) + qml.Z(0) @ qml.Y(1)) ** 2,
}


def prepare(angles):
    entangle(angles, range(5))
    entangle(0.7 * angles, [2, 0, 4, 1, 3])


@pytest.mark.parametrize("measure", [qml.expval, qml.var])
@pytest.mark.parametrize("name", OBSERVABLES)
def test_expectation_and_variance(name, measure, backend):
    observable = OBSERVABLES[name]()
    matrix = qml.Hermitian(*as_matrix(observable))

    def circuit(angles, observable=observable):
        prepare(angles)
        return measure(observable), qml.expval(qml.Z(0))

    options = {"oracle": partial(circuit, observable=matrix), "interface": "autograd"}
    assert_matches_oracle(circuit, random_angles(10), **options, **backend)


def test_all_observables_in_one_sweep_over_a_batch(backend):
    observables = [make() for make in OBSERVABLES.values()]
    matrices = [qml.Hermitian(*as_matrix(observable)) for observable in observables]

    def circuit(angles, features, observables=observables):
        qml.RX(features, 0)
        prepare(angles)
        return [measure(each) for each in observables for measure in (qml.expval, qml.var)]

    oracle = partial(circuit, observables=matrices)
    assert_matches_oracle(circuit, random_angles(10), random_angles(3), oracle=oracle, **backend)


def test_a_sparse_matrix_follows_the_order_of_its_wires():
    @qml.qnode(qml.device("inspan.qubit", devices="cpu"))
    def circuit(x):
        qml.RY(x[0], 0)
        qml.RY(x[1], 1)
        return qml.expval(
            qml.SparseHamiltonian(scipy.sparse.csr_matrix(np.diag([1, 1, -1, -1])), [1, 0])
        )

    assert_close(qml.grad(circuit)(qml.numpy.array([0.3, 0.7])), [0, -0.644218], 1e-6)


def test_observables_too_wide_for_a_dense_matrix(backend):
    wires = list(range(14))[::-1]
    energy = qml.sum(*(qml.X(w) @ qml.Z(w + 1) for w in range(13)))
    amplitudes = np.random.default_rng(0).normal(size=2**14) / 2**7
    amplitudes /= np.linalg.norm(amplitudes)

    def circuit(angles):
        entangle(angles, range(14))
        return (
            qml.expval(qml.SparseHamiltonian(energy.sparse_matrix(wires), wires)),
            qml.expval(projector(*wires)),
            qml.expval(qml.Projector(amplitudes, range(14))),
        )

    def oracle(angles):
        entangle(angles, range(14))
        return qml.expval(energy), qml.probs(wires), qml.state()

    def by_hand(angles):
        mean, probabilities, state = qml.QNode(oracle, qml.device("default.qubit"))(angles)
        index = int("".join(map(str, projector(*wires).data[0])), 2)
        return mean, probabilities[index], (state * torch.from_numpy(amplitudes)).sum().abs() ** 2

    ours = qml.QNode(circuit, qml.device("inspan.qubit", **backend))
    assert_same_derivatives(ours, by_hand, [random_angles(28)], "torch")


@pytest.mark.parametrize("width", [4, 14])
def test_a_hamiltonian_of_many_passes(width, backend):
    rng = np.random.default_rng(0)
    diagonal = [qml.Z(a) @ qml.Z(b) for a in range(width) for b in range(a)]
    words = [*random_hamiltonian(list(range(width)), 60, rng).ops, *diagonal]
    energy = qml.Hamiltonian(rng.normal(size=len(words)), words)

    def circuit(angles):
        entangle(angles, range(width))
        return qml.expval(energy)

    assert_matches_oracle(circuit, random_angles(2 * width), wires=width, **backend)


def test_trainable_coefficients(interface):
    def circuit(angles, c):
        entangle(angles, range(3))
        energy = qml.Hamiltonian(c, [qml.X(0) @ qml.Z(1), hermitian(2), qml.Y(1) + 2 * qml.Z(2)])
        return (
            qml.expval(qml.Z(0)),
            qml.expval(energy),
            qml.expval(qml.s_prod(c[0], qml.X(1)) @ qml.s_prod(c[1], qml.Z(0))),
        )

    arguments = random_angles(6), random_angles(3, 1)
    assert_matches_oracle(circuit, *arguments, interface=interface, devices="cpu")


def test_the_variance_of_trainable_coefficients(interface):
    def circuit(angles, c):
        entangle(angles, range(2))
        return qml.var(qml.dot(c, [qml.X(0) @ qml.Z(1), qml.Y(0), qml.Z(1)]))

    def oracle(angles, c):
        """Y0 anticommutes with X0 Z1, so that cross term is gone from the square."""
        entangle(angles, range(2))
        return [
            qml.expval(o)
            for o in (qml.X(0) @ qml.Z(1), qml.Y(0), qml.Z(1), qml.X(0), qml.Y(0) @ qml.Z(1))
        ]

    def by_hand(angles, c):
        xz, y, z, x, yz = qml.QNode(oracle, qml.device("default.qubit"))(angles, c)
        square = (c**2).sum() + 2 * c[2] * (c[0] * x + c[1] * yz)
        return square - (c[0] * xz + c[1] * y + c[2] * z) ** 2

    ours, arguments = (
        qml.QNode(circuit, qml.device("inspan.qubit")),
        [random_angles(4), random_angles(3)],
    )
    assert_same_derivatives(ours, by_hand, arguments, interface)


def test_trainable_entries_and_complex_coefficients(interface):
    def circuit(angles, matrix, c):
        entangle(angles, range(3))
        symmetric = qml.Hermitian(matrix + qml.math.conj(matrix.T), [2, 0])
        return (
            qml.expval(qml.s_prod(c, symmetric @ qml.Y(1))),
            qml.expval(qml.s_prod(c * 1j, qml.X(0) @ qml.Y(0))),
            qml.expval(qml.exp(qml.X(0) + qml.Z(0) @ qml.Z(1), c)),
        )

    def by_hand(angles, matrix, c):
        rho = qml.QNode(
            lambda: (entangle(angles, range(3)), qml.density_matrix([2, 0, 1]))[1],
            qml.device("default.qubit"),
        )()

        def mean(observable):
            weights = qml.math.convert_like(qml.matrix(observable, [2, 0, 1]) + 0j, rho)
            return qml.math.real((rho * weights.T).sum())

        product = qml.math.kron(
            matrix + qml.math.conj(matrix.T), qml.math.convert_like(qml.Y.compute_matrix(), matrix)
        )
        root = 2**0.5  # the generator's square is 2
        return (
            c * qml.math.real((rho * product.T).sum()),
            -c * mean(qml.Z(0)),
            qml.math.cosh(root * c)
            + qml.math.sinh(root * c) / root * mean(qml.X(0) + qml.Z(0) @ qml.Z(1)),
        )

    arguments = (
        random_angles(6),
        random_angles((4, 4)) + 1j * random_angles((4, 4), 1),
        np.array(0.7),
    )
    ours = qml.QNode(circuit, qml.device("inspan.qubit"))
    assert_same_derivatives(ours, by_hand, arguments, interface)


def test_tracing_does_not_change_the_variance_of_what_is_not_hermitian():
    @qml.qnode(qml.device("inspan.qubit"))
    def circuit(weights):
        entangle(random_angles(2), [0])
        return qml.var(qml.dot(weights, [qml.X(0) @ qml.Z(0), qml.Z(0)]))

    weights = torch.tensor([0.5, 0.7], dtype=torch.float64, requires_grad=True)
    assert_close(circuit(weights).item(), circuit(weights.detach()).item())
