"""For each collective: validates its arguments, and pairs its signature with its algorithm."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from inspan.core import transfer
from inspan.distributed.runtime import algorithms, binding
from inspan.distributed.runtime.arguments import (
    check_shape,
    check_size,
    check_tensors,
    rank_in_group,
    reduction_of,
    split_sizes,
    tensor_list,
)
from inspan.distributed.runtime.call_check import CallSignature, pairwise_checksum, tensor_signature
from inspan.distributed.runtime.communicator import Call, Communicator


def all_reduce(group: Communicator, tensor: Tensor, op: Any) -> Call:
    check_tensors([tensor])
    reduction = reduction_of(op, tensor.dtype)
    signature = all_reduce_signature(tensor, reduction.op)
    return Call(
        signature, lambda transport: algorithms.all_reduce(transport, tensor, reduction), [tensor]
    )


def all_reduce_signature(tensor: Tensor, op: str) -> CallSignature:
    return CallSignature(f"all_reduce({tensor_signature(tensor)}, op={op})")


def reduce(group: Communicator, tensor: Tensor, op: Any, dst: Any, group_dst: Any) -> Call:
    root = rank_in_group(group.ranks, "dst", dst, group_dst)
    outputs = [tensor] * (group.rank == root)
    check_tensors(outputs, [tensor])
    reduction = reduction_of(op, tensor.dtype)
    signature = CallSignature(
        f"reduce({tensor_signature(tensor)}, dst={group.ranks[root]}, op={reduction.op})"
    )
    return Call(
        signature, lambda transport: algorithms.reduce(transport, tensor, root, reduction), [tensor]
    )


def broadcast(group: Communicator, tensor: Tensor, src: Any, group_src: Any) -> Call:
    root = rank_in_group(group.ranks, "src", src, group_src)
    check_tensors([tensor] * (group.rank != root), [tensor])
    signature = CallSignature(f"broadcast({tensor_signature(tensor)}, src={group.ranks[root]})")
    return Call(
        signature, lambda transport: algorithms.broadcast(transport, tensor, root), [tensor]
    )


def all_gather(group: Communicator, outputs: Any, input: Tensor) -> Call:
    outputs = tensor_list(outputs, "tensor_list", group.size)
    check_tensors(outputs, [input])
    check_shape(f"tensor_list[{group.rank}]", outputs[group.rank], input)
    sizes, inputs = _sizes(outputs), [input] * group.size
    if len(set(sizes)) > 1:
        signature = CallSignature(f"all_gather({_listed(outputs)})")
        return _as_all_to_all(signature, outputs, inputs, sizes, _sizes(inputs))
    for index, output in enumerate(outputs):
        check_shape(f"tensor_list[{index}]", output, input)
    signature = CallSignature(f"all_gather({tensor_signature(input)})")
    return Call(
        signature,
        lambda transport: algorithms.all_gather(transport, outputs, input),
        outputs,
        [input],
    )


def all_gather_single(group: Communicator, output: Tensor, input: Tensor) -> Call:
    check_tensors([output], [input])
    check_size("the output", output, group.size * input.numel())
    signature = CallSignature(f"all_gather({tensor_signature(input)})")
    return Call(
        signature,
        lambda transport: algorithms.all_gather(transport, [output], input),
        [output],
        [input],
    )


def gather(group: Communicator, input: Tensor, outputs: Any, dst: Any, group_dst: Any) -> Call:
    root, outputs = _root_and_list(group, "gather_list", outputs, "dst", dst, group_dst)
    check_tensors(outputs, [input])
    signature = CallSignature(f"gather({tensor_signature(input)}, dst={group.ranks[root]})")
    to_root, from_all = _rooted_sizes(group, root, "gather_list", outputs, input)
    return _as_all_to_all(signature, outputs, [input], from_all, to_root)


def scatter(group: Communicator, output: Tensor, inputs: Any, src: Any, group_src: Any) -> Call:
    root, inputs = _root_and_list(group, "scatter_list", inputs, "src", src, group_src)
    check_tensors([output], inputs)
    signature = CallSignature(f"scatter({tensor_signature(output)}, src={group.ranks[root]})")
    from_root, to_all = _rooted_sizes(group, root, "scatter_list", inputs, output)
    return _as_all_to_all(signature, [output], inputs, from_root, to_all)


def reduce_scatter(group: Communicator, output: Tensor, inputs: Any, op: Any) -> Call:
    inputs = tensor_list(inputs, "input_list", group.size)
    check_tensors([output], inputs)
    check_size("the output", output, inputs[group.rank].numel())
    return _reduce_scatter(output, inputs, op)


def reduce_scatter_single(group: Communicator, output: Tensor, input: Tensor, op: Any) -> Call:
    check_tensors([output], [input])
    check_size("the input", input, group.size * output.numel())
    return _reduce_scatter(output, [input], op)


def all_to_all(group: Communicator, outputs: Any, inputs: Any) -> Call:
    outputs = tensor_list(outputs, "output_tensor_list", group.size)
    inputs = tensor_list(inputs, "input_tensor_list", group.size)
    check_tensors(outputs, inputs)
    sent, expected = ([[*each.shape] for each in side] for side in (inputs, outputs))
    signature = _pairwise_signature(group, "all_to_all", inputs[0], sent, expected)
    return _as_all_to_all(signature, outputs, inputs, _sizes(outputs), _sizes(inputs))


def all_to_all_single(
    group: Communicator, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any
) -> Call:
    check_tensors([output], [input])
    sent = split_sizes("input", input, input_splits, group.size)
    expected = split_sizes("output", output, output_splits, group.size)
    signature = _pairwise_signature(group, "all_to_all_single", input, sent, expected)
    return _as_all_to_all(signature, [output], [input], expected, sent)


def barrier(group: Communicator, timeout: timedelta | None) -> Call:
    """As in torch, it also waits for this rank's stream, if the group works on GPUs."""
    for kind in group.gpu_transports:
        for device in binding.devices_in_use(kind):
            transfer.finish(device)
    return Call(
        CallSignature("barrier()"), lambda transport: None, is_always_checked=True, timeout=timeout
    )


def _reduce_scatter(output: Tensor, inputs: list[Tensor], op: Any) -> Call:
    reduction = reduction_of(op, output.dtype)
    signature = CallSignature(f"reduce_scatter({_listed(inputs)}, op={reduction.op})")
    return Call(
        signature,
        lambda transport: algorithms.reduce_scatter(transport, output, inputs, reduction),
        [output],
        inputs,
    )


def _as_all_to_all(
    signature: CallSignature, outputs: list[Tensor], inputs: list[Tensor], *sizes: list[int]
) -> Call:
    return Call(
        signature,
        lambda transport: algorithms.all_to_all(transport, outputs, inputs, *sizes),
        outputs,
        inputs,
    )


def _pairwise_signature(
    group: Communicator, name: str, like: Tensor, sent: Sequence[object], expected: Sequence[object]
) -> CallSignature:
    mine = sent[group.rank], expected[group.rank]
    if mine[0] != mine[1]:
        raise ValueError(f"This rank sends {mine[0]} to itself, but expects {mine[1]}.")
    common = f"{name}({str(like.dtype).removeprefix('torch.')})"
    own = f", sending {sent} and expecting {expected}"
    return CallSignature(common, own, pairwise_checksum(group.rank, sent, expected))


def _root_and_list(
    group: Communicator, name: str, tensors: Any, role: str, global_rank: Any, group_rank: Any
) -> tuple[int, list[Tensor]]:
    root = rank_in_group(
        group.ranks, role, 0 if global_rank is group_rank is None else global_rank, group_rank
    )
    if group.rank == root:
        return root, tensor_list(tensors, name, group.size)
    if tensors is not None and len(tensors):
        raise ValueError(f"Only the rank {role}={group.ranks[root]} may give a {name}.")
    return root, []


def _rooted_sizes(
    group: Communicator, root: int, name: str, tensors: list[Tensor], own: Tensor
) -> tuple[list[int], list[int]]:
    """A gather or scatter as an all-to-all: the sizes for this rank's tensor, and for the list."""
    for index, tensor in enumerate(tensors):
        check_shape(f"{name}[{index}]", tensor, own)
    with_root = [own.numel() * (rank == root) for rank in range(group.size)]
    return with_root, _sizes(tensors) or [0] * group.size


def _sizes(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _listed(tensors: list[Tensor]) -> str:
    names = [tensor_signature(tensor) for tensor in tensors]
    return f"{len(names)} × {names[0]}" if len(set(names)) == 1 < len(names) else ", ".join(names)
