"""The calls as separate steps, for whatever the fused kernels do not take."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from inspan.linear.activations import ACTIVATIONS, Activation
from inspan.linear.backends.reference import affine
from inspan.linear.functional.shapes import flatten_batch
from inspan.linear.projection import Projection, Up


def compose(
    project: Callable[[Tensor, Projection, Activation], Tensor],
    x: Tensor,
    layer: Projection,
    activation: Activation,
    up: Up | None,
    residual: Tensor | None,
) -> Tensor:
    """`run_layer`, from a function that computes one projection and its activation."""
    if isinstance(up, str):
        halves = project(x, layer, None).chunk(2, -1)
        gate, value = (1, 0) if up == "first_half" else (0, 1)
        return ACTIVATIONS[activation].apply(halves[gate]) * halves[value]
    y = project(x, layer, activation)
    if up is not None:
        return y * project(x, up, None)
    return y if residual is None else y + residual


def with_torch(x: Tensor, layer: Projection, activation: Activation) -> Tensor:
    """One projection in torch's own operations."""
    weight, apply = layer.dense_weight(x.dtype), ACTIVATIONS[activation].apply
    if weight.dim() == 2:
        return apply(functional.linear(x, weight, layer.bias))
    shape, x, weight, bias = flatten_batch(x, weight, layer.bias, keeps_shared_x=False)
    return apply(affine(x, weight, bias)).view(shape)
