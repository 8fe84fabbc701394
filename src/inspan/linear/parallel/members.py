"""A team as one process sees it: which members are here, and how tensors get to and from them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from inspan.core import transfer
from inspan.core.reductions import reduce_in_order
from inspan.core.team import Group, Team
from inspan.core.views import describe
from inspan.linear.parallel import rank_check

Result = TypeVar("Result")

_serial_numbers = itertools.count(1)


class Members:
    """The members of one MLP. A pool has them all in this process, and a job one in each."""

    def __init__(self, team: Team) -> None:
        devices: dict[int, torch.device] = {}
        number = next(_serial_numbers)

        def attend(group: Group) -> int:
            devices[group.rank] = group.device
            return number

        self._name = f"split MLP {team.run(attend)[0]}"
        self.team, self.size = team, team.size
        self.devices = dict(sorted(devices.items()))
        self.first = min(devices)
        self.has_processes = len(devices) < team.size

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a model stays on the same team

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For what comes before `compute` or `agree`, where the other ranks would wait."""
        try:
            yield
        except Exception as error:
            failure = error

            def fail(group: Group) -> None:
                raise failure

            if self.has_processes:
                self.team.run(fail)
            raise

    def compute(
        self, call: str, matrix: Tensor, work: Callable[[int, Tensor], Result]
    ) -> dict[int, Result]:
        """`work(rank, matrix)` on each member here. All ranks must have the same `matrix`.

        No collective is made, so a rank that fails leaves no other waiting in one.
        """
        results: dict[int, Result] = {}
        ready = transfer.mark(matrix.device)

        def attend(group: Group) -> tuple[str, Tensor | None] | None:
            is_there = matrix.device == group.device
            local = matrix if is_there else transfer.copy_to(group.device, matrix, ready)
            with torch._C._DisableAutocast():
                results[group.rank] = work(group.rank, local)
            return self._claim(call, local) if self.has_processes else None

        claims = self.team.run(attend)
        if self.has_processes:
            _check_claims(claims, matrix.dtype)
        return results

    def agree(self, call: str, matrix: Tensor | None = None) -> None:
        """Raises on all ranks unless they make the same call, with the same `matrix`."""
        if self.has_processes:
            claims = self.team.run(lambda _: self._claim(call, matrix))
            _check_claims(claims, torch.float32 if matrix is None else matrix.dtype)

    def collect(self, call: str, small: Tensor) -> Tensor:
        """The `small` tensors of all ranks, stacked."""
        claims = self.team.run(lambda _: (f"{call} of {self._name}", small))
        _check_calls([call for call, _ in claims])
        return torch.stack([tensor.to(small.device) for _, tensor in claims])

    def add_up(self, terms: Mapping[int, Tensor], device: torch.device) -> Tensor:
        """The sum of all members' terms, on `device`. It is rounded once, and in one order.

        `all_reduce` would not do: over NCCL it rounds half precision at every hop.
        """
        like = terms[self.first]
        with self.failing_together():
            total = torch.empty(like.shape, dtype=like.dtype, device=device)
        if not total.numel():
            return total
        length = -(-total.numel() // self.size)
        padding = length * self.size - total.numel()
        shares: dict[int, Tensor] = {}

        def attend(group: Group) -> None:
            flat = terms[group.rank].reshape(-1)
            received = flat.new_empty((self.size, length))
            group.all_to_all(received, functional.pad(flat, (0, padding)) if padding else flat)
            shares[group.rank] = share = reduce_in_order(received, "sum", flat.dtype, self.size)
            if self.has_processes:
                gathered = torch.empty_like(received)
                group.all_gather(gathered, share)
                shares.update(enumerate(gathered))

        self.team.run(attend)
        take_over(shares.values())
        for rank, target in enumerate(total.view(-1).split(length)):
            transfer.copy(target, shares[rank][: len(target)])
        return total

    def scatter(self, pieces: Sequence[Tensor]) -> dict[int, Tensor]:
        """A copy of its piece for each member here. The pieces are those that rank 0 passes."""
        if not self.has_processes:
            return {rank: transfer.copy_to(at, pieces[rank]) for rank, at in self.devices.items()}
        kept: dict[int, Tensor] = {}

        def attend(group: Group) -> None:
            for rank, piece in enumerate(pieces):
                copy = transfer.copy_to(group.device, piece)
                group.broadcast(copy, 0)
                if rank == group.rank:
                    kept[rank] = copy

        self.team.run(attend)
        return kept

    def gather(self, targets: Sequence[Tensor], pieces: Mapping[int, Tensor]) -> None:
        """Fills target r with the piece of member r. No device holds more than one at a time."""
        if not self.has_processes:
            for rank, target in enumerate(targets):
                transfer.copy(target, pieces[rank])
            return

        def attend(group: Group) -> None:
            own = pieces[group.rank]
            for rank, target in enumerate(targets):
                piece = own if rank == group.rank else own.new_empty(target.shape)
                group.broadcast(piece, rank)
                transfer.copy(target, piece)

        self.team.run(attend)

    def _claim(self, call: str, matrix: Tensor | None) -> tuple[str, Tensor | None]:
        if matrix is None:
            return f"{self._name}, {call}", None
        return f"{self._name}, {call}, given {describe(matrix)}", rank_check.sketch(matrix)


def take_over(tensors: Iterable[Tensor | None]) -> None:
    """Keeps the members that made these from reusing their memory while our streams read it."""
    for tensor in tensors:
        if tensor is not None:
            transfer.reserve(tensor)


def _check_calls(calls: Sequence[str]) -> None:
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ValueError(
                "All ranks must make the same calls of a split MLP, in one order, but got:"
                f"\n  rank 0: {calls[0]}\n  rank {rank}: {call}"
            )


def _check_claims(claims: Sequence[Any], dtype: torch.dtype) -> None:
    calls, sketches = zip(*claims, strict=True)
    _check_calls(calls)
    for rank, sketch in enumerate(sketches):
        if sketch is not None and not rank_check.are_alike(sketches[0], sketch, dtype):
            raise ValueError(
                f"Expected the same values on all ranks, but rank {rank} has others than rank 0 "
                f"in {calls[0]}. The ranks compute one result together, so give them the same "
                "data, seed, loss and checkpoint. For a batch each, use a plain MLP and DDP."
            )
