"""Refusing a circuit that cannot run, before the time and memory to decompose it are spent."""

from math import prod

import numpy as np
import pennylane as qml
from pennylane.operation import Operator
from pennylane.ops import Pow, SymbolicOp
from pennylane.tape import QuantumScript

from inspan.quantum.ir.circuit import Circuit, Inputs, Job
from inspan.quantum.plugin.convert.parameters import numbers_of
from inspan.quantum.scheduling.memory import SMALL_BYTES, check_room_for, check_wire_count
from inspan.quantum.simulator import Simulator

# Shorter decompositions take under a second, and qml.draw and qml.specs show them at any width.
_MAX_UNCHECKED_GATES = 2048
_BYTES_PER_GATE = 512  # at the least, for its record and its place in the tables


def check_width(tape: QuantumScript, simulator: Simulator) -> None:
    wires = len(tape.wires)
    if 16 << wires <= SMALL_BYTES:
        return
    if sum(map(_least_gates, tape.operations)) > _MAX_UNCHECKED_GATES:
        check_wire_count(wires)
        simulator.check_room(Job(Circuit(wires, 0, ()), Inputs(np.zeros((0, 1)), ()), ()))


def check_length(op: Operator) -> None:
    """For an operation that is about to be written out as repeats of its parts."""
    if (repeats := repeats_of(op)) > 1:
        subject = f"{op.name}, written out as {repeats:,} or more gates,"
        check_room_for(subject, _BYTES_PER_GATE * repeats, "Use fewer steps.")


def repeats_of(op: Operator) -> int:
    options = op.hyperparameters
    if isinstance(op, Pow):
        is_copied = type(op.z) is int and type(op.base).pow is Operator.pow
        return max(op.z, 1) if is_copied else 1
    if isinstance(op, qml.TrotterProduct):
        stages = 1 if options["order"] == 1 else 2 * 5 ** (options["order"] // 2 - 1)
        return int(options["n"]) * stages * len(options["base"])
    if isinstance(op, qml.ApproxTimeEvolution):
        return int(options["n"]) * len(options["hamiltonian"].pauli_rep)
    if isinstance(op, qml.AmplitudeAmplification):
        return int(options["iters"])
    return 1


def _least_gates(op: Operator) -> int:
    """An estimate for what is not yet a gate, whose decomposition has one for each number."""
    if isinstance(op, SymbolicOp):
        return repeats_of(op) * _least_gates(op.base)
    if type(op) in (qml.QubitUnitary, qml.DiagonalQubitUnitary):
        return 0
    entries = sum(prod(getattr(value, "shape", ())) for value in numbers_of(op))
    per_sample = entries // (getattr(op, "batch_size", None) or 1)
    return per_sample + repeats_of(op) if per_sample > 3 else repeats_of(op) - 1
