"""Collectives that combine the ranks' tensors with a `ReduceOp`."""

from collections.abc import Sequence
from typing import Literal, overload

import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import ReduceOp, Work

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.distributed.runtime import calls
from inspan.distributed.runtime.arguments import Group, Op
from inspan.distributed.runtime.dispatch import submit


@overload
def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: Literal[False] = False
) -> None: ...
@overload
def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, *, async_op: Literal[True]
) -> Work: ...
@overload
def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None: ...
def all_reduce(
    tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Replaces `tensor` by the reduction of all ranks' tensors.

    Args:
        tensor: The input and the output, of any dtype and any view. A sparse one is left to torch.
        op: A `ReduceOp`.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> z = torch.tensor([1 + 2j, 3 + 4j])
        >>> dist.all_reduce(z.conj())  # with one rank, the sum is the input
        >>> z.tolist()
        [(1+2j), (3+4j)]
        >>> dist.all_reduce(z, dist.ReduceOp.AVG, async_op=True).wait()
        True
        >>> dist.destroy_process_group()
    """
    if isinstance(tensor, Tensor) and tensor.is_sparse:
        sparse_all_reduce = reports_out_of_memory(torch_distributed.all_reduce)
        work: Work | None = sparse_all_reduce(tensor, op, group, async_op)
        return work
    return submit(calls.all_reduce, group, async_op, tensor, op)


@overload
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: Literal[False] = False,
    group_dst: int | None = None,
) -> None: ...
@overload
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    *,
    async_op: Literal[True],
    group_dst: int | None = None,
) -> Work: ...
@overload
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None: ...
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Replaces `tensor` on the rank `dst` by the reduction of all ranks' tensors.

    Args:
        tensor: The input, and on `dst` the output. On the other ranks it stays as it is.
        dst: The global rank that receives the result.
        op: A `ReduceOp`.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
        group_dst: In place of `dst`, its rank within `group`.
    """
    return submit(calls.reduce, group, async_op, tensor, op, dst, group_dst)


@overload
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None: ...
def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """On rank r, fills `output` with the reduction of all ranks' `input_list[r]`.

    Args:
        output: Receives this rank's part of the result.
        input_list: A tensor for each rank. Their sizes may differ.
        op: A `ReduceOp`.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
    """
    return submit(calls.reduce_scatter, group, async_op, output, input_list, op)


@overload
def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None: ...
def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """As `reduce_scatter`, with one input. `reduce_scatter_tensor` is its other name.

    Args:
        output: Receives this rank's part of the result.
        input: An equal part for each rank, concatenated or stacked.
        op: A `ReduceOp`.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
    """
    return submit(calls.reduce_scatter_single, group, async_op, output, input, op)


reduce_scatter_tensor = reduce_scatter_single
