"""Adjoint derivatives under JAX.

PennyLane's own routes give a silent zero for a second derivative, need whole Jacobians under `jit`,
and confuse `vmap` with broadcasting. So a traced tape is read once, and becomes a JAX primitive.
Every operand has a first axis of copies, which is where `vmap` goes: the engine runs them as one
batch. Only this module imports JAX, and it is loaded only for a circuit that uses JAX.
"""

from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.core.out_of_memory import SMALL_BYTES, reports_out_of_memory
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.measurements import is_complex, shape_of
from inspan.quantum.plugin.convert.parameter_slots import with_values
from inspan.quantum.plugin.convert.parameters import is_tracer, to_array
from inspan.quantum.plugin.convert.tapes import ParsedTape, Transformed, bare_if_single
from inspan.quantum.plugin.gradients.second_order import second_derivative_error
from inspan.quantum.simulator import Simulator


class _Task(Enum):
    """The operands are the parameters, and then any tangents or cotangents."""

    RESULTS = auto()
    RESULTS_FOR_DERIVATIVE = auto()
    JVP = auto()
    VJP = auto()


@qml.transform
def run_under_jax(
    tape: QuantumScript, device_wires: Wires | None, simulator: Simulator, tracker: qml.Tracker
) -> Transformed:
    values = tape.get_parameters(trainable_only=False, operations_only=True)
    traced = {index: value for index, value in enumerate(values) if is_tracer(value)}
    if not traced or not tape.measurements:
        return [tape], lambda results: jax.tree.map(jnp.asarray, results[0])
    parsed = ParsedTape(tape, device_wires, traced.keys(), _placeholder)
    parsed.check_derivatives(as_jacobian=False)
    operands = [value.astype(jnp.result_type(value, float))[None] for value in traced.values()]
    circuit = _Circuit(parsed, simulator, tracker)
    results = _simulate.bind(*operands, circuit=circuit, task=_Task.RESULTS)
    return [], lambda _: bare_if_single([result[0] for result in results])


def key_words(key: Any) -> np.ndarray:
    if is_tracer(key):
        raise ValueError("inspan.qubit cannot take a traced key. Create the device outside jit.")
    is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        return np.ravel(jax.random.key_data(key) if is_typed else key)


def _placeholder(value: Any) -> np.ndarray:
    return np.zeros(value.shape, value.dtype) if is_tracer(value) else to_array(value)


class _Circuit:
    def __init__(self, tape: ParsedTape, simulator: Simulator, tracker: qml.Tracker) -> None:
        self.parameter_count = len(tape.slots)
        self._tape = tape
        self._simulator = simulator
        self._tracker = tracker
        self._latest: tuple[Sequence[np.ndarray], Job] | None = None

    def shapes(self, task: _Task, operands: Sequence[Any]) -> list[Any]:
        if task is _Task.VJP:
            parameters = operands[: self.parameter_count]
            return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in parameters]
        batch = (self._tape.job.inputs.batch_size,) if self._tape.batched else ()
        size = self._simulator.dtype.itemsize
        return [
            jax.ShapeDtypeStruct(
                (operands[0].shape[0], *batch, *shape_of(measurement)),
                jax.dtypes.canonicalize_dtype(
                    f"c{size}" if is_complex(measurement) else f"f{size // 2}"
                ),
            )
            for measurement in self._tape.job.measurements
        ]

    def check_room(self, task: _Task, copies: int) -> None:
        """XLA allocates the results before the callback runs, and wraps the callback's errors."""
        job = self._tape.job
        angles = np.broadcast_to(0.0, (job.circuit.angle_count, copies * job.inputs.batch_size))
        job = job._replace(inputs=job.inputs._replace(angles=angles))
        if 16 * copies * job.inputs.batch_size << job.circuit.wire_count > SMALL_BYTES:
            self._simulator.check_room(job, gradient=task in (_Task.JVP, _Task.VJP))

    @reports_out_of_memory
    def run(self, task: _Task, *operands: Any) -> list[np.ndarray]:
        arrays = [np.array(operand) for operand in operands]
        job, vectors = self._job(arrays[: self.parameter_count]), arrays[self.parameter_count :]
        if task is _Task.JVP:
            (results,) = self._simulator.jvps([job], [self._tape.tangents(vectors)])
            self._track(jvp_batches=1, jvps=len(arrays[0]))
        elif task is _Task.VJP:
            (gradients,) = self._simulator.vjps([job], [self._tape.cotangents(vectors)])
            results = self._tape.vjp(gradients)
            self._track(vjp_batches=1, vjps=len(arrays[0]))
        else:
            (results,) = self._simulator.evaluate([job], task is _Task.RESULTS_FOR_DERIVATIVE)
            self._track(batches=1, simulations=len(arrays[0]), executions=job.inputs.batch_size)
        shapes = self.shapes(task, arrays)
        return [r.reshape(s.shape).astype(s.dtype) for r, s in zip(results, shapes, strict=True)]

    def _job(self, values: Sequence[np.ndarray]) -> Job:
        """The same job for the same values, so that a gradient finds the forward pass's states."""
        if (latest := self._latest) and all(map(np.array_equal, values, latest[0])):
            return latest[1]
        job = self._tape.job
        job = job._replace(inputs=with_values(job.inputs, self._tape.slots, values))
        self._latest = values, job
        return job

    def _track(self, **counts: int) -> None:
        if self._tracker.active:
            self._tracker.update(**counts)
            self._tracker.record()


def _eagerly(*operands: Any, circuit: _Circuit, task: _Task) -> list[Any]:
    return list(map(jnp.asarray, circuit.run(task, *operands)))


def _abstractly(*operands: Any, circuit: _Circuit, task: _Task) -> list[Any]:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in circuit.shapes(task, operands)]


def _compiled(*operands: Any, circuit: _Circuit, task: _Task) -> Any:
    circuit.check_room(task, len(operands[0]))
    return jax.pure_callback(partial(circuit.run, task), circuit.shapes(task, operands), *operands)


def _differentiated(
    primals: Sequence[Any], tangents: Sequence[Any], circuit: _Circuit, task: _Task
) -> tuple[Any, Any]:
    if task in (_Task.JVP, _Task.VJP):
        raise second_derivative_error()
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return (
        _simulate.bind(*primals, circuit=circuit, task=_Task.RESULTS_FOR_DERIVATIVE),
        _simulate.bind(*primals, *tangents, circuit=circuit, task=_Task.JVP),
    )


def _transposed(cotangents: Sequence[Any], *operands: Any, circuit: _Circuit, task: _Task) -> Any:
    primals, tangents = operands[: circuit.parameter_count], operands[circuit.parameter_count :]
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    products = _simulate.bind(*primals, *cotangents, circuit=circuit, task=_Task.VJP)
    wanted = map(ad.is_undefined_primal, tangents)
    return [None] * len(primals) + [p if w else None for p, w in zip(products, wanted, strict=True)]


def _mapped(
    operands: Sequence[Any], axes: Sequence[int | None], circuit: _Circuit, task: _Task
) -> tuple[Any, Any]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    stacks = (
        jnp.broadcast_to(each, (size, *each.shape)) if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in pairs
    )
    merged = (stack.reshape(-1, *stack.shape[2:]) for stack in stacks)
    results = _simulate.bind(*merged, circuit=circuit, task=task)
    return [r.reshape(size, -1, *r.shape[1:]) for r in results], [0] * len(results)


_simulate = Primitive("inspan_simulate")
_simulate.multiple_results = True
_simulate.def_impl(_eagerly)
_simulate.def_abstract_eval(_abstractly)
mlir.register_lowering(_simulate, mlir.lower_fun(_compiled, multiple_results=True))
ad.primitive_jvps[_simulate] = _differentiated
ad.primitive_transposes[_simulate] = _transposed
batching.primitive_batchers[_simulate] = _mapped
