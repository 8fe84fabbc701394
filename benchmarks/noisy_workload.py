"""A noisy circuit, written as a user of `default.mixed` writes it."""

from typing import Any

import pennylane as qml

from benchmarks.quantum_workloads import Call

STRENGTH = 0.01
_LAYERS = 2


def noisy(device: str, qubits: int) -> Call:
    """The gradient of an Ising energy, with depolarizing noise on each wire of each gate."""
    couplings = [qml.Z(wire) @ qml.Z(wire + 1) for wire in range(qubits - 1)]
    energy = qml.sum(*couplings, *map(qml.X, range(qubits)))

    @qml.qnode(qml.device(device, wires=qubits))
    def circuit(weights: Any) -> Any:
        for layer in range(_LAYERS):
            for wire in range(qubits):
                qml.Rot(*(weights[layer, wire, k] for k in range(3)), wire)
                qml.DepolarizingChannel(STRENGTH, wire)
            for wire in range(qubits):
                qml.CNOT(pair := [wire, (wire + 1 + layer % (qubits - 1)) % qubits])
                for each in pair:
                    qml.DepolarizingChannel(STRENGTH, each)
        return qml.expval(energy)

    shape = _LAYERS, qubits, 3
    return Call(lambda angles: qml.grad(circuit)(qml.numpy.array(angles)), shape, node=circuit)
