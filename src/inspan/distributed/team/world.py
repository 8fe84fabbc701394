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
from inspan.distributed.runtime.call_check import CallSignature
from inspan.distributed.runtime.communicator import Communicator
from inspan.distributed.team import serialization
from inspan.distributed.team.pairwise import pairwise_all_to_all

# Whether it is secondary, whether memory ran out, and its traceback. A secondary failure is a
# `MismatchError`, which another rank's failure may have caused.
_Failure = tuple[bool, bool, str]
_Outcome = tuple[_Failure | None, Any]  # a failure, or else a result


class World:
    """All ranks of a job, as a `Team`, and this rank's `Group` in it. `init` returns it.

    Every rank makes the same call of `map` or `run`, does its share, and gets all results. An error
    on one rank is raised on all. Nothing is pickled, so results may hold only tensors, NumPy
    arrays, numbers, strings, bytes and None, in lists, tuples, named tuples and dicts.

    Attributes:
        rank: This process's rank, from 0.
        size: The number of ranks.
        device: This rank's device.
        backend: The name of the back end, such as "nccl".

    Example:
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> world.map(lambda n, device: n * n, range(4))
        [0, 1, 4, 9]
        >>> world.run(lambda group: group.rank)
        [0]
        >>> dist.destroy_process_group()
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
        """Computes each item on whichever rank is free, and returns the results in order.

        Args:
            fn: Is called as `fn(item, device)`.
            items: The same on all ranks.
        """
        with self._exclusive():
            try:
                waiting = list(items)
            except Exception as error:
                self._communicator.announce_refusal("map", error)
                raise
            return self._map(fn, waiting)

    @reports_out_of_memory
    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        """Runs a function on all ranks at once, and returns the results in rank order.

        Args:
            fn: Is called as `fn(group)`, and may use the group's collectives.
        """
        with self._exclusive():
            return self._run(fn)

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        """Replaces `tensor` by the reduction of all ranks' tensors with `op`; see `Group`."""
        collectives.all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        """Replaces `tensor` by that of rank `src`."""
        collectives.broadcast(tensor, src)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        """Fills the `size` equal parts of `output` with each rank's `input`."""
        collectives.all_gather_single(output, input)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str = "sum") -> None:
        """Fills `output` with the reduction, with `op`, of part `rank` of each rank's `input`."""
        collectives.reduce_scatter_single(output, input, op)

    @reports_out_of_memory
    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        """Fills part r of `output` with part `rank` of the `input` of rank r.

        If both are one contiguous tensor, only a bounded buffer is needed.
        """
        with self._communicator.refusing("all_to_all", [output, input]):
            check_tensors([output], [input])
            check_size("the output", output, input.numel())
            if input.numel() % self.size == 0 and input.nbytes > transfer.MIN_EXCHANGE_BYTES:
                return pairwise_all_to_all(self._communicator, output, input)
            flat = output.new_empty(output.numel())
            collectives.all_to_all_single(flat, input.reshape(-1))
        output.detach().copy_(flat.view(output.shape))
        return None

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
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
        self._communicator.check_call(CallSignature(f"map(over {len(waiting)} items)"))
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
            # The others learn that a rank has failed only through the call check.
            with self._communicator.forcing_checks():
                result = fn(self)
            serialized = serialization.serialize((None, result))
        except CommunicationError:
            raise
        except Exception as error:
            if is_out_of_memory(error) and self._communicator.has_failed:
                raise  # inside a collective, so the others can no longer be told
            is_secondary = isinstance(error, MismatchError)
            text = "".join(traceback.format_exception(error))
            failure = is_secondary, not is_secondary and is_out_of_memory(error), text
            outcomes = self._gather_outcomes(
                (failure, None), serialization.serialize((failure, None))
            )
            if is_secondary:  # this rank may only have been waiting for one that failed
                _raise_failure(outcomes)
            raise
        outcomes = self._gather_outcomes((None, result), serialized)
        _raise_failure(outcomes, include_secondary=True)
        return [each for _, each in outcomes]

    def _gather_outcomes(
        self, outcome: _Outcome, serialized: serialization.Serialized
    ) -> list[_Outcome]:
        """Returns every rank's outcome, in rank order."""
        # Ranks that are still inside `fn` get a mismatch from this, which brings them here too.
        while True:
            with suppress(MismatchError):
                self._communicator.check_call(CallSignature("the end of run()"))
                break
        sizes = torch.empty(self.size, dtype=torch.int64, device=HOST)
        collectives.all_gather_single(sizes, torch.tensor(len(serialized.message), device=HOST))
        messages = [serialized.message.new_empty(size) for size in sizes.tolist()]
        collectives.all_gather(messages, serialized.message)
        incoming = list(map(serialization.Deserializer, messages))
        buffers = self._allocate_buffers(incoming, serialized.buffers)
        for rank, contents in enumerate(buffers):
            for content in contents:
                self.broadcast(content, rank)
        return [
            outcome if rank == self.rank else message.deserialize(buffers[rank], self.device)
            for rank, message in enumerate(incoming)
        ]

    def _allocate_buffers(
        self, incoming: list[serialization.Deserializer], own: list[Tensor]
    ) -> list[list[Tensor]]:
        """Allocates inside `run`, so that if one rank runs out of memory, no other sends to it."""
        buffers: list[list[Tensor]] = [[] for _ in incoming]

        def allocate(group: Group) -> None:
            for rank, message in enumerate(incoming):
                if rank == self.rank:
                    buffers[rank] = [each if each.is_cpu else each.to(self.device) for each in own]
                else:
                    buffers[rank] = message.allocate_buffers(self.device)

        if any(message.has_buffers for message in incoming):
            self.run(allocate)
        return buffers


def _raise_failure(outcomes: list[_Outcome], include_secondary: bool = False) -> None:
    """Raises the failure of the lowest rank, preferring primary failures to secondary ones."""
    failures = [
        (failure[0], rank, failure) for rank, (failure, _) in enumerate(outcomes) if failure
    ]
    for is_secondary, rank, failure in sorted(failures):
        if include_secondary or not is_secondary:
            kind = AllocationError if failure[1] else RuntimeError
            raise kind(f"Rank {rank} failed:\n{failure[2]}") from None
