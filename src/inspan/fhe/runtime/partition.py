"""Dealing a batch of rotations to members of unlike speed. All of this is pure."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

_WORTHWHILE = 0.95  # another member joins only if the batch then takes less of its time than this
_TRUST = 0.5  # in a new timing, against all earlier ones
_NOTICEABLE = 0.1  # smaller changes would only move results between devices


class Pace(NamedTuple):
    """A member's measured speed."""

    latency: float  # seconds for one rotation alone
    rate: float  # rotations a second, in whole waves
    wave: int

    def seconds(self, rotations: float) -> float:
        return max(self.latency, rotations / self.rate)

    def revised(self, rotations: int, seconds: float) -> "Pace":
        change = rotations / seconds / self.rate - 1
        if rotations < self.wave or abs(change) < _NOTICEABLE:
            return self
        return self._replace(rate=self.rate * (1 + _TRUST * change))


FAILED = Pace(inf, 1, 1)  # never worth using


def shares(gates: int, rotations_each: int, paces: Sequence[Pace]) -> list[int]:
    """How many gates each member takes, so that all finish together."""
    chosen, _ = quickest(gates * rotations_each, paces)
    return apportion(gates, [pace.rate * (rank in chosen) for rank, pace in enumerate(paces)])


def quickest(rotations: int, paces: Sequence[Pace]) -> tuple[list[int], float]:
    """The ranks that are worth using, and the seconds that they take together."""

    def seconds(ranks: list[int]) -> float:
        rate = sum(paces[rank].rate for rank in ranks)
        return max(rotations / rate, *(paces[rank].latency for rank in ranks))

    order = sorted(range(len(paces)), key=lambda rank: paces[rank].seconds(rotations))
    teams = [order[: size + 1] for size in range(len(order))]
    best = min(map(seconds, teams))
    chosen = next(team for team in teams if _WORTHWHILE * seconds(team) <= best)
    return chosen, seconds(chosen)


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    total = sum(weights)
    ends = [round(count * sum(weights[:end]) / total) for end in range(len(weights) + 1)]
    return [ends[rank + 1] - ends[rank] for rank in range(len(weights))]
