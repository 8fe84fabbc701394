"""A `CircuitFunction` under torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.gradients.function import CircuitFunction, Evaluation
from inspan.quantum.plugin.gradients.second_order import second_derivative_error
from inspan.quantum.plugin.gradients.wiring import flattened, laid_out


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    return list(_Call.apply(function, torch.is_grad_enabled(), *operands))


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: CircuitFunction, records: bool, *operands: Any) -> Any:
        arrays = list(map(to_array, operands))
        ctx.layouts = laid_out([(a.shape, a.dtype.kind == "c") for a in arrays])
        ctx.devices = [each.device if isinstance(each, torch.Tensor) else None for each in operands]
        pattern = tuple(
            (layout.span.stop - layout.span.start, records and needed)
            for layout, needed in zip(ctx.layouts, ctx.needs_input_grad[2:], strict=True)
        )
        ctx.evaluation = Evaluation(function, flattened(arrays, 1)[0].astype(float), pattern)
        device = next((each for each in ctx.devices if each and each.type != "cpu"), "cpu")
        results = ctx.evaluation.results
        return tuple(
            torch.from_numpy(np.array(o.read(results))).to(device) for o in function.outputs
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise second_derivative_error()
        weights = flattened(list(map(to_array, cotangents)), 1)[0].astype(float)
        gradient = ctx.evaluation.vjp(weights)
        places = zip(ctx.layouts, ctx.devices, ctx.needs_input_grad[2:], strict=True)
        return (
            None,
            None,
            *(
                torch.from_numpy(layout.read(gradient)).to(device) if needed else None
                for layout, device, needed in places
            ),
        )
