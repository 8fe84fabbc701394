"""Autograd for the operators. Calling `apply` does the same as an operator, in less host time.

z and the hidden layer are outputs, though users never see them. That puts them in the graph, so
when a gradient is differentiated again, what flows into them comes back here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import operators
from inspan.linear.activations import ACTIVATIONS, Activation, needs_z
from inspan.linear.backends import select_backend

Gradients = tuple[Tensor | None, ...]


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = operators.linear(*inputs)
        _remember_linear(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        mark, x, weight, z = ctx.saved_tensors
        _prepare_thread(mark)
        of_y, of_z = gradients
        of_z, sums = _through_activation(of_y, of_z if ctx.keep else None, z, ctx.activation)
        if ctx.bias_is_batched:
            sums = of_z.sum(-2) if of_z is not None else None
        needs_x, *needs = ctx.needs_input_grad[:3]
        of_x, *others = through_layer(of_z, sums, x, weight, needs_x and not ctx.shares_x, *needs)
        if needs_x and ctx.shares_x and of_z is not None:
            of_x = _through_all_matrices(of_z, weight)
        return of_x, *others, *(None,) * 6


class MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = operators.mlp(*inputs)
        _remember_mlp(ctx, inputs, output)
        return output

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        mark, x, weight1, weight2, hidden, z = ctx.saved_tensors
        _prepare_thread(mark)
        of_y, of_hidden, of_z = gradients
        first, second = ctx.needs_input_grad[:3], ctx.needs_input_grad[3:5]
        of_z, sums = of_z if needs_z(ctx.activation) else None, None
        _, *of_second = through_layer(of_y, None, hidden, weight2, False, *second)
        if not any(first):
            of_z = None
        elif of_y is not None and of_hidden is None and of_z is None and _may_fuse():
            of_z, sums = operators.BACKPROPAGATE(of_y, weight2, z, ctx.activation)
        else:
            of_hidden = _add(None if of_y is None else of_y @ weight2, of_hidden)
            of_z, sums = _through_activation(of_hidden, of_z, z, ctx.activation)
        return *through_layer(of_z, sums, x, weight1, *first), *of_second, None, None


def _remember_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.activation, _, ctx.keep, *_ = inputs
    if needs_z(ctx.activation) and not ctx.keep:
        raise RuntimeError(
            "This layer was traced without gradients, so it keeps nothing for a backward pass. "
            "Run it under torch.no_grad(), or trace it again with gradients."
        )
    y, z = output
    ctx.bias_is_batched = bias is not None and bias.dim() > 1
    ctx.shares_x = x.dim() < weight.dim()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        _mark(x, layers=1),
        x if ctx.needs_input_grad[1] else None,
        weight,
        z if ctx.keep else y if ctx.activation else None,
    )


def _remember_mlp(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight1, _, weight2, _, ctx.activation, _ = inputs
    _, hidden, z = output
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        _mark(x, layers=2),
        x if ctx.needs_input_grad[1] else None,
        weight1,
        weight2,
        hidden if ctx.needs_input_grad[3] else None,
        z if needs_z(ctx.activation) else hidden,
    )


def _mark(x: Tensor, layers: int) -> Tensor:
    """Checkpointing matches saved tensors by their shapes alone.

    If a hook comes or goes before the recomputation, that takes another route and saves other
    tensors. This one makes sure that checkpointing notices, even when all are square.
    """
    return x.new_empty((0, layers))


def _prepare_thread(like: Tensor) -> None:
    """Autograd has a thread of its own for each GPU, and this may be its first work."""
    if type(like) is Tensor and not torch.compiler.is_compiling():
        select_backend(like.device, like.dtype).prepare_thread()


def _may_fuse() -> bool:
    """The fused kernels have no derivatives of their own."""
    return not torch.is_grad_enabled()


def _through_activation(
    of_y: Tensor | None, of_z: Tensor | None, z: Tensor, activation: Activation
) -> tuple[Tensor | None, Tensor | None]:
    """All of z's gradient, and its sum over rows if that came with it."""
    if of_y is None:
        return of_z, None
    if activation and of_z is None and _may_fuse():
        result, sums = operators.DERIVE(_rows(of_y), _rows(z), activation)
        return result.view(z.shape), sums
    return _add(ACTIVATIONS[activation].derive(of_y, z), of_z), None


def through_layer(
    of_z: Tensor | None,
    sums: Tensor | None,
    x: Tensor,
    weight: Tensor,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
) -> Gradients:
    if of_z is None:
        return None, None, None
    of_weight = None
    if needs_weight:  # laid out like the weight, or autograd would copy it
        is_transposed = weight.stride(-1) > weight.stride(-2)
        left, right = (x, of_z) if is_transposed else (of_z, x)
        of_weight = left.transpose(-1, -2) @ right
        of_weight = of_weight.transpose(-1, -2) if is_transposed else of_weight
    if needs_bias and sums is None:
        sums = _rows(of_z).sum(0)
    return of_z @ weight if needs_x else None, of_weight, sums if needs_bias else None


def _through_all_matrices(of_z: Tensor, weight: Tensor) -> Tensor:
    """The gradient of an x that a batch shares. As one product, it is rounded only once."""
    count, rows, columns = of_z.shape
    return of_z.transpose(0, 1).reshape(rows, count * columns) @ _rows(weight)


def _rows(matrices: Tensor) -> Tensor:
    """Batched gradients support neither `flatten` nor `mT`."""
    if matrices.dim() == 2:
        return matrices
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


torch.library.register_autograd(
    operators.LINEAR, LinearFunction.backward, setup_context=_remember_linear
)
torch.library.register_autograd(operators.MLP, MlpFunction.backward, setup_context=_remember_mlp)
