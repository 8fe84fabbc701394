"""`qml.snapshots`, which gives the device a debugger to fill."""

from collections.abc import Sequence
from typing import Any

import pennylane as qml
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.plugin.convert.tapes import Transformed
from inspan.quantum.plugin.convert.wires import on_wires, wire_order


@qml.transform
def take_snapshots(tape: QuantumScript, device_wires: Wires | None, debugger: Any) -> Transformed:
    """Each snapshot gets a tape of its own, with the operations before it."""
    wires = device_wires or Wires(wire_order(tape, None))
    tags, tapes = [], []
    for position, op in enumerate(tape.operations):
        if isinstance(op, qml.Snapshot):
            shots = op.hyperparameters["shots"]
            shots = tape.shots if isinstance(shots, str) else shots
            measurement = on_wires(op.hyperparameters["measurement"], wires)
            tapes.append(QuantumScript(tape.operations[:position], [measurement], shots))
            tags.append(op.tag)

    def finish(results: Sequence[Any]) -> Any:
        by_tag: dict[Any, list[Any]] = {}
        for number, (tag, result) in enumerate(zip(tags, results, strict=False)):
            by_tag.setdefault(number if tag is None else tag, []).append(result)
        debugger.snapshots |= {tag: each if each[1:] else each[0] for tag, each in by_tag.items()}
        return results[-1]

    return [*tapes, tape], finish
