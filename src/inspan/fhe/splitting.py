"""Running batches on a team: measuring its members, and giving each its share."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from inspan.core.progress import counting
from inspan.core.team import Group, Team
from inspan.fhe import dealing
from inspan.fhe.backends import Backend
from inspan.fhe.batch import Batch, compute
from inspan.fhe.dealing import Pace
from inspan.fhe.parameters import Parameters
from inspan.fhe.rows import require_host_memory, settle, size_in_bytes


class Splitter:
    """All back ends give the same words, so how a batch is split never shows in its results."""

    def __init__(self, team: Team, backend_on: Callable[[torch.device], Backend]) -> None:
        self._team = team
        self._backend_on = backend_on
        self._paces: list[Pace] = []

    def run(self, batch: Batch, activity: str) -> list[Tensor]:
        """The results, in shards."""
        ends = [0, *accumulate(self._shares(batch))]
        with counting(activity, batch.gates) as advance:
            outcomes = self._team.run(partial(self._attend, batch, ends, advance))
        if self._paces and batch.recipe.bootstrapped:
            self._paces = [
                pace.revised(len(outcome[0]) * batch.terms, outcome[1]) if outcome else pace
                for pace, outcome in zip(self._paces, outcomes, strict=True)
            ]
        return [outcome[0] for outcome in outcomes if outcome]

    def _shares(self, batch: Batch) -> list[int]:
        """Free gates are dealt like the others, so that results stay where their operands are."""
        if self._team.size == 1:
            return [batch.gates]
        if not self._paces:
            self._paces = self._team.run(partial(self._measure, batch.parameters))
        return dealing.shares(batch.gates, batch.terms, self._paces)

    def _attend(
        self, batch: Batch, ends: list[int], advance: Callable[[int], None], group: Group
    ) -> tuple[Tensor, float] | None:
        share = slice(*ends[group.rank : group.rank + 2])
        if share.start == share.stop:
            return None
        if group.device.type == "cpu":  # members allocate at the same time, each seeing all as free
            size = size_in_bytes(batch.parameters, batch.gates)
            require_host_memory(size, f"{batch.gates:,} encrypted bits")
        backend = self._backend_on(group.device) if batch.recipe.bootstrapped else None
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
        return Pace(seconds(1), rate, wave)
