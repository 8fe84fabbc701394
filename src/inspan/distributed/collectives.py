"""torch.distributed's collectives, with its signatures, for any dtype and any view."""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from inspan.core.out_of_memory import raise_if_out_of_memory, reports_out_of_memory
from inspan.distributed.runtime import calls
from inspan.distributed.runtime.communicator import Call, communicator_of
from inspan.distributed.runtime.work import Handle

Group = ProcessGroup | None
Op = Any  # torch has two types for them


def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    """Replaces `tensor` by the reduction of all ranks' tensors."""
    if isinstance(tensor, Tensor) and tensor.is_sparse:
        return reports_out_of_memory(torch_distributed.all_reduce)(tensor, op, group, async_op)
    return _submit(calls.all_reduce, group, async_op, tensor, op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Handle | None:
    """As `all_reduce` on the rank `dst`. The other ranks' tensors stay as they are."""
    return _submit(calls.reduce, group, async_op, tensor, op, dst, group_dst)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Handle | None:
    """Replaces `tensor` by that of the rank `src`."""
    return _submit(calls.broadcast, group, async_op, tensor, src, group_src)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Handle | None:
    """Fills `tensor_list[r]` with the `tensor` of rank r. Their sizes may differ."""
    return _submit(calls.all_gather, group, async_op, tensor_list, tensor)


def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Handle | None:
    """Fills the equal parts of `output_tensor` with each rank's input."""
    return _submit(calls.all_gather_single, group, async_op, output_tensor, input_tensor)


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Handle | None:
    """On the rank `dst`, fills `gather_list[r]` with the `tensor` of rank r."""
    return _submit(calls.gather, group, async_op, tensor, gather_list, dst, group_dst)


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Handle | None:
    """On rank r, fills `tensor` with `scatter_list[r]` of the rank `src`."""
    return _submit(calls.scatter, group, async_op, tensor, scatter_list, src, group_src)


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Handle | None:
    """On rank r, fills `output` with the reduction of all ranks' `input_list[r]`."""
    return _submit(calls.reduce_scatter, group, async_op, output, input_list, op)


def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Handle | None:
    """As `reduce_scatter`, with the equal parts of `input` for the list."""
    return _submit(calls.reduce_scatter_single, group, async_op, output, input, op)


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Handle | None:
    """On rank r, fills `output_tensor_list[s]` with `input_tensor_list[r]` of rank s."""
    return _submit(calls.all_to_all, group, async_op, output_tensor_list, input_tensor_list)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Handle | None:
    """As `all_to_all`, with the lists cut along the first dimension, by default equally."""
    splits = output_split_sizes, input_split_sizes
    return _submit(calls.all_to_all_single, group, async_op, output, input, *splits)


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Any:
    """Waits for all ranks."""
    communicator = communicator_of(group)
    if communicator and communicator.on_gpus and not communicator.checks_all:
        limit = {} if timeout is None else {"timeout": timeout}
        return torch_distributed.barrier(group, async_op, device_ids, **limit)
    return _submit(calls.barrier, group, async_op, timeout)


all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single


def warn_of_outsider(name: str) -> None:
    warnings.warn(f"{name} does nothing here: this rank is not in that group.", stacklevel=4)


def _submit(
    describe: Callable[..., Call], group: Group, async_op: bool, *arguments: Any
) -> Handle | None:
    communicator = communicator_of(group)
    if communicator is None:
        warn_of_outsider(describe.__name__)
        return None
    try:
        call = describe(communicator, *arguments)
    except Exception as error:
        communicator.refuse(describe.__name__, error, arguments)
        raise_if_out_of_memory(error)
        raise
    return communicator.run(call, async_op)
