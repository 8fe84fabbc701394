"""Differentiable collectives. A gradient is that of the sum of all ranks' losses.

Each is a linear map with real coefficients, so its backward pass is the transposed collective, for
complex tensors too, and is differentiable in turn. Reductions that are not linear gather first.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import ReduceOp

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.distributed import collectives
from inspan.distributed.collectives import Group, Op
from inspan.distributed.runtime.arguments import reduction_of
from inspan.distributed.runtime.communicator import communicator_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Map = Callable[..., Sequence[Tensor]]
_FOLDS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "prod": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, apply: _Map, transposed: _Map, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.maps = transposed, apply
        return tuple(apply(*inputs))

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_apply(ctx.maps[0], ctx.maps[1], gradients)


def _refusable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Tells the other ranks if this one fails on its way to the collective."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        given: dict[str, Any] = dict(zip(names, arguments, strict=False)) | options
        if communicator := communicator_of(given.get("group")):
            with communicator.refusing(function.__name__, list(given.values())):
                return function(*arguments, **options)
        return function(*arguments, **options)

    return call


@_refusable
def all_reduce(tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None) -> Tensor:
    """The reduction of all ranks' tensors, as a new tensor."""
    name, factor = reduction_of(op, tensor.dtype)
    if name in _FOLDS and _is_differentiable(tensor):
        return _FOLDS[name](torch.stack(all_gather(tensor, group)), 0)

    def apply(input: Tensor) -> list[Tensor]:
        collectives.all_reduce(output := _copy(input), name, group)
        return [output]

    return _apply(apply, apply, [tensor if factor is None else tensor * factor])[0]


@_refusable
def broadcast(tensor: Tensor, src: int, group: Group = None) -> Tensor:
    """The tensor of the rank `src`, as a new tensor."""

    def apply(input: Tensor) -> list[Tensor]:
        collectives.broadcast(output := _copy(input), src, group)
        return [output]

    def transposed(input: Tensor) -> list[Tensor]:
        collectives.reduce(output := _copy(input), src, group=group)
        return [output if torch_distributed.get_rank() == src else output.zero_()]

    return _apply(apply, transposed, [tensor])[0]


@_refusable
def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    """Each rank's tensor. All have one shape."""
    shapes = [tensor.shape] * torch_distributed.get_world_size(group)
    return _apply(_gathering(shapes, group), _scattering("sum", group), [tensor])


@_refusable
def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: Op = ReduceOp.SUM, group: Group = None
) -> Tensor:
    """On rank r, the reduction of all ranks' `input_list[r]`. `output` gets its values too."""
    name, factor = reduction_of(op, output.dtype)
    inputs = [each if factor is None else each * factor for each in input_list]
    rank, size = torch_distributed.get_rank(group), torch_distributed.get_world_size(group)
    if name in _FOLDS and _is_differentiable(output):
        parts = all_to_all([torch.empty_like(inputs[rank]) for _ in inputs], inputs, group)
        result = _FOLDS[name](torch.stack(parts), 0)
    else:
        maps = (
            _scattering("sum" if name == "avg" else name, group),
            _gathering(_shapes(inputs), group),
        )
        (result,) = _apply(*maps, inputs)
        result = result / size if name == "avg" else result
    return _also_in([output], [result.reshape(output.shape)])[0]


@_refusable
def all_to_all(
    output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], group: Group = None
) -> tuple[Tensor, ...]:
    """On rank r, each rank's `input_tensor_list[r]`. The outputs get their values too."""

    def towards(shapes: list[torch.Size]) -> _Map:
        def apply(*inputs: Tensor) -> list[Tensor]:
            outputs = [inputs[0].new_empty(shape) for shape in shapes]
            collectives.all_to_all(outputs, inputs, group)
            return outputs

        return apply

    maps = towards(_shapes(output_tensor_list)), towards(_shapes(input_tensor_list))
    return _also_in(output_tensor_list, _apply(*maps, input_tensor_list))


@_refusable
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
) -> Tensor:
    """As `all_to_all`, with the lists cut along the first dimension."""

    def towards(shape: torch.Size, *splits: Any) -> _Map:
        def apply(sent: Tensor) -> list[Tensor]:
            collectives.all_to_all_single(
                received := sent.new_empty(shape), sent, *splits, group=group
            )  # type: ignore[misc]
            return [received]

        return apply

    there = towards(output.shape, output_split_sizes, input_split_sizes)
    back = towards(input.shape, input_split_sizes, output_split_sizes)
    return _also_in([output], _apply(there, back, [input]))[0]


def _gathering(shapes: list[torch.Size], group: Group) -> _Map:
    def apply(input: Tensor) -> list[Tensor]:
        outputs = [input.new_empty(shape) for shape in shapes]
        collectives.all_gather(outputs, input, group)
        return outputs

    return apply


def _scattering(op: str, group: Group) -> _Map:
    def apply(*inputs: Tensor) -> list[Tensor]:
        output = inputs[0].new_empty(inputs[torch_distributed.get_rank(group)].shape)
        collectives.reduce_scatter(output, inputs, op, group)
        return [output]

    return apply


def _apply(apply: _Map, transposed: _Map, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = _Linear.apply(apply, transposed, *inputs)  # type: ignore[no-untyped-call]
    return results


def _also_in(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    for output, result in zip(outputs, results, strict=True):
        if output.dtype != result.dtype:
            raise ValueError(f"Expected an output of {result.dtype}, but got {output.dtype}.")
        output.detach().copy_(result.detach())
    return tuple(results)


def _is_differentiable(tensor: Tensor) -> bool:
    """By dtype alone, since all ranks must take the same way."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _shapes(tensors: Sequence[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
