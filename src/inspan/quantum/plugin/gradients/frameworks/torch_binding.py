"""A `CircuitFunction` under torch, with the least host time for a plain training step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from inspan.quantum.plugin.convert.parameters import is_traced
from inspan.quantum.plugin.gradients.frameworks import torch_products
from inspan.quantum.plugin.gradients.frameworks.torch_products import flat, read
from inspan.quantum.plugin.gradients.function import CircuitFunction, Operand
from inspan.quantum.plugin.gradients.point import point_at
from inspan.quantum.plugin.gradients.products import Kind, Products
from inspan.quantum.plugin.gradients.wiring import Layout, flattened
from inspan.quantum.plugin.torch_capture import refuse_capture, uncompiled

_HOST = torch.device("cpu")


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    refuse_capture()
    is_transformed, records = torch_products.is_transformed(), torch.is_grad_enabled()
    device, tensors, pattern = _HOST, [], []
    for operand in operands:
        tensor = (
            operand if isinstance(operand, torch.Tensor) else torch.from_numpy(np.array(operand))
        )
        if device is _HOST and not tensor.is_cpu:
            device = tensor.device
        needs_gradient = is_traced(tensor) if is_transformed else records and tensor.requires_grad
        tensors.append(tensor)
        pattern.append(Operand(tensor.shape, tensor.is_complex(), needs_gradient))
    function = function.narrowed(tuple(pattern))
    if not is_transformed:
        return list(_Call.apply(function, device, *tensors))  # type: ignore[no-untyped-call]
    results = torch_products.product(Products(function), Kind.FORWARD, flat(tensors, device))
    return [read(layout, results) for layout in function.outputs]


class _Call(torch.autograd.Function):
    """One node from the operands to the results. It passes on all but a plain backward pass."""

    @staticmethod
    def forward(
        ctx: Any, function: CircuitFunction, device: torch.device, *operands: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        trained = [each if each.requires_grad else None for each in operands]
        ctx.save_for_backward(*trained)
        ctx.device, ctx.homes = device, [None if each is None else each.device for each in trained]
        if device is not _HOST and function.takes_tensors_on(device):
            values: Any = flat(operands, device)
        else:
            values = _flat_array(operands).copy()
        ctx.point = point = point_at(function, values)
        results = point.results(function.is_trainable)
        return tuple(_tensor(layout, results, device) for layout in function.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if is_dynamo_compiling():
            return uncompiled(_Call.backward)(ctx, *cotangents)
        refuse_capture()
        point, function = ctx.point, ctx.point.function
        places, on_host = (
            zip(function.inputs, ctx.homes, strict=True),
            type(point.values) is np.ndarray,
        )
        if torch.is_grad_enabled() or torch_products.is_transformed(*cotangents):
            products, weights = (
                Products(function, point if on_host else None),
                flat(cotangents, ctx.device),
            )
            traced = torch_products.product(products, Kind.REVERSE, _traced_values(ctx), weights)
            return None, None, *(home and read(each, traced).to(home) for each, home in places)
        if not function.is_trainable:
            gradient = point.values * 0
        else:
            gradient = point.vjp(
                _flat_array(cotangents) if on_host else flat(cotangents, ctx.device)
            )
        return None, None, *[home and _tensor(each, gradient, home) for each, home in places]


def _flat_array(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    arrays = [(t.float() if t.dtype is torch.bfloat16 else t).numpy(force=True) for t in tensors]
    return flattened(arrays, 1)


def _tensor(layout: Layout, vector: Any, device: torch.device) -> torch.Tensor:
    """It is no view in torch's eyes, or it could not be changed in place."""
    if type(vector) is not np.ndarray:
        return read(layout, vector).detach().to(device)
    tensor = torch.from_numpy(layout.read(vector[0]))
    return tensor if device.type == "cpu" else tensor.to(device)


def _traced_values(ctx: Any) -> torch.Tensor:
    """The forward pass's numbers, with the operands' history.

    Torch refuses saved tensors that have changed in place, so they are read only if they must be.
    """
    values = torch.as_tensor(ctx.point.values, device=ctx.device)
    if not torch.is_grad_enabled():
        return values
    pairs = zip(ctx.saved_tensors, ctx.point.function.inputs, strict=True)
    live = flat([values[0, at.span] if saved is None else saved for saved, at in pairs], ctx.device)
    return values + (live - live.detach())
