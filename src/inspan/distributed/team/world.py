"""The team of a job's ranks."""

import itertools
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.out_of_memory import AllocationError, is_out_of_memory, reports_out_of_memory
from inspan.core.team import Group, Item, Result
from inspan.distributed import collectives
from inspan.distributed.errors import CommunicationError, MismatchError
from inspan.distributed.runtime.arguments import check_size, check_tensors
from inspan.distributed.runtime.call_check import Claim
from inspan.distributed.runtime.communicator import Communicator
from inspan.distributed.team import serialization as encoding
from inspan.distributed.team.pairwise import trade_in_pairs

_Failure = tuple[bool, bool, str]  # whether it is secondhand, or for want of memory; and its text
_Outcome = tuple[_Failure | None, Any]  # with a result, if there is no failure


class World:
    """All ranks, as a `Team`, and this rank's `Group` in it. It comes from `init`.

    Every rank makes the same call of `map` or `run`, does its share, and gets all results. An error
    on one rank is raised on all.
    """

    def __init__(self, communicator: Communicator, backend: str, device: torch.device) -> None:
        self.rank, self.size = communicator.rank, communicator.size
        self.backend, self.device = backend, device
        self._communicator = communicator
        self._maps = itertools.count()
        self._in_use = threading.RLock()

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, on {self.device}, over {self.backend}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "World":
        """A copy of a model or a device stays in the same job."""
        return self

    @reports_out_of_memory
    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Calls `fn(item, device)` on whichever rank is free. Results keep the items' order."""
        with self._alone():
            try:
                waiting = list(items)
            except Exception as error:
                self._communicator.announce_refusal("map", error)
                raise
            return self._map(fn, waiting)

    @reports_out_of_memory
    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        """Calls `fn(group)` on all ranks at once. Results are in the order of the ranks."""
        with self._alone():
            return self._run(fn)

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        collectives.all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        collectives.broadcast(tensor, src)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        collectives.all_gather_single(output, input)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str = "sum") -> None:
        collectives.reduce_scatter_single(output, input, op)

    @reports_out_of_memory
    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        with self._communicator.refusing("all_to_all", [output, input]):
            check_tensors([output], [input])
            check_size("the output", output, input.numel())
            if input.numel() % self.size == 0 and input.nbytes > transfer.MIN_EXCHANGE_BYTES:
                return trade_in_pairs(self._communicator, output, input)
            flat = output.new_empty(output.numel())
            collectives.all_to_all_single(flat, input.reshape(-1))
        output.detach().copy_(flat.view(output.shape))
        return None

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError(
                "Another thread is using the world. Ranks must make their calls in one order, so "
                "threads cannot share it, or a device or an evaluator on it."
            )
        try:
            yield
        finally:
            self._in_use.release()

    def _map(self, fn: Callable[[Item, torch.device], Result], waiting: list[Item]) -> list[Result]:
        key = f"inspan/map/{next(self._maps)}"
        self._communicator.meet(Claim(f"map(over {len(waiting)} items)"))
        store = torch_distributed.distributed_c10d._get_default_store()

        def drain(group: Group) -> dict[int, Result]:
            results = {}
            try:
                while (index := store.add(key, 1) - 1) < len(waiting):
                    results[index] = fn(waiting[index], self.device)
            except Exception:
                store.add(key, len(waiting))  # so that the others stop too
                raise
            return results

        results = {index: result for share in self.run(drain) for index, result in share.items()}
        if self.rank == 0:
            store.delete_key(key)
        return [results[index] for index in range(len(waiting))]

    def _run(self, fn: Callable[[Group], Result]) -> list[Result]:
        try:
            # A rank that fails reaches the others only where they compare their calls.
            with self._communicator.insisting():
                result = fn(self)
            encoded = encoding.encode((None, result))
        except CommunicationError:
            raise
        except Exception as error:
            if is_out_of_memory(error) and self._communicator.has_failed:
                raise  # inside a collective, so the others can no longer be told
            is_secondhand = isinstance(error, MismatchError)
            text = "".join(traceback.format_exception(error))
            failure = is_secondhand, not is_secondhand and is_out_of_memory(error), text
            outcomes = self._share((failure, None), encoding.encode((failure, None)))
            if is_secondhand:  # this rank may only have been waiting for one that failed
                _raise_failure(outcomes)
            raise
        outcomes = self._share((None, result), encoded)
        _raise_failure(outcomes, secondhand=True)
        return [each for _, each in outcomes]

    def _share(self, outcome: _Outcome, encoded: encoding.Encoded) -> list[_Outcome]:
        """Every rank's outcome."""
        # Ranks that are still inside `fn` meet this as a mismatch, which brings them here too.
        while True:
            with suppress(MismatchError):
                self._communicator.meet(Claim("the end of run()"))
                break
        sizes = torch.empty(self.size, dtype=torch.int64, device=HOST)
        collectives.all_gather_single(sizes, torch.tensor(len(encoded.message), device=HOST))
        messages = [encoded.message.new_empty(size) for size in sizes.tolist()]
        collectives.all_gather(messages, encoded.message)
        parcels = list(map(encoding.Parcel, messages))
        bulk = self._room_for_bulk(parcels, encoded.bulk)
        for rank, contents in enumerate(bulk):
            for content in contents:
                self.broadcast(content, rank)
        return [
            outcome if rank == self.rank else parcel.open(bulk[rank], self.device)
            for rank, parcel in enumerate(parcels)
        ]

    def _room_for_bulk(
        self, parcels: list[encoding.Parcel], own: list[Tensor]
    ) -> list[list[Tensor]]:
        """Made inside `run`, so that no rank sends to one that has no room."""
        bulk: list[list[Tensor]] = [[] for _ in parcels]

        def make_room(group: Group) -> None:
            for rank, parcel in enumerate(parcels):
                if rank == self.rank:
                    bulk[rank] = [each if each.is_cpu else each.to(self.device) for each in own]
                else:
                    bulk[rank] = parcel.room_for_bulk(self.device)

        if any(parcel.has_bulk for parcel in parcels):
            self.run(make_room)
        return bulk


def _raise_failure(outcomes: list[_Outcome], secondhand: bool = False) -> None:
    """The first of the failures that are a rank's own, which caused any others."""
    failures = [
        (failure[0], rank, failure) for rank, (failure, _) in enumerate(outcomes) if failure
    ]
    for is_secondhand, rank, failure in sorted(failures):
        if secondhand or not is_secondhand:
            kind = AllocationError if failure[1] else RuntimeError
            raise kind(f"Rank {rank} failed:\n{failure[2]}") from None
