"""Collectives between the threads of one process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from inspan.core import transfer
from inspan.core.member import Cancelled, checkpoint
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.reductions import check_reduction, reduce_in_order
from inspan.core.views import describe, flat_input, flat_output, is_same_plain, write


class _Contribution(NamedTuple):
    """What one member brings to a collective: its call's signature, and a tensor to read."""

    call: str
    tensor: torch.Tensor
    ready: transfer.Event
    is_output: bool = False  # whether its owner wants the result in the same memory


class Rendezvous:
    """A barrier at which the members of one `Pool.run` exchange their contributions."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._changed = threading.Condition()
        self._arrived: dict[int, _Contribution] = {}
        self._left: list[int] = []
        self._cancelled = False

    def exchange(self, rank: int, own: _Contribution) -> list[_Contribution]:
        """Waits for every member's contribution, and returns them in rank order."""
        with self._changed:
            arrived = self._arrived
            arrived[rank] = own
            if len(arrived) == self.size:
                self._arrived = {}
                self._changed.notify_all()
            while len(arrived) < self.size:
                if self._cancelled:
                    raise Cancelled
                if self._left:
                    raise RuntimeError(
                        f"Rank {rank} called {own.call}, but rank {self._left[0]} returned "
                        "without doing so. All members must make the same collective calls."
                    )
                self._changed.wait()
        return [arrived[member] for member in range(self.size)]

    def leave(self, rank: int) -> None:
        with self._changed:
            self._left.append(rank)
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()


class ThreadGroup:
    """The `Group` of a pool. Each member reads the others' tensors, and writes only its own.

    The exception is an all-to-all in place. It is a pairwise exchange, in which each member of a
    pair swaps half of the data between the two.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
        self._rendezvous = rendezvous
        self.rank = rank
        self.size = rendezvous.size
        self.device = device
        # Failed calls count too. Otherwise a member that caught an error would pair its next call
        # with the others' previous one.
        self._calls = 0

    @torch.no_grad()
    @reports_out_of_memory
    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        self._calls += 1
        check_reduction(op, tensor.dtype)
        call = f"all_reduce({describe(tensor)}, op={op!r})"
        # Each element is reduced by one member, so different devices end with the same bits.
        chunk = self._reduce_own_chunk(call, tensor, op)
        with (
            self._sharing(call, chunk) as contributions,
            flat_output(tensor, tensor.device) as flat,
        ):
            for part, each in zip(flat.tensor_split(self.size), contributions, strict=True):
                transfer.copy(part, each.tensor, each.ready)

    @torch.no_grad()
    @reports_out_of_memory
    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._calls += 1
        if not 0 <= src < self.size:
            raise ValueError(f"Expected src to be a rank from 0 to {self.size - 1}, but got {src}.")
        with self._sharing(f"broadcast({describe(tensor)}, src={src})", tensor) as contributions:
            if self.rank != src:
                transfer.copy(tensor, contributions[src].tensor, contributions[src].ready)

    @torch.no_grad()
    @reports_out_of_memory
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._calls += 1
        _check_sizes("all_gather", output, input, input.numel() * self.size)
        call = f"all_gather({describe(input)})"
        with (
            self._sharing(call, flat_input(input, input.device, [output])) as contributions,
            flat_output(output, output.device) as flat,
        ):
            for part, each in zip(flat.tensor_split(self.size), contributions, strict=True):
                transfer.copy(part, each.tensor, each.ready)

    @torch.no_grad()
    @reports_out_of_memory
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str = "sum") -> None:
        self._calls += 1
        check_reduction(op, input.dtype)
        _check_sizes("reduce_scatter", output, input, self._part_size("reduce_scatter", input))
        chunk = self._reduce_own_chunk(f"reduce_scatter({describe(input)}, op={op!r})", input, op)
        transfer.copy(output, chunk.view(output.shape))

    @torch.no_grad()
    @reports_out_of_memory
    def all_to_all(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._calls += 1
        _check_sizes("all_to_all", output, input, self._part_size("all_to_all", input) * self.size)
        call = f"all_to_all({describe(input)})"
        is_output = is_same_plain(output, input)
        source = flat_input(input, input.device, [] if is_output else [output])
        with self._sharing(call, source, is_output) as contributions:
            if all(each.is_output for each in contributions):
                return self._exchange_in_place(contributions)
            received = torch.empty_like(source) if is_output else output
            with flat_output(received, output.device) as flat:
                for part, each in zip(flat.tensor_split(self.size), contributions, strict=True):
                    transfer.copy(part, self._own_chunk(each), each.ready)
        return write(output, received) if is_output else None

    def _exchange_in_place(self, contributions: list[_Contribution]) -> None:
        own = contributions[self.rank].tensor
        part = len(own) // self.size
        size = transfer.MIN_EXCHANGE_BYTES if own.is_cpu else transfer.exchange_bytes(own)
        buffer = own.new_empty(max(min(size // own.itemsize, part), 1))
        # Each member begins with a different peer, so that all links are busy.
        for peer in ((self.rank + step) % self.size for step in range(1, self.size)):
            checkpoint()
            _, theirs, ready, _ = contributions[peer]
            transfer.wait(ready, theirs.device)
            first, end = (0, part // 2) if self.rank < peer else (part // 2, part)
            for start in range(first, end, len(buffer)):
                count = min(len(buffer), end - start)
                ours = own.narrow(0, peer * part + start, count)
                other, held = theirs.narrow(0, self.rank * part + start, count), buffer[:count]
                transfer.copy(held, other)
                transfer.copy(other, ours)
                ours.copy_(held)

    def _reduce_own_chunk(self, call: str, tensor: torch.Tensor, op: str) -> torch.Tensor:
        with self._sharing(call, tensor.reshape(-1)) as contributions:
            chunks = (
                transfer.copy_to(tensor.device, self._own_chunk(each), each.ready)
                for each in contributions
            )
            return reduce_in_order(chunks, op, tensor.dtype, self.size)

    def _own_chunk(self, contribution: _Contribution) -> torch.Tensor:
        return contribution.tensor.tensor_split(self.size)[self.rank]

    def _part_size(self, name: str, input: torch.Tensor) -> int:
        if input.numel() % self.size:
            raise ValueError(
                f"{name} cuts its input into {self.size} equal parts, "
                f"but got {input.numel()} elements."
            )
        return input.numel() // self.size

    @contextmanager
    def _sharing(
        self, call: str, tensor: torch.Tensor, is_output: bool = False
    ) -> Iterator[list[_Contribution]]:
        """Lends `tensor` to the other members, and borrows theirs, for the length of the block."""
        call = f"{call} as its call {self._calls}"
        contributions = self._exchange(
            _Contribution(call, tensor, transfer.mark(tensor.device), is_output)
        )
        yield contributions
        # A lender must not overwrite or free its tensor until every reader's stream is past it.
        for owner in {each.tensor.device for each in contributions} - {self.device}:
            transfer.wait(transfer.mark(owner), self.device)
        for reader in self._exchange(_Contribution(call, tensor, transfer.mark(self.device))):
            transfer.wait(reader.ready, tensor.device)

    def _exchange(self, own: _Contribution) -> list[_Contribution]:
        contributions = self._rendezvous.exchange(self.rank, own)
        if any(each.call != own.call for each in contributions):
            calls = "".join(
                f"\n  rank {rank}: {each.call}" for rank, each in enumerate(contributions)
            )
            raise RuntimeError(f"All members must make the same collective call, but got:{calls}")
        return contributions


def _check_sizes(name: str, output: torch.Tensor, input: torch.Tensor, elements: int) -> None:
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"{name} fills one tensor, but its output is a {type(output).__name__}.")
    if output.dtype != input.dtype or output.numel() != elements:
        raise ValueError(
            f"{name} of {describe(input)} expects an output of that dtype with {elements} "
            f"elements, but got {describe(output)}."
        )
