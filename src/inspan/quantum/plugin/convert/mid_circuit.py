"""The values of mid-circuit measurements, read from the engine's records of their outcomes."""

from collections.abc import Callable, Sequence

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import MeasurementProcess
from pennylane.operation import Channel, Operator
from pennylane.ops import Conditional, MeasurementValue, MidMeasure
from pennylane.tape import QuantumScript

from inspan.quantum.ir.gf2 import packed
from inspan.quantum.plugin.convert.channels import ConditionedChannel


class MidMeasurements:
    """A tape's mid-circuit measurements, numbered in the order in which they act."""

    def __init__(self) -> None:
        self._numbers: dict[MidMeasure, int] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, op: MidMeasure) -> int:
        self._numbers[op] = self._count
        self._count += 1
        return self._count - 1

    def numbers(self, ops: Sequence[MidMeasure]) -> list[int]:
        if missing := [op for op in ops if op not in self._numbers]:
            raise DeviceError(
                f"The circuit uses the outcome of a measurement on wire {missing[0].wires[0]!r} "
                "that it has not made by then."
            )
        return [self._numbers[op] for op in ops]

    def reader(self, value: MeasurementValue) -> Callable[[np.ndarray], np.ndarray]:
        """A function from the outcomes [..., measurement] to `value` [...]."""
        numbers = self.numbers(value.measurements)
        return lambda records: evaluate(value, records[..., numbers])


def evaluate(value: MeasurementValue, bits: np.ndarray) -> np.ndarray:
    """`bits` is [..., one for each of the value's measurements]."""
    # One row of Python's integers at a time: on NumPy's booleans, + would be an OR.
    rows = bits.reshape(-1, bits.shape[-1]).astype(np.uint8)
    keys = packed(rows) if rows.shape[1] < 63 else np.packbits(rows, axis=1)
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True, axis=0)
    values = np.array([value.processing_fn(*row) for row in rows[firsts].tolist()])
    return np.asarray(values[which].reshape(bits.shape[:-1]))


def measured_in(measurement: MeasurementProcess) -> list[MidMeasure]:
    values = [measurement.mv] if isinstance(measurement.mv, MeasurementValue) else measurement.mv
    return [op for value in values for op in value.measurements]


def with_one_condition(op: Operator) -> Operator:
    """PennyLane's deferral takes no condition within another, and no subclass of its own."""
    if not isinstance(op, Conditional):
        return op
    condition, base = op.meas_val, op.base
    while isinstance(base, Conditional):
        condition, base = condition & base.meas_val, base.base
    return Conditional(condition, base)


def deferrable(op: Operator) -> Operator:
    op = with_one_condition(op)
    if isinstance(op, Conditional) and isinstance(op.base, Channel):
        return Conditional(op.meas_val, ConditionedChannel(op.base))
    return op


def unread_as_channels(tape: QuantumScript) -> QuantumScript:
    """A measurement whose outcome nothing reads only dephases its wire, or resets it."""
    with qml.QueuingManager.stop_recording():
        read = {op for m in tape.measurements if m.mv is not None for op in measured_in(m)}
        for op in map(with_one_condition, tape.operations):
            if isinstance(op, Conditional):
                read.update(op.meas_val.measurements)
        operations, count = [], 0
        places: list[int] = []  # of the old parameters among the new ones
        for op in tape.operations:
            places += range(count, count + len(op.data))
            if type(op) is MidMeasure and op.postselect is None and op not in read:
                op = (
                    qml.ResetError(1.0, 0.0, op.wires) if op.reset else qml.PhaseFlip(0.5, op.wires)
                )
            operations.append(op)
            count += len(op.data)
    trainable = [places[index] for index in tape.trainable_params if index < len(places)]
    return QuantumScript(operations, tape.measurements, tape.shots, trainable)


def postselects(tape: QuantumScript) -> bool:
    return any(
        isinstance(op, qml.Projector) or (type(op) is MidMeasure and op.postselect is not None)
        for op in tape.operations
    )
