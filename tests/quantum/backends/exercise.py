"""Runs every CUDA kernel and kind of stage, briefly enough for compute-sanitizer."""

import numpy as np
import pennylane as qml
import torch

from inspan.quantum.backends import cuda
from inspan.quantum.backends.cuda import arithmetic, layouts
from inspan.quantum.ir.measurements import Density, Probabilities
from tests.quantum.circuits import random_hamiltonian
from tests.quantum.statevector.mixed.jobs import Builder, cotangents_of, simulator


def exercise(width, c_dtype):
    operations = [
        qml.RX(np.array([0.1, 0.2]), 0),
        qml.StronglyEntanglingLayers(np.ones((2, width, 3)), range(width)),
        *(qml.IsingZZ(0.3, [0, wire]) for wire in range(1, width)),
        *(qml.RX(2.0, wire) for wire in range(4)),
        qml.DoubleExcitation(0.4, [4, 0, 2, 1]),
        qml.ctrl(qml.RY(0.5, 0), range(1, width)),
    ]
    energy = random_hamiltonian(list(range(width)), 14, np.random.default_rng(0))
    measurements = [qml.expval(energy), qml.expval(qml.Z(0))]
    tape = qml.tape.QuantumScript(operations, measurements, trainable_params=range(2, width + 3))
    device = qml.device("inspan.qubit", devices="cuda:0", c_dtype=c_dtype)
    device.execute(tape)
    device.compute_derivatives(tape)
    device.compute_vjp(tape.copy(trainable_params=[0, 1]), np.ones((2, 2)))
    results = [qml.expval(qml.X(0)), qml.expval(qml.Y(1)), qml.probs([2]), qml.state()]
    prepared = qml.StatePrep(np.ones(2) / 2**0.5, [width])
    for measured in (results, results[2:]):
        tape = qml.tape.QuantumScript([prepared, *operations], measured, trainable_params=[1, 2])
        for _ in range(3):  # The later calls are replays.
            device.compute_vjp(tape, tuple(map(np.ones_like, device.execute(tape))))


def exercise_channels(width, c_dtype):
    builder = Builder(width, batch_size=2)
    for _ in range(2):
        builder.rotations()
        builder.ring("AmplitudeDamping", 0.1)
    builder.random(10)
    job = builder.job(builder.words(4), Probabilities((2, 0)), Density((1,)))
    engine = simulator("cuda:0", dtype=getattr(torch, np.dtype(c_dtype).name))
    engine.evaluate([job])
    engine.vjps([job], [cotangents_of(job)])


if __name__ == "__main__":
    # So that a block goes through several tiles.
    cuda.resident_blocks = arithmetic.resident_blocks = lambda *shape: 2
    layouts.FILLING_AMPLITUDES = 1 << 13  # so that the wider circuit takes the larger tiles
    for width in (5, 13):
        for c_dtype in (np.complex64, np.complex128):
            exercise(width, c_dtype)
            exercise_channels(max(width // 2 + 1, 4), c_dtype)
    print("exercised")
