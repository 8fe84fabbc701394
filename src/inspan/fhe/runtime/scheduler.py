"""Running batches on a team: measuring its members, and giving each its share."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.faults import Fault, inspect_each, share_out, try_on_each, warn_of
from inspan.core.memory import memory_of
from inspan.core.team import Team
from inspan.fhe.backends import Backend
from inspan.fhe.parameters import Parameters
from inspan.fhe.runtime import partition as dealing
from inspan.fhe.runtime.batch import Batch, compute
from inspan.fhe.runtime.partition import Pace
from inspan.fhe.scheme.lwe_list import require_host_memory, settle, size_in_bytes

# After this much work without them, members are timed again: they may have been busy at first.
_PATIENCE_SECONDS = 60


class Splitter:
    """All back ends give the same words, so how a batch is split never shows in its results."""

    def __init__(self, team: Team, backend_on: Callable[[torch.device], Backend]) -> None:
        self._team = team
        self._backend_on = backend_on
        self._paces: list[Pace] = []
        self._unwatched_seconds = 0.0
        self._home: torch.device | None = None

    def run(self, batch: Batch, advance: Callable[[int], None]) -> list[Tensor]:
        """The results, in shards."""
        limits = enumerate(pairwise([0, *accumulate(self._shares(batch))]))
        shares = {rank: slice(start, end) for rank, (start, end) in limits if start < end}
        failed: list[int] = []

        def note_failure(rank: int) -> None:
            failed.append(rank)
            self._home = None
            if self._paces:
                self._paces[rank] = dealing.FAILED

        work, ranks = partial(self._compute, batch, advance), list(shares)
        outcomes = share_out(
            self._team, work, [*shares.values()], ranks, self._tiers(), note_failure
        )
        if self._paces and batch.bootstrapped and not failed:
            self._learn(batch.terms, dict(zip(ranks, outcomes, strict=True)))
        return [results for results, _ in outcomes]

    def seconds(self, rotations: int, parameters: Parameters) -> float:
        """About how long the team takes for a batch."""
        if not self._has_paces():
            self._time_members(parameters)
        return dealing.quickest(rotations, self._paces)[1]

    def home(self) -> torch.device:
        """Where a circuit's wires live: on the first GPU that works, if there is one."""
        if (home := self._home) is None:
            # A tensor comes back on the device that this process has for its member.
            probes = try_on_each(self._team, lambda device: torch.zeros(1, device=device))
            gpus = (each.device for each in probes if isinstance(each, Tensor) and not each.is_cpu)
            home = self._home = next(gpus, HOST)
        return home

    def free_at_home(self) -> int:
        """The least of any process, so that all cut their work alike."""
        home = self.home()
        answers = inspect_each(self._team, lambda device: memory_of(home).free)
        return min(each for each in answers if isinstance(each, int))

    def _has_paces(self) -> bool:
        return any(pace != dealing.FAILED for pace in self._paces)

    def _shares(self, batch: Batch) -> list[int]:
        """Free gates are dealt like the others, so that results stay where their operands are."""
        is_due = not self._has_paces() or self._unwatched_seconds > _PATIENCE_SECONDS
        if is_due and self._team.size > 1 and batch.bootstrapped:
            self._time_members(batch.parameters)
        if not self._has_paces():
            return dealing.apportion(batch.gates, [1] * self._team.size)
        return dealing.shares(batch.gates, batch.terms, self._paces)

    def _tiers(self) -> list[list[int]]:
        """The ranks that take over from one that fails, the fastest first."""
        ranks = range(self._team.size)
        if not self._paces:
            return [list(ranks)]
        speeds = [0 if pace == dealing.FAILED else pace.rate for pace in self._paces]
        return [[rank] for rank in sorted(ranks, key=speeds.__getitem__, reverse=True)]

    def _learn(self, terms: int, outcomes: dict[int, tuple[Tensor, float]]) -> None:
        for rank, (results, seconds) in outcomes.items():
            self._paces[rank] = self._paces[rank].revised(len(results) * terms, seconds)
        if len(outcomes) < self._team.size:
            self._unwatched_seconds += max(seconds for _, seconds in outcomes.values())

    def _compute(
        self, batch: Batch, advance: Callable[[int], None], share: slice, device: torch.device
    ) -> tuple[Tensor, float]:
        """The results, and the seconds that they took."""
        if device.type == "cpu":  # members allocate at the same time, each seeing all as free
            size = size_in_bytes(batch.parameters, batch.gates)
            require_host_memory(size, f"{batch.gates:,} encrypted bits")
        backend = self._backend_on(device) if batch.bootstrapped else None
        start = time.perf_counter()
        results = compute(batch, share, device, backend, advance)
        settle(device)
        return results, time.perf_counter() - start

    def _time_members(self, parameters: Parameters) -> None:
        def seconds(count: int, device: torch.device) -> float:
            shape = 1, count, parameters.sample_words
            backend, samples = (
                self._backend_on(device),
                torch.zeros(shape, dtype=torch.int32, device=device),
            )
            start = time.perf_counter()
            backend.bootstrap(samples)
            settle(device)
            return time.perf_counter() - start

        def pace(device: torch.device) -> Pace:
            """The better of two times, since the first may compile."""
            wave = self._backend_on(device).wave()
            rate = wave / min(seconds(wave, device) for _ in range(2))
            return Pace(min(seconds(1, device) for _ in range(2)), rate, wave)

        # This loads the key. Then all start together, so those that share hardware feel each other.
        try_on_each(self._team, partial(seconds, 1))
        answers = try_on_each(self._team, pace)
        self._paces = [dealing.FAILED if isinstance(each, Fault) else each for each in answers]
        self._unwatched_seconds = 0
        for fault in (each for each in answers if isinstance(each, Fault)):
            warn_of(fault, "The members that still work take its share.")
