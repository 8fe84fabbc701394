"""Whole programs built from PennyLane's templates and measurements, as a user writes them.

Each builder takes a device name and a number of qubits. Its docstring describes it in the report.
"""

from functools import cache
from typing import Any

import numpy as np

from benchmarks.quantum_workloads import Call, energy_gradient

import pennylane as qml  # isort: skip


def qft(device: str, qubits: int) -> Call:
    """A QFT of an entangled state, and 100,000 samples of all wires."""

    @qml.qnode(qml.device(device, wires=qubits), shots=100_000)
    def circuit(angles: np.ndarray) -> Any:
        qml.AngleEmbedding(angles, range(qubits), "Y")
        for wire in range(qubits - 1):
            qml.CNOT([wire, wire + 1])
        qml.QFT(range(qubits))
        return qml.sample()

    return Call(circuit, (qubits,), summarise=lambda bits: bits.mean(axis=0))


def trotter(device: str, qubits: int) -> Call:
    """Ten Trotter steps of a Heisenberg chain from the Néel state, and Z on the middle wire."""
    bonds = [p(w) @ p(w + 1) for w in range(qubits - 1) for p in (qml.X, qml.Y, qml.Z)]
    chain = qml.sum(*bonds)

    @qml.qnode(qml.device(device, wires=qubits))
    def circuit(time: np.ndarray) -> Any:
        qml.BasisState(np.arange(qubits) % 2, range(qubits))
        qml.TrotterProduct(chain, float(time), n=10)
        return qml.expval(qml.Z(qubits // 2))

    return Call(circuit, ())


def uccsd(device: str, qubits: int) -> Call:
    """The gradient of the energy of H2O in STO-3G, for all 140 excitations of UCCSD."""
    singles, doubles = qml.qchem.excitations(10, qubits)
    s_wires, d_wires = qml.qchem.excitations_to_wires(singles, doubles)
    reference = qml.qchem.hf_state(10, qubits)

    def ansatz(angles: Any) -> None:
        qml.UCCSD(angles, range(qubits), s_wires, d_wires, reference)

    return energy_gradient(device, qubits, ansatz, _water(), (len(singles) + len(doubles),))


@cache
def _water() -> Any:
    places = np.array([[0, 0, 0.1173], [0, 0.7572, -0.4692], [0, -0.7572, -0.4692]])
    return qml.qchem.molecular_hamiltonian(
        qml.qchem.Molecule(["O", "H", "H"], places, unit="angstrom")
    )[0]


def grover(device: str, qubits: int) -> Call:
    """Twenty rounds of Grover's search, each a multi-controlled Z and a `GroverOperator`."""

    @qml.qnode(qml.device(device, wires=qubits))
    def circuit(angles: np.ndarray) -> Any:
        marked = (angles > 0).astype(int)
        for wire in range(qubits):
            qml.Hadamard(wire)
        for _ in range(20):
            qml.FlipSign(marked.tolist(), range(qubits))
            qml.GroverOperator(range(qubits))
        return qml.probs(range(4))

    return Call(circuit, (qubits,))


def feedback(device: str, qubits: int) -> Call:
    """1,000 shots of six layers that each end in a measurement, a reset and a condition."""

    @qml.qnode(qml.device(device, wires=qubits), shots=1000, mcm_method="tree-traversal")
    def circuit(angles: np.ndarray) -> Any:
        for wire, layer in enumerate(angles):
            qml.BasicEntanglerLayers(layer[None], range(qubits), qml.RY)
            qml.cond(qml.measure(wire, reset=True), qml.RX)(layer[0], wire + 1)
        return qml.expval(qml.Z(qubits - 1))

    return Call(circuit, (6, qubits))


def long_circuit(device: str, gates: int) -> Call:
    """A gradient on 8 qubits. Each call has a new structure, so nothing is reused."""

    @qml.qnode(qml.device(device, wires=8), diff_method="adjoint")
    def circuit(angles: Any, seed: int) -> Any:
        rng = np.random.default_rng(seed)
        kinds, wires = rng.integers(4, size=gates), rng.random((gates, 8)).argsort()
        traced = list(angles)
        for position, (kind, (a, b, *_)) in enumerate(zip(kinds, wires.tolist(), strict=True)):
            angle = traced[position % len(traced)]
            if kind == 0:
                qml.CNOT([a, b])
            else:
                (qml.RX, qml.RY, qml.IsingZZ)[kind - 1](angle, [a, b] if kind == 3 else a)
        return qml.expval(qml.Z(0))

    def gradient(angles: np.ndarray) -> Any:
        return qml.grad(circuit)(qml.numpy.array(angles), seed=int(abs(angles[0]) * 2**32))

    return Call(gradient, (16,))


# Qubits on the GPU and on the CPU.
PROGRAMS = {
    qft: {"gpu": 26, "cpu": 20},
    trotter: {"gpu": 26, "cpu": 20},
    uccsd: {"gpu": 14, "cpu": 14},
    grover: {"gpu": 26, "cpu": 20},
    feedback: {"gpu": 22, "cpu": 16},
}
