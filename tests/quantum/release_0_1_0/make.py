"""Wrote the pickle beside it, with the source of release 0.1.0 first on `$PYTHONPATH`."""

import pickle
from pathlib import Path

import numpy as np
import pennylane as qml

from inspan.quantum import QubitDevice


def draw(device):
    gates = [qml.Hadamard(wire) for wire in device.wires]
    return device.execute(qml.tape.QuantumScript(gates, [qml.sample()], shots=20))


if __name__ == "__main__":
    options = {"devices": "cpu,cpu", "c_dtype": np.complex64, "shard": True, "batch_obs": 2}
    devices = {
        "plain": qml.device("inspan.qubit", wires=3, devices="cpu", seed=1),
        "options": qml.device("inspan.qubit", wires=["a", "b", 0], seed=2, **options),
        "class": QubitDevice(3, devices="cpu", backend="reference", seed=3),
    }
    for device in devices.values():
        draw(device)  # A device that has been used is stored with its generator's state.
    content = {
        name: (pickle.dumps(device), draw(device).tolist()) for name, device in devices.items()
    }
    Path(__file__).with_name("devices.pickle").write_bytes(pickle.dumps(content))
