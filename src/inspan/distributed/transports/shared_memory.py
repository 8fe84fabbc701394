"""Collectives between the ranks of one Linux host, through memory that they all map.

Each rank has a slot that only it writes. Data moves in rounds: write the slot, pass a barrier, and
read the others' slots. Rounds alternate between two sets of slots, so one barrier is enough: nobody
can write a set again before all have passed the barrier that follows their reading of it.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from inspan.distributed.transports import HostTransport, add_in_order, host_identity
from inspan.distributed.transports.local_sockets import SocketMesh

DISABLING_VARIABLE = "INSPAN_NO_SHARED_MEMORY"

_SLOT_BYTES = 512 << 10  # a round's data stays in the level-2 cache
_MAX_REDUNDANT_BYTES = 128 << 10  # up to here, a second barrier costs more than summing everything
_CACHE_LINE = 64


def upgraded(transport: HostTransport, timeout: timedelta) -> HostTransport:
    """Replaces `transport` with shared memory if all its ranks can use that. All call it."""
    # A Python that was built for an old C library lacks this call on Linux too.
    has_memory = sys.platform == "linux" and hasattr(os, "memfd_create")
    is_able = has_memory and not os.environ.get(DISABLING_VARIABLE)
    hosts = set(transport.gather_text(host_identity() if is_able else ""))
    if len(hosts) > 1 or "" in hosts:
        return transport
    try:
        return SharedMemoryTransport(SocketMesh(transport, timeout))
    finally:
        transport.close()


class SharedMemoryTransport(HostTransport):
    name = "shared memory"

    def __init__(self, mesh: SocketMesh) -> None:
        self.rank, self.size, self._mesh = mesh.rank, mesh.size, mesh
        self._memory = _map_together(mesh, 2 * self.size * _SLOT_BYTES)
        self._turn = 0
        with torch.inference_mode(False):  # later calls may be made outside that mode
            sets = torch.frombuffer(self._memory, dtype=torch.uint8).view(2, self.size, -1)
            self._slots: dict[torch.dtype, list[Sequence[Tensor]]] = {
                dtype: [each.unbind() for each in sets.view(dtype)]
                for dtype in (torch.uint8, *self.summable)
            }

    def sum(self, tensor: Tensor) -> None:
        """Adds in rank order, so that all ranks end with the same bits."""
        for chunk in _chunks(tensor) if self.size > 1 else ():
            parts = self._share(chunk)
            if self.size == 2:
                chunk.add_(parts[1 - self.rank])
            elif self.size * chunk.nbytes <= _MAX_REDUNDANT_BYTES:
                add_in_order(parts, chunk)
            else:
                pieces = chunk.tensor_split(self.size)
                add_in_order(
                    [each.tensor_split(self.size)[self.rank] for each in parts], pieces[self.rank]
                )
                slots = self._next_slots(chunk.dtype)
                slots[self.rank][: len(pieces[self.rank])].copy_(pieces[self.rank])
                self._mesh.barrier()
                for peer in self._mesh.peers:
                    pieces[peer].copy_(slots[peer][: len(pieces[peer])])

    def broadcast(self, tensor: Tensor, root: int) -> None:
        for chunk in _chunks(tensor):
            slot = self._next_slots(chunk.dtype)[root][: len(chunk)]
            if self.rank == root:
                slot.copy_(chunk)
            self._mesh.barrier()
            if self.rank != root:
                chunk.copy_(slot)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        columns = output.data.view(self.size, -1).split(_SLOT_BYTES, 1)
        for rows, chunk in zip(columns, _chunks(input), strict=True):
            torch.stack(self._share(chunk), out=rows)

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None:
        """A slot has a lane for each receiver. Rounds go on while any rank has more to send."""
        lane = _SLOT_BYTES // self.size // _CACHE_LINE * _CACHE_LINE
        sent, received = input.split(list(input_sizes)), output.data.split(list(output_sizes))
        received[self.rank].copy_(sent[self.rank])
        longest = max((input_sizes[peer] for peer in self._mesh.peers), default=0)
        start, goes_on = 0, True
        while goes_on:
            slots, window = self._next_slots(torch.uint8), slice(start, start := start + lane)
            for peer in self._mesh.peers:
                if length := len(piece := sent[peer][window]):
                    slots[self.rank].narrow(0, peer * lane, length).copy_(piece)
            goes_on = self._mesh.barrier(longest > start)
            for peer in self._mesh.peers:
                if length := len(piece := received[peer][window]):
                    piece.copy_(slots[peer].narrow(0, self.rank * lane, length))

    def gather_bytes(self, record: bytes, timeout: timedelta | None = None) -> bytes:
        if (length := len(record)) > _SLOT_BYTES:
            own = torch.frombuffer(bytearray(record), dtype=torch.uint8)
            self.all_gather(records := own.new_empty(self.size * length), own)
            return records.numpy().tobytes()
        self._turn ^= 1
        first = self._turn * self.size * _SLOT_BYTES
        starts = range(first, first + self.size * _SLOT_BYTES, _SLOT_BYTES)
        self._memory[starts[self.rank] : starts[self.rank] + length] = record
        self._mesh.barrier(timeout=timeout)
        return b"".join([self._memory[start : start + length] for start in starts])

    def abort(self) -> None:
        self._mesh.abort()

    def close(self) -> None:
        self._mesh.close()

    def _next_slots(self, dtype: torch.dtype) -> Sequence[Tensor]:
        self._turn ^= 1
        return self._slots[dtype][self._turn]

    def _share(self, chunk: Tensor) -> list[Tensor]:
        """One round, which gives every rank's chunk. They are valid until the next round ends."""
        parts = [slot[: len(chunk)] for slot in self._next_slots(chunk.dtype)]
        parts[self.rank].copy_(chunk)
        self._mesh.barrier()
        return parts


def _map_together(mesh: SocketMesh, size: int) -> mmap.mmap:
    """The memory has no name, so no other process can open it, and no crash leaves it behind."""
    own = os.memfd_create("inspan") if mesh.rank == 0 else None
    if own is not None:
        os.ftruncate(own, size)
    descriptor = mesh.broadcast_descriptor(own)
    try:
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    """Like a library's writes, those through `data` leave the tensor's version as it is."""
    if tensor.nbytes <= _SLOT_BYTES:
        return [tensor.data]
    return torch.split(tensor.data, _SLOT_BYTES // tensor.itemsize)
