"""Devices that release 0.1.0 pickled still load, and go on where they stopped."""

import pickle
from pathlib import Path

import numpy as np
import pennylane as qml
import pytest

from tests.quantum.oracle import assert_close
from tests.quantum.release_0_1_0.make import draw

STORED = pickle.loads((Path(__file__).with_name("release_0_1_0") / "devices.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "c_dtype"),
    [("plain", np.complex128), ("options", np.complex64), ("class", np.complex128)],
)
def test_a_pickled_device(name, c_dtype):
    stored, next_samples = STORED[name]
    device = pickle.loads(stored)
    assert (device.c_dtype, draw(device).tolist()) == (c_dtype, next_samples)
    wire = device.wires[0]
    circuit = qml.QNode(lambda x: (qml.RX(x, wire), qml.expval(qml.Z(wire)))[1], device)
    assert_close(qml.grad(circuit)(qml.numpy.array(0.4)), -np.sin(0.4), 1e-6)
