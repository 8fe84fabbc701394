"""A large all-to-all as a pairwise exchange, in chunks, so that in place it needs little memory."""

import itertools
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from inspan.core import transfer
from inspan.core.out_of_memory import AllocationError
from inspan.core.views import flat_input, flat_output, is_same_plain
from inspan.distributed import collectives
from inspan.distributed.runtime.call_check import CallSignature
from inspan.distributed.runtime.communicator import Communicator


def pairwise_all_to_all(world: Communicator, output: Tensor, input: Tensor) -> None:
    if world.checks_all or world.check is None:
        world.check_call(CallSignature(f"all_to_all({input.numel()} elements of {input.dtype})"))
    is_output = is_same_plain(output, input)
    sent = flat_input(input, input.device, [] if is_output else [output]).view(world.size, -1)
    step = transfer.exchange_bytes(input) // input.itemsize
    buffer = _new_buffer(sent, step if is_output else 1)
    with flat_output(output, output.device) as flat:
        received, starts = flat.view(world.size, -1), range(0, len(sent[0]), step)
        if not is_output:
            received[world.rank].copy_(sent[world.rank])
        for peer, start in itertools.product(_peers(world.rank, world.size), starts):
            part = peer, slice(start, start + step * (peer != world.rank))
            chunk = buffer[: len(sent[part])].copy_(sent[part]) if is_output else sent[part]
            sizes = [len(chunk) * (rank == peer) for rank in range(world.size)]
            collectives.all_to_all_single(received[part], chunk, sizes, sizes)


def _new_buffer(like: Tensor, size: int) -> Tensor:
    """On the host it is mapped, since the heap would keep each freed buffer resident."""
    if not like.is_cpu:
        return like.new_empty(size)
    try:
        mapping = mmap.mmap(-1, size * like.itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise AllocationError(f"The host has no room for an exchange's buffer: {error}") from error
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which fault in much faster
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=like.dtype)


def _peers(rank: int, size: int) -> list[int]:
    """This rank's peer in each round of the exchange. A rank that is idle is its own peer."""
    if size.bit_count() == 1:
        return [rank ^ step for step in range(1, size)]
    return [(step - rank) % size for step in range(size)]
