"""The collectives of a split MLP, the same on a pool of threads as on a job's ranks.

Pickles name `Members`, this module and its attributes, so keep those names.
"""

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
    """One MLP's team, as this process sees it.

    `devices` has the local members by rank: all members of a pool, or this process's one rank.
    """

    def __init__(self, team: Team) -> None:
        devices: dict[int, torch.device] = {}
        number = next(_serial_numbers)

        def on_member(group: Group) -> int:
            devices[group.rank] = group.device
            return number

        self._name = f"split MLP {team.run(on_member)[0]}"
        self.team, self.size = team, team.size
        self.devices = dict(sorted(devices.items()))
        self.first = min(devices)
        self.has_processes = len(devices) < team.size

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a model stays on the same team

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises an error of the block on all ranks, which would otherwise wait for this one."""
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
        """Runs `work(rank, matrix)` on each local member, and checks that ranks' inputs match.

        `work` makes no collective, so a rank that fails leaves no other blocked in one.
        """
        results: dict[int, Result] = {}
        ready = transfer.mark(matrix.device)

        def on_member(group: Group) -> tuple[str, Tensor | None] | None:
            is_local = matrix.device == group.device
            local = matrix if is_local else transfer.copy_to(group.device, matrix, ready)
            with torch._C._DisableAutocast():
                results[group.rank] = work(group.rank, local)
            return self._signature(call, local) if self.has_processes else None

        signatures = self.team.run(on_member)
        if self.has_processes:
            _check_signatures(signatures, matrix.dtype)
        return results

    def check_same_call(self, call: str, matrix: Tensor | None = None) -> None:
        """Raises on all ranks unless they make the same call, with the same `matrix`."""
        if self.has_processes:
            signatures = self.team.run(lambda _: self._signature(call, matrix))
            _check_signatures(signatures, torch.float32 if matrix is None else matrix.dtype)

    def all_gather(self, call: str, small: Tensor) -> Tensor:
        """Stacks the `small` tensors of all ranks, and checks that they make the same call."""
        signatures = self.team.run(lambda _: (f"{call} of {self._name}", small))
        _check_calls([call for call, _ in signatures])
        return torch.stack([tensor.to(small.device) for _, tensor in signatures])

    def all_reduce(self, partial_sums: Mapping[int, Tensor], device: torch.device) -> Tensor:
        """Sums all members' partial sums onto `device`, in a fixed order and with one rounding.

        It is an all-to-all, a local sum and an all-gather, because NCCL's own all-reduce rounds
        half precision at every hop.
        """
        like = partial_sums[self.first]
        with self.failing_together():
            total = torch.empty(like.shape, dtype=like.dtype, device=device)
        if not total.numel():
            return total
        length = -(-total.numel() // self.size)
        padding = length * self.size - total.numel()
        chunks: dict[int, Tensor] = {}

        def on_member(group: Group) -> None:
            flat = partial_sums[group.rank].reshape(-1)
            received = flat.new_empty((self.size, length))
            group.all_to_all(received, functional.pad(flat, (0, padding)) if padding else flat)
            chunks[group.rank] = chunk = reduce_in_order(received, "sum", flat.dtype, self.size)
            if self.has_processes:
                gathered = torch.empty_like(received)
                group.all_gather(gathered, chunk)
                chunks.update(enumerate(gathered))

        self.team.run(on_member)
        record_streams(chunks.values())
        for rank, target in enumerate(total.view(-1).split(length)):
            transfer.copy(target, chunks[rank][: len(target)])
        return total

    def scatter(self, shards: Sequence[Tensor]) -> dict[int, Tensor]:
        """Copies shard r to member r, for each local member. Only rank 0's `shards` count."""
        if not self.has_processes:
            return {rank: transfer.copy_to(at, shards[rank]) for rank, at in self.devices.items()}
        kept: dict[int, Tensor] = {}

        def on_member(group: Group) -> None:
            for rank, shard in enumerate(shards):
                copy = transfer.copy_to(group.device, shard)
                group.broadcast(copy, 0)
                if rank == group.rank:
                    kept[rank] = copy

        self.team.run(on_member)
        return kept

    def gather(self, targets: Sequence[Tensor], shards: Mapping[int, Tensor]) -> None:
        """Fills target r with member r's shard. A device receives only one shard at a time."""
        if not self.has_processes:
            for rank, target in enumerate(targets):
                transfer.copy(target, shards[rank])
            return

        def on_member(group: Group) -> None:
            own = shards[group.rank]
            for rank, target in enumerate(targets):
                shard = own if rank == group.rank else own.new_empty(target.shape)
                group.broadcast(shard, rank)
                transfer.copy(target, shard)

        self.team.run(on_member)

    def _signature(self, call: str, matrix: Tensor | None) -> tuple[str, Tensor | None]:
        if matrix is None:
            return f"{self._name}, {call}", None
        return f"{self._name}, {call}, given {describe(matrix)}", rank_check.sketch(matrix)


def record_streams(tensors: Iterable[Tensor | None]) -> None:
    """Keeps the members' allocators from reusing this memory while the caller's stream reads it."""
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


def _check_signatures(signatures: Sequence[Any], dtype: torch.dtype) -> None:
    calls, sketches = zip(*signatures, strict=True)
    _check_calls(calls)
    for rank, sketch in enumerate(sketches):
        if sketch is not None and not rank_check.are_close(sketches[0], sketch, dtype):
            raise ValueError(
                f"Expected the same values on all ranks, but rank {rank} has others than rank 0 "
                f"in {calls[0]}. The ranks compute one result together, so give them the same "
                "data, seed, loss and checkpoint. For a batch each, use a plain MLP and DDP."
            )
