"""Times noisy shots and classical shadows on one device: python -m benchmarks.sampling"""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qml
import torch
from rich.console import Console

from benchmarks import report
from inspan import Pool

STRENGTH, NOISY_SHOTS = 0.001, 1000
NOISY_QUBITS = {"cpu": 18, "cuda": 24}
CHANNELS = "Identity", "DepolarizingChannel", "AmplitudeDamping"
SHADOW_QUBITS, SHADOW_SHOTS = 16, 10_000
# default.qubit holds several copies of the state for each shot. It is quickest in parts this small.
PEER_PART = 20
_LAYERS, _REPEATS = 2, 3


def layers(qubits: int, channel: str = "Identity") -> None:
    """The `noisy` circuit, with `channel` on each wire of each gate."""

    def noise(*wires: int) -> None:
        for wire in wires if channel != "Identity" else ():
            getattr(qml, channel)(STRENGTH, wire)

    weights = np.random.default_rng(0).uniform(0, 2 * np.pi, (_LAYERS, qubits, 3))
    for layer in range(_LAYERS):
        for wire in range(qubits):
            qml.Rot(*weights[layer, wire], wire)
            noise(wire)
        for wire in range(qubits):
            qml.CNOT(pair := [wire, (wire + 1 + layer) % qubits])
            noise(*pair)


def noisy_energy(device: qml.devices.Device, qubits: int, channel: str) -> qml.QNode:
    couplings = [qml.Z(wire) @ qml.Z(wire + 1) for wire in range(qubits - 1)]
    energy = qml.sum(*couplings, *map(qml.X, range(qubits)))

    def circuit() -> Any:
        layers(qubits, channel)
        return qml.expval(energy)

    return qml.QNode(circuit, device, shots=NOISY_SHOTS)


def shadow(device: qml.devices.Device, shots: int | list[int]) -> qml.QNode:
    def circuit() -> Any:
        layers(SHADOW_QUBITS)
        return qml.classical_shadow(range(SHADOW_QUBITS), seed=1)

    return qml.QNode(circuit, device, shots=shots)


def warm_seconds(call: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=1 + _REPEATS)[1:])


def measure(device: torch.device) -> dict[str, Any]:
    ours, qubits = qml.device("inspan.qubit", devices=[device], seed=0), NOISY_QUBITS[device.type]
    results = {
        "qubits": qubits,
        "noisy_seconds": {c: warm_seconds(noisy_energy(ours, qubits, c)) for c in CHANNELS},
        "shadow_seconds": warm_seconds(shadow(ours, SHADOW_SHOTS)),
    }
    if device.type == "cpu":
        peer = shadow(qml.device("default.qubit"), [PEER_PART] * (SHADOW_SHOTS // PEER_PART))
        results["peer_shadow_seconds"] = timeit.timeit(peer, number=1)
    return results


def main() -> None:
    console, device = Console(stderr=True), Pool().devices[0]
    with console.status(f"Timing on {device}"):
        results = measure(device)
    path = report.save(f"sampling-{device.type}", device, results)
    console.print(f"Wrote {path} and {report.PAGE}.")


if __name__ == "__main__":
    main()
