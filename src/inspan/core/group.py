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


class _Offer(NamedTuple):
    call: str
    tensor: torch.Tensor
    ready: transfer.Event
    is_output: bool = False  # whether its owner wants the result in the same memory


class Meeting:
    """Where the members of one `Pool.run` wait for each other and swap notes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._changed = threading.Condition()
        self._notes: dict[int, _Offer] = {}
        self._departed: list[int] = []
        self._cancelled = False

    def exchange(self, rank: int, note: _Offer) -> list[_Offer]:
        """Waits for every member's note, and returns them all."""
        with self._changed:
            notes = self._notes
            notes[rank] = note
            if len(notes) == self.size:
                self._notes = {}
                self._changed.notify_all()
            while len(notes) < self.size:
                if self._cancelled:
                    raise Cancelled
                if self._departed:
                    raise RuntimeError(
                        f"Rank {rank} called {note.call}, but rank {self._departed[0]} returned "
                        "without doing so. All members must make the same collective calls."
                    )
                self._changed.wait()
        return [notes[member] for member in range(self.size)]

    def depart(self, rank: int) -> None:
        with self._changed:
            self._departed.append(rank)
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()


class ThreadGroup:
    """The `Group` of a pool. Each member reads the others' tensors, and writes only its own.

    The exception is an exchange in place, where each of two members swaps half of what they trade.
    """

    def __init__(self, meeting: Meeting, rank: int, device: torch.device) -> None:
        self._meeting = meeting
        self.rank = rank
        self.size = meeting.size
        self.device = device
        # Those that fail count too, or a member that carries on would be a step ahead, unseen.
        self._calls = 0

    @torch.no_grad()
    @reports_out_of_memory
    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        self._calls += 1
        check_reduction(op, tensor.dtype)
        call = f"all_reduce({describe(tensor)}, op={op!r})"
        # Each element is reduced by one member, so unlike devices end with the same bits.
        share = self._reduce_share(call, tensor, op)
        with self._sharing(call, share) as offers, flat_output(tensor, tensor.device) as flat:
            for part, offer in zip(flat.tensor_split(self.size), offers, strict=True):
                transfer.copy(part, offer.tensor, offer.ready)

    @torch.no_grad()
    @reports_out_of_memory
    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._calls += 1
        if not 0 <= src < self.size:
            raise ValueError(f"Expected src to be a rank from 0 to {self.size - 1}, but got {src}.")
        with self._sharing(f"broadcast({describe(tensor)}, src={src})", tensor) as offers:
            if self.rank != src:
                transfer.copy(tensor, offers[src].tensor, offers[src].ready)

    @torch.no_grad()
    @reports_out_of_memory
    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._calls += 1
        _check_sizes("all_gather", output, input, input.numel() * self.size)
        call = f"all_gather({describe(input)})"
        with (
            self._sharing(call, flat_input(input, input.device, [output])) as offers,
            flat_output(output, output.device) as flat,
        ):
            for part, offer in zip(flat.tensor_split(self.size), offers, strict=True):
                transfer.copy(part, offer.tensor, offer.ready)

    @torch.no_grad()
    @reports_out_of_memory
    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str = "sum") -> None:
        self._calls += 1
        check_reduction(op, input.dtype)
        _check_sizes("reduce_scatter", output, input, self._part_size("reduce_scatter", input))
        share = self._reduce_share(f"reduce_scatter({describe(input)}, op={op!r})", input, op)
        transfer.copy(output, share.view(output.shape))

    @torch.no_grad()
    @reports_out_of_memory
    def all_to_all(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._calls += 1
        _check_sizes("all_to_all", output, input, self._part_size("all_to_all", input) * self.size)
        call = f"all_to_all({describe(input)})"
        is_output = is_same_plain(output, input)
        source = flat_input(input, input.device, [] if is_output else [output])
        with self._sharing(call, source, is_output) as offers:
            if all(offer.is_output for offer in offers):
                return self._swap_shares(offers)
            received = torch.empty_like(source) if is_output else output
            with flat_output(received, output.device) as flat:
                for part, offer in zip(flat.tensor_split(self.size), offers, strict=True):
                    transfer.copy(part, self._my_share(offer), offer.ready)
        return write(output, received) if is_output else None

    def _swap_shares(self, offers: list[_Offer]) -> None:
        own = offers[self.rank].tensor
        part = len(own) // self.size
        size = transfer.MIN_EXCHANGE_BYTES if own.is_cpu else transfer.exchange_bytes(own)
        buffer = own.new_empty(max(min(size // own.itemsize, part), 1))
        # Each member begins with another partner, so that all links are busy.
        for peer in ((self.rank + step) % self.size for step in range(1, self.size)):
            checkpoint()
            _, theirs, ready, _ = offers[peer]
            transfer.wait(ready, theirs.device)
            first, end = (0, part // 2) if self.rank < peer else (part // 2, part)
            for start in range(first, end, len(buffer)):
                count = min(len(buffer), end - start)
                ours = own.narrow(0, peer * part + start, count)
                other, held = theirs.narrow(0, self.rank * part + start, count), buffer[:count]
                transfer.copy(held, other)
                transfer.copy(other, ours)
                ours.copy_(held)

    def _reduce_share(self, call: str, tensor: torch.Tensor, op: str) -> torch.Tensor:
        with self._sharing(call, tensor.reshape(-1)) as offers:
            shares = (transfer.copy_to(tensor.device, self._my_share(o), o.ready) for o in offers)
            return reduce_in_order(shares, op, tensor.dtype, self.size)

    def _my_share(self, offer: _Offer) -> torch.Tensor:
        return offer.tensor.tensor_split(self.size)[self.rank]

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
    ) -> Iterator[list[_Offer]]:
        """Lends `tensor` to the other members, and borrows theirs, for the length of the block."""
        call = f"{call} as its call {self._calls}"
        offers = self._exchange(_Offer(call, tensor, transfer.mark(tensor.device), is_output))
        yield offers
        # A lender must not overwrite or free its tensor until every reader's stream is past it.
        for owner in {offer.tensor.device for offer in offers} - {self.device}:
            transfer.wait(transfer.mark(owner), self.device)
        for reader in self._exchange(_Offer(call, tensor, transfer.mark(self.device))):
            transfer.wait(reader.ready, tensor.device)

    def _exchange(self, own: _Offer) -> list[_Offer]:
        offers = self._meeting.exchange(self.rank, own)
        if any(offer.call != own.call for offer in offers):
            calls = "".join(f"\n  rank {rank}: {offer.call}" for rank, offer in enumerate(offers))
            raise RuntimeError(f"All members must make the same collective call, but got:{calls}")
        return offers


def _check_sizes(name: str, output: torch.Tensor, input: torch.Tensor, elements: int) -> None:
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"{name} fills one tensor, but its output is a {type(output).__name__}.")
    if output.dtype != input.dtype or output.numel() != elements:
        raise ValueError(
            f"{name} of {describe(input)} expects an output of that dtype with {elements} "
            f"elements, but got {describe(output)}."
        )
