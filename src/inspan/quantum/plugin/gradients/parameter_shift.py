"""Guards for PennyLane's parameter-shift and finite differences, which can be silently wrong.

They take the variance of a sum as if its square were 1, treat a purity as an expectation, and fall
back to finite differences under the noise of shots. Here such circuits are rewritten or refused.
"""

import warnings
from collections.abc import Sequence
from functools import partial, reduce
from operator import itemgetter, matmul
from typing import Any

import numpy as np
import pennylane as qml
from autograd.tracer import isbox
from pennylane.devices import Device, ExecutionConfig
from pennylane.exceptions import DeviceError
from pennylane.math import Interface
from pennylane.measurements import (
    ExpectationMP,
    MeasurementProcess,
    MutualInfoMP,
    PurityMP,
    VarianceMP,
    VnEntropyMP,
)
from pennylane.operation import Operator
from pennylane.ops import Conditional, Exp
from pennylane.ops.functions import bind_new_parameters
from pennylane.tape import QuantumScript
from pennylane.transforms.core import Transform
from torch._C import _are_functorch_transforms_active

from inspan.quantum.plugin.convert.algebra import (
    has_traced_entries,
    has_traced_numbers,
    is_word,
    linear_terms,
    product_of,
)
from inspan.quantum.plugin.convert.channels import NOISE
from inspan.quantum.plugin.convert.exponentials import commuting_rotations
from inspan.quantum.plugin.convert.mid_circuit import postselects
from inspan.quantum.plugin.convert.parameters import (
    are_same,
    has_complex_type,
    has_tangent,
    is_differentiated,
    is_tracer,
    is_trainable,
    numbers_of,
    to_array,
)
from inspan.quantum.plugin.convert.register import Register, reads_bits
from inspan.quantum.plugin.convert.size_checks import WidthGuard, check_length, least_gates
from inspan.quantum.plugin.convert.tapes import Transformed, as_tuple, bare_if_single
from inspan.quantum.plugin.convert.wires import with_opaque_labels
from inspan.quantum.plugin.gradients.nested_shifts import Shifts, jax_order, nest
from inspan.quantum.plugin.gradients.strength_batches import (
    has_strength_batch,
    split_strength_batches,
)
from inspan.quantum.plugin.measure.readout_error import rotate_variances
from inspan.quantum.plugin.measure.recipes import Recipe, joined
from inspan.quantum.plugin.measure.traced_observables import termwise_mean, termwise_variance
from inspan.quantum.plugin.torch_capture import uncompiled
from inspan.quantum.simulator import Simulator

_NOT_LINEAR = (PurityMP, VnEntropyMP, MutualInfoMP)
_ADVICE = "Use diff_method='adjoint', without shots."


def has_shift_rules(tape: QuantumScript) -> bool:
    """Whether shifts are exact for its measurements, and for the noise that it trains."""
    ops = (op.base if isinstance(op, Conditional) else op for op in tape.operations)
    trained = (op for op in ops if isinstance(op, NOISE) and any(map(is_trainable, op.data)))
    return (
        all(map(reads_bits, tape.measurements))
        and all(op.grad_method == "A" for op in trained)
        and not postselects(tape)
    )


def guarded(
    config: ExecutionConfig,
    circuit: QuantumScript | None,
    device: Device,
    simulator: Simulator,
    register: Register,
) -> dict[str, Any]:
    """The fields of `config` to change, for a gradient method other than the adjoint one."""
    if config.interface is Interface.TORCH and _are_functorch_transforms_active():
        raise DeviceError(
            "torch.func and torch.vmap need the adjoint method, but the QNode has shots, tree "
            f"traversal or another diff_method. {_ADVICE} Or pass a batch, and use torch.autograd."
        )
    method, order = config.gradient_method, config.derivative_order
    by_rule = method is qml.gradients.param_shift
    if not by_rule and method is not qml.gradients.finite_diff:
        is_noisy = circuit is not None and any(map(has_strength_batch, circuit.operations))
        if is_noisy and isinstance(method, Transform):
            return {"gradient_method": preceded(method, split_strength_batches)}
        return {}
    if by_rule and circuit is not None:
        order = max(order, jax_order(circuit.get_parameters(trainable_only=False)))

    def expand(tape: QuantumScript, **options: Any) -> Transformed:
        _refuse_silent_zeros(tape.get_parameters(trainable_only=False), order)
        trainable = (op for op in tape.operations if any(map(is_trainable, op.data)))
        WidthGuard(tape, simulator, register.mixed).expect(sum(map(least_gates, trainable)))
        with qml.QueuingManager.stop_recording():
            tape, finish = _rewritten(tape, by_rule)
        steps = qml.CompilePipeline(split_strength_batches, _one_element_each)
        steps.add_transform(qml.transform(method.expand_transform), **options)
        if by_rule or order == 1:
            steps.add_transform(nest, Shifts(device, config, gradient, by_rule))
        tapes, combine = steps([tape])
        return tapes, partial(_combined, combine, finish)

    def gradient(tape: QuantumScript, **options: Any) -> Transformed:
        _check(tape, by_rule)  # only now is it certain that a gradient is wanted
        transformed: Transformed = method.tape_transform(tape, **options)
        return transformed

    gradient.__name__ = method.__name__
    transform = qml.transform(gradient, expand_transform=expand, final_transform=True)
    if register.readout_prob:
        transform = preceded(transform, rotate_variances)
    return {"gradient_method": transform, "derivative_order": order}


def preceded(method: Transform, first: Transform) -> Transform:
    """The gradient transform `method`, whose expansion of a tape begins with `first`."""

    def expand(tape: QuantumScript, **options: Any) -> Transformed:
        steps = qml.CompilePipeline(first)
        if method.expand_transform:
            steps.add_transform(qml.transform(method.expand_transform), **options)
        tapes, combine = steps([tape])
        return tapes, partial(_combined, combine, lambda result: result)

    return qml.transform(method.tape_transform, expand_transform=expand, final_transform=True)


@uncompiled
def _combined(combine: Any, finish: Any, results: Sequence[Any]) -> Any:
    """`torch.compile` would break the `qml.math.stack` that joins a batch."""
    return finish(combine(results)[0])


def _refuse_silent_zeros(parameters: Sequence[Any], order: int) -> None:
    if (needed := jax_order(parameters)) > order:
        raise DeviceError(f"A derivative of order {needed} needs max_diff={needed} here.")
    if any(map(has_tangent, parameters)):
        raise DeviceError(f"Shifts give no forward-mode derivatives under torch. {_ADVICE}")
    boxes, traces = parameters, set()
    while boxes := [box for box in boxes if isbox(box)]:
        traces |= {box._trace for box in boxes}
        boxes = [box._value for box in boxes]
    if len(traces) > 2:
        raise DeviceError(
            "Under autograd, PennyLane's shifts lose every derivative after the second. Use torch "
            "or JAX."
        )


def _has_trainable_batch(tape: QuantumScript) -> bool:
    """A batch stays whole where no gradient is taken, and where `jax.jit` alone traces it."""
    if tape.batch_size is None or not any(map(is_differentiated, tape.get_parameters(False))):
        return False
    return any(
        is_differentiated(value) if is_tracer(value) else is_trainable(value)
        for op in tape.operations
        if op.batch_size is not None
        for value in op.data
    )


@qml.transform
def _one_element_each(tape: QuantumScript) -> Transformed:
    """PennyLane shifts only scalars, and refuses an operation with a batch of them."""
    if not _has_trainable_batch(tape):
        return [tape], itemgetter(0)
    expanded: Transformed = qml.transforms.broadcast_expand(tape)
    return expanded


class _ShiftedConditional(Conditional):
    """Under a classical condition, a gate has the shift rule that it has alone."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.grad_recipe = self.base.grad_recipe

    @property
    def grad_method(self) -> Any:
        return self.base.grad_method

    @property
    def parameter_frequencies(self) -> Any:
        return self.base.parameter_frequencies


@bind_new_parameters.register
def _bind_conditional(op: _ShiftedConditional, parameters: Sequence[Any]) -> Operator:
    """PennyLane would make a plain `Conditional`, and then fall back to finite differences."""
    return _ShiftedConditional(op.meas_val, bind_new_parameters(op.base, parameters))


def _rewritten(tape: QuantumScript, by_rule: bool) -> tuple[QuantumScript, Any]:
    operations = [part for op in tape.operations for part in _shiftable(op)]
    recipes = [_recipe(m, by_rule) for m in tape.measurements]
    is_direct = not any(recipe.finish for recipe in recipes)
    natives, finish, _ = joined(recipes, lambda *answers: bare_if_single(answers))
    if not (is_direct and are_same(operations, tape.operations)):
        tape = QuantumScript(operations, natives, tape.shots)
        tape.trainable_params = qml.math.get_trainable_indices(tape.get_parameters(False))
    if is_direct or finish is None:
        return tape, lambda result: result

    def finish_each(result: Any) -> Any:
        parts = as_tuple(result, tape.shots.num_copies if tape.shots else 1)
        return bare_if_single([finish(*as_tuple(part, len(natives))) for part in parts])

    return tape, finish_each


def _shiftable(op: Operator) -> Sequence[Operator]:
    if not any(map(is_trainable, op.data)):
        return [op]
    if type(op) is not Conditional and not isinstance(op, Exp):
        check_length(op)  # PennyLane is about to decompose it, unless it has a rule.
        return [with_opaque_labels(op)]
    if isinstance(op, Exp):
        if any(map(is_trainable, numbers_of(op.base))):  # preprocess.py refuses these
            return [op]
        rotations = commuting_rotations(op)
        if rotations is None and any(map(is_differentiated, op.data)):
            raise DeviceError(
                f"Shifts cannot differentiate {op.name}, unless it is qml.evolve of commuting "
                f"Pauli words. {_ADVICE}"
            )
        return rotations or [op]
    base = with_opaque_labels(op.base)
    has_rule = getattr(base, "grad_method", None) is not None or not base.has_decomposition
    if has_rule and not isinstance(base, Exp):
        return [_ShiftedConditional(op.meas_val, base)]
    parts = _shiftable(base) if isinstance(base, Exp) else base.decomposition()
    if len(parts) == 1 and parts[0] is base:
        return [op]
    return [each for part in parts for each in _shiftable(Conditional(op.meas_val, part))]


def _recipe(measurement: MeasurementProcess, by_rule: bool) -> Recipe:
    """PennyLane loses the gradient of a coefficient that stands beside a matrix, or in a square."""
    kind, observable = type(measurement), measurement.obs
    is_moment = kind in (ExpectationMP, VarianceMP) and observable is not None
    if is_moment and has_traced_numbers(observable) and not has_traced_entries(observable):
        method = termwise_mean if kind is ExpectationMP else termwise_variance
        return method(linear_terms(observable))
    return _linear(measurement) if by_rule else Recipe([measurement])


def _linear(measurement: MeasurementProcess) -> Recipe:
    if type(measurement) is not VarianceMP:
        return Recipe([measurement])
    if (value := measurement.mv) is not None:
        parts = [ExpectationMP(obs=each) for each in (value * value, value)]
    elif (observable := measurement.obs) is None:
        values = measurement.eigvals()
        parts = [ExpectationMP(eigvals=values**power, wires=measurement.wires) for power in (2, 1)]
    elif _squares_to_one(observable):
        return Recipe([measurement])
    else:
        parts = [ExpectationMP(each) for each in (product_of([observable] * 2), observable)]
    return Recipe(parts, lambda square, mean: qml.math.real(square - mean**2))


def _squares_to_one(observable: Operator) -> bool:
    (coefficient, factors), *others = linear_terms(observable)
    if others or is_trainable(coefficient) or not all(map(is_word, factors)):
        return False
    (phase,) = reduce(matmul, (factor.pauli_rep for factor in factors)).values()
    return bool(np.all((phase * to_array(coefficient)) ** 2 == 1))


def _check(tape: QuantumScript, by_rule: bool) -> None:
    for index in tape.trainable_params:
        op = tape.par_info[index]["op"]
        if tape.par_info[index]["op_idx"] >= len(tape.operations):
            if any(map(qml.math.ndim, op.data)):
                raise DeviceError(
                    f"Shifts cannot differentiate the entries of {op.name}. {_ADVICE}"
                )
        elif by_rule and tape.shots and op.grad_method == "F":
            raise DeviceError(
                f"{op.name} has no shift rule, and finite differences would drown in the noise of "
                f"shots. Give it a generator, or leave the shots out."
            )
    if any(map(has_complex_type, tape.get_parameters(operations_only=True))):
        warnings.warn(
            "A trainable parameter has a complex type, but shifts give only its derivative along "
            "the reals. Give it a real type, or use diff_method='adjoint' without shots.",
            stacklevel=2,
        )
    if not (by_rule and tape.trainable_params):
        return
    if curved := [m for m in tape.measurements if isinstance(m, _NOT_LINEAR)]:
        raise DeviceError(f"Shift rules do not hold for {curved[0]}. {_ADVICE}")
    if postselects(tape):
        warnings.warn(
            "Postselection divides by a probability, so shift rules give wrong gradients for the "
            f"gates that change it. {_ADVICE}",
            stacklevel=2,
        )
