import numpy as np
import pennylane as qml


def ours(circuit, devices="cpu", **options):
    return qml.QNode(circuit, qml.device("inspan.qubit", devices=devices, **options))


def random_state(width, seed):
    amplitudes = np.random.default_rng(seed).normal(size=2 << width).view(complex)
    return amplitudes / np.linalg.norm(amplitudes)
