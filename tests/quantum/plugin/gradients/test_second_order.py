"""Second derivatives of everything that has a first, against those of `default.qubit`."""

import numpy as np
import pennylane as qml
import pytest
import torch

from tests.quantum.circuits import (
    KINDS,
    apply_kind,
    entangle,
    hermitian,
    random_amplitudes,
    random_angles,
    random_unitary,
)
from tests.quantum.oracle import assert_close, hessian_product


def measurements():
    energy = qml.X(0) @ qml.Y(2) + hermitian(3, 0, 1, 2)
    return (
        qml.state(),
        qml.probs([2, 0]),
        qml.density_matrix([1, 3]),
        qml.expval(energy),
        qml.var(qml.X(1) + qml.Z(0) @ qml.Z(1)),
    )


def every_gate(angles):
    rng = np.random.default_rng(0)
    entangle(angles, range(6))
    # PennyLane cannot decompose a PCPhase under two forward transforms.
    for number, kind in enumerate(k for k in KINDS if k.angles and k.name != "PCPhase"):
        wires = rng.permutation(6).tolist()
        apply_kind(kind, angles[number % 9 :], wires, rng, number % 3, number % 2)
    qml.GroverOperator(range(6))
    return measurements()


def arrays(amplitudes, weights, batch, matrix, diagonal):
    qml.StatePrep(amplitudes, [2, 1])
    qml.StronglyEntanglingLayers(weights, range(weights.shape[1]))
    qml.RY(batch, 2)
    qml.adjoint(qml.QubitUnitary(matrix, [3, 0]))
    qml.DiagonalQubitUnitary(diagonal, [1, 2])
    return measurements()


def postselected(angles):
    entangle(angles, range(4))
    qml.cond(qml.measure(0, postselect=1), qml.RX)(angles[0], 3)
    qml.IsingXY(angles[1], [1, 2])
    qml.measure(1, postselect=0)
    qml.CRY(angles[2], [3, 2])
    return qml.expval(qml.X(2) + qml.Z(3)), qml.probs([3, 2])


def spectra(angles, weights):
    entangle(angles, range(4))
    energy = qml.dot(weights, [qml.X(0) @ qml.Z(1), qml.Y(3)])
    return qml.purity([0, 2]), qml.vn_entropy(1), qml.mutual_info(0, 3), qml.expval(energy)


def array_arguments(width):
    rng = np.random.default_rng(0)
    angles = random_angles((1, width, 3)), random_angles(3)
    return random_amplitudes(2, rng), *angles, random_unitary(2, rng), np.exp(1j * random_angles(4))


CASES = {
    every_gate: [random_angles(12)],
    arrays: array_arguments(4),
    postselected: [random_angles(8)],
    spectra: [random_angles(8), random_angles(2)],
}


def nodes(circuit, **options):
    devices = qml.device("inspan.qubit", **options), qml.device("default.qubit")
    return [qml.QNode(circuit, device) for device in devices]


def assert_same_products(qnodes, arguments, interface="torch", tolerance=1e-9):
    ours, expected = (hessian_product(qnode, arguments, interface) for qnode in qnodes)
    for actual, wanted in zip(ours, expected, strict=True):
        assert np.abs(wanted).max() > 1e-3, "a trivial test"
        assert_close(actual, wanted, tolerance)


@pytest.mark.parametrize("circuit", CASES)
def test_hessian_products(circuit, backend):
    assert_same_products(nodes(circuit, **backend), CASES[circuit])


@pytest.mark.parametrize("circuit", [arrays, postselected])
def test_hessian_products_under_autograd(circuit):
    assert_same_products(nodes(circuit), CASES[circuit], "autograd")


def test_single_precision(backend):
    qnodes = nodes(arrays, c_dtype=np.complex64, **backend)
    assert_same_products(qnodes, array_arguments(11), tolerance=2e-5)


@pytest.mark.usefixtures("partition_small_jobs")
@pytest.mark.parametrize("shard", [None, True])
def test_on_several_members(shard):
    assert_same_products(nodes(arrays, devices=["cpu"] * 2, shard=shard), array_arguments(6))


@pytest.mark.parametrize(
    ("circuit", "c_dtype", "tolerance"),
    [
        (every_gate, np.complex128, 1e-8),
        (arrays, np.complex128, 1e-9),
        (arrays, np.complex64, 1e-3),
        (postselected, np.complex128, 1e-9),
    ],
)
def test_forward_over_forward(circuit, c_dtype, tolerance, backend):
    """The oracle takes each derivative backward twice, since it has no forward mode for all."""
    torch.manual_seed(0)
    values = tuple(map(torch.tensor, CASES[circuit]))
    first, second = (tuple(map(torch.randn_like, values)) for _ in range(2))
    ours, oracle = nodes(circuit, c_dtype=c_dtype, **backend)
    _, found = torch.func.jvp(lambda *x: torch.func.jvp(ours, x, first)[1], values, second)
    jvp = torch.autograd.functional.jvp
    _, expected = jvp(lambda *x: jvp(oracle, x, first, create_graph=True)[1], values, second)
    for actual, wanted in zip(found, expected, strict=True):
        assert wanted.abs().max() > 1e-3, "a trivial test"
        assert_close(actual.resolve_conj(), wanted.resolve_conj(), tolerance)


def test_a_variance_whose_coefficients_became_angles(monkeypatch):
    def circuit(angles, weights):
        entangle(angles, range(3))
        return qml.var(qml.dot(weights, words))

    monkeypatch.setattr("inspan.quantum.plugin.measure.traced_observables._SMALL_BYTES", 0)
    words = [qml.X(0) @ qml.Y(1), qml.Z(1), qml.X(1) @ qml.X(2)]
    matrices = torch.tensor(np.array([qml.matrix(word, range(3)) for word in words]))
    state = qml.QNode(
        lambda x: (entangle(x, range(3)), qml.state())[1], qml.device("default.qubit")
    )

    def oracle(angles, weights):
        ket = state(angles)
        image = torch.tensordot(weights + 0j, matrices, 1) @ ket
        return (image.vdot(image) - ket.vdot(image) ** 2).real

    assert_same_products([nodes(circuit)[0], oracle], [random_angles(6), random_angles(3)])
