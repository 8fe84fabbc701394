"""What the device remembers between a recorded forward pass and its backward passes.

PennyLane gives the backward pass a new copy of the tape, made from the live tensors. Had one of
them changed in place, the gradient would be that of another circuit. The copies share their
measurements, so the first of those carries a recording from one pass to the other.
"""

import copy
from dataclasses import dataclass

from pennylane.tape import QuantumScript

from inspan.quantum.ir.circuit import Gradients
from inspan.quantum.plugin.convert.tapes import ParsedTape

_ATTRIBUTE = "_inspan_recording"


@dataclass(eq=False)
class Recording:
    tape: ParsedTape | None = None  # as the forward pass read it
    single_rows: int = 0  # how many backward passes have asked for one row of the Jacobian
    jacobian: Gradients | None = None

    def clear(self) -> None:
        self.tape, self.single_rows, self.jacobian = None, 0, None


def with_recording(tape: QuantumScript, recording: Recording) -> QuantumScript:
    first = copy.copy(tape.measurements[0])
    setattr(first, _ATTRIBUTE, recording)
    measurements = [first, *tape.measurements[1:]]
    return type(tape)(tape.operations, measurements, tape.shots, tape.trainable_params)


def recording_of(tape: QuantumScript) -> Recording | None:
    return getattr(tape.measurements[0], _ATTRIBUTE, None) if tape.measurements else None
