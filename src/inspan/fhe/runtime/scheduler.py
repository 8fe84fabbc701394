"""Running gates and circuits on a team: who takes which share, and failing over."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from inspan.core.faults import inspect_each, map_with_failover, try_on_each
from inspan.core.memory import memory_name
from inspan.core.pool import Pool
from inspan.core.team import Team
from inspan.fhe.backends import Backend
from inspan.fhe.parameters import Parameters
from inspan.fhe.runtime import measurement, partition, prefetch
from inspan.fhe.runtime.batch import Advance, Batch
from inspan.fhe.runtime.partition import Overhead, Speed
from inspan.fhe.runtime.prefetch import Copies, Read
from inspan.fhe.runtime.workers import MemberWorker, TeamWorker, Timing

Result = TypeVar("Result")

# Members that were left out of this much work are timed again, since they may only have been busy.
_REMEASURE_SECONDS = 60


class Scheduler:
    """Runs work on a team. Back ends agree bit for bit, so no partition changes a result."""

    def __init__(
        self, team: Team, parameters: Parameters, backend_on: Callable[[torch.device], Backend]
    ) -> None:
        self._team = team
        self._parameters = parameters
        self._backend_on = backend_on
        self._speeds: list[Speed] = []
        self._overhead = Overhead()
        self._memories: dict[int, str] = {}
        self._seconds_unmeasured = 0.0

    @property
    def shares_results(self) -> bool:
        """Whether each member's device receives the results of all, as in a job."""
        return not isinstance(self._team, Pool)

    def run(self, batch: Batch, advance: Advance) -> list[Tensor]:
        """Computes a batch, and returns one shard of results for each member that took part."""

        def work(share: slice, worker: MemberWorker, advance: Advance) -> Tensor:
            return worker.compute(batch.reading(worker.nearest), share, advance)

        return self.map(work, self._gate_shares(batch), batch.reads, advance)

    def map(
        self,
        work: Callable[[slice, MemberWorker, Advance], Result],
        counts: Sequence[int],
        reads: Callable[[slice], Iterable[Read]],
        advance: Advance,
    ) -> list[Result]:
        """Cuts a range into shares of these sizes, and calls `work` on the member of each."""
        shares = partition.slices(counts)
        memories = [self._memories[rank] for rank in shares if rank in self._memories]
        copies = self._prefetch(shares, reads)

        def attempt(share: slice, device: torch.device) -> tuple[Result, Timing, float]:
            own = copies.pop((share.start, device), {})
            worker, done = MemberWorker(device, self._backend_on, memories, own), 0

            def count(steps: int) -> None:
                nonlocal done
                done += steps
                advance(steps)

            start = time.perf_counter()
            try:
                return work(share, worker, count), worker.timing, time.perf_counter() - start
            except Exception:
                advance(-done)  # whoever takes over starts anew
                raise

        outcomes, any_failed = self._on_owners(attempt, shares)
        if self._speeds and not any_failed:
            for rank, (_, timing, _) in zip(shares, outcomes, strict=True):
                # A CPU member with fewer others beside it has more cores, and so another wave.
                if timing.wave == self._speeds[rank].wave:
                    self._speeds[rank] = self._speeds[rank].revised(*timing[:2])
            if len(shares) < self._team.size:
                self._seconds_unmeasured += max(seconds for *_, seconds in outcomes)
        return [result for result, *_ in outcomes]

    def seconds(self, elements: int, levels: Sequence[int]) -> float:
        """Estimates the time for a circuit with so many bootstraps at each depth, on a batch."""
        if not self._has_speeds():
            self._measure()
        return partition.split_circuit(levels, elements, self._speeds, self._overhead).seconds

    def element_shares(self, count: int, levels: Sequence[int], outputs: int) -> list[int] | None:
        """The elements of a batch for each member, or None if `as_one_worker` is quicker."""
        if levels:
            self._measure_if_due()
        if self._team.size == 1 or not self._has_speeds():
            return [count]
        if levels:
            return partition.split_circuit(levels, count, self._speeds, self._overhead).elements
        # As for gates with no bootstrap, the results should stay with their operands.
        return partition.shares(count, outputs, self._speeds, self._overhead)

    def as_one_worker(self) -> TeamWorker:
        """The wires go to the working member of least latency, which runs the narrow levels."""
        # Each probe arrives on a device of this process, even if another rank made it.
        probes = try_on_each(self._team, lambda device: torch.zeros(1, device=device))
        devices = {rank: each.device for rank, each in enumerate(probes) if torch.is_tensor(each)}
        home = min(devices, key=lambda rank: self._speeds[rank].latency)
        return TeamWorker(self._team, devices[home], self.run)

    def _gate_shares(self, batch: Batch) -> list[int]:
        """Gates with no bootstrap are partitioned alike, so results stay with their operands."""
        if batch.bootstrapped:
            self._measure_if_due()
        if not self._has_speeds():
            return partition.apportion(batch.gates, [1] * self._team.size)
        return partition.shares(batch.gates, batch.terms, self._speeds, self._overhead)

    def _prefetch(
        self, shares: dict[int, slice], reads: Callable[[slice], Iterable[Read]]
    ) -> dict[tuple[int, torch.device], Copies]:
        """Returns copies by a share's start and its device. Only a pool sees several devices."""
        copies: dict[tuple[int, torch.device], Copies] = {}
        if len(shares) == 1 or not isinstance(self._team, Pool):
            return copies
        devices = self._team.devices
        if len({devices[rank] for rank in shares}) == 1:
            return copies

        def fetch(share: slice, device: torch.device) -> None:
            copies[share.start, device] = prefetch.fetch(reads(share), device)

        needy = {r: own for r, own in shares.items() if prefetch.is_needed(reads(own), devices[r])}
        self._on_owners(fetch, needy)
        return copies

    def _on_owners(
        self, work: Callable[[slice, torch.device], Result], shares: dict[int, slice]
    ) -> tuple[list[Result], bool]:
        """Also returns whether a member failed. It then sits out until it is timed again."""
        failed: list[int] = []

        def note_failure(rank: int) -> None:
            failed.append(rank)
            if self._speeds:
                self._speeds[rank] = partition.FAILED

        results = map_with_failover(
            self._team, work, [*shares.values()], [*shares], self._failover_order(), note_failure
        )
        return results, bool(failed)

    def _failover_order(self) -> list[list[int]]:
        """The tiers of ranks that take over from one that fails, with the fastest first."""
        ranks = range(self._team.size)
        if not self._speeds:
            return [list(ranks)]
        speeds = [0 if speed == partition.FAILED else speed.throughput for speed in self._speeds]
        return [[rank] for rank in sorted(ranks, key=speeds.__getitem__, reverse=True)]

    def _has_speeds(self) -> bool:
        return any(speed != partition.FAILED for speed in self._speeds)

    def _measure_if_due(self) -> None:
        is_due = not self._has_speeds() or self._seconds_unmeasured > _REMEASURE_SECONDS
        if is_due and self._team.size > 1:
            self._measure()

    def _measure(self) -> None:
        speeds = measurement.speeds_of(self._team, self._parameters, self._backend_on)
        if self._team.size > 1:
            self._overhead = measurement.overhead_of(self._team, self._parameters, speeds)
            names = enumerate(inspect_each(self._team, memory_name))
            self._memories = {rank: name for rank, name in names if isinstance(name, str)}
        self._speeds, self._seconds_unmeasured = speeds, 0
