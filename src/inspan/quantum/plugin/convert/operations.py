"""Reading native operations into a circuit's structure and its numbers."""

from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Conditional, MidMeasure
from pennylane.ops.qubit.observables import BasisStateProjector

from inspan.quantum.ir.channels import RELAXATION
from inspan.quantum.ir.circuit import (
    EVOLVE,
    KRAUS,
    MATRIX,
    MEASURE,
    POSTSELECT,
    PREPARE,
    PREPARE_DENSITY,
    Circuit,
    ClassicalControl,
    Gate,
    Inputs,
    Job,
)
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.unitaries import TOLERANCE, diagonal_angles, is_unitary, unitary_angles
from inspan.quantum.plugin.convert.channel_checks import check_strengths, check_trace
from inspan.quantum.plugin.convert.channels import (
    STRENGTH_CHANNELS,
    KrausChannel,
    ReadoutError,
    modified_channel_error,
)
from inspan.quantum.plugin.convert.evolutions import PauliEvolution
from inspan.quantum.plugin.convert.mid_circuit import MidMeasurements
from inspan.quantum.plugin.convert.native import (
    ANGLE_GATES,
    MAX_FUSED_MATRIX_WIRES,
    NotNativeError,
    core_of,
    native_wires,
)
from inspan.quantum.plugin.convert.operator_matrices import MAX_MATRIX_WIRES
from inspan.quantum.plugin.convert.parameter_slots import ParameterSlot, real_angles
from inspan.quantum.plugin.convert.parameters import are_plain, to_array
from inspan.quantum.plugin.convert.templates import dimensions_of
from inspan.quantum.plugin.convert.wires import with_opaque_labels


class OperationReader:
    def __init__(
        self,
        positions: Mapping[Hashable, int],
        trainable: Set[int] = frozenset(),
        read_value: Callable[[Any], np.ndarray] = to_array,
    ) -> None:
        """`trainable` counts through the data of all operations, as PennyLane does."""
        self.slots: list[ParameterSlot] = []
        self.parameter_count = 0
        self.batch_size: int | None = None
        self.outcomes = MidMeasurements()
        self._positions = positions
        self._trainable = trainable
        self._read_value = read_value
        self._gates: list[Gate] = []
        self._angles: list[Any] = []
        self._batched_angles: list[tuple[int, np.ndarray]] = []  # first row, and [angle, batch]
        self._arrays: list[np.ndarray] = []
        self._classical_controls: list[ClassicalControl] = []

    def read(self, op: Operator) -> None:
        core, controls, inverse = core_of(op)
        position = self._positions.__getitem__
        wires = tuple(map(position, native_wires(core)))
        gate = Gate("", wires, (), tuple((position(w), value) for w, value in controls), inverse)
        if name := ANGLE_GATES.get(type(core)):
            taken = [self._take_angles(op, value, 0) for value in op.data]
            inputs, trainable = tuple(at for at, _ in taken), any(flag for _, flag in taken)
            word = core.hyperparameters["pauli_word"] if name == "PauliRot" else ""
            self._gates.append(Gate(name, wires, inputs, gate.controls, inverse, trainable, word))
        elif type(core) in STRENGTH_CHANNELS or type(core) is KrausChannel:
            self._read_channel(core, gate)
        elif (dimensions := dimensions_of(core)) is not None:
            first, trainable = self._take_angles(op, op.data[0], dimensions)
            placed = gate._replace(inputs=(first,), trainable=trainable)
            self._gates += _template_gates(core, tuple(op.data[0].shape[-dimensions:]), placed)
        elif type(core) is PauliEvolution:
            self._read_evolution(op, core.hyperparameters, gate)
        elif type(core) is qml.QubitUnitary:
            self._read_matrix(op, gate)
        elif type(core) is qml.DiagonalQubitUnitary:
            self._read_diagonal(op, gate)
        elif type(core) is qml.BasisState:
            first, _ = self._take_angles(op, core.data[0], 1)
            for index, wire in enumerate(wires):
                self.add(gate._replace(name="FlipIf", wires=(wire,), inputs=(first + index,)))
        elif isinstance(op, qml.StatePrep) and not self._gates:
            amplitudes = self._read_value(op.data[0])
            amplitudes = amplitudes.ravel() if op.is_sparse else amplitudes
            self._add_array(
                gate._replace(name=PREPARE), *self._take_array(op, amplitudes, "array", 1)
            )
        elif type(op) is qml.QubitDensityMatrix:
            self._read_density_matrix(op, gate)
        elif type(op) is ReadoutError:
            flip = op.hyperparameters["probability"]
            rows = np.array([[flip], [flip], [1 - 2 * flip]])
            for wire in wires:
                self._add_derived(Gate(RELAXATION, (wire,)), rows)
        elif type(op) is MidMeasure:
            self._read_measurement(op, wires)
        elif type(op) is BasisStateProjector:
            self._read_projector(op, wires)
        elif isinstance(op, Conditional) and not isinstance(op.base, Conditional):
            reads = self.outcomes.numbers(op.meas_val.measurements)
            self._read_conditional(op.base, self.outcomes.reader(op.meas_val), reads)
        elif type(core) is not qml.Identity:
            raise NotNativeError(
                f"{op.name} is not a native gate of the device. Run the tape with qml.execute, "
                "or apply the device's preprocess_transforms() to it first."
            )

    def add(self, gate: Gate) -> None:
        self._gates.append(gate)

    def finish(self) -> Job:
        """The job so far, which has no measurements yet."""
        batch_size = self.batch_size or 1
        angles = np.repeat(real_angles(np.array(self._angles))[:, None], batch_size, axis=1)
        for first, rows in self._batched_angles:
            angles[first : first + len(rows)] = real_angles(rows)
        wire_count = max(len(self._positions), 1)  # A global phase needs a wire to act on.
        circuit = _shared_circuit(wire_count, len(angles), tuple(self._gates))
        check_strengths(circuit, angles)
        return Job(
            circuit, Inputs(angles, tuple(self._arrays)), (), tuple(self._classical_controls)
        )

    def _read_channel(self, op: Operator, gate: Gate) -> None:
        if gate.inverse:
            raise modified_channel_error(op)
        if name := STRENGTH_CHANNELS.get(type(op)):
            rows, flags = zip(*[self._take_angles(op, value, 0) for value in op.data], strict=True)
            word = "".join(op.hyperparameters.get("operators", ""))
            self._gates.append(Gate(name, gate.wires, rows, gate.controls, False, any(flags), word))
            return
        matrices, trainable = self._take_array(op, self._read_value(op.data[0]), "array", 3)
        if not trainable or self._read_value is to_array:  # Otherwise they are placeholders.
            check_trace(matrices)
        self._add_array(gate._replace(name=KRAUS), matrices, trainable)

    def _read_density_matrix(self, op: Operator, gate: Gate) -> None:
        matrix, shape = self._read_value(op.data[0]), (1 << len(gate.wires),) * 2
        if matrix.shape[-2:] != shape:
            raise ValueError(
                f"{op.name} on {len(gate.wires)} wires needs a matrix of the shape {shape}, but "
                f"got {matrix.shape}."
            )
        self._add_array(
            gate._replace(name=PREPARE_DENSITY), *self._take_array(op, matrix, "array", 2)
        )

    def _read_measurement(self, op: MidMeasure, wires: tuple[int, ...]) -> None:
        self.add(Gate(MEASURE, wires, word="" if op.postselect is None else f"{op.postselect:d}"))
        number = self.outcomes.add(op)
        if op.reset:
            with qml.QueuingManager.stop_recording():
                self._read_conditional(
                    qml.X(op.wires), lambda records: records[:, number], [number]
                )

    def _read_projector(self, op: Operator, wires: tuple[int, ...]) -> None:
        first, _ = self._take_angles(op, to_array(op.data[0]), 1)  # it counts as a parameter
        bits = map(int, self._angles[first:])
        self.add(Gate(POSTSELECT, (), controls=tuple(zip(wires, bits, strict=True))))

    def _read_conditional(
        self, op: Operator, holds: Callable[[np.ndarray], np.ndarray], reads: list[int]
    ) -> None:
        first_gate, unit, first_array = len(self._gates), len(self._angles), len(self._arrays)
        self._angles.append(1.0)
        self.read(op)
        self._gates[first_gate:] = [
            gate._replace(inputs=(*gate.inputs, unit), conditional=True)
            for gate in self._gates[first_gate:]
        ]
        ranges = range(unit, len(self._angles)), range(first_array, len(self._arrays))
        self._classical_controls.append(ClassicalControl(holds, tuple(reads), *ranges))

    def _read_evolution(self, op: Operator, options: Mapping[str, Any], gate: Gate) -> None:
        first = self._add_angles(options["coefficients"][:, None])
        _, trainable = self._take_angles(op, op.data[0], 1)
        gate = gate._replace(name=EVOLVE, trainable=trainable, hamiltonian=options["hamiltonian"])
        self.add(gate._replace(inputs=tuple(range(first, len(self._angles)))))

    def _read_matrix(self, op: Operator, gate: Gate) -> None:
        matrices, trainable = self._take_array(op, self._read_value(op.data[0]), "array", 2)
        if len(gate.wires) <= MAX_FUSED_MATRIX_WIRES and not trainable and is_unitary(matrices):
            self._add_derived(gate._replace(name="Unitary"), unitary_angles(matrices))
        else:
            self._add_array(gate._replace(name=MATRIX), matrices, trainable)

    def _read_diagonal(self, op: Operator, gate: Gate) -> None:
        diagonals, trainable = self._take_array(op, self._read_value(op.data[0]), "diagonal", 1)
        if not trainable and np.abs(np.abs(diagonals) - 1).max() <= TOLERANCE:
            self._add_derived(gate._replace(name="Diagonal"), diagonal_angles(diagonals))
        elif len(gate.wires) <= MAX_MATRIX_WIRES:
            matrices = diagonals[:, :, None] * np.eye(diagonals.shape[1])
            self._add_array(gate._replace(name=MATRIX), matrices, trainable)
        else:
            raise DeviceError(
                f"A DiagonalQubitUnitary that is trainable, or not unitary to {TOLERANCE}, "
                f"may have at most {MAX_MATRIX_WIRES} wires, but got {len(gate.wires)}."
            )

    def _add_array(self, gate: Gate, array: np.ndarray, trainable: bool) -> None:
        self._gates.append(gate._replace(inputs=(len(self._arrays),), trainable=trainable))
        self._arrays.append(array)

    def _add_derived(self, gate: Gate, rows: np.ndarray) -> None:
        first = self._add_angles(rows)
        self._gates.append(gate._replace(inputs=tuple(range(first, first + len(rows)))))

    def _add_angles(self, rows: np.ndarray) -> int:
        first = len(self._angles)
        self._angles += rows[:, 0].tolist()
        if rows.shape[1] > 1:
            self._batched_angles.append((first, rows))
        return first

    def _take_angles(self, op: Operator, value: Any, dimensions: int) -> tuple[int, bool]:
        """Stores one parameter. Returns its first row, and whether it is trainable."""
        if isinstance(value, float):
            self._angles.append(value)
            first = len(self._angles) - 1
            return first, self._count(ParameterSlot("angles", first, (), False))
        batch, batched = self._with_batch_axis(op, self._read_value(value), dimensions)
        first = self._add_angles(batch.reshape(len(batch), -1).T)
        return first, self._count(ParameterSlot("angles", first, batch.shape[1:], batched))

    def _take_array(
        self, op: Operator, value: np.ndarray, kind: str, dimensions: int
    ) -> tuple[np.ndarray, bool]:
        batch, batched = self._with_batch_axis(op, value, dimensions)
        slot = ParameterSlot(
            kind, len(self._arrays), batch.shape[1:], batched, np.iscomplexobj(value)
        )
        return batch.astype(complex), self._count(slot)

    def _count(self, slot: ParameterSlot) -> bool:
        trainable = self.parameter_count in self._trainable
        self.parameter_count += 1
        if trainable:
            self.slots.append(slot)
        return trainable

    def _with_batch_axis(
        self, op: Operator, value: np.ndarray, dimensions: int
    ) -> tuple[np.ndarray, bool]:
        if value.ndim == dimensions:
            return value[None], False
        if value.ndim != dimensions + 1 or not len(value):
            raise ValueError(
                f"{op.name} expects a parameter of {dimensions} dimensions, or a batch of at least "
                f"one of those, but got the shape {value.shape}."
            )
        if self.batch_size not in (None, len(value)):
            raise ValueError(
                f"All batches in a circuit must have one size, but {op.name} has {len(value)} "
                f"elements and an earlier parameter has {self.batch_size}."
            )
        self.batch_size = len(value)
        return value, True


@interned()
def _shared_circuit(wire_count: int, angle_count: int, gates: tuple[Gate, ...]) -> Circuit:
    """One object for each structure, since plans are cached on that object."""
    return Circuit(wire_count, angle_count, gates)


def _template_key(op: Operator, *placement: Hashable) -> tuple[Any, ...]:
    return type(op), op.wires.labels, _hashable(list(op.hyperparameters.values())), placement


def _hashable(value: Any) -> Any:
    """A key by value, since the user may change a list, an array or a tensor between two calls."""
    if isinstance(value, list | tuple):
        return tuple(value if are_plain(value) else map(_hashable, value))
    is_array = hasattr(value, "shape") and not isinstance(value, type)
    return _hashable(to_array(value).tolist()) if is_array else value


@interned(_template_key)
def _template_gates(op: Operator, shape: tuple[int, ...], placed: Gate) -> tuple[Gate, ...]:
    """Decomposes the template once, with each entry of its array replaced by that entry's row.

    `placed` has the template's wires, first row and modifiers.
    """
    rows = placed.inputs[0] + np.arange(np.prod(shape), dtype=float).reshape(shape)
    position = dict(zip(op.wires.labels, placed.wires, strict=True))
    gates = []
    with qml.QueuingManager.stop_recording():
        op = with_opaque_labels(op)
        for whole in op.compute_decomposition(rows, wires=op.wires, **op.hyperparameters):
            for part in _flips(whole) if isinstance(whole, qml.BasisState) else [whole]:
                core, controls, _ = core_of(part)
                gate = placed._replace(
                    name=ANGLE_GATES[type(core)],
                    wires=tuple(position[label] for label in native_wires(core)),
                    inputs=tuple(map(int, part.data)),
                    controls=(*placed.controls, *((position[w], value) for w, value in controls)),
                    trainable=placed.trainable and bool(part.data),
                    word=core.hyperparameters.get("pauli_word", ""),
                )
                gates.append(gate)
    return tuple(reversed(gates) if placed.inverse else gates)


def _flips(op: qml.BasisState) -> list[Operator]:
    return [qml.X([wire]) for wire, bit in zip(op.wires, to_array(op.data[0]), strict=True) if bit]
