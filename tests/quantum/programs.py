"""Programs that between them use all that a team can do. Each takes a device, and gives arrays."""

from contextlib import contextmanager
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
import pennylane as qml
import pytest
import torch

import inspan.distributed as dist
from inspan.quantum import jit
from tests.quantum.circuits import (
    entangle,
    hermitian,
    random_amplitudes,
    random_angles,
    random_gates,
    random_hamiltonian,
    random_unitary,
)
from tests.quantum.oracle import assert_close, value_and_gradients

WIDTH = 9


@contextmanager
def small_slabs():
    """Shards of 10 qubits get slabs, which no back end pads, and every exchange is pipelined."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("inspan.quantum.compiler.routing.MIN_BITS_FOR_SLABS", 10)
        patch.setattr("inspan.quantum.compiler.lowering._programs", WeakKeyDictionary())
        for module in "routing", "remapping":
            patch.setattr(f"inspan.quantum.compiler.{module}.MIN_PIPELINED_FLIPS", 1)
        yield


def differentiated(circuit, device, *arguments, interface="torch"):
    value, gradients = value_and_gradients(qml.QNode(circuit, device), arguments, interface)
    assert max(np.abs(gradient).max() for gradient in gradients) > 1e-4, "a trivial test"
    return [value, *gradients]


def energy(device):
    def circuit(angles):
        random_gates(angles, WIDTH, gates=40, seed=1)
        return qml.expval(random_hamiltonian(list(range(WIDTH)), 60, np.random.default_rng(0)))

    return differentiated(circuit, device, random_angles(2 * WIDTH + 4), interface="autograd")


def jitted(device):
    def circuit(features, weights):
        qml.AngleEmbedding(2 * features, range(WIDTH))
        qml.StronglyEntanglingLayers(weights, range(WIDTH))
        return qml.expval(qml.X(0) @ qml.Z(4)), qml.probs([7, 1])

    qnode = qml.QNode(circuit, device)
    qnode = qnode if device.name == "default.qubit" else jit(qnode)
    for seed in range(2):  # The second call is a replay.
        arguments = random_angles((3, WIDTH), seed), random_angles((2, WIDTH, 3), seed)
        value, gradients = value_and_gradients(qnode, arguments, "torch")
    return [value, *gradients]


def jacobian(device):
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(WIDTH))
        return [qml.expval(pauli(wire)) for wire in range(0, WIDTH, 2) for pauli in (qml.X, qml.Z)]

    qnode, weights = qml.QNode(circuit, device), torch.tensor(random_angles((3, WIDTH, 3)))
    return [torch.autograd.functional.jacobian(lambda w: torch.stack(qnode(w)), weights).numpy()]


def batch(device):
    labels = list("abcdefg")  # strings hash differently in each process

    def circuit(features, angles):
        qml.AngleEmbedding(features, labels)
        entangle(angles, labels)
        qml.QFT(labels)
        total = qml.sum(*(qml.X(a) @ qml.Y(b) for a, b in ("ag", "cb", "fd")))
        return qml.expval(total), qml.var(total), qml.probs(["c", "a"])

    return differentiated(circuit, device, random_angles((5, 7)), random_angles(14))


def matrices(device):
    rng = np.random.default_rng(0)

    def circuit(amplitudes, unitary, angles):
        qml.StatePrep(amplitudes, [3, 0, 5])
        entangle(angles, range(WIDTH))
        qml.QubitUnitary(unitary, [0, 8, 1, 4])
        qml.ctrl(qml.QubitUnitary(unitary, [7, 2, 3, 5]), [0, 1, 4, 6, 8], [1, 0, 1, 1, 0])
        observable = hermitian(0, 6, 1, 2) + qml.Projector([1, 0, 1, 1, 0, 0, 1], range(7))
        return qml.expval(observable), qml.density_matrix([1, 0]), qml.probs(), qml.state()

    arguments = random_amplitudes(3, rng), random_unitary(4, rng), random_angles(2 * WIDTH)
    return differentiated(circuit, device, *arguments)


def search(device):
    def circuit(amplitudes, angles):
        qml.StatePrep(amplitudes, range(WIDTH))
        for wires in (range(WIDTH), range(1, WIDTH), range(WIDTH - 1), range(3, WIDTH)):
            qml.AngleEmbedding(angles, range(WIDTH), "Y")
            qml.FlipSign(5, range(WIDTH))
            qml.GroverOperator(wires)
        return qml.probs([0, 4, 8])

    amplitudes = random_amplitudes(WIDTH, np.random.default_rng(0))
    return differentiated(circuit, device, amplitudes, random_angles(WIDTH))


def postselection(device):
    def circuit(angles):
        entangle(angles, range(6))
        qml.cond(qml.measure(0, postselect=1), qml.RX)(angles[0], 3)
        qml.IsingXY(angles[1], [1, 5])
        return qml.expval(qml.X(1) + qml.Z(3)), qml.probs([5, 0, 1])

    return differentiated(circuit, device, random_angles(12))


def _feedback(angles):
    entangle(angles, range(WIDTH))
    for wire in range(3):
        outcome = qml.measure(wire, reset=True)
        qml.cond(outcome, qml.IsingXX)(angles[wire], [wire, wire + 1])
    return outcome


def branches(device):
    def circuit(angles):
        return qml.expval(_feedback(angles)), qml.expval(qml.X(0) @ qml.Y(3)), qml.probs([3, 1])

    return qml.QNode(circuit, device, mcm_method="tree-traversal")(random_angles(2 * WIDTH))


def samples(device):
    def few(angles):
        return qml.sample(_feedback(angles)), qml.sample(), qml.sample(qml.X(0) @ qml.Y(2))

    def many(angles):
        entangle(angles, range(WIDTH))
        qml.QFT(range(WIDTH))
        return qml.sample()

    def noisy(angles):
        for channel in (qml.DepolarizingChannel, qml.AmplitudeDamping):
            entangle(angles, range(WIDTH))
            channel(0.3, 0)
        return qml.sample(), qml.classical_shadow(range(4), seed=1)

    angles = random_angles((2 * WIDTH, 3))
    return (
        *qml.QNode(few, device, shots=20)(angles[:, 0]),
        qml.QNode(many, device, shots=500)(angles),
        *qml.QNode(noisy, device, shots=8)(angles[:, 0]),
    )


def tapes(device):
    def circuit(angles):
        entangle(angles, range(6))
        return qml.expval(qml.X(0) @ qml.Y(5))

    qnode = qml.QNode(circuit, device, diff_method="parameter-shift")
    return [qml.grad(qnode)(qml.numpy.array(random_angles(12)))]


def layers(device):
    """It is wide enough for `small_slabs` on four members, and is not among the `PROGRAMS`."""

    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(12))
        return qml.expval(qml.sum(*map(qml.X, range(12)), qml.Z(0) @ qml.Y(7), qml.Z(11)))

    return differentiated(circuit, device, random_angles((3, 12, 3)))


PROGRAMS = [
    energy,
    jacobian,
    batch,
    jitted,
    matrices,
    search,
    postselection,
    branches,
    samples,
    tapes,
]


@cache
def expected_of(program):
    """Samples have no oracle, but must be those that the seed gives on one device."""
    alone = {"name": "inspan.qubit", "devices": "cpu", "seed": 5} if program is samples else {}
    return [*map(np.asarray, program(qml.device(**alone or {"name": "default.qubit"})))]


def assert_as_on_one_device(program, **options):
    if dist.is_initialized():  # one rank's oracle serves all
        expected = dist.init().run(lambda group: [] if group.rank else expected_of(program))[0]
    else:
        expected = expected_of(program)
    found = program(qml.device("inspan.qubit", **{"seed": 5} | options))
    for pair in zip(found, expected, strict=True):
        assert_close(*map(np.squeeze, pair))


def assert_right_until(has_failed, program, **options):
    """The others may be quick enough to leave the member that is to fail no work."""
    for _ in range(10):
        if not has_failed():
            assert_as_on_one_device(program, **options)
