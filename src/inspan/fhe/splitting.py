"""Running batches on a team: measuring its members, and giving each its share."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.memory import memory_of
from inspan.core.team import Group, Team
from inspan.fhe import dealing
from inspan.fhe.backends import Backend
from inspan.fhe.batch import Batch, compute
from inspan.fhe.dealing import Pace
from inspan.fhe.parameters import Parameters
from inspan.fhe.rows import require_host_memory, settle, size_in_bytes

# After this much work without them, members are timed again: they may have been busy at first.
_PATIENCE_SECONDS = 60

_Outcome = tuple[Tensor, float] | None  # a share's results and seconds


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
        ends = [0, *accumulate(self._shares(batch))]
        outcomes = self._team.run(partial(self._attend, batch, ends, advance))
        if self._paces and batch.bootstrapped:
            self._learn(batch.terms, outcomes)
        return [outcome[0] for outcome in outcomes if outcome]

    def seconds(self, rotations: int, parameters: Parameters) -> float:
        """About how long the team takes for a batch."""
        self._paces = self._paces or self._team.run(partial(self._measure, parameters))
        return dealing.quickest(rotations, self._paces)[1]

    def home(self) -> torch.device:
        """Where a circuit's wires live: on the first GPU, if there is one."""
        if self._home is None:
            # A tensor comes back on the device that this process has for its member.
            probes = self._team.run(lambda group: torch.empty(1, device=group.device))
            self._home = next((probe.device for probe in probes if not probe.is_cpu), HOST)
        return self._home

    def free_at_home(self) -> int:
        """The least of any process, so that all cut their work alike."""
        home = self.home()
        return min(self._team.run(lambda group: memory_of(home).free))

    def _shares(self, batch: Batch) -> list[int]:
        """Free gates are dealt like the others, so that results stay where their operands are."""
        is_due = not self._paces or self._unwatched_seconds > _PATIENCE_SECONDS
        if is_due and self._team.size > 1 and batch.bootstrapped:
            self._paces = self._team.run(partial(self._measure, batch.parameters))
            self._unwatched_seconds = 0
        if not self._paces:
            return dealing.apportion(batch.gates, [1] * self._team.size)
        return dealing.shares(batch.gates, batch.terms, self._paces)

    def _learn(self, terms: int, outcomes: list[_Outcome]) -> None:
        self._paces = [
            pace.revised(len(outcome[0]) * terms, outcome[1]) if outcome else pace
            for pace, outcome in zip(self._paces, outcomes, strict=True)
        ]
        if not all(outcomes):
            self._unwatched_seconds += max(outcome[1] for outcome in outcomes if outcome)

    def _attend(
        self, batch: Batch, ends: list[int], advance: Callable[[int], None], group: Group
    ) -> _Outcome:
        share = slice(*ends[group.rank : group.rank + 2])
        if share.start == share.stop:
            return None
        if group.device.type == "cpu":  # members allocate at the same time, each seeing all as free
            size = size_in_bytes(batch.parameters, batch.gates)
            require_host_memory(size, f"{batch.gates:,} encrypted bits")
        backend = self._backend_on(group.device) if batch.bootstrapped else None
        start = time.perf_counter()
        results = compute(batch, share, group.device, backend, advance)
        settle(group.device)
        return results, time.perf_counter() - start

    def _measure(self, parameters: Parameters, group: Group) -> Pace:
        backend = self._backend_on(group.device)

        def seconds(count: int) -> float:
            shape = 1, count, parameters.sample_words
            samples = torch.zeros(shape, dtype=torch.int32, device=group.device)
            start = time.perf_counter()
            backend.bootstrap(samples)
            settle(group.device)
            return time.perf_counter() - start

        wave = backend.wave()
        seconds(1)  # this may compile
        # The barrier makes members that share hardware feel each other, as they will later.
        group.all_reduce(torch.zeros(1, device=group.device))
        rate = wave / min(seconds(wave) for _ in range(2))
        return Pace(min(seconds(1) for _ in range(2)), rate, wave)
