"""A team that simulates several GPUs on one, for the projections of docs/scaling.md."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from benchmarks.overlap_trace import Trace
from inspan import Pool
from inspan.core import transfer
from inspan.core.member import Member


class Link(NamedTuple):
    """It holds each exchange up for as long as its bytes would take, and notes that in a trace."""

    rate: float
    trace: Trace

    def send(self, rank: int, device: torch.device, nbytes: int) -> None:
        transfer.finish(device)
        start, seconds = time.perf_counter(), nbytes / self.rate
        self.trace.exchanges[rank].append((start, start + seconds))
        time.sleep(seconds)


@dataclass
class _CountingGroup:
    """Counts the bytes that each collective would send. It moves none, so results are wrong."""

    rank: int
    size: int
    device: torch.device
    link: Link | None
    sent_bytes: int = 0
    calls: int = 0

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        self._count(2 * tensor.nbytes)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._count(tensor.nbytes)

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        self._count(output.nbytes)

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str = "sum") -> None:
        self._count(input.nbytes)

    def all_to_all(self, output: torch.Tensor, input: torch.Tensor) -> None:
        sent = self._count(input.nbytes)
        if self.link:
            self.link.send(self.rank, self.device, sent)

    def _count(self, with_own_part: int) -> int:
        self.sent_bytes += (sent := with_own_part * (self.size - 1) // self.size)
        self.calls += 1
        return sent


class SimulatedTeam:
    """Runs its members one after the other, so that each is timed with the whole device."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self._size = device, size
        self.reset()

    @property
    def size(self) -> int:
        return self._size

    def reset(self, link: Link | None = None) -> None:
        self._link = link
        self.overlapped_seconds = 0.0  # the time that separate devices would have saved
        self.sent_bytes = self.calls = 0  # of one member

    def map(self, fn: Callable[[Any, torch.device], Any], items: Iterable[Any]) -> list[Any]:
        loads, results = [0.0] * self.size, []
        for item in items:
            seconds, result = self._timed(fn, item, self.device)
            loads[loads.index(min(loads))] += seconds
            results.append(result)
        self._end([load for load in loads if load])
        return results

    def run(self, fn: Callable[[Any], Any]) -> list[Any]:
        groups = [
            _CountingGroup(rank, self.size, self.device, self._link) for rank in range(self.size)
        ]
        loads, results = zip(*(self._timed(fn, group) for group in groups), strict=True)
        self._end(loads)
        self.sent_bytes += groups[0].sent_bytes
        self.calls += groups[0].calls
        return list(results)

    def _end(self, loads: Sequence[float]) -> None:
        self.overlapped_seconds += sum(loads) - max(loads, default=0)
        self.calls += len(loads) > 1  # Waking the members costs as much as a collective.

    def _timed(self, fn: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = fn(*arguments)
        transfer.finish(self.device)
        return time.perf_counter() - start, result


class SimulatedPool(SimulatedTeam, Pool):
    """The same for an engine that treats pools apart: one member of a pool replays its jobs."""

    def __init__(self, device: torch.device, size: int) -> None:
        Pool.__init__(self, [device] * size)
        SimulatedTeam.__init__(self, device, size)

    def _run_on(
        self, choose: Callable[[], Sequence[Member]], fn: Callable[[int, torch.device], Any]
    ) -> list[Any]:
        self._start_members()
        timed = [self._timed(fn, member.rank, self.device) for member in choose()]
        self._end([seconds for seconds, _ in timed])
        return [result for _, result in timed]
