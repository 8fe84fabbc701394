"""Plain QNodes, whose later calls are replays."""

import numpy as np
import pennylane as qml
import pytest
import torch

from inspan.quantum.scheduling.replays import Replay
from inspan.quantum.scheduling.requests import PauliHvp
from tests.quantum.circuits import entangle, random_amplitudes, random_angles
from tests.quantum.oracle import assert_close, assert_same_derivatives, hessian_product

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", "cpu,cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
)

MEASUREMENTS = {
    "energy": lambda: qml.expval(qml.X(0) @ qml.Y(1) - 2 * qml.Z(2)),
    "expectations": lambda: [qml.expval(qml.Z(wire) + qml.X(0)) for wire in range(3)],
    "mixed": lambda: [qml.var(qml.X(0) + qml.Z(1)), qml.state(), qml.probs([2, 0])],
}


def both(circuit, device, **options):
    ours = qml.QNode(circuit, qml.device("inspan.qubit", wires=3, devices=device), **options)
    return ours, qml.QNode(circuit, qml.device("default.qubit", wires=3))


@pytest.mark.parametrize(
    ("name", "device_vjp"),
    [*((name, True) for name in MEASUREMENTS), ("energy", False), ("expectations", False)],
)
def test_later_steps_are_right_without_the_engine(name, device_vjp, device, forward_passes):
    def circuit(angles):
        qml.RX(np.array([0.1, 0.7]), 1)
        entangle(angles, range(3))
        qml.CRY(angles[0], [2, 0])
        return MEASUREMENTS[name]()

    nodes = both(circuit, device, diff_method="adjoint", device_vjp=device_vjp)
    for seed in range(3):
        forward_passes.clear()
        assert_same_derivatives(*nodes, [random_angles(6, seed)], "torch")
    assert not forward_passes


def test_later_hessian_products_are_replays(device, monkeypatch):
    def circuit(angles):
        entangle(angles, range(3))
        qml.Rot(*angles[:3], 1)
        return MEASUREMENTS["energy"]()

    nodes, asked = both(circuit, device), []
    run = PauliHvp.run
    monkeypatch.setattr(PauliHvp, "run", lambda *given: asked.append(1) or run(*given))
    for seed in range(3):
        assert_close(*(hessian_product(n, [random_angles(6, seed)], "torch")[0] for n in nodes))
    assert len(asked) == 1


def test_numbers_that_change_in_place_are_read_again(device):
    weights, amplitudes = np.array([1.0, 2.0]), random_amplitudes(1, np.random.default_rng(0))
    energy = qml.Hamiltonian(weights, [qml.X(0), qml.Z(1)])

    def circuit(angle):
        qml.StatePrep(amplitudes, 0)
        qml.CRX(angle, [0, 1])
        return qml.expval(energy), qml.expval(qml.dot(weights, [qml.Y(0), qml.Y(1)]))

    ours, _ = both(circuit, device)
    for change in (lambda: None, lambda: np.negative(weights, weights), lambda: amplitudes.sort()):
        for _ in range(2):
            change()
            energy = qml.Hamiltonian(weights, [qml.X(0), qml.Z(1)])
            for angle in (0.3, 0.4, 0.5):
                assert_close(ours(angle), both(circuit, device)[1](angle))


def test_a_batch_whose_angles_stop_being_equal(device):
    def circuit(angles):
        qml.RX(angles, 0)
        qml.CRY(angles, [0, 1])
        return qml.probs([0, 1])

    ours, oracle = both(circuit, device)
    for angles in [[0.3, 0.3]] * 3 + [[0.3, 0.9]] * 3 + [[0.5, 0.5]]:
        assert_close(ours(np.array(angles)), oracle(np.array(angles)))


def test_gradients_of_earlier_calls(device):
    ours, _ = both(lambda x: (qml.RX(x, 0), qml.expval(qml.Z(0)))[1], device, device_vjp=True)
    angles = [torch.tensor(x / 10, dtype=torch.float64, requires_grad=True) for x in range(1, 5)]
    results = [ours(angle) for angle in angles]
    for index in (2, 3, 0, 1, 3):
        (gradient,) = torch.autograd.grad(results[index], angles[index], retain_graph=True)
        assert_close(gradient, -angles[index].detach().sin())
        assert_close(results[index].detach(), angles[index].detach().cos())


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
def test_a_replay_that_fails_leaves_the_work_to_the_team(error, device, monkeypatch):
    def fail(*arguments):
        raise error("it broke")

    ours, _ = both(lambda x: (qml.RX(x, 0), qml.expval(qml.Z(0)))[1], device)
    monkeypatch.setattr(Replay, "results", fail)
    ours(0.1)
    if error is RuntimeError and "," not in device:
        with pytest.raises(RuntimeError, match="it broke"):
            ours(0.2)
    else:
        assert_close(ours(0.2), np.cos(0.2))
