"""The qubits that a device simulates, and the jobs that tapes become on them."""

from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import (
    ExpectationMP,
    MeasurementProcess,
    ProbabilityMP,
    VarianceMP,
)
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.ir.channels import CHANNELS
from inspan.quantum.ir.circuit import PREPARE_DENSITY, Circuit, Job
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import Amplitudes
from inspan.quantum.plugin.convert.channels import NOISE, ReadoutError
from inspan.quantum.plugin.convert.native import NotNativeError, core_of
from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.convert.tapes import ParsedTape


class Register(NamedTuple):
    """All that tells inspan.mixed from inspan.qubit."""

    wires: Wires | None
    mixed: bool = False  # whether its state is a density matrix
    readout_prob: float = 0.0

    def parse(
        self,
        tape: QuantumScript,
        trainable: Set[int] = frozenset(),
        read_value: Callable[[Any], np.ndarray] = to_array,
    ) -> ParsedTape:
        """For a tape without shots."""
        parsed = ParsedTape(tape, self.wires, trainable, read_value)
        has_amplitudes = any(isinstance(m, Amplitudes) for m in parsed.job.measurements)
        if (self.mixed and has_amplitudes) or self.lacks_readout_error(tape):
            raise NotNativeError("The tape needs the device's preprocess_transforms() first.")
        parsed.job = self.place(parsed.job, tape)
        return parsed

    def place(self, job: Job, tape: QuantumScript) -> Job:
        """The job of `tape`, on this kind of state."""
        if job.draws:
            job = job._replace(draws=job.draws._replace(readout_error=self.readout_prob))
        if self.mixed:
            return job._replace(circuit=_on_density_matrix(job.circuit))
        counts = job.circuit.counts
        if PREPARE_DENSITY in counts or not (job.draws or CHANNELS.isdisjoint(counts)):
            raise pure_state_error(tape)
        return job

    def lacks_readout_error(self, tape: QuantumScript) -> bool:
        """Whether it is still to be added. With shots, the drawn bits are flipped instead."""
        return (
            bool(self.readout_prob and not tape.shots)
            and any(map(reads_bits, tape.measurements))
            and ReadoutError not in map(type, tape.operations)
        )


def reads_bits(measurement: MeasurementProcess) -> bool:
    """Whether it is a statistic of measured bits, and not a property of the state."""
    return type(measurement) in (ExpectationMP, VarianceMP, ProbabilityMP)


@interned()
def _on_density_matrix(circuit: Circuit) -> Circuit:
    return replace(circuit, mixed=True)


def pure_state_error(tape: QuantumScript) -> DeviceError:
    kinds = qml.QubitDensityMatrix if tape.shots else NOISE
    ops = (op.base if isinstance(op, qml.ops.Conditional) else op for op in tape.operations)
    op = next(core for core, _, _ in map(core_of, ops) if isinstance(core, kinds))
    is_channel = isinstance(op, qml.operation.Channel)
    return DeviceError(
        f"{op.name} on wires {op.wires.tolist()} is not supported on inspan.qubit"
        f"{' without shots' * is_channel}, since it makes the state mixed. Use inspan.mixed."
    )
