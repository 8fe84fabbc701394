"""The transforms that bring a tape into the form that the device reads."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane.allocation import Allocate
from pennylane.devices import ExecutionConfig
from pennylane.devices.preprocess import device_resolve_dynamic_wires
from pennylane.exceptions import DeviceError
from pennylane.math import Interface
from pennylane.measurements import ProbabilityMP
from pennylane.operation import Operator
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.plugin import routes, second_order
from inspan.quantum.plugin.exact_results import joined, reading_of
from inspan.quantum.plugin.mid_circuit import with_one_condition
from inspan.quantum.plugin.native import to_native
from inspan.quantum.plugin.recording import Recording, with_recording
from inspan.quantum.plugin.snapshots import take_snapshots
from inspan.quantum.plugin.tapes import ParsedTape, Transformed, as_tuple, bare_if_single
from inspan.quantum.plugin.values import are_same, has_traced_entries, is_trainable, traced_numbers
from inspan.quantum.plugin.wires import check_on_device, on_wires, spans_all_wires, wire_order

_first = itemgetter(0)


def pipeline(
    device_wires: Wires | None, config: ExecutionConfig, debugger: Any = None
) -> qml.CompilePipeline:
    adjoint = config.gradient_method == "adjoint"
    keep_arrays = bool(config.use_device_jacobian_product) or not adjoint
    defers = config.mcm_config.mcm_method == "deferred"
    transforms = qml.CompilePipeline()
    if debugger:
        transforms.add_transform(take_snapshots, device_wires, debugger)
    transforms.add_transform(settle_wires, device_wires, defers)
    recorded = adjoint and (config.interface is not Interface.NUMPY or routes.uses_jax(config))
    may_record = torch.is_grad_enabled() or config.interface is Interface.AUTOGRAD
    if config.gradient_method is not None and may_record and not recorded:
        transforms.add_transform(refuse_lost_gradients, config.interface)
    transforms.add_transform(rotate_probabilities)
    transforms.add_transform(reduce_measurements, adjoint)
    transforms.add_transform(decompose, keep_arrays)
    if not keep_arrays:
        transforms.add_transform(expand_trainable_batch)
    # Last, so that its guard stands between the device and all that is done to the results.
    if adjoint and config.interface in (Interface.AUTOGRAD, Interface.TORCH):
        transforms.add_transform(record, device_wires)
    return transforms


@qml.transform
def settle_wires(tape: QuantumScript, device_wires: Wires | None, defers: bool) -> Transformed:
    """Fixes the order of all-wire results before deferral or a decomposition can change it."""
    kinds = set(map(type, tape.operations))
    if Allocate in kinds:
        (tape,), _ = device_resolve_dynamic_wires(tape, device_wires, allow_resets=not defers)
    check_on_device(tape, device_wires)
    if any(map(spans_all_wires, tape.measurements)):
        order = Wires(wire_order(tape, device_wires))
        measurements = [on_wires(measurement, order) for measurement in tape.measurements]
        tape = QuantumScript(tape.operations, measurements, tape.shots, tape.trainable_params)
    if not (defers and MidMeasure in kinds):
        return [tape], _first
    with qml.QueuingManager.stop_recording():
        operations = list(map(with_one_condition, tape.operations))
    tape = QuantumScript(operations, tape.measurements, tape.shots, tape.trainable_params)
    deferred: Transformed = qml.defer_measurements(tape)
    return deferred


@qml.transform
def refuse_lost_gradients(tape: QuantumScript, interface: Interface) -> Transformed:
    unseen = interface is Interface.NUMPY and any(map(isbox, traced_numbers(tape)))
    if unseen or routes.hides_gradients(tape):
        raise DeviceError(
            "The circuit has trainable numbers that PennyLane does not treat as such, so their "
            "gradient would be lost. Pass diff_method='adjoint', and name the interface."
        )
    return [tape], _first


@qml.transform
def record(tape: QuantumScript, device_wires: Wires | None) -> Transformed:
    traced = traced_numbers(tape)
    if not (traced and tape.measurements) or tape.shots:
        return [tape], _first
    second_order.refuse_nested_tracing(traced)
    recording = Recording()
    recorded = with_recording(tape, recording)

    def finish(results: Sequence[Any]) -> Any:
        if recording.tape is None:  # PennyLane answered from its cache
            recording.tape = ParsedTape(recorded, device_wires, set(recorded.trainable_params))
        return second_order.guard_results(results[0])

    return [recorded], finish


@qml.transform
def rotate_probabilities(tape: QuantumScript) -> Transformed:
    """Each `probs(op=...)` gets a tape of its own, which ends by turning to the op's eigenbasis."""
    rotated = [isinstance(m, ProbabilityMP) and m.obs is not None for m in tape.measurements]
    if tape.shots or not any(rotated):
        return [tape], _first
    others = [m for m, own in zip(tape.measurements, rotated, strict=True) if not own]
    tapes = []
    with qml.QueuingManager.stop_recording():
        for measurement in (m for m, own in zip(tape.measurements, rotated, strict=True) if own):
            if has_traced_entries(measurement.obs):
                raise DeviceError(
                    f"The eigenbasis of {measurement.obs.name} cannot be traced. Detach its "
                    "entries, or turn to that basis with gates."
                )
            operations = [*tape.operations, *measurement.diagonalizing_gates()]
            tapes.append(QuantumScript(operations, [qml.probs(wires=measurement.wires)]))
        if others:
            tapes.append(QuantumScript(tape.operations, others))

    def merge(results: Sequence[Any]) -> Any:
        own_results, rest = iter(results), iter(as_tuple(results[-1], len(others) or 1))
        return bare_if_single([next(own_results if own else rest) for own in rotated])

    return tapes, merge


@qml.transform
def reduce_measurements(tape: QuantumScript, adjoint: bool) -> Transformed:
    """Without shots, leaves only the engine's measurements, and no observable with parameters."""
    if tape.shots:
        return [tape], _first
    with qml.QueuingManager.stop_recording():
        readings = [reading_of(measurement, tape, adjoint) for measurement in tape.measurements]
    natives, finish = joined(readings, lambda *answers: bare_if_single(answers))
    is_direct = not any(reading.finish for reading in readings)
    if is_direct and are_same(natives, tape.measurements):
        return [tape], _first
    of_gates = sum(len(op.data) for op in tape.operations)
    trainable = [index for index in tape.trainable_params if index < of_gates]
    reduced = QuantumScript(tape.operations, natives, trainable_params=trainable)
    if is_direct or finish is None:
        return [reduced], _first
    return [reduced], lambda results: finish(*as_tuple(results[0], len(natives)))


@qml.transform
def decompose(tape: QuantumScript, keep_arrays: bool) -> Transformed:
    """Unlike PennyLane's own, this does not copy the observables."""
    operations: list[Operator] = []
    flags: list[bool] = []  # for each new parameter, whether it is trainable
    trainable, seen = set(tape.trainable_params), 0
    with qml.QueuingManager.stop_recording():
        for position, op in enumerate(tape.operations):
            own = [seen + index in trainable for index in range(len(op.data))]
            parts = to_native(op, position == 0, keep_arrays)
            flags += (
                own if are_same(parts, [op]) else [any(own) for part in parts for _ in part.data]
            )
            operations += parts
            seen += len(own)
    if are_same(operations, tape.operations):
        return [tape], _first
    indices = [index for index, flag in enumerate(flags) if flag]
    return [QuantumScript(operations, tape.measurements, tape.shots, indices)], _first


@qml.transform
def expand_trainable_batch(tape: QuantumScript) -> Transformed:
    """The route is chosen from the first tape, so a later one may bring a batch that needs VJPs."""
    for op in tape.operations:
        if any(getattr(value, "ndim", 0) and is_trainable(value) for value in op.data):
            transformed: Transformed = qml.transforms.broadcast_expand(tape)
            return transformed
    return [tape], _first
