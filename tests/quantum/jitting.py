"""Comparing a jitted QNode with `default.qubit`, and counting its traces."""

import functools
import sys
from contextlib import contextmanager

import pennylane as qml

from inspan.quantum import jit
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_same_derivatives


class Jitted:
    """A quantum function under `jit`, beside its oracle."""

    def __init__(self, circuit, transform=lambda node: node, device=None, node=None, **static):
        self.traces = 0

        @functools.wraps(circuit)
        def counted(*args, **kwargs):
            self.traces += 1
            return circuit(*args, **kwargs)

        self.device = qml.device("inspan.qubit", **{"devices": "cpu", **(device or {})})
        self.ours = jit(transform(qml.QNode(counted, self.device, **node or {})), **static)
        self.oracle = transform(qml.QNode(circuit, qml.device("default.qubit", self.device.wires)))

    def assert_right(self, shapes, interface, seeds=range(3)):
        for seed in seeds:
            arguments = [random_angles(shape, (seed, k)) for k, shape in enumerate(shapes)]
            assert_same_derivatives(self.ours, self.oracle, arguments, interface)


@contextmanager
def pennylane_calls():
    """Collects the names of PennyLane's functions that run within."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("pennylane"):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
