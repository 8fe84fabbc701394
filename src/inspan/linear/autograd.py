"""The operators' backward passes.

Each is both an `autograd.Function`, whose `apply` takes less host time than an operator, and the
autograd formula of that operator. `apply` takes the operator's inputs. Where the layers have plain
weights, it takes one more: the call's `KeptPlans`, or None.

The pre-activation and the hidden layer are outputs, though users never see them. That puts them in
the graph, so a double backward pass sends their gradients back here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage
from torch._C._autograd import _top_saved_tensors_default_hooks

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import operators
from inspan.linear.activations import Activation, needs_preact, preact_gradient
from inspan.linear.backends import Backend, select_backend
from inspan.linear.gradients import (
    Gradients,
    affine_backward,
    gated_backward,
    group_backward,
    rows_of,
)
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import PLAIN_TYPES, Projection

_LINEAR_INPUTS, _MLP_INPUTS, _GROUP_INPUTS = 13, 11, 8


class _Function(torch.autograd.Function):
    # Torch's `apply` only adds what `torch.func` needs, whose tensors never come here.
    apply = vars(torch._C._FunctionBase)["apply"]


class LinearFunction(_Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        inputs, plans = inputs[:-1], inputs[-1]
        output = operators.linear(*inputs, plans=plans)
        _setup_linear(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        _, x, weight, up, preact = ctx.saved_tensors
        backend = _direct_backend(weight, gradients)
        grad_y, grad_preact = gradients
        needs = _padded(ctx.needs_input_grad, _LINEAR_INPUTS)
        grad_preact, grad_bias = _activation_backward(
            grad_y, grad_preact if ctx.saves_preact else None, preact, ctx.activation, ctx.is_gated
        )
        grads_up: Sequence[Tensor | None] = None, None
        if ctx.is_gated:
            grads = gated_backward(grad_preact, x, weight, up, ctx.half, *needs[:3], *needs[10:12])
            grads, grads_up = grads[:3], grads[3:]
        elif ctx.is_batched:
            grads = _batch_backward(ctx, grad_preact, grad_bias, x, weight, *needs[:3])
        else:
            grads = affine_backward(grad_preact, grad_bias, x, weight, *needs[:3], backend=backend)
        return *grads, *(None,) * 6, grad_y if needs[9] else None, *grads_up, None, None


class MlpFunction(_Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        inputs, plans = inputs[:-1], inputs[-1]
        output = operators.mlp(*inputs, plans=plans)
        _setup_mlp(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        _, x, weight1, up, weight2, hidden, preact = ctx.saved_tensors
        backend = _direct_backend(weight1, gradients)
        grad_y, grad_hidden, grad_preact = gradients
        needs = _padded(ctx.needs_input_grad, _MLP_INPUTS)
        needs1, needs2, needs_up = needs[:3], needs[3:5], needs[8:10]
        grad_preact, grad_bias1 = grad_preact if ctx.saves_preact else None, None
        _, *grads2 = affine_backward(grad_y, None, hidden, weight2, False, *needs2, backend=backend)
        if not any(needs1) and not any(needs_up):
            grad_preact = None
        elif grad_y is not None and grad_hidden is None and grad_preact is None and _may_fuse():
            operator = operators.GEMM_ACTIVATION_BACKWARD
            run = backend.gemm_activation_backward if backend else operator
            grad_preact, grad_bias1 = run(grad_y, weight2, preact, ctx.activation)
        else:
            grad_hidden = _add(None if grad_y is None else grad_y @ weight2, grad_hidden)
            grad_preact, grad_bias1 = _activation_backward(
                grad_hidden, grad_preact, preact, ctx.activation, ctx.is_gated
            )
        if ctx.is_gated:
            grads1 = gated_backward(grad_preact, x, weight1, up, ctx.half, *needs1, *needs_up)
        else:
            grads1 = *affine_backward(grad_preact, grad_bias1, x, weight1, *needs1), None, None
        grad_residual = grad_y if needs[7] else None
        return *grads1[:3], *grads2, None, None, grad_residual, *grads1[3:], None, None


class GroupFunction(_Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        inputs, plans = inputs[:-1], inputs[-1]
        output = operators.group(*inputs, plans=plans)
        _setup_group(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        _, x, *weights = ctx.saved_tensors
        backend = _direct_backend(weights[0], gradients)
        needs_x, _, *needs = _padded(ctx.needs_input_grad, _GROUP_INPUTS)
        needs, x = needs[: 2 * len(weights)], None if x is None else rows_of(x)
        grads_y = [None if each is None else rows_of(each) for each in gradients[: len(weights)]]
        grad_x, *others = group_backward(grads_y, x, weights, needs_x, needs, backend)
        return None if grad_x is None else grad_x.view(ctx.x_shape), None, *others, None


class Fp8WeightFunction(_Function):
    """A layer with an `Fp8Weight`, which is dequantised for the input's gradient alone."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = operators.fp8_linear(*inputs)
        _setup_fp8_linear(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        _, values, scales = ctx.saved_tensors
        if backend := _backend_of(values, grad_y.dtype):
            backend.prepare_thread()
        needs_x, needs_bias = ctx.needs_input_grad[:2]
        layer = Projection(Fp8Weight(values, scales, grad_y.shape[1], ctx.inner))
        grad_x = grad_y @ layer.dense_weight(grad_y.dtype) if needs_x else None
        return grad_x, grad_y.sum(0) if needs_bias else None, None, None, None


def _setup_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.activation, _, ctx.saves_preact, *_ = inputs
    up, _, ctx.half = _padded(inputs, _LINEAR_INPUTS)[10:]
    ctx.is_gated = up is not None or ctx.half is not None
    if (needs_preact(ctx.activation) or ctx.is_gated) and not ctx.saves_preact:
        raise RuntimeError(
            "This layer was traced without gradients, so it keeps nothing for a backward pass. "
            "Run it under torch.no_grad(), or trace it again with gradients."
        )
    y, preact = output
    ctx.is_batched = weight.dim() == 3
    ctx.bias_is_batched = bias is not None and bias.dim() > 1
    ctx.x_is_broadcast = x.dim() < weight.dim()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        _sentinel(x, layers=1),
        _input_of(x, weight, up),
        weight,
        up,
        preact if ctx.saves_preact else y if ctx.activation else None,
    )


def _setup_mlp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight1, _, weight2, _, ctx.activation, _, _, up, _, ctx.half = _padded(inputs, _MLP_INPUTS)
    _, hidden, preact = output
    ctx.is_gated = up is not None or ctx.half is not None
    ctx.saves_preact = needs_preact(ctx.activation) or ctx.is_gated
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        _sentinel(x, layers=2),
        _input_of(x, weight1, up),
        weight1,
        up,
        weight2,
        _input_of(hidden, weight2),
        preact if ctx.saves_preact else hidden,
    )


def _setup_group(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weights = inputs[0], [weight for weight in inputs[2::2] if weight is not None]
    ctx.x_shape = x.shape
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(_sentinel(x, layers=3), _input_of(x, *weights), *weights)


def _setup_fp8_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, values, scales, _ = inputs
    ctx.inner = x.shape[1]
    ctx.save_for_backward(_sentinel(x, layers=1), values, scales)


def _padded(values: Sequence[Any], count: int) -> tuple[Any, ...]:
    """A call may leave out its last inputs, which are then None."""
    return *values, *(None,) * (count - len(values))


def _input_of(x: Tensor, *weights: Tensor | None) -> Tensor | None:
    """x, if the gradient of one of these weights needs it."""
    for weight in weights:
        if weight is not None and weight.requires_grad:
            return x
    return None


def _sentinel(x: Tensor, layers: int) -> Tensor | None:
    """An empty tensor whose shape tells which function saved it, if anything hooks saved tensors.

    Activation checkpointing compares saved tensors by their shapes alone. If a hook is added or
    removed before the recomputation, the layers fuse differently and save other tensors. With this
    one among them, checkpointing notices that even when all matrices are square.
    """
    return None if _top_saved_tensors_default_hooks(True) is None else x.new_empty((0, layers))


def _backend_of(saved: Tensor, dtype: torch.dtype) -> Backend | None:
    """None while a compiler traces the backward pass."""
    if type(saved) not in PLAIN_TYPES or torch.compiler.is_compiling():
        return None
    return select_backend(saved.device, dtype)


def _direct_backend(weight: Tensor, gradients: Gradients) -> Backend | None:
    """The prepared back end, if these gradients may go to it without torch's dispatcher."""
    if not (backend := _backend_of(weight, weight.dtype)):
        return None
    backend.prepare_thread()  # Autograd's own thread for a GPU may have no CUDA context yet.
    is_direct = _may_fuse() and operators.is_eager()
    return backend if is_direct and all(map(_is_in_memory, gradients)) else None


def _is_in_memory(gradient: Tensor | None) -> bool:
    """The gradients of `is_grads_batched` have no address, and nor do torch's lazy zeros."""
    if gradient is None:
        return True
    return type(gradient) is Tensor and _has_storage(gradient) and gradient.data_ptr() != 0


def _may_fuse() -> bool:
    """The fused backward kernels cannot be differentiated, as `create_graph=True` would need."""
    return not torch.is_grad_enabled()


def _activation_backward(
    grad_y: Tensor | None,
    grad_preact: Tensor | None,
    preact: Tensor,
    activation: Activation,
    is_gated: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The pre-activation's total gradient, and the bias gradient if the same kernel gave it."""
    if grad_y is None or not (activation or is_gated):
        return _add(grad_y, grad_preact), None
    if activation and grad_preact is None and _may_fuse():
        result, grad_bias = operators.ACTIVATION_BACKWARD(
            rows_of(grad_y), rows_of(preact), activation
        )
        return result.view(preact.shape), grad_bias
    return _add(preact_gradient(grad_y, preact, activation), grad_preact), None


def _batch_backward(
    ctx: Any,
    grad_preact: Tensor | None,
    grad_bias: Tensor | None,
    x: Tensor,
    weight: Tensor,
    needs_x: bool,
    *needs: bool,
) -> Gradients:
    if grad_preact is None:
        return None, None, None
    grad_bias = grad_preact.sum(-2) if ctx.bias_is_batched else grad_bias
    grad_x, *others = affine_backward(
        grad_preact, grad_bias, x, weight, needs_x and not ctx.x_is_broadcast, *needs
    )
    if needs_x and ctx.x_is_broadcast:  # one GEMM rounds the sum over the batch only once
        count, rows, columns = grad_preact.shape
        grad_x = grad_preact.transpose(0, 1).reshape(rows, count * columns) @ rows_of(weight)
    return grad_x, *others


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


for _operator, _function, _setup in (
    (operators.LINEAR, LinearFunction, _setup_linear),
    (operators.MLP, MlpFunction, _setup_mlp),
    (operators.GROUP, GroupFunction, _setup_group),
    (operators.FP8_LINEAR, Fp8WeightFunction, _setup_fp8_linear),
):
    torch.library.register_autograd(_operator, _function.backward, setup_context=_setup)
