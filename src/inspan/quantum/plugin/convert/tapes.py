"""From a preprocessed tape without shots to a job, and from the job's arrays back to PennyLane."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from math import prod
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import (
    DensityMatrixMP,
    ExpectationMP,
    MeasurementProcess,
    ProbabilityMP,
    StateMP,
)
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.ir.circuit import Gradients, Inputs
from inspan.quantum.ir.measurements import (
    Amplitudes,
    Density,
    Measurement,
    Probabilities,
    Records,
    is_complex,
    shape_of,
)
from inspan.quantum.plugin.convert.mid_circuit import MidMeasurements, measured_in
from inspan.quantum.plugin.convert.native import NotNativeError
from inspan.quantum.plugin.convert.observables import read_expectation
from inspan.quantum.plugin.convert.operations import OperationReader
from inspan.quantum.plugin.convert.parameter_slots import with_values
from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.convert.wires import positions_of

Transformed = tuple[Sequence[QuantumScript], Callable[[Sequence[Any]], Any]]


class ParsedTape:
    def __init__(
        self,
        tape: QuantumScript,
        device_wires: Wires | None,
        trainable: Set[int] = frozenset(),
        read_value: Callable[[Any], np.ndarray] = to_array,
    ) -> None:
        """Derivatives may be asked for the parameters in `trainable`."""
        if tape.shots:
            raise shots_error(tape)
        positions = positions_of(tape, device_wires)
        reader = OperationReader(positions, trainable, read_value)
        for op in tape.operations:
            reader.read(op)
        measurements = (_read_measurement(m, positions, reader.outcomes) for m in tape.measurements)
        self.job = reader.finish()._replace(measurements=tuple(measurements))
        self.slots = reader.slots
        self.batched = reader.batch_size is not None
        self._trains_observable = len(reader.slots) < len(trainable)

    @property
    def is_trainable(self) -> bool:
        return bool(self.slots)

    def check_derivatives(self, as_jacobian: bool) -> None:
        if self._trains_observable:
            raise DeviceError(
                "The tape's trainable_params include an observable's. Run it with qml.execute, "
                "which differentiates coefficients, or leave those out of trainable_params."
            )
        if self.is_trainable and self.job.branches:
            raise DeviceError(
                "Adjoint differentiation needs mid-circuit measurements to be deferred. Pass "
                "mcm_method='deferred', or diff_method='parameter-shift'."
            )
        scalars = all(not slot.shape and not slot.batched for slot in self.slots)
        reals = not any(map(is_complex, self.job.measurements))
        if as_jacobian and self.is_trainable and not (scalars and reals):
            raise DeviceError(
                "A device Jacobian needs real results and scalar parameters. For states, density "
                "matrices or trainable arrays, call compute_vjp, or pass device_vjp=True."
            )

    def results(self, results: Sequence[np.ndarray]) -> Any:
        return bare_if_single([result if self.batched else result[0] for result in results])

    def jacobian(self, columns: Sequence[np.ndarray]) -> Any:
        """PennyLane's nested Jacobian, from [parameter, batch, ...] for each measurement."""
        if not self.is_trainable:
            return bare_if_single([np.zeros(0)] * len(self.job.measurements))
        entries = ([np.asarray(e if self.batched else e[0]) for e in column] for column in columns)
        return bare_if_single(list(map(bare_if_single, entries)))

    def columns(self, gradients: Gradients) -> list[np.ndarray]:
        """Rearranges the engine's Jacobian rows of expectation values for `jacobian`."""
        return list(gradients.angles[[slot.at for slot in self.slots]].swapaxes(0, 1))

    def cotangents(self, cotangents: Sequence[Any]) -> list[np.ndarray]:
        """Reshapes each measurement's cotangent to [batch, ...], in its result's type."""
        shaped = []
        for measurement, cotangent in zip(self.job.measurements, cotangents, strict=True):
            array = to_array(cotangent)
            array = array.astype(complex) if is_complex(measurement) else array.real + 0.0
            shaped.append(array.reshape(-1, *shape_of(measurement)))
        return shaped

    def checked_cotangents(self, given: Any) -> list[np.ndarray]:
        """As `cotangents`, after checking that a caller gave one of each result's shape."""
        count, batch_size = len(self.job.measurements), self.job.inputs.batch_size
        is_wrapped = isinstance(given, tuple | list) and len(given) == 1
        cotangents = [given] if count == 1 and not is_wrapped else _entries(given)
        if len(cotangents) != count:
            raise ValueError(
                f"Expected a cotangent for each of {count} measurements, but got {len(cotangents)}."
            )
        for measurement, cotangent in zip(self.job.measurements, cotangents, strict=True):
            shape = shape_of(measurement)
            _check_shape(
                "cotangent", to_array(cotangent), (batch_size,) * self.batched + shape, shape
            )
        return [np.broadcast_to(c, (batch_size, *c.shape[1:])) for c in self.cotangents(cotangents)]

    def checked_tangents(self, given: Any) -> Inputs:
        """As `tangents`, after checking that a caller gave one of each parameter's shape."""
        values = list(map(to_array, _entries(given)))
        if len(values) != len(self.slots):
            raise ValueError(
                f"Expected a tangent for each of {len(self.slots)} trainable parameters, but "
                f"got {len(values)}."
            )
        for slot, value in zip(self.slots, values, strict=True):
            batch = (self.job.inputs.batch_size,) * slot.batched
            _check_shape("tangent", value, batch + slot.shape)
        return self.tangents([value[None] for value in values])

    def tangents(self, values: Sequence[np.ndarray]) -> Inputs:
        """The tangent of the job's inputs, from [copy, ...] for each trainable parameter."""
        angles, arrays = self.job.inputs
        zeros = Inputs(np.zeros_like(angles), tuple(np.zeros_like(array[:1]) for array in arrays))
        return with_values(zeros, self.slots, values)

    def vjp(self, gradients: Gradients) -> list[np.ndarray]:
        """The gradient of each trainable parameter, summed over a batch that shares it."""
        by_element = ((slot, slot.gradient(gradients)[0]) for slot in self.slots)
        return [np.array(each) if slot.batched else each.sum(axis=0) for slot, each in by_element]


def shots_error(tape: QuantumScript) -> DeviceError:
    return DeviceError(
        f"Adjoint differentiation gives no derivatives of a circuit with {tape.shots}. "
        "Use diff_method='parameter-shift'."
    )


def _entries(given: Any) -> list[Any]:
    has_entries = isinstance(given, tuple | list) or getattr(given, "ndim", 0) > 0
    return list(given) if has_entries else [given]


def _check_shape(subject: str, array: np.ndarray, *shapes: tuple[int, ...]) -> None:
    """A flat array passes too, and so do extra axes of length 1."""
    for shape in shapes:
        if array.squeeze().shape in (tuple(n for n in shape if n != 1), (prod(shape),)):
            return
    raise ValueError(f"Expected a {subject} of the shape {shapes[0]}, but got {array.shape}.")


def is_native(measurement: MeasurementProcess) -> bool:
    if type(measurement) is ExpectationMP:
        return measurement.obs is not None
    return type(measurement) in (ProbabilityMP, StateMP, DensityMatrixMP) and not measurement.obs


def _read_measurement(
    measurement: MeasurementProcess, positions: Mapping[Hashable, int], outcomes: MidMeasurements
) -> Measurement:
    if not is_native(measurement):
        raise NotNativeError(f"{measurement} needs the device's preprocess_transforms() first.")
    if isinstance(measurement, ExpectationMP):
        return read_expectation(measurement.obs, positions)
    wires = tuple(positions[label] for label in measurement.wires.labels or positions)
    if measurement.mv is not None:
        ops = measured_in(measurement)
        if outcomes:
            return Records(tuple(outcomes.numbers(ops)))
        if len(wires) < len(ops):
            raise DeviceError("qml.probs cannot list one deferred measurement twice.")
        return Probabilities(tuple(positions[op.wires[0]] for op in ops))
    if isinstance(measurement, ProbabilityMP):
        return Probabilities(wires)
    if isinstance(measurement, DensityMatrixMP):
        return Density(wires)
    if outcomes:
        raise DeviceError(
            "After a mid-circuit measurement the state is mixed, so it has no amplitudes. "
            "Use qml.density_matrix."
        )
    if not wires:
        raise NotNativeError(
            "A state of no wires needs the device's preprocess_transforms() first."
        )
    # The work wires of a decomposition come last.
    return Amplitudes((*wires, *sorted(set(positions.values()) - set(wires))))


def bare_if_single(values: Any) -> Any:
    """PennyLane leaves out the tuple around a single measurement or parameter."""
    return values[0] if len(values) == 1 else tuple(values)


def as_tuple(result: Any, count: int) -> Sequence[Any]:
    """The reverse of `bare_if_single`."""
    return [result] if count == 1 else [result[index] for index in range(count)]


@qml.transform
def own_copy(tape: QuantumScript) -> Transformed:
    """Some of PennyLane's transforms, such as `merge_rotations`, empty the tape that they get."""
    return [tape.copy()], lambda results: results[0]
