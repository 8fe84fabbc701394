"""An exact key for PennyLane's result cache.

PennyLane hashes the printed form of arrays, which keeps 8 digits and leaves out the middle of a
large one. It also hashes angles modulo 2π, and no classical condition at all. So the key here is a
digest of the engine's job.
"""

import uuid
from functools import cached_property

from pennylane.measurements import (
    CountsMP,
    ExpectationMP,
    MeasurementProcess,
    ProbabilityMP,
    SampleMP,
    VarianceMP,
)
from pennylane.operation import Operator
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript

from inspan.quantum.ir.digests import digest_of
from inspan.quantum.plugin.convert.observables import OpaqueObservable, read_factor
from inspan.quantum.plugin.convert.operations import OperationReader
from inspan.quantum.plugin.convert.parameters import is_tracer, numbers_of, to_array
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.plugin.convert.wires import positions_of
from inspan.quantum.plugin.gradients import recording

_STATISTICS = (SampleMP, CountsMP, ProbabilityMP, ExpectationMP, VarianceMP)
_NOT_KEPT = ("hash", recording.ATTRIBUTE)


class KeyedTape(QuantumScript):
    """PennyLane keeps a tape's class when it binds new parameters or converts them to NumPy."""

    @cached_property
    def hash(self) -> int:
        if not _has_known_inputs(self):
            return uuid.uuid4().int  # It shares its result with no other tape.
        if self.shots:
            return int(digest_of(_sampling_request(self)), 16)
        parsed = ParsedTape(self, None)
        return int(digest_of((parsed.job, parsed.batched)), 16)


def keyed(tape: QuantumScript) -> KeyedTape:
    """A shallow copy, which keeps what PennyLane has worked out about the tape but its hash."""
    twin = object.__new__(KeyedTape)
    twin.__dict__ = {name: value for name, value in vars(tape).items() if name not in _NOT_KEPT}
    return twin


def _has_known_inputs(tape: QuantumScript) -> bool:
    """Functions of outcomes and users' own statistics are code, which has no digest."""
    if any(m.mv is not None for m in tape.measurements) or MidMeasure in map(type, tape.operations):
        return False
    if tape.shots and not all(type(m) in _STATISTICS for m in tape.measurements):
        return False
    ops = [
        *tape.operations,
        *filter(None, map(_observable, tape.measurements if tape.shots else [])),
    ]
    return not any(is_tracer(value) for op in ops for value in numbers_of(op))


def _sampling_request(tape: QuantumScript) -> object:
    positions = positions_of(tape, None)
    reader = OperationReader(positions)
    for op in tape.operations:
        reader.read(op)
    statistics = [
        (
            m.hash,  # for its kind, its options and its observable's form
            getattr(m, "_dtype", None),
            [positions[label] for label in m.wires],
            None if m._eigvals is None else to_array(m._eigvals),
            None if m.obs is None else read_factor(_observable(m), positions),
        )
        for m in tape.measurements
    ]
    return reader.finish(), reader.batch_size, list(tape.shots), statistics


def _observable(measurement: MeasurementProcess) -> Operator:
    return (
        measurement.obs.base if isinstance(measurement.obs, OpaqueObservable) else measurement.obs
    )
