"""The operators' backward passes.

Each is both an `autograd.Function`, whose `apply` takes less host time than an operator, and the
autograd formula of that operator.

The pre-activation and the hidden layer are outputs, though users never see them. That puts them in
the graph, so a double backward pass sends their gradients back here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import operators
from inspan.linear.activations import ACTIVATIONS, Activation, needs_preact
from inspan.linear.backends import select_backend

Gradients = tuple[Tensor | None, ...]


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = operators.linear(*inputs)
        _setup_linear(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        sentinel, x, weight, preact = ctx.saved_tensors
        _prepare_thread(sentinel)
        grad_y, grad_preact = gradients
        grad_preact, grad_bias = _activation_backward(
            grad_y, grad_preact if ctx.saves_preact else None, preact, ctx.activation
        )
        if ctx.bias_is_batched:
            grad_bias = grad_preact.sum(-2) if grad_preact is not None else None
        needs_x, *needs = ctx.needs_input_grad[:3]
        grad_x, *others = affine_backward(
            grad_preact, grad_bias, x, weight, needs_x and not ctx.x_is_broadcast, *needs
        )
        if needs_x and ctx.x_is_broadcast and grad_preact is not None:
            grad_x = _broadcast_x_backward(grad_preact, weight)
        return grad_x, *others, *(None,) * 6


class MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = operators.mlp(*inputs)
        _setup_mlp(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        sentinel, x, weight1, weight2, hidden, preact = ctx.saved_tensors
        _prepare_thread(sentinel)
        grad_y, grad_hidden, grad_preact = gradients
        needs1, needs2 = ctx.needs_input_grad[:3], ctx.needs_input_grad[3:5]
        grad_preact, grad_bias1 = grad_preact if needs_preact(ctx.activation) else None, None
        _, *grads2 = affine_backward(grad_y, None, hidden, weight2, False, *needs2)
        if not any(needs1):
            grad_preact = None
        elif grad_y is not None and grad_hidden is None and grad_preact is None and _may_fuse():
            grad_preact, grad_bias1 = operators.GEMM_ACTIVATION_BACKWARD(
                grad_y, weight2, preact, ctx.activation
            )
        else:
            grad_hidden = _add(None if grad_y is None else grad_y @ weight2, grad_hidden)
            grad_preact, grad_bias1 = _activation_backward(
                grad_hidden, grad_preact, preact, ctx.activation
            )
        return *affine_backward(grad_preact, grad_bias1, x, weight1, *needs1), *grads2, None, None


def _setup_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.activation, _, ctx.saves_preact, *_ = inputs
    if needs_preact(ctx.activation) and not ctx.saves_preact:
        raise RuntimeError(
            "This layer was traced without gradients, so it keeps nothing for a backward pass. "
            "Run it under torch.no_grad(), or trace it again with gradients."
        )
    y, preact = output
    ctx.bias_is_batched = bias is not None and bias.dim() > 1
    ctx.x_is_broadcast = x.dim() < weight.dim()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        _sentinel(x, layers=1),
        x if ctx.needs_input_grad[1] else None,
        weight,
        preact if ctx.saves_preact else y if ctx.activation else None,
    )


def _setup_mlp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight1, _, weight2, _, ctx.activation, _ = inputs
    _, hidden, preact = output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        _sentinel(x, layers=2),
        x if ctx.needs_input_grad[1] else None,
        weight1,
        weight2,
        hidden if ctx.needs_input_grad[3] else None,
        preact if needs_preact(ctx.activation) else hidden,
    )


def _sentinel(x: Tensor, layers: int) -> Tensor:
    """An empty tensor whose shape tells which function saved it.

    Activation checkpointing compares saved tensors by their shapes alone. If a hook is added or
    removed before the recomputation, the layers fuse differently and save other tensors. With this
    one among them, checkpointing notices that even when all matrices are square.
    """
    return x.new_empty((0, layers))


def _prepare_thread(like: Tensor) -> None:
    """Autograd has its own thread for each GPU, which may have no CUDA context yet."""
    if type(like) is Tensor and not torch.compiler.is_compiling():
        select_backend(like.device, like.dtype).prepare_thread()


def _may_fuse() -> bool:
    """The fused backward kernels cannot be differentiated, as `create_graph=True` would need."""
    return not torch.is_grad_enabled()


def _activation_backward(
    grad_y: Tensor | None, grad_preact: Tensor | None, preact: Tensor, activation: Activation
) -> tuple[Tensor | None, Tensor | None]:
    """The pre-activation's total gradient, and the bias gradient if the same kernel gave it."""
    if grad_y is None:
        return grad_preact, None
    if activation and grad_preact is None and _may_fuse():
        result, grad_bias = operators.ACTIVATION_BACKWARD(_rows(grad_y), _rows(preact), activation)
        return result.view(preact.shape), grad_bias
    return _add(ACTIVATIONS[activation].backward(grad_y, preact), grad_preact), None


def affine_backward(
    grad_preact: Tensor | None,
    grad_bias: Tensor | None,
    x: Tensor,
    weight: Tensor,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
) -> Gradients:
    """The gradients of x, the weight and the bias. Pass `grad_bias` if it is known already."""
    if grad_preact is None:
        return None, None, None
    grad_weight = None
    if needs_weight:  # it gets the weight's layout, or autograd would copy it
        is_transposed = weight.stride(-1) > weight.stride(-2)
        left, right = (x, grad_preact) if is_transposed else (grad_preact, x)
        grad_weight = left.transpose(-1, -2) @ right
        grad_weight = grad_weight.transpose(-1, -2) if is_transposed else grad_weight
    if needs_bias and grad_bias is None:
        grad_bias = _rows(grad_preact).sum(0)
    return grad_preact @ weight if needs_x else None, grad_weight, grad_bias if needs_bias else None


def _broadcast_x_backward(grad_preact: Tensor, weight: Tensor) -> Tensor:
    """The gradient of an x that a batch of weights shares. One GEMM rounds it only once."""
    count, rows, columns = grad_preact.shape
    return grad_preact.transpose(0, 1).reshape(rows, count * columns) @ _rows(weight)


def _rows(matrices: Tensor) -> Tensor:
    """Uses `reshape`, since the tensors of `is_grads_batched` have neither `flatten` nor `mT`."""
    if matrices.dim() == 2:
        return matrices
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


torch.library.register_autograd(
    operators.LINEAR, LinearFunction.backward, setup_context=_setup_linear
)
torch.library.register_autograd(operators.MLP, MlpFunction.backward, setup_context=_setup_mlp)
