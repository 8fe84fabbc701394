"""A `CircuitFunction` under torch, with the least host time for a plain training step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from inspan.quantum.plugin.convert.parameters import is_traced, to_array
from inspan.quantum.plugin.gradients.frameworks import torch_products
from inspan.quantum.plugin.gradients.frameworks.torch_products import flat, read
from inspan.quantum.plugin.gradients.function import CircuitFunction, Operand
from inspan.quantum.plugin.gradients.point import Point
from inspan.quantum.plugin.gradients.products import Kind, Products
from inspan.quantum.plugin.gradients.wiring import flattened

_HOST = torch.device("cpu")


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    tensors = [
        each if isinstance(each, torch.Tensor) else torch.from_numpy(np.array(each))
        for each in operands
    ]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), _HOST)
    is_transformed, records = torch_products.is_transformed(), torch.is_grad_enabled()
    function = function.narrowed(
        tuple(
            Operand(
                tensor.shape,
                tensor.is_complex(),
                is_traced(tensor) if is_transformed else records and tensor.requires_grad,
            )
            for tensor in tensors
        )
    )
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
        ctx.device, ctx.homes = (
            device,
            [each.device if each.requires_grad else None for each in operands],
        )
        ctx.save_for_backward(*(each if each.requires_grad else None for each in operands))
        ctx.point = Point(function, np.array(flattened(list(map(to_array, operands)), 1)))
        (results,) = ctx.point.results(function.is_trainable)
        return tuple(torch.from_numpy(each.read(results)).to(device) for each in function.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        point, places = ctx.point, zip(ctx.point.function.inputs, ctx.homes, strict=True)
        if torch.is_grad_enabled() or torch_products.is_transformed(*cotangents):
            products, weights = Products(point.function, point), flat(cotangents, ctx.device)
            traced = torch_products.product(products, Kind.REVERSE, _traced_values(ctx), weights)
            return None, None, *(home and read(each, traced).to(home) for each, home in places)
        if not point.function.is_trainable:
            gradient = np.zeros(point.function.value_count)
        else:
            (gradient,) = point.vjp(flattened(list(map(to_array, cotangents)), 1))
        gradients = (
            home and torch.from_numpy(each.read(gradient)).to(home) for each, home in places
        )
        return None, None, *gradients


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
