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
from inspan.distributed.runtime.arguments import Group, Op, reduction_of
from inspan.distributed.runtime.communicator import communicator_of

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Map = Callable[..., Sequence[Tensor]]
_NONLINEAR_OPS: dict[str, Callable[[Tensor, int], Tensor]] = {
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


def _announcing_refusals(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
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


@_announcing_refusals
def all_reduce(tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None) -> Tensor:
    """Returns the reduction of all ranks' tensors, as a new tensor that autograd can follow.

    The gradient is that of the sum of all ranks' losses, so every rank must call `backward`.

    Args:
        tensor: This rank's input.
        op: A `ReduceOp`.
        group: The process group. By default all ranks.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> dist.nn.all_reduce(x).square().sum().backward()
        >>> x.grad
        tensor([2., 4.])
        >>> dist.destroy_process_group()
    """
    name, factor = reduction_of(op, tensor.dtype)
    if name in _NONLINEAR_OPS and _is_differentiable(tensor):
        return _NONLINEAR_OPS[name](torch.stack(all_gather(tensor, group)), 0)

    def apply(input: Tensor) -> list[Tensor]:
        collectives.all_reduce(output := _copy(input), name, group)
        return [output]

    return _apply(apply, apply, [tensor if factor is None else tensor * factor])[0]


@_announcing_refusals
def broadcast(tensor: Tensor, src: int, group: Group = None) -> Tensor:
    """Returns the tensor of the rank `src`, as a new tensor.

    Args:
        tensor: The input on `src`. On the other ranks it gives only the dtype, shape and device.
        src: The global rank that sends, and whose input gets the sum of the gradients.
        group: The process group. By default all ranks.
    """

    def apply(input: Tensor) -> list[Tensor]:
        collectives.broadcast(output := _copy(input), src, group)
        return [output]

    def transposed(input: Tensor) -> list[Tensor]:
        collectives.reduce(output := _copy(input), src, group=group)
        return [output if torch_distributed.get_rank() == src else output.zero_()]

    return _apply(apply, transposed, [tensor])[0]


@_announcing_refusals
def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    """Returns each rank's tensor, in rank order.

    Args:
        tensor: This rank's input, of the same shape on all ranks.
        group: The process group. By default all ranks.
    """
    shapes = [tensor.shape] * torch_distributed.get_world_size(group)
    return _apply(_gathering(shapes, group), _scattering("sum", group), [tensor])


@_announcing_refusals
def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: Op = ReduceOp.SUM, group: Group = None
) -> Tensor:
    """On rank r, returns the reduction of all ranks' `input_list[r]`.

    Args:
        output: Receives the result's values, but only the returned tensor is differentiable.
        input_list: A tensor for each rank.
        op: A `ReduceOp`.
        group: The process group. By default all ranks.
    """
    name, factor = reduction_of(op, output.dtype)
    inputs = [each if factor is None else each * factor for each in input_list]
    rank, size = torch_distributed.get_rank(group), torch_distributed.get_world_size(group)
    if name in _NONLINEAR_OPS and _is_differentiable(output):
        parts = all_to_all([torch.empty_like(inputs[rank]) for _ in inputs], inputs, group)
        result = _NONLINEAR_OPS[name](torch.stack(parts), 0)
    else:
        maps = (
            _scattering("sum" if name == "avg" else name, group),
            _gathering(_shapes(inputs), group),
        )
        (result,) = _apply(*maps, inputs)
        result = result / size if name == "avg" else result
    return _copy_into([output], [result.reshape(output.shape)])[0]


@_announcing_refusals
def all_to_all(
    output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], group: Group = None
) -> tuple[Tensor, ...]:
    """On rank r, returns each rank's `input_tensor_list[r]`, in rank order.

    Args:
        output_tensor_list: Receives the values, but only the returned tensors are differentiable.
        input_tensor_list: A tensor to send to each rank.
        group: The process group. By default all ranks.
    """

    def towards(shapes: list[torch.Size]) -> _Map:
        def apply(*inputs: Tensor) -> list[Tensor]:
            outputs = [inputs[0].new_empty(shape) for shape in shapes]
            collectives.all_to_all(outputs, inputs, group)
            return outputs

        return apply

    maps = towards(_shapes(output_tensor_list)), towards(_shapes(input_tensor_list))
    return _copy_into(output_tensor_list, _apply(*maps, input_tensor_list))


@_announcing_refusals
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
) -> Tensor:
    """As `all_to_all`, with single tensors that are split along their first dimension.

    Args:
        output: Receives the result's values, but only the returned tensor is differentiable.
        input: The parts for all ranks, concatenated.
        output_split_sizes: The rows that come from each rank. By default equal parts.
        input_split_sizes: The rows that go to each rank. By default equal parts.
        group: The process group. By default all ranks.
    """

    def towards(
        shape: torch.Size, received_sizes: Sequence[int] | None, sent_sizes: Sequence[int] | None
    ) -> _Map:
        def apply(sent: Tensor) -> list[Tensor]:
            received = sent.new_empty(shape)
            collectives.all_to_all_single(received, sent, received_sizes, sent_sizes, group)
            return [received]

        return apply

    there = towards(output.shape, output_split_sizes, input_split_sizes)
    back = towards(input.shape, input_split_sizes, output_split_sizes)
    return _copy_into([output], _apply(there, back, [input]))[0]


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


def _copy_into(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    for output, result in zip(outputs, results, strict=True):
        if output.dtype != result.dtype:
            raise ValueError(f"Expected an output of {result.dtype}, but got {output.dtype}.")
        output.detach().copy_(result.detach())
    return tuple(results)


def _is_differentiable(tensor: Tensor) -> bool:
    """It ignores `requires_grad`, since all ranks must take the same branch."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _shapes(tensors: Sequence[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
