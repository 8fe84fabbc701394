"""Partitioning a batch of blind rotations over members of unequal speed. This is all pure."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

_MAX_TIME_RATIO = 0.95  # a member joins only if it cuts the time to under this fraction
_NEW_TIMING_WEIGHT = 0.5  # in the moving average of throughput
_MIN_CHANGE = 0.1  # smaller changes would only move results between devices


class Speed(NamedTuple):
    """A member's measured speed."""

    latency: float  # seconds for a single blind rotation
    throughput: float  # blind rotations a second, in whole waves
    wave: int  # the blind rotations that fill the device once

    def seconds(self, rotations: float) -> float:
        return max(self.latency, rotations / self.throughput)

    def revised(self, rotations: int, seconds: float) -> "Speed":
        """Takes in a new timing, unless it covers less than a wave or differs only a little."""
        change = rotations / seconds / self.throughput - 1
        if rotations < self.wave or abs(change) < _MIN_CHANGE:
            return self
        return self._replace(throughput=self.throughput * (1 + _NEW_TIMING_WEIGHT * change))


FAILED = Speed(inf, 1, 1)  # never worth using


def shares(gates: int, rotations_each: int, speeds: Sequence[Speed]) -> list[int]:
    """Returns how many gates each member takes, so that all finish together."""
    chosen, _ = quickest(gates * rotations_each, speeds)
    return apportion(
        gates, [speed.throughput * (rank in chosen) for rank, speed in enumerate(speeds)]
    )


def quickest(rotations: int, speeds: Sequence[Speed]) -> tuple[list[int], float]:
    """Returns the ranks that are worth using, and the seconds that they take together."""

    def seconds(ranks: list[int]) -> float:
        throughput = sum(speeds[rank].throughput for rank in ranks)
        return max(rotations / throughput, *(speeds[rank].latency for rank in ranks))

    order = sorted(range(len(speeds)), key=lambda rank: speeds[rank].seconds(rotations))
    teams = [order[: size + 1] for size in range(len(order))]
    best = min(map(seconds, teams))
    chosen = next(team for team in teams if _MAX_TIME_RATIO * seconds(team) <= best)
    return chosen, seconds(chosen)


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Splits `count` into integers in proportion to `weights`."""
    total = sum(weights)
    ends = [round(count * sum(weights[:end]) / total) for end in range(len(weights) + 1)]
    return [ends[rank + 1] - ends[rank] for rank in range(len(weights))]
