"""A call's tensors as the kernels need them, and the keys that tell calls apart."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.linear.backends.cuda.problem import Layout, layout_of
from inspan.linear.precisions import Fp8Weight, fp8_size
from inspan.linear.projection import ALIGNMENT, Projection


def key_of(
    x: Tensor, layers: Sequence[Projection], extra: Tensor | None, options: tuple[Any, ...]
) -> Hashable:
    """All that a call's `Problem` depends on. Unlike a `CallCache`, it ignores torch's modes."""
    key: list[Any] = [options]
    tensors = [x, extra]
    for layer in layers:
        weight = layer.weight
        key += layer.precision, layer.shape
        tensors += *(weight[:2] if isinstance(weight, Fp8Weight) else [weight]), layer.bias
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            continue
        key += (
            tensor.shape,
            tensor.is_contiguous() or tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() % ALIGNMENT,
            tensor.is_neg(),
        )
    return tuple(key)


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie contiguous, at an aligned address."""
    return tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg())


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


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
