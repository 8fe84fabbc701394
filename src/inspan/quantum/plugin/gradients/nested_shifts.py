"""Higher derivatives by shifts, whatever the QNode's `max_diff`.

Past `max_diff`, PennyLane treats a gradient as a constant, and silently loses terms. A higher
default would slow every first derivative. JAX shows the order in its tracers, so there it is raised
for that call. Under torch and autograd, a backward pass that is itself being recorded runs its
shifted circuits as a differentiable execution of their own.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import pennylane as qml
import torch
from autograd.builtins import SequenceBox
from autograd.extend import defvjp_argnums, primitive, vspace
from autograd.tracer import isbox
from pennylane.devices import Device, ExecutionConfig
from pennylane.exceptions import DeviceError
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.convert.parameters import is_differentiated, is_tracer, is_trainable
from inspan.quantum.plugin.convert.tapes import Transformed
from inspan.quantum.plugin.gradients.frameworks.torch_products import refusing
from inspan.quantum.plugin.gradients.result_types import map_results


def jax_order(parameters: Iterable[Any]) -> int:
    """How many of JAX's derivatives are being taken, as far as no `jax.jit` hides them."""
    traces = set()
    for value in parameters if "jax" in sys.modules else ():
        while is_tracer(value) and not isinstance(value, torch.Tensor):
            if is_differentiated(value) and hasattr(value, "primal"):
                traces.add(id(value._trace))
            value = getattr(value, "primal", getattr(value, "val", None))
    return len(traces)


class Shifts(NamedTuple):
    """A QNode's way to its gradients."""

    device: Device
    config: ExecutionConfig
    gradient: Callable[..., Transformed]
    by_rule: bool

    def nests(self, tape: QuantumScript) -> bool:
        """Finite differences of finite differences are mostly rounding errors."""
        trained = (op for op in tape.operations if any(map(is_trainable, op.data)))
        return self.by_rule and all(getattr(op, "grad_method", None) != "F" for op in trained)

    def pull_back(
        self, tape: QuantumScript, parameters: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Any]:
        """Unlike PennyLane's product, it skips no zero cotangent, whose slope may not be zero."""
        options, mcm_config = self.config.gradient_keyword_arguments, self.config.mcm_config
        with qml.QueuingManager.stop_recording():
            bound = tape.bind_new_parameters(parameters, tape.trainable_params)
            shifted, finish = self.gradient(bound, **options)
            results = qml.execute(
                shifted,
                self.device,
                "parameter-shift",
                gradient_kwargs=options,
                cache=self.config.derivative_order > 1,
                mcm_method=mcm_config.mcm_method,
                postselect_mode=mcm_config.postselect_mode,
            )
        slopes, count = _leaves(finish(results)), len(parameters)
        return [
            sum(_dot(*pair) for pair in zip(cotangents, slopes[at::count], strict=True))
            for at in range(count)
        ]


@qml.transform
def nest(tape: QuantumScript, shifts: Shifts) -> Transformed:
    """It must come last before the execution, which sets the tape's trainable parameters."""
    is_beyond = jax_order(tape.get_parameters(False)) > shifts.config.derivative_order
    if is_beyond and not shifts.nests(tape):
        raise _differences_error()

    def finish(results: Sequence[Any]) -> Any:
        (result,) = results
        if isbox(result):
            return _nested(shifts, tape, result, *tape.get_parameters())
        leaves = _leaves(result)
        if not any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves):
            return result
        nested = iter(_Nested.apply(shifts, tape, *leaves, *tape.get_parameters()))  # type: ignore[no-untyped-call]
        return map_results(lambda _: next(nested), result)

    return [tape], finish


class _Nested(torch.autograd.Function):
    """Copies the results. A plain backward pass goes on to PennyLane's node behind them."""

    @staticmethod
    def forward(ctx: Any, shifts: Shifts, tape: QuantumScript, *tensors: Any) -> tuple[Any, ...]:
        count = len(tensors) - len(tape.trainable_params)
        ctx.shifts, ctx.tape, ctx.parameters = shifts, tape, tensors[count:]
        return tuple(result.clone() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, None, *cotangents, *[None] * len(ctx.parameters)
        if not ctx.shifts.nests(ctx.tape):  # The gradient may never be differentiated.
            zeros = (0 * refusing(each, _differences_error()) for each in ctx.parameters)
            return None, None, *cotangents, *zeros
        products = ctx.shifts.pull_back(ctx.tape, ctx.parameters, cotangents)
        pairs = zip(products, ctx.parameters, strict=True)
        gradients = (gradient.to(parameter).reshape_as(parameter) for gradient, parameter in pairs)
        return None, None, *[None] * len(cotangents), *gradients


@primitive
def _nested(shifts: Shifts, tape: QuantumScript, result: Any, *parameters: Any) -> Any:
    """As `_Nested`, under autograd."""
    return result


def _nested_vjp(argnums: Sequence[int], _: Any, arguments: Any, options: Any) -> Any:
    shifts, tape, result, *parameters = arguments

    def vjp(cotangent: Any) -> list[Any]:
        cotangents = _leaves(cotangent)
        if not any(map(isbox, (*parameters, *cotangents))):
            gradients = [cotangent, *(vspace(parameter).zeros() for parameter in parameters)]
        elif shifts.nests(tape):
            gradients = [vspace(result).zeros(), *shifts.pull_back(tape, parameters, cotangents)]
        else:
            raise _differences_error()
        return [gradients[argnum - 2] for argnum in argnums]

    return vjp


defvjp_argnums(_nested, _nested_vjp)


def _differences_error() -> DeviceError:
    return DeviceError(
        "This gradient is a finite difference, which has no derivative. Use diff_method='adjoint', "
        "or 'finite-diff' with max_diff=2 and a wider step."
    )


def _dot(cotangent: Any, slope: Any) -> Any:
    if isinstance(cotangent, torch.Tensor):
        return (cotangent * torch.as_tensor(slope, device=cotangent.device)).sum()
    return qml.math.sum(cotangent * slope)


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, tuple | list | SequenceBox):
        return [leaf for part in result for leaf in _leaves(part)]
    return [] if isinstance(result, dict) else [result]
