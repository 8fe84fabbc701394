"""Which wires a tape is simulated on, and in what order."""

import copy
from collections.abc import Hashable, Iterable, Sequence

from pennylane.exceptions import WireError
from pennylane.measurements import MeasurementProcess
from pennylane.operation import Operator
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.scheduling.memory import check_wire_count


class _OpaqueLabel:
    """Equal to a label such as (0, 1), but no sequence that could be read as several wires."""

    def __init__(self, label: object) -> None:
        self._label = label

    def __eq__(self, other: object) -> bool:
        return self._label == (other._label if isinstance(other, _OpaqueLabel) else other)

    def __hash__(self) -> int:
        return hash(self._label)

    def __repr__(self) -> str:
        return repr(self._label)


def with_opaque_labels(op: Operator) -> Operator:
    """Wraps tuple labels. PennyLane passes single labels as `wires`, which splits a tuple."""
    opaque = {
        label: _OpaqueLabel(label)
        for label in op.wires.labels
        if type(label) is not int and not isinstance(label, str) and isinstance(label, Iterable)
    }
    return op.map_wires(opaque) if opaque else op


def spans_all_wires(measurement: MeasurementProcess) -> bool:
    return measurement.obs is None and not measurement.wires


def on_wires(measurement: MeasurementProcess, wires: Wires) -> MeasurementProcess:
    """Names the wires of a measurement that spans them all."""
    if spans_all_wires(measurement):
        measurement = copy.copy(measurement)
        measurement._wires = wires
    return measurement


def check_on_device(tape: QuantumScript, device_wires: Wires | None) -> None:
    if device_wires and (extra := tape.wires.toset() - device_wires.toset()):
        raise WireError(
            "Cannot run circuit(s) as they contain wires not found on the "
            f"device: {extra}. The device has {device_wires.tolist()}."
        )


def wire_order(tape: QuantumScript, device_wires: Wires | None) -> Sequence[Hashable]:
    """Idle wires are left out, unless a measurement spans them all."""
    used = tape.wires
    if device_wires:
        kept = (device_wires if any(map(spans_all_wires, tape.measurements)) else used).toset()
        # Preprocessing may have added wires, to hold the outcomes of deferred measurements.
        added = used.toset() - device_wires.toset()
        order = [label for label in device_wires.labels if label in kept]
        return [*order, *(label for label in used.labels if label in added)]
    # As on default.qubit: 0, 1, 2, ... if the gates use just those, else by first appearance.
    acted_on = {label for op in tape.operations for label in op.wires.labels}
    counted = acted_on == set(range(len(acted_on))) and used.toset() == set(range(len(used)))
    return sorted(used.labels) if counted else list(used.labels)


def positions_of(tape: QuantumScript, device_wires: Wires | None) -> dict[Hashable, int]:
    order = wire_order(tape, device_wires)
    check_wire_count(len(order))
    return {label: position for position, label in enumerate(order)}
