"""Whole gradient calls, written as a PennyLane user writes them.

Each builder takes a device and a number of qubits. Its docstring describes it in the report.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import networkx
import numpy as np
import torch  # first, since it loads the CUDA libraries that lightning.gpu looks for

import pennylane as qml  # isort: skip


class Call(NamedTuple):
    run: Callable[[np.ndarray], Any]
    shape: tuple[int, ...]  # of the angles
    summarise: Callable[[Any], np.ndarray] = np.asarray  # what is compared with the peer
    node: Any = None  # the QNode, for benchmarks that differentiate it in other ways


Device = str | Callable[..., Any]  # a name, or what makes one from `wires=`
Wrap = Callable[[Any], Any]  # what stands in for a QNode, such as its `jit`


def _plain(node: Any) -> Any:
    return node


def _adjoint(device: Device, qubits: int, circuit: Callable[..., Any], **options: Any) -> Any:
    make = partial(qml.device, device) if isinstance(device, str) else device
    return qml.QNode(circuit, make(wires=qubits), diff_method="adjoint", **options)


def energy_gradient(
    device: Device, qubits: int, ansatz: Callable[[Any], Any], energy: Any, shape: tuple[int, ...]
) -> Call:
    def circuit(angles: Any) -> Any:
        ansatz(angles)
        return qml.expval(energy)

    qnode = _adjoint(device, qubits, circuit)
    return Call(lambda angles: qml.grad(qnode)(qml.numpy.array(angles)), shape, node=qnode)


def layers(device: Device, qubits: int) -> Call:
    """The gradient of a transverse-field Ising energy after four strongly entangling layers."""
    couplings = [qml.Z(wire) @ qml.Z(wire + 1) for wire in range(qubits - 1)]
    energy = qml.sum(*couplings, *map(qml.X, range(qubits)))

    def ansatz(weights: Any) -> None:
        qml.StronglyEntanglingLayers(weights, range(qubits))

    return energy_gradient(device, qubits, ansatz, energy, (4, qubits, 3))


def jacobian(device: Device, qubits: int, wrap: Wrap = _plain, wrap_whole: Wrap = _plain) -> Call:
    """The Jacobian of Z on every wire after two strongly entangling layers."""

    def circuit(weights: Any) -> Any:
        qml.StronglyEntanglingLayers(weights, range(qubits))
        return [qml.expval(qml.Z(wire)) for wire in range(qubits)]

    qnode = wrap(_adjoint(device, qubits, circuit))
    derivative = qml.jacobian(wrap_whole(lambda weights: qml.math.stack(qnode(weights))))
    return Call(lambda angles: derivative(qml.numpy.array(angles)), (2, qubits, 3), node=qnode)


def edges_of(qubits: int) -> list[tuple[int, int]]:
    return list(networkx.random_regular_graph(3, qubits, seed=1).edges)


def qaoa(device: Device, qubits: int) -> Call:
    """The gradient of four QAOA rounds for MaxCut on a random 3-regular graph."""
    edges = edges_of(qubits)

    def ansatz(rounds: Any) -> None:
        for wire in range(qubits):
            qml.Hadamard(wire)
        for cost_angle, mixer_angle in rounds:
            for edge in edges:
                qml.IsingZZ(cost_angle, edge)
            for wire in range(qubits):
                qml.RX(mixer_angle, wire)

    cut = qml.sum(*(qml.Z(a) @ qml.Z(b) for a, b in edges))
    return energy_gradient(device, qubits, ansatz, cut, (4, 2))


def vqe(device: Device, qubits: int) -> Call:
    """The gradient of all singles and doubles at half filling, for a molecule-shaped energy."""
    electrons = 2 * (qubits // 4)
    singles, doubles = qml.qchem.excitations(electrons, qubits)
    reference = qml.qchem.hf_state(electrons, qubits)

    def ansatz(angles: Any) -> None:
        qml.AllSinglesDoubles(angles, range(qubits), reference, singles, doubles)

    energy = _random_molecule(qubits, doubles)
    return energy_gradient(device, qubits, ansatz, energy, (len(singles) + len(doubles),))


def _random_molecule(qubits: int, doubles: list[list[int]]) -> Any:
    draw, create, destroy = np.random.default_rng(2).normal, qml.FermiC, qml.FermiA
    fermionic = qml.fermi.FermiSentence({})
    for p, q in combinations_with_replacement(range(qubits), 2):
        fermionic += draw() * create(p) * destroy(p) * create(q) * destroy(q)
    for p, q, r, s in doubles:
        hop = create(r) * create(s) * destroy(q) * destroy(p)
        fermionic += 0.1 * draw() * (hop + hop.adjoint())
    sentence = qml.jordan_wigner(fermionic, ps=True, tol=1e-12)
    sentence.simplify()
    words = [word.operation(wire_order=[0]) for word in sentence]
    return qml.Hamiltonian([weight.real for weight in sentence.values()], words)


def features_of(qubits: int) -> np.ndarray:
    return np.random.default_rng(3).uniform(0, np.pi, (128, qubits))


def batch(device: Device, qubits: int, wrap: Wrap = _plain) -> Call:
    """A training step of a four-layer classifier on 128 broadcast samples, under torch."""
    features = features_of(qubits)

    def circuit(weights: Any) -> Any:
        qml.AngleEmbedding(features, range(qubits))
        qml.StronglyEntanglingLayers(weights, range(qubits))
        return [qml.expval(qml.Z(wire)) for wire in range(4)]

    qnode = wrap(_adjoint(device, qubits, circuit, device_vjp=True))

    def train(angles: np.ndarray) -> Any:
        weights = torch.tensor(angles, requires_grad=True)
        loss = torch.stack(list(qnode(weights))).square().mean()
        return torch.autograd.grad(loss, weights)[0].numpy()

    return Call(train, (4, qubits, 3), node=qnode)


def small(device: Device, qubits: int) -> Call:
    """`layers` on so few qubits that only host time counts."""
    return layers(device, qubits)


# Qubits on the GPU and on the CPU.
WORKLOADS = {
    layers: {"gpu": 26, "cpu": 20},
    jacobian: {"gpu": 24, "cpu": 16},
    qaoa: {"gpu": 26, "cpu": 20},
    vqe: {"gpu": 20, "cpu": 14},
    batch: {"gpu": 14, "cpu": 8},
    small: {"gpu": 8, "cpu": 8},
}
