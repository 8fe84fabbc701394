"""Flattening a call's operands to matrices, or to one batch of them."""

import math

import torch
from torch import Tensor

from inspan.linear.validation import batch_shape

_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def from_rows(y: Tensor, x: Tensor) -> Tensor:
    """Gives a matrix the leading dimensions that `as_rows` took from x."""
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def fresh_from_rows(y: Tensor, x: Tensor) -> Tensor:
    """`from_rows` for a y that nothing else holds, so that the result need not be a view.

    FSDP2's hooks on a module's output are lost if that is a view and is changed in place.
    """
    return y if x.dim() == 2 else _UNSAFE_VIEW(y, (*x.shape[:-1], y.shape[1]))


def flatten_batch(
    x: Tensor, weight: Tensor, bias: Tensor | None, keeps_shared_x: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor | None]:
    """Returns the result's shape, and the operands with at most one batch dimension.

    With `keeps_shared_x`, an x that the whole batch shares stays a matrix. If it were expanded, its
    gradient would be rounded once for each matrix of the batch.
    """
    columns, inner = weight.shape[-2:]
    batch = batch_shape(x, weight)
    shape = *batch, *x.shape[-2:-1], columns
    count, rows = math.prod(batch), x.shape[-2] if x.dim() > 1 else 1
    if math.prod(weight.shape[:-2]) == 1:  # one tall GEMM is faster than a batched one
        flat_bias = None if bias is None else bias.reshape(columns)
        return shape, as_rows(x), weight.reshape(columns, inner), flat_bias
    if keeps_shared_x and math.prod(x.shape[:-2]) == 1:
        x = x.reshape(rows, inner)
    else:
        x = x.expand(*batch, rows, inner).reshape(count, rows, inner)
    weight = weight.expand(*batch, columns, inner).reshape(count, columns, inner)
    if bias is not None and bias.dim() > 1:
        bias = bias.expand(*batch, columns).reshape(count, columns)
    return shape, x, weight, bias
