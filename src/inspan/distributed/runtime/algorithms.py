"""The collectives for any dtype and view, built from the primitives of a `Transport`.

Data moves as bytes. A sum in a dtype that the transport supports is left to it. Any other reduction
is a reduce-scatter and an all-gather: each chunk is reduced by one rank, in rank order, so all
ranks end with the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.reductions import reduce_in_order
from inspan.core.views import flat_input, flat_output, is_plain, write
from inspan.distributed.transports import Transport


class Reduction(NamedTuple):
    op: str
    factor: float | Tensor | None = None  # of `PREMUL_SUM`, which scales this rank's input first


def as_bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def all_reduce(transport: Transport, tensor: Tensor, reduction: Reduction) -> None:
    device = _working_device(transport, tensor)
    flat = flat_input(tensor, device)
    _all_reduce_flat(transport, flat, reduction)
    if not is_plain(tensor, device):
        write(tensor, flat)


def reduce(transport: Transport, tensor: Tensor, root: int, reduction: Reduction) -> None:
    """The other ranks' tensors stay as they are."""
    if transport.rank == root:
        all_reduce(transport, tensor, reduction)
    else:
        flat = flat_input(tensor, _working_device(transport, tensor), outputs=[tensor])
        _all_reduce_flat(transport, flat, reduction)


def broadcast(transport: Transport, tensor: Tensor, root: int) -> None:
    device = _working_device(transport, tensor)
    if not tensor.numel():
        return
    if transport.rank == root:
        transport.broadcast(as_bytes(flat_input(tensor, device)), root)
    else:
        with flat_output(tensor, device) as flat:
            transport.broadcast(as_bytes(flat), root)


def all_gather(transport: Transport, outputs: Sequence[Tensor], input: Tensor) -> None:
    """`outputs` has a tensor for each rank, or a single one that holds all their parts."""
    device = _working_device(transport, input)
    if not input.numel():
        return
    flat = as_bytes(flat_input(input, device, outputs))
    if len(outputs) == 1:
        with flat_output(outputs[0], device) as gathered:
            transport.all_gather(as_bytes(gathered), flat)
    else:
        gathered = flat.new_empty(transport.size * len(flat))
        transport.all_gather(gathered, flat)
        _unpack(outputs, gathered.view(input.dtype))


def reduce_scatter(
    transport: Transport, output: Tensor, inputs: Sequence[Tensor], reduction: Reduction
) -> None:
    """`inputs` has a tensor for each rank, or a single one that holds all their parts."""
    device = _working_device(transport, output)
    sizes = (
        [each.numel() for each in inputs] if len(inputs) > 1 else [output.numel()] * transport.size
    )
    if not any(sizes):
        return
    flat = _scaled(_pack(inputs, device, [output]), reduction)
    if len(set(sizes)) == 1 and _is_summable(transport, flat, reduction.op):
        with flat_output(output, device) as chunk:
            transport.sum_scatter(_as_real(chunk), _as_real(flat))
            _average(chunk, reduction.op, transport.size)
    else:
        write(output, _reduce_own_chunk(transport, flat, sizes, reduction.op))


def all_to_all(
    transport: Transport,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    output_sizes: Sequence[int],
    input_sizes: Sequence[int],
) -> None:
    """Sizes count each rank's elements in the concatenation of a list, which may be empty."""
    like = (*outputs, *inputs)[0]
    device = _working_device(transport, like)
    flat = _pack(inputs, device, outputs) if inputs else like.new_empty(0, device=device)
    if len(outputs) == 1:
        with flat_output(outputs[0], device) as received:
            _exchange(transport, received, flat, output_sizes, input_sizes)
    else:
        received = flat.new_empty(sum(output_sizes))
        _exchange(transport, received, flat, output_sizes, input_sizes)
        _unpack(outputs, received)


def _all_reduce_flat(transport: Transport, flat: Tensor, reduction: Reduction) -> None:
    if not flat.numel():
        return
    if reduction.factor is not None:  # on a copy, so that a mismatch leaves the tensor as it was
        _all_reduce_flat(transport, scaled := _scaled(flat, reduction), Reduction(reduction.op))
        flat.copy_(scaled)
        return
    if _is_summable(transport, flat, reduction.op):
        transport.sum(_as_real(flat))
        _average(flat, reduction.op, transport.size)
        return
    sizes = [len(part) for part in flat.tensor_split(transport.size)]
    chunk = flat.new_empty(sizes[0])  # the longest
    reduced = _reduce_own_chunk(transport, flat, sizes, reduction.op)
    as_bytes(chunk)[: reduced.nbytes] = as_bytes(reduced)
    chunks = flat.new_empty((transport.size, len(chunk)))
    transport.all_gather(as_bytes(chunks.view(-1)), as_bytes(chunk))
    for part, padded in zip(flat.split(sizes), chunks, strict=True):
        part.copy_(padded[: len(part)])


def _reduce_own_chunk(transport: Transport, flat: Tensor, sizes: list[int], op: str) -> Tensor:
    mine = sizes[transport.rank]
    parts = flat.new_empty(transport.size * mine)
    _exchange(transport, parts, flat, [mine] * transport.size, sizes)
    reduced = reduce_in_order(parts.view(transport.size, mine), op, flat.dtype, transport.size)
    return flat_input(reduced, flat.device)


def _exchange(
    transport: Transport,
    output: Tensor,
    input: Tensor,
    output_sizes: Sequence[int],
    input_sizes: Sequence[int],
) -> None:
    sizes = ([size * input.itemsize for size in each] for each in (output_sizes, input_sizes))
    transport.all_to_all(as_bytes(output), as_bytes(input), *sizes)


def _is_summable(transport: Transport, flat: Tensor, op: str) -> bool:
    """Whether the transport can do it. A 16-bit average is excluded: its sum could overflow."""
    dtype = flat.dtype.to_real() if flat.is_complex() else flat.dtype
    return dtype in transport.summable and (op == "sum" or (op == "avg" and dtype.itemsize >= 4))


def _as_real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real()) if flat.is_complex() else flat


def _average(flat: Tensor, op: str, count: int) -> None:
    if op == "avg":
        _as_real(flat).div_(count)


def _scaled(flat: Tensor, reduction: Reduction) -> Tensor:
    if reduction.factor is None:
        return flat
    factor = torch.as_tensor(reduction.factor, dtype=torch.float64).to(flat.device)
    real = _as_real(flat)
    return (real.double() * factor.reshape(())).to(real.dtype).view(flat.dtype)


def _pack(tensors: Sequence[Tensor], device: torch.device, outputs: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return flat_input(tensors[0], device, outputs)
    sizes = [tensor.numel() for tensor in tensors]
    packed = tensors[0].new_empty(sum(sizes), device=device)
    for part, tensor in zip(packed.split(sizes), tensors, strict=True):
        transfer.copy(part.view(tensor.shape), tensor.detach())
    return packed


def _unpack(tensors: Sequence[Tensor], packed: Tensor) -> None:
    if tensors:
        for tensor, part in zip(tensors, packed.split([t.numel() for t in tensors]), strict=True):
            write(tensor, part)


def _working_device(transport: Transport, tensor: Tensor) -> torch.device:
    return HOST if transport.on_host else tensor.device
