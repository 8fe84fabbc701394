"""A team that simulates several GPUs on one, for the projections of docs/scaling.md."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from inspan.core import transfer


@dataclass
class _CountingGroup:
    """Counts the bytes that each collective would send. It moves none, so results are wrong."""

    rank: int
    size: int
    device: torch.device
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
        self._count(input.nbytes)

    def _count(self, with_own_part: int) -> None:
        self.sent_bytes += with_own_part * (self.size - 1) // self.size
        self.calls += 1


class SimulatedTeam:
    """Runs its members one after the other, so that each is timed with the whole device."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self.size = device, size
        self.reset()

    def reset(self) -> None:
        self.overlapped_seconds = 0.0  # the time that separate devices would have saved
        self.sent_bytes = self.calls = 0  # of one member

    def map(self, fn: Callable[[Any, torch.device], Any], items: Iterable[Any]) -> list[Any]:
        loads, results = [0.0] * self.size, []
        for item in items:
            seconds, result = self._timed(fn, item, self.device)
            loads[loads.index(min(loads))] += seconds
            results.append(result)
        self.overlapped_seconds += sum(loads) - max(loads)
        return results

    def run(self, fn: Callable[[Any], Any]) -> list[Any]:
        groups = [_CountingGroup(rank, self.size, self.device) for rank in range(self.size)]
        loads, results = zip(*(self._timed(fn, group) for group in groups), strict=True)
        self.overlapped_seconds += sum(loads) - max(loads)
        self.sent_bytes += groups[0].sent_bytes
        self.calls += groups[0].calls
        return list(results)

    def _timed(self, fn: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = fn(*arguments)
        transfer.finish(self.device)
        return time.perf_counter() - start, result
