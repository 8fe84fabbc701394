"""The classical Jacobian of a circuit's parameters under autograd and torch, and so its metric."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import pennylane as qml
import torch
from autograd.core import VJPNode, backward_pass
from autograd.tracer import getval, isbox, new_box, trace_stack
from pennylane.exceptions import QuantumFunctionError

from inspan.quantum.plugin.convert.parameters import has_tangent, is_traced, is_tracer, to_array
from inspan.quantum.plugin.metric.geometry import Geometry, derivative_error

_ROWS_AT_ONCE = 1 << 9  # Each intermediate of a batched backward pass has this many copies.


def under_autograd(geometry: Geometry, arguments: Sequence[Any]) -> Any:
    """Autograd has no batched pass. So each parameter walks back over just its own ancestors."""
    if any(map(isbox, arguments)):
        raise derivative_error()
    flat = np.concatenate([np.asarray(argument, float).ravel() for argument in arguments])
    with trace_stack.new_trace() as trace:
        root, boxes, end = new_box(qml.numpy.array(flat), trace, VJPNode.new_root()), [], 0
        for argument in arguments:
            start, end = end, end + np.size(argument)
            boxes.append(root[start:end].reshape(np.shape(argument)))
        parameters = geometry.parameters(boxes, isbox)
    if any(box._trace != trace or isbox(box._value) for box in parameters):
        raise derivative_error()
    distinct = {id(box): box for box in parameters}
    rows = {key: _rows_of(box) for key, box in distinct.items()}
    values = np.concatenate([[], *(np.ravel(getval(box)) for box in parameters)])
    jacobian = np.array([row for box in parameters for row in rows[id(box)]])
    return qml.numpy.array(geometry.tensor(values, jacobian))


def _rows_of(box: Any) -> list[np.ndarray]:
    rows = []
    for index in np.ndindex(box.shape):
        unit = np.zeros(box.shape)
        unit[index] = 1
        rows.append(np.asarray(backward_pass(unit, box._node)))
    return rows


def under_torch(geometry: Geometry, arguments: Sequence[Any]) -> torch.Tensor:
    _refuse_transforms(arguments)
    given = [torch.as_tensor(argument) for argument in arguments]
    given = [each if each.is_floating_point() else each.double() for each in given]
    recorded = [each for each in given if is_traced(each)]
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [each.detach().clone().requires_grad_() for each in given]
        parameters = geometry.parameters(leaves, _is_recorded)
        _refuse_transforms(parameters)
        parts = [each.reshape(-1).to(given[0].device, torch.float64) for each in parameters]
        values = torch.cat(parts) if parts else torch.zeros(0)
        jacobian = _torch_jacobian(values, leaves) if len(values) else values
    tensor = torch.from_numpy(geometry.tensor(to_array(values), to_array(jacobian)))
    dtype = reduce(torch.promote_types, (each.dtype for each in given))
    tensor = tensor.to(given[0].device, dtype)
    result: torch.Tensor = _NoDerivative.apply(tensor, values, *recorded)  # type: ignore[no-untyped-call]
    return result


def _refuse_transforms(values: Sequence[Any]) -> None:
    if any(map(has_tangent, values)):
        raise derivative_error()
    if any(map(is_tracer, values)):
        raise QuantumFunctionError(
            "inspan.quantum.metric_tensor has no derivatives, and does not run inside torch.func "
            "or torch.vmap. Call it outside, for one set of arguments at a time."
        )


def _is_recorded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_traced(value)


def _torch_jacobian(values: torch.Tensor, leaves: Sequence[torch.Tensor]) -> torch.Tensor:
    def pull_back(units: torch.Tensor) -> torch.Tensor:
        batch = units.shape[:-1]
        gradients = torch.autograd.grad(
            values, leaves, units, True, allow_unused=True, is_grads_batched=bool(batch)
        )
        parts = [
            units.new_zeros((*batch, leaf.numel()))
            if gradient is None
            else gradient.to(units).reshape(*batch, leaf.numel())
            for leaf, gradient in zip(leaves, gradients, strict=True)
        ]
        return torch.cat(parts, -1)

    def rows_from(first: int) -> torch.Tensor:
        units = values.new_zeros((min(_ROWS_AT_ONCE, len(values) - first), len(values)))
        units.diagonal(first).fill_(1)
        with suppress(RuntimeError):  # A custom backward pass may not take a batch.
            return pull_back(units)
        return torch.stack(list(map(pull_back, units)))

    return torch.cat(list(map(rows_from, range(0, len(values), _ROWS_AT_ONCE))))


class _NoDerivative(torch.autograd.Function):
    """Makes a derivative of the tensor an error, where a constant would give a silent zero."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> None:
        raise derivative_error()
