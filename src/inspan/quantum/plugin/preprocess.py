"""The transforms that bring a tape into the form that the device reads."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane.allocation import Allocate
from pennylane.devices import Device, ExecutionConfig, default_mixed, default_qubit
from pennylane.devices.preprocess import device_resolve_dynamic_wires
from pennylane.exceptions import DeviceError
from pennylane.math import Interface
from pennylane.measurements import DensityMatrixMP, StateMP
from pennylane.operation import Operator
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript
from pennylane.transforms.core import BoundTransform
from pennylane.wires import Wires

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.quantum.plugin import mcm_method
from inspan.quantum.plugin.convert.mid_circuit import deferrable, unread_as_channels
from inspan.quantum.plugin.convert.native import as_matrices, has_complex_angles, to_native
from inspan.quantum.plugin.convert.parameters import are_same, is_trainable, traced_numbers
from inspan.quantum.plugin.convert.register import Register, pure_state_error
from inspan.quantum.plugin.convert.size_checks import WidthGuard
from inspan.quantum.plugin.convert.tapes import Transformed, as_tuple, bare_if_single, own_copy
from inspan.quantum.plugin.convert.wires import (
    check_on_device,
    on_wires,
    spans_all_wires,
    wire_order,
    with_opaque_labels,
)
from inspan.quantum.plugin.gradients import routes
from inspan.quantum.plugin.measure.analytic import recipe_of
from inspan.quantum.plugin.measure.readout_error import add_readout_error
from inspan.quantum.plugin.measure.recipes import FinalState, Recipe
from inspan.quantum.plugin.measure.snapshots import take_snapshots
from inspan.quantum.plugin.result_cache import KeyedTape, keyed
from inspan.quantum.plugin.tracing.trace import active_trace
from inspan.quantum.simulator import Simulator

_first = itemgetter(0)


def pipeline(
    register: Register,
    simulator: Simulator,
    config: ExecutionConfig,
    debugger: Any = None,
    added: Sequence[BoundTransform] = (),
) -> qml.CompilePipeline:
    """`added` are the transforms that the user has applied to the device."""
    adjoint = config.gradient_method == "adjoint"
    framework = routes.framework_of(config)
    keep_arrays = bool(framework or config.use_device_jacobian_product) or not adjoint
    defers = config.mcm_config.mcm_method == "deferred"
    transforms = qml.CompilePipeline()
    if debugger:
        transforms.add_transform(take_snapshots, register.wires, debugger)
    native = BoundTransform(decompose, (simulator, register.mixed, keep_arrays, adjoint))
    transforms += up_to_added(register, added, native, defers, mcm_method.asked_to_branch(config))
    recorded = routes.records(config, bool(added))
    may_record = torch.is_grad_enabled() or config.interface is Interface.AUTOGRAD
    if config.gradient_method is not None and may_record and not (recorded or active_trace()):
        transforms.add_transform(refuse_lost_gradients, config.interface)
    if register.readout_prob:
        transforms.add_transform(add_readout_error, register)
    transforms.add_transform(reduce_measurements, register.mixed, adjoint, keep_arrays)
    transforms.append(native)
    if not keep_arrays:
        transforms.add_transform(expand_trainable_batch)
    return transforms


def up_to_added(
    register: Register,
    added: Sequence[BoundTransform],
    native: BoundTransform,
    defers: bool = False,
    defers_last: bool = False,
) -> qml.CompilePipeline:
    """The start of the pipeline, which ends with the device's own transforms, if it has any."""
    if any(register.mixed or _is_about_noise(each) for each in added):
        transforms = before_noise(register, defers and not defers_last)
        transforms.add_transform(add_device_noise, added, register, defers)
        return transforms
    transforms = qml.CompilePipeline()
    transforms.add_transform(resolve_wires, register, defers)
    return transforms + qml.CompilePipeline(native, own_copy, *added) if added else transforms


def _is_about_noise(transform: BoundTransform) -> bool:
    return str(transform.tape_transform.__module__).startswith(f"{qml.noise.__name__}.")


def before_noise(register: Register, defers: bool) -> qml.CompilePipeline:
    """The transforms that give the gates which a noise model on the device sees."""
    transforms = qml.CompilePipeline()
    transforms.add_transform(resolve_wires, register, defers, keeps_measurements=True)
    transforms.add_transform(decompose_as_default, register.mixed)
    return transforms


class PipelineView(Device):
    """Stands for a device, with `transforms` as the whole of its preprocessing."""

    def __init__(self, device: Device, transforms: qml.CompilePipeline) -> None:
        super().__init__(wires=device.wires)
        self._device, self._transforms = device, transforms

    def supports_derivatives(self, *arguments: Any, **options: Any) -> bool:
        return bool(self._device.supports_derivatives(*arguments, **options))

    def preprocess_transforms(
        self, execution_config: ExecutionConfig | None = None
    ) -> qml.CompilePipeline:
        return self._transforms

    def execute(self, *arguments: Any, **options: Any) -> Any:
        return self._device.execute(*arguments, **options)


@qml.transform
def add_device_noise(
    tape: QuantumScript, added: Sequence[BoundTransform], register: Register, defers: bool
) -> Transformed:
    """The noise may measure too. It may use the device's wires, and those that deferral added."""
    known = register._replace(wires=register.wires and register.wires + tape.wires)
    steps = qml.CompilePipeline(own_copy, *added)
    steps.add_transform(resolve_wires, known, defers)
    tapes, finish = steps([tape])
    return tapes, lambda results: finish(results)[0]


@qml.transform
def decompose_as_default(tape: QuantumScript, mixed: bool) -> Transformed:
    """Noise on a device follows its gates, so those must be the ones of PennyLane's own device."""
    is_supported = (default_mixed if mixed else default_qubit).stopping_condition

    def stays(op: Operator) -> bool:
        return is_supported(op) or not op.has_decomposition

    decomposed: Transformed = qml.devices.preprocess.decompose(tape, stays, name="Inspan")
    return decomposed


@qml.transform
def resolve_wires(
    tape: QuantumScript, register: Register, defers: bool, keeps_measurements: bool = False
) -> Transformed:
    """Fixes the order of all-wire results before deferral or a decomposition can change it."""
    device_wires, kinds = register.wires, set(map(type, tape.operations))
    if Allocate in kinds:
        (tape,), _ = device_resolve_dynamic_wires(tape, device_wires, allow_resets=not defers)
    check_on_device(tape, device_wires)
    if qml.QubitDensityMatrix in kinds and not register.mixed:  # PennyLane's suite asks here.
        raise pure_state_error(tape)
    if any(map(spans_all_wires, tape.measurements)):
        order = Wires(wire_order(tape, device_wires))
        measurements = [on_wires(measurement, order) for measurement in tape.measurements]
        tape = QuantumScript(tape.operations, measurements, tape.shots, tape.trainable_params)
    if register.mixed and StateMP in map(type, tape.measurements):
        with qml.QueuingManager.stop_recording():
            measurements = [
                DensityMatrixMP(m.wires) if type(m) is StateMP else m for m in tape.measurements
            ]
        tape = QuantumScript(tape.operations, measurements, tape.shots, tape.trainable_params)
    if register.mixed and MidMeasure in kinds and not keeps_measurements:
        tape = unread_as_channels(tape)
    if not (defers and MidMeasure in kinds):
        return [tape], _first
    with qml.QueuingManager.stop_recording():
        operations = [with_opaque_labels(deferrable(op)) for op in tape.operations]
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
@reports_out_of_memory
def reduce_measurements(
    tape: QuantumScript, mixed: bool, adjoint: bool, has_vjp: bool
) -> Transformed:
    """Without shots, leaves only the engine's measurements, and no observable with parameters."""
    if tape.shots:
        return [tape], _first
    with qml.QueuingManager.stop_recording():
        state = FinalState(tape, mixed)
        recipes = [recipe_of(m, state, adjoint, has_vjp) for m in tape.measurements]
    shared = [recipe for recipe in recipes if not recipe.gates]
    natives = [native for recipe in shared for native in recipe.natives]
    is_direct = len(shared) == len(recipes) and not any(recipe.finish for recipe in recipes)
    if is_direct and are_same(natives, tape.measurements):
        return [tape], _first
    of_gates = sum(len(op.data) for op in tape.operations)
    trainable = [index for index in tape.trainable_params if index < of_gates]
    parts = [Recipe(natives)] * bool(shared) + [recipe for recipe in recipes if recipe.gates]
    tapes = [
        QuantumScript([*tape.operations, *part.gates], part.natives, trainable_params=trainable)
        for part in parts
    ]
    if is_direct:
        return tapes, _first

    def finish(results: Sequence[Any]) -> Any:
        by_tape = (iter(as_tuple(r, len(p.natives))) for r, p in zip(results, parts, strict=True))
        common = next(by_tape) if shared else iter(())
        return bare_if_single([r.answer(next(by_tape) if r.gates else common) for r in recipes])

    return tapes, reports_out_of_memory(finish)


@qml.transform
@reports_out_of_memory
def decompose(
    tape: QuantumScript, simulator: Simulator, mixed: bool, keep_arrays: bool, adjoint: bool
) -> Transformed:
    """Decomposes into native gates. Unlike PennyLane's transform, it copies no observable."""
    operations: list[Operator] = []
    flags: list[bool] = []  # for each new parameter, whether it is trainable
    guard = WidthGuard(tape, simulator, mixed)
    trainable, seen = set(tape.trainable_params), 0
    with qml.QueuingManager.stop_recording():
        for position, op in enumerate(tape.operations):
            own = [seen + index in trainable for index in range(len(op.data))]
            parts = to_native(op, position == 0, keep_arrays, guard.expect)
            if adjoint and has_complex_angles(op):
                parts = [matrix for part in parts for matrix in as_matrices(part)]
            flags += (
                own if are_same(parts, [op]) else [any(own) for part in parts for _ in part.data]
            )
            operations += parts
            seen += len(own)
    if are_same(operations, tape.operations):
        return [keyed(tape)], _first
    indices = [index for index, flag in enumerate(flags) if flag]
    return [KeyedTape(operations, tape.measurements, tape.shots, indices)], _first


@qml.transform
def expand_trainable_batch(tape: QuantumScript) -> Transformed:
    """`compute_derivatives` takes no trainable batch."""
    for op in tape.operations:
        if any(getattr(value, "ndim", 0) and is_trainable(value) for value in op.data):
            tapes, finish = qml.transforms.broadcast_expand(tape)
            return list(map(keyed, tapes)), finish
    return [tape], _first
