"""Running batches on a team: measuring its members, partitioning, and failing over."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.faults import Fault, inspect_each, map_with_failover, try_on_each, warn_of
from inspan.core.memory import memory_of
from inspan.core.team import Team
from inspan.fhe.backends import Backend
from inspan.fhe.parameters import Parameters
from inspan.fhe.runtime import partition
from inspan.fhe.runtime.batch import Batch, compute
from inspan.fhe.runtime.partition import Speed
from inspan.fhe.scheme.capacity import require_host_capacity
from inspan.fhe.scheme.lwe_list import synchronize

# Members that were left out of this much work are timed again, since they may only have been busy.
_REMEASURE_SECONDS = 60


class Scheduler:
    """Runs batches on a team. Back ends agree bit for bit, so no partition changes a result."""

    def __init__(self, team: Team, backend_on: Callable[[torch.device], Backend]) -> None:
        self._team = team
        self._backend_on = backend_on
        self._speeds: list[Speed] = []
        self._seconds_unmeasured = 0.0
        self._wire_device: torch.device | None = None

    def run(self, batch: Batch, advance: Callable[[int], None]) -> list[Tensor]:
        """Computes a batch, and returns one shard of results for each member that took part."""
        limits = enumerate(pairwise([0, *accumulate(self._shares(batch))]))
        shares = {rank: slice(start, end) for rank, (start, end) in limits if start < end}
        failed: list[int] = []

        def note_failure(rank: int) -> None:
            failed.append(rank)
            self._wire_device = None
            if self._speeds:
                self._speeds[rank] = partition.FAILED

        work, ranks = partial(self._compute, batch, advance), list(shares)
        outcomes = map_with_failover(
            self._team, work, [*shares.values()], ranks, self._failover_order(), note_failure
        )
        if self._speeds and batch.bootstrapped and not failed:
            self._update_speeds(batch.terms, dict(zip(ranks, outcomes, strict=True)))
        return [results for results, _ in outcomes]

    def seconds(self, rotations: int, parameters: Parameters) -> float:
        """Estimates how long the team takes for this many blind rotations."""
        if not self._has_speeds():
            self._measure_speeds(parameters)
        return partition.quickest(rotations, self._speeds)[1]

    def wire_device(self) -> torch.device:
        """The device that holds a circuit's wires: the first working GPU, or else the host."""
        if (wire_device := self._wire_device) is None:
            # Each probe arrives on a device of this process, even if another rank made it.
            probes = try_on_each(self._team, lambda device: torch.zeros(1, device=device))
            gpus = (each.device for each in probes if isinstance(each, Tensor) and not each.is_cpu)
            wire_device = self._wire_device = next(gpus, HOST)
        return wire_device

    def free_wire_memory(self) -> int:
        """The least free memory of any rank, so that all ranks choose the same chunks."""
        wire_device = self.wire_device()
        answers = inspect_each(self._team, lambda device: memory_of(wire_device).free)
        return min(each for each in answers if isinstance(each, int))

    def _has_speeds(self) -> bool:
        return any(speed != partition.FAILED for speed in self._speeds)

    def _shares(self, batch: Batch) -> list[int]:
        """Gates with no bootstrap are partitioned alike, so results stay with their operands."""
        is_due = not self._has_speeds() or self._seconds_unmeasured > _REMEASURE_SECONDS
        if is_due and self._team.size > 1 and batch.bootstrapped:
            self._measure_speeds(batch.parameters)
        if not self._has_speeds():
            return partition.apportion(batch.gates, [1] * self._team.size)
        return partition.shares(batch.gates, batch.terms, self._speeds)

    def _failover_order(self) -> list[list[int]]:
        """The tiers of ranks that take over from one that fails, with the fastest first."""
        ranks = range(self._team.size)
        if not self._speeds:
            return [list(ranks)]
        speeds = [0 if speed == partition.FAILED else speed.throughput for speed in self._speeds]
        return [[rank] for rank in sorted(ranks, key=speeds.__getitem__, reverse=True)]

    def _update_speeds(self, terms: int, outcomes: dict[int, tuple[Tensor, float]]) -> None:
        for rank, (results, seconds) in outcomes.items():
            self._speeds[rank] = self._speeds[rank].revised(len(results) * terms, seconds)
        if len(outcomes) < self._team.size:
            self._seconds_unmeasured += max(seconds for _, seconds in outcomes.values())

    def _compute(
        self, batch: Batch, advance: Callable[[int], None], share: slice, device: torch.device
    ) -> tuple[Tensor, float]:
        """Returns one member's results, and the seconds that they took."""
        # CPU members allocate at once, so each checks for the whole batch
        if device.type == "cpu":
            require_host_capacity(batch.parameters, batch.gates)
        backend = self._backend_on(device) if batch.bootstrapped else None
        start = time.perf_counter()
        results = compute(batch, share, device, backend, advance)
        synchronize(device)
        return results, time.perf_counter() - start

    def _measure_speeds(self, parameters: Parameters) -> None:
        def seconds(count: int, device: torch.device) -> float:
            shape = 1, count, parameters.lwe_size
            backend = self._backend_on(device)
            ciphertexts = torch.zeros(shape, dtype=torch.int32, device=device)
            start = time.perf_counter()
            backend.bootstrap(ciphertexts)
            synchronize(device)
            return time.perf_counter() - start

        def speed(device: torch.device) -> Speed:
            """Takes the better of two timings, since the first may compile."""
            wave = self._backend_on(device).wave()
            throughput = wave / min(seconds(wave, device) for _ in range(2))
            return Speed(min(seconds(1, device) for _ in range(2)), throughput, wave)

        # The first call loads the key. Members are then timed together, so that the timings of
        # those which share hardware include the contention.
        try_on_each(self._team, partial(seconds, 1))
        answers = try_on_each(self._team, speed)
        self._speeds = [partition.FAILED if isinstance(each, Fault) else each for each in answers]
        self._seconds_unmeasured = 0
        for fault in (each for each in answers if isinstance(each, Fault)):
            warn_of(fault, "The members that still work take its share.")
