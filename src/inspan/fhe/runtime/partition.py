"""Partitioning gates and circuits over members of unequal speed. This is all pure."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from inspan.core.plan_cache import PlanCache

_MAX_TIME_RATIO = 0.95  # a member joins only if it cuts the time to under this fraction
_NEW_TIMING_WEIGHT = 0.5  # in the moving average of throughput
_MIN_CHANGE = 0.1  # smaller changes would only move results between devices


class Speed(NamedTuple):
    """A member's measured speed."""

    latency: float  # seconds for a single blind rotation
    throughput: float  # blind rotations a second, in whole waves
    wave: int  # the blind rotations that fill the device once
    eighth: float = 0  # seconds for an eighth of a wave, if that was timed

    def seconds(self, rotations: float) -> float:
        """Less than a wave is interpolated, since it takes kernels with less throughput."""
        least = max(self.latency, rotations / self.throughput)
        if not (self.eighth and 1 < rotations < self.wave):
            return least
        middle = self.wave / 8, self.eighth
        (x0, y0), (x1, y1) = (
            ((1, self.latency), middle)
            if rotations < middle[0]
            else (middle, (self.wave, self.wave / self.throughput))
        )
        return max(least, y0 + (y1 - y0) * (rotations - x0) / (x1 - x0))

    def revised(self, rotations: int, seconds: float) -> "Speed":
        """Takes in a new timing, unless it covers less than a wave or differs only a little."""
        change = rotations / seconds / self.throughput - 1
        if rotations < self.wave or abs(change) < _MIN_CHANGE:
            return self
        return self._replace(throughput=self.throughput * (1 + _NEW_TIMING_WEIGHT * change))


FAILED = Speed(inf, 1, 1)  # never worth using


class Overhead(NamedTuple):
    """The measured seconds that it takes to hand work to a team, and to collect the results."""

    call: float = 0
    member: float = 0  # for each member after the first

    def seconds(self, members: int) -> float:
        return self.call + self.member * (members - 1)


class CircuitSplit(NamedTuple):
    seconds: float
    elements: list[int] | None  # each member's share, or None to partition each level instead


_splits = PlanCache[CircuitSplit](256)


def shares(
    gates: int, rotations_each: int, speeds: Sequence[Speed], overhead: Overhead
) -> list[int]:
    """Returns how many gates each member takes, so that all finish together."""
    chosen, _ = quickest(gates * rotations_each, speeds, overhead)
    return apportion(
        gates, [speed.throughput * (rank in chosen) for rank, speed in enumerate(speeds)]
    )


def quickest(
    rotations: int, speeds: Sequence[Speed], overhead: Overhead
) -> tuple[list[int], float]:
    """Returns the ranks that are worth using, and the seconds that they take together."""

    def seconds(ranks: list[int]) -> float:
        members = [speeds[rank] for rank in ranks]
        total = sum(speed.throughput for speed in members)
        rotating = max(speed.seconds(rotations * speed.throughput / total) for speed in members)
        return rotating + overhead.seconds(len(ranks))

    teams = _teams([speed.seconds(rotations) for speed in speeds])
    times = list(map(seconds, teams))
    chosen = _first_near_best(times)
    return teams[chosen], times[chosen]


def split_circuit(
    levels: Sequence[int], elements: int, speeds: Sequence[Speed], overhead: Overhead
) -> CircuitSplit:
    """Chooses how a team runs a circuit with so many bootstraps at each depth, on a batch.

    If members take whole elements, they pay the overhead once and no wire moves. Partitioning each
    level pays it at every depth, and wins only where whole elements would leave members idle.
    """
    widths = tuple(Counter(levels).items())
    key = widths, elements, tuple(speeds), overhead
    return _splits.get(key) or _splits.add(key, _split(*key))


def _split(
    widths: Sequence[tuple[int, int]], elements: int, speeds: Sequence[Speed], overhead: Overhead
) -> CircuitSplit:
    """`widths` has each number of bootstraps in a level, and how many levels have it."""

    def alone(speed: Speed, count: int) -> float:
        return sum(depth * speed.seconds(width * count) for width, depth in widths)

    def by_elements(weights: Sequence[float]) -> CircuitSplit:
        counts = apportion(elements, weights)
        times = [alone(speed, n) for speed, n in zip(speeds, counts, strict=True) if n]
        return CircuitSplit(max(times) + overhead.seconds(len(times)), counts)

    splits = []
    for team in _teams([alone(speed, elements) for speed in speeds]):
        # Equal shares come first, since equal devices never have quite equal timings.
        splits.append(by_elements([rank in team for rank in range(len(speeds))]))
        splits.append(by_elements([s.throughput * (rank in team) for rank, s in enumerate(speeds)]))
    by_levels = (depth * quickest(w * elements, speeds, overhead)[1] for w, depth in widths)
    splits.append(CircuitSplit(sum(by_levels), None))
    return splits[_first_near_best([split.seconds for split in splits])]


def apportion(count: int, weights: Sequence[float]) -> list[int]:
    """Splits `count` into integers in proportion to `weights`."""
    sums = [0, *accumulate(weights)]
    ends = (round(count * each / sums[-1]) for each in sums)
    return [end - start for start, end in pairwise(ends)]


def slices(counts: Sequence[int]) -> dict[int, slice]:
    """Cuts a range into shares of these sizes, for the ranks that have any."""
    limits = enumerate(pairwise([0, *accumulate(counts)]))
    return {rank: slice(start, end) for rank, (start, end) in limits if start < end}


def _teams(seconds: Sequence[float]) -> list[list[int]]:
    """The quickest rank, the two quickest, and so on, by the seconds that each takes alone."""
    order = sorted(range(len(seconds)), key=seconds.__getitem__)
    return [order[: size + 1] for size in range(len(order))]


def _first_near_best(seconds: Sequence[float]) -> int:
    best = min(seconds)
    return next(index for index, each in enumerate(seconds) if _MAX_TIME_RATIO * each <= best)
