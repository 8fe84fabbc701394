"""The team of a job's ranks."""

import itertools
import mmap
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.team import Group, Item, Result
from inspan.core.views import flat_input, flat_output, is_same_plain
from inspan.distributed import collectives, encoding
from inspan.distributed.agreement import Claim
from inspan.distributed.arguments import check_tensors
from inspan.distributed.communicator import Call, Communicator
from inspan.distributed.errors import CommunicationError, MismatchError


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

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, on {self.device}, over {self.backend}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "World":
        """A copy of a model or a device stays in the same job."""
        return self

    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Calls `fn(item, device)` on whichever rank is free. Results keep the items' order."""
        waiting, key = list(items), f"inspan/map/{next(self._maps)}"
        claim = Claim(f"map(over {len(waiting)} items)")
        self._communicator.run(Call(claim, lambda over: None, is_always_checked=True), False)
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

    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        """Calls `fn(group)` on all ranks at once. Results are in the order of the ranks."""
        try:
            with self._checking():
                result = fn(self)
            encoded = encoding.encode((None, result))
        except CommunicationError:
            raise
        except Exception as error:
            is_secondhand = isinstance(error, MismatchError)
            failure = is_secondhand, "".join(traceback.format_exception(error))
            outcomes = self._share(encoding.encode((failure, None)), (failure, None))
            if is_secondhand:  # this rank may only have been waiting for one that failed
                _raise_failure(outcomes)
            raise
        outcomes = self._share(encoded, (None, result))
        _raise_failure(outcomes, secondhand=True)
        return [each for _, each in outcomes]

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        collectives.all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        collectives.broadcast(tensor, src)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        collectives.all_gather_single(output, input)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str = "sum") -> None:
        collectives.reduce_scatter_single(output, input, op)

    def all_to_all(self, output: Tensor, input: Tensor) -> None:
        is_even = output.numel() == input.numel() and input.numel() % self.size == 0
        if is_even and input.nbytes > transfer.MIN_EXCHANGE_BYTES:
            return self._trade_in_pairs(output, input)
        flat = output.new_empty(output.numel())
        collectives.all_to_all_single(flat, input.reshape(-1))
        output.detach().copy_(flat.view(output.shape))
        return None

    def _trade_in_pairs(self, output: Tensor, input: Tensor) -> None:
        """A piece at a time, so that `output` may be `input` and needs no copy of it."""
        check_tensors([output], [input])
        if self._communicator.check is not False:
            claim = Claim(f"all_to_all({input.numel()} elements of {input.dtype})")
            self._communicator.run(Call(claim, lambda over: None, is_always_checked=True), False)
        is_output = is_same_plain(output, input)
        sent = flat_input(input, input.device, [] if is_output else [output]).view(self.size, -1)
        step = transfer.exchange_bytes(input) // input.itemsize
        buffer = _new_buffer(sent, step if is_output else 1)
        with flat_output(output, output.device) as flat:
            received = flat.view(self.size, -1)
            if not is_output:
                received[self.rank].copy_(sent[self.rank])
            for peer, start in itertools.product(
                _partners(self.rank, self.size), range(0, len(sent[0]), step)
            ):
                part = peer, slice(start, start + step * (peer != self.rank))
                piece = buffer[: len(sent[part])].copy_(sent[part]) if is_output else sent[part]
                sizes = [len(piece) * (rank == peer) for rank in range(self.size)]
                collectives.all_to_all_single(received[part], piece, sizes, sizes)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """A rank that fails reaches the others only where they compare their calls."""
        check, self._communicator.check = self._communicator.check, True
        try:
            yield
        finally:
            self._communicator.check = check

    def _share(self, encoded: encoding.Encoded, own: Any) -> list[Any]:
        """Every rank's value. This one's is `own`."""
        # Ranks that are still inside `fn` meet this as a mismatch, which brings them here too.
        meeting = Call(Claim("the end of run()"), lambda over: None, is_always_checked=True)
        while True:
            with suppress(MismatchError):
                self._communicator.run(meeting, False)
                break
        sizes = torch.empty(self.size, dtype=torch.int64, device=HOST)
        collectives.all_gather_single(sizes, torch.tensor(len(encoded.message), device=HOST))
        messages = [encoded.message.new_empty(size) for size in sizes.tolist()]
        collectives.all_gather(messages, encoded.message)
        values = []
        for rank, message in enumerate(messages):
            broadcast = partial(self.broadcast, src=rank)
            if rank != self.rank:
                values.append(encoding.decode(message, self.device, broadcast))
                continue
            for content in encoded.bulk:
                broadcast(content if content.is_cpu else content.to(self.device))
            values.append(own)
        return values


def _new_buffer(like: Tensor, size: int) -> Tensor:
    """The host's heap would keep one freed buffer after another, where a mapping keeps none."""
    if not like.is_cpu:
        return like.new_empty(size)
    return torch.frombuffer(mmap.mmap(-1, size * like.itemsize), dtype=like.dtype)


def _partners(rank: int, size: int) -> list[int]:
    """One for each round, in which ranks pair off. A rank that sits out is its own partner."""
    if size.bit_count() == 1:
        return [rank ^ turn for turn in range(1, size)]
    return [(turn - rank) % size for turn in range(size)]


def _raise_failure(outcomes: list[Any], secondhand: bool = False) -> None:
    for rank, (failure, _) in enumerate(outcomes):
        if failure and (secondhand or not failure[0]):
            raise RuntimeError(f"Rank {rank} failed:\n{failure[1]}") from None
