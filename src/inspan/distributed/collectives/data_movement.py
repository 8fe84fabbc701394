"""Collectives that copy tensors between ranks."""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor
from torch.distributed import Work

from inspan.distributed.runtime import calls
from inspan.distributed.runtime.arguments import Group
from inspan.distributed.runtime.dispatch import submit


@overload
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: Literal[False] = False,
    group_src: int | None = None,
) -> None: ...
@overload
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    *,
    async_op: Literal[True],
    group_src: int | None = None,
) -> Work: ...
@overload
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None: ...
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Replaces `tensor` by that of the rank `src`.

    Args:
        tensor: The input on `src`, and the output on the other ranks.
        src: The global rank that sends.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
        group_src: In place of `src`, its rank within `group`.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> step = torch.tensor(7 if world.rank == 0 else 0)
        >>> dist.broadcast(step, src=0)
        >>> step
        tensor(7)
        >>> dist.destroy_process_group()
    """
    return submit(calls.broadcast, group, async_op, tensor, src, group_src)


@overload
def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Group = None, *, async_op: Literal[True]
) -> Work: ...
@overload
def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None: ...
def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fills `tensor_list[r]` with the `tensor` of rank r.

    Args:
        tensor_list: An output for each rank. Their sizes may differ.
        tensor: This rank's input.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> parts = [torch.empty(2, dtype=torch.complex64) for _ in range(world.size)]
        >>> dist.all_gather(parts, torch.tensor([1j, 2j]))
        >>> parts[0].tolist()
        [1j, 2j]
        >>> dist.destroy_process_group()
    """
    return submit(calls.all_gather, group, async_op, tensor_list, tensor)


@overload
def all_gather_single(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, *, async_op: Literal[True]
) -> Work: ...
@overload
def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None: ...
def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """As `all_gather`, into one tensor. `all_gather_into_tensor` is its other name.

    Args:
        output_tensor: Receives all ranks' inputs, concatenated or stacked.
        input_tensor: This rank's input, of the same size on all ranks.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
    """
    return submit(calls.all_gather_single, group, async_op, output_tensor, input_tensor)


@overload
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: Literal[False] = False,
    group_dst: int | None = None,
) -> None: ...
@overload
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    *,
    async_op: Literal[True],
    group_dst: int | None = None,
) -> Work: ...
@overload
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None: ...
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """On the rank `dst`, fills `gather_list[r]` with the `tensor` of rank r.

    Args:
        tensor: This rank's input, of the same shape on all ranks.
        gather_list: On `dst`, an output for each rank. On the others, None.
        dst: The global rank that receives. By default 0.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
        group_dst: In place of `dst`, its rank within `group`.
    """
    return submit(calls.gather, group, async_op, tensor, gather_list, dst, group_dst)


@overload
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: Literal[False] = False,
    group_src: int | None = None,
) -> None: ...
@overload
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    *,
    async_op: Literal[True],
    group_src: int | None = None,
) -> Work: ...
@overload
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None: ...
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """On rank r, fills `tensor` with `scatter_list[r]` of the rank `src`.

    Args:
        tensor: This rank's output, of the same shape on all ranks.
        scatter_list: On `src`, an input for each rank. On the others, None.
        src: The global rank that sends. By default 0.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
        group_src: In place of `src`, its rank within `group`.
    """
    return submit(calls.scatter, group, async_op, tensor, scatter_list, src, group_src)


@overload
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work | None: ...
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """On rank r, fills `output_tensor_list[s]` with `input_tensor_list[r]` of rank s.

    Args:
        output_tensor_list: A tensor to receive from each rank. Their sizes may differ.
        input_tensor_list: A tensor to send to each rank.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
    """
    return submit(calls.all_to_all, group, async_op, output_tensor_list, input_tensor_list)


@overload
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: Literal[False] = False,
) -> None: ...
@overload
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    *,
    async_op: Literal[True],
) -> Work: ...
@overload
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None: ...
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """As `all_to_all`, with single tensors that are split along their first dimension.

    Args:
        output: Receives the parts from all ranks, concatenated.
        input: The parts for all ranks, concatenated.
        output_split_sizes: The rows that come from each rank. By default equal parts.
        input_split_sizes: The rows that go to each rank. By default equal parts.
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
    """
    splits = output_split_sizes, input_split_sizes
    return submit(calls.all_to_all_single, group, async_op, output, input, *splits)


all_gather_into_tensor = all_gather_single
