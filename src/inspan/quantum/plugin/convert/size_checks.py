"""Refusing a circuit that cannot run, before the time and memory to decompose it are spent."""

from math import prod

import numpy as np
import pennylane as qml
from pennylane.operation import Operator
from pennylane.ops import Pow, SymbolicOp
from pennylane.tape import QuantumScript

from inspan.core.out_of_memory import SMALL_BYTES, require_host_memory
from inspan.quantum.ir.circuit import Circuit, Inputs, Job
from inspan.quantum.plugin.convert.channels import NOISE
from inspan.quantum.plugin.convert.parameters import numbers_of
from inspan.quantum.scheduling.memory import check_wire_count
from inspan.quantum.simulator import Simulator

# Shorter decompositions take about a second, and qml.draw and qml.specs show them at any width.
_MAX_UNCHECKED_GATES = 1 << 14
_BYTES_PER_GATE = 512  # at the least, for its record and its place in the tables


class WidthGuard:
    """Refuses a tape that is too wide to run, once its decomposition proves to be long."""

    def __init__(self, tape: QuantumScript, simulator: Simulator, mixed: bool) -> None:
        self._tape, self._simulator, self._mixed = tape, simulator, mixed
        self._gates = 0

    def expect(self, gates: int) -> None:
        before, self._gates = self._gates, self._gates + gates
        if before <= _MAX_UNCHECKED_GATES < self._gates:
            wires = len(self._tape.wires)
            if 16 << (wires << self._mixed) > SMALL_BYTES:
                check_wire_count(wires << self._mixed)
                job = Job(Circuit(wires, 0, (), self._mixed), Inputs(np.zeros((0, 1)), ()), ())
                self._simulator.check_room(job)


def check_length(op: Operator) -> None:
    """For an operation that is about to be written out as repeats of its parts."""
    if (repeats := repeats_of(op)) > 1:
        subject = f"{op.name}, written out as {repeats:,} or more gates,"
        require_host_memory(_BYTES_PER_GATE * repeats, subject, "Use fewer steps.")


def repeats_of(op: Operator) -> int:
    options = op.hyperparameters
    if isinstance(op, Pow):
        is_copied = type(op.z) is int and type(op.base).pow is Operator.pow
        return max(op.z, 1) if is_copied else 1
    if isinstance(op, qml.ControlledSequence):
        return 1 << len(op.control) if type(op.base).pow is Operator.pow else 1
    if isinstance(op, qml.TrotterProduct):
        stages = 1 if options["order"] == 1 else 2 * 5 ** (options["order"] // 2 - 1)
        return int(options["n"]) * stages * len(options["base"])
    if isinstance(op, qml.ApproxTimeEvolution):
        return int(options["n"]) * len(options["hamiltonian"].pauli_rep)
    if isinstance(op, qml.AmplitudeAmplification):
        return int(options["iters"])
    return 1


def least_gates(op: Operator) -> int:
    """An estimate before decomposing: a gate for each entry of its arrays, and each repeat."""
    if isinstance(op, SymbolicOp):
        return repeats_of(op) * (least_gates(op.base) + 1) - 1
    if type(op) in (qml.QubitUnitary, qml.DiagonalQubitUnitary) or isinstance(op, NOISE):
        return 0
    entries = sum(prod(getattr(value, "shape", ())) for value in numbers_of(op))
    per_element = entries // (getattr(op, "batch_size", None) or 1)
    return per_element + repeats_of(op) if per_element > 3 else repeats_of(op) - 1
