"""The device's part while `jit` traces: each tape becomes one call in the trace."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane.devices import ExecutionConfig
from pennylane.math import Interface
from pennylane.operation import Operator
from pennylane.ops import Conditional
from pennylane.tape import QuantumScript

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.plugin.convert.channels import KrausChannel
from inspan.quantum.plugin.convert.native import core_of
from inspan.quantum.plugin.convert.parameter_slots import ParameterSlot, gather_of
from inspan.quantum.plugin.convert.parameters import (
    has_complex_type,
    is_traced,
    is_tracer,
    placeholder,
    to_array,
)
from inspan.quantum.plugin.convert.register import Register
from inspan.quantum.plugin.convert.tapes import ParsedTape, Transformed, bare_if_single
from inspan.quantum.plugin.gradients.frameworks import call
from inspan.quantum.plugin.gradients.function import CircuitFunction
from inspan.quantum.plugin.gradients.products import MAX_ORDER
from inspan.quantum.plugin.gradients.routes import ADJOINT_METHODS
from inspan.quantum.plugin.gradients.wiring import Wiring, flattened
from inspan.quantum.plugin.measure.shots import SampledTape
from inspan.quantum.plugin.torch_capture import refuse_capture
from inspan.quantum.plugin.tracing.affine import NO_SOURCE, AffineFolder, AffineForm
from inspan.quantum.plugin.tracing.errors import UnreplayableError
from inspan.quantum.plugin.tracing.graph import Origin, Variable, mapped
from inspan.quantum.plugin.tracing.trace import Trace, active_trace
from inspan.quantum.simulator import Simulator

_OPTION = "traced"
_BYTES_PER_ANGLE = 128  # of each batch element, in the gather and in a resident job's maps
_ARRAY_GATES = (
    qml.QubitUnitary,
    qml.DiagonalQubitUnitary,
    qml.StatePrep,
    qml.QubitDensityMatrix,
    KrausChannel,
)


class Target(NamedTuple):
    """The parts of a device that a replay needs."""

    register: Register
    simulator: Simulator
    tracker: qml.Tracker
    next_seed: Callable[[], int]


def traced_config(config: ExecutionConfig) -> ExecutionConfig:
    """Keeps PennyLane from differentiating, and remembers what the QNode has asked for."""
    if _OPTION in config.device_options:
        return config
    return replace(
        config,
        device_options={**config.device_options, _OPTION: config},
        interface=Interface.NUMPY,
        gradient_method="adjoint",
        use_device_gradient=True,
        use_device_jacobian_product=True,
        grad_on_execution=False,
    )


@qml.transform
@reports_out_of_memory
def run_under_trace(tape: QuantumScript, target: Target, config: ExecutionConfig) -> Transformed:
    trace, asked = active_trace(), config.device_options[_OPTION]
    assert trace
    variables = _variables_of(trace, tape)

    def read_value(value: Any) -> np.ndarray:
        if (variable := trace.variable_of(value)) is None or variable not in varying:
            return to_array(value)
        return placeholder(variable.sample)

    varying, register = set(variables.values()), target.register
    parsed: ParsedTape | SampledTape
    if tape.shots:
        parsed = SampledTape(tape, register.wires, 0, config, variables.keys(), read_value)
        parsed.job = register.place(parsed.job, tape)
    else:
        parsed = register.parse(tape, variables.keys(), read_value)
    slots = list(zip(parsed.slots, variables.values(), strict=True))
    with trace.suspended(), torch._C._DisableFuncTorch():  # It would wrap the folder's tensors.
        gather, operands = _gather(trace, parsed.job, slots)
    operands += [variable for slot, variable in slots if slot.kind != "angles"]
    arrays = [slot for slot in parsed.slots if slot.kind != "angles"]
    trace.nbytes += _BYTES_PER_ANGLE * gather.offsets.size
    run: Callable[..., Any]
    if obstacle := _gradient_obstacle(asked, parsed.job):
        wiring = Wiring(parsed.job, gather, arrays, parsed.batched)
        run = partial(_without_gradient, target, wiring, parsed.results, obstacle)
    else:
        options = parsed.job, gather, arrays, parsed.batched, target.tracker
        run = partial(_with_gradient, CircuitFunction(target.simulator, *options))
    results = trace.call_opaque(run, operands)
    if asked.interface is Interface.TORCH:  # The operands may all be NumPy's.
        results = mapped(partial(_as_tensor, trace), results)
    return [], lambda _: results


def _variables_of(trace: Trace, tape: QuantumScript) -> dict[int, Variable]:
    """The parameters that are inputs of a replay, by their positions among those of the gates."""
    pairs = ((op, value) for op in tape.operations for value in op.data)
    return {
        position: variable
        for position, (op, value) in enumerate(pairs)
        if (variable := trace.variable_of(value)) and _varies(trace.origin_of(variable), op, value)
    }


def _varies(origin: Origin, op: Operator, value: Any) -> bool:
    """A closed-over matrix is faster as a constant, which the trace then guards."""
    if origin is not Origin.OUTSIDE:
        return origin >= Origin.ARGUMENT
    core = core_of(op.base if isinstance(op, Conditional) else op).op
    return is_traced(value) or not (isinstance(core, _ARRAY_GATES) or has_complex_type(value))


def _gather(
    trace: Trace, job: Job, slots: Sequence[tuple[ParameterSlot, Variable]]
) -> tuple[AngleGather, list[Variable]]:
    """Composes the gather of the gates' parameters with their affine forms."""
    folder, plain = AffineFolder(trace), gather_of(job.inputs, [slot for slot, _ in slots])
    forms = [folder.form_of(variable) for slot, variable in slots if slot.kind == "angles"]
    sources, scales, offsets = (
        np.concatenate(parts, axis=None)[plain.sources]
        for parts in zip(*forms, AffineForm.constant(0), strict=True)
    )
    sources = np.where(sources == NO_SOURCE, folder.size, sources)
    return AngleGather(folder.size, sources, scales, plain.offsets + offsets), folder.operands


def _gradient_obstacle(config: ExecutionConfig, job: Job) -> str | None:
    """Without shots, the shift rule is exact, so the adjoint method can stand in for it."""
    method = getattr(config.gradient_method, "__name__", config.gradient_method)
    if job.branches:
        kind = "shots" if job.draws else "tree traversal"
        return f"gradients with {kind} take PennyLane's shifted circuits"
    if method == "param_shift" and config.derivative_order > (
        1 if job.circuit.mixed else MAX_ORDER
    ):
        return f"its max_diff is {config.derivative_order}, which takes shifted circuits"
    if method in (*ADJOINT_METHODS, "param_shift"):
        return None
    return f"its diff_method is {method}, and a gradient is needed"


def _with_gradient(function: CircuitFunction, *operands: Any) -> Any:
    return bare_if_single(call(function, operands))


@reports_out_of_memory
def _without_gradient(
    target: Target,
    wiring: Wiring,
    finish: Callable[[Sequence[np.ndarray]], Any],
    obstacle: str,
    *operands: Any,
) -> Any:
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    refuse_capture()
    if any(isbox(each) or is_tracer(each) for each in operands) or any(map(is_traced, tensors)):
        raise UnreplayableError(obstacle)
    values = flattened(list(map(to_array, operands)), 1)
    job = wiring.job_at(values)
    if job.draws:
        job = job._replace(draws=job.draws._replace(seed=target.next_seed()))
    (results,) = target.simulator.evaluate([job])
    if target.tracker.active:
        shots = {"shots": job.draws.shots * job.inputs.batch_size} if job.draws else {}
        target.tracker.update(batches=1, simulations=1, executions=job.inputs.batch_size, **shots)
        target.tracker.record()
    return _to_device(finish(results), tensors[0].device) if tensors else finish(results)


def _to_device(results: Any, device: torch.device) -> Any:
    if isinstance(results, tuple):
        return tuple(_to_device(each, device) for each in results)
    is_array = isinstance(results, np.ndarray | np.generic)
    return torch.as_tensor(results, device=device) if is_array else results


def _as_tensor(trace: Trace, result: Any) -> Any:
    is_array = hasattr(getattr(trace.variable_of(result), "sample", None), "dtype")
    return torch.as_tensor(result) if is_array and not isinstance(result, torch.Tensor) else result
