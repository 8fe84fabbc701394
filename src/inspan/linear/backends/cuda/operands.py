"""A call's tensors as the kernels need them, and the keys that tell calls apart."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.linear.backends.cuda.problem import ALIGNMENT, Layout, layout_of
from inspan.linear.precisions import Fp8Weight, fp8_size
from inspan.linear.projection import PLAIN_TYPES, Projection


def key_of(
    x: Tensor,
    layers: Sequence[Projection],
    extra: Tensor | None,
    options: tuple[Any, ...],
    is_unchecked: bool = False,
) -> Hashable:
    """All that a call's `Problem` and its validation depend on. Every call makes one.

    A call that `is_unchecked` gets None if it needs more than a plan: if an operand is no ordinary
    tensor, needs a gradient, or is a weight to be quantised.
    """
    key: list[Any] = [options]
    tensors: list[Tensor | None] = []
    for layer in layers:
        weight: Any = layer.weight
        if type(weight) is Fp8Weight:
            key.append((layer.precision, weight.out_features, weight.in_features))
            tensors += weight.values, weight.scales, layer.bias
        elif layer.precision == "fp8":  # taking its address would void its snapshot
            return None
        else:
            key.append(layer.precision)
            tensors += weight, layer.bias
    tensors += x, extra  # last, since a weight is likelier to end the loop
    records = is_unchecked and torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            continue
        if type(tensor) not in PLAIN_TYPES and is_unchecked:
            return None
        if records and tensor.requires_grad:
            return None
        key += (
            tensor.shape,
            tensor.is_contiguous() or tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() % ALIGNMENT,
            tensor.is_neg(),
        )
    return tuple(key)


def dense(tensor: Tensor) -> Tensor:
    """The same values, contiguous and at an aligned address."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def with_input_layout(x: Tensor, is_batch: bool) -> tuple[Tensor, Layout]:
    """x or a copy, in the same shape, whose memory is that of row-major matrices."""
    x = x.resolve_neg()
    matrices = x if is_batch else x.reshape(-1, x.shape[-1])
    layout = layout_of(matrices)
    if layout is None or layout.transposed:
        return with_input_layout(x.contiguous(), is_batch)
    return x if matrices.data_ptr() == x.data_ptr() else matrices.view(x.shape), layout


def with_one_layout(layers: Sequence[Projection]) -> tuple[list[Projection], Layout]:
    """The layers, with dense biases and with weights that all have one layout."""
    weights, layouts = zip(*(_with_weight_layout(layer.weight) for layer in layers), strict=True)
    if len({layout._replace(aligned=True) for layout in layouts}) > 1:
        weights, layouts = zip(*(_with_weight_layout(w.contiguous()) for w in weights), strict=True)
    readable = [
        Projection(weight, None if layer.bias is None else dense(layer.bias), layer.precision)
        for weight, layer in zip(weights, layers, strict=True)
    ]
    return readable, layouts[0]._replace(aligned=all(layout.aligned for layout in layouts))


def _with_weight_layout(weight: Tensor | Fp8Weight) -> tuple[Any, Layout]:
    if isinstance(weight, Fp8Weight):
        readable = weight._replace(values=dense(weight.values), scales=dense(weight.scales))
        return readable, Layout(fp8_size(weight.in_features))
    weight = weight.resolve_neg()
    layout = layout_of(weight)
    return _with_weight_layout(weight.contiguous()) if layout is None else (weight, layout)
