"""Cutting a job into pieces that fit a memory budget and keep a team busy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from inspan.quantum.compiler.paulis import Share

# Work counts amplitudes × gates. Less than this does not repay waking another member.
MIN_WORK = 1 << 25
# More pieces than members let the faster ones take more. But a piece of rows repeats the circuit.
_PIECES_PER_MEMBER = 2
# Holding more adjoint states at once saves next to nothing.
_MAX_ROWS = 32
_BACKWARD_COST = 3


@dataclass(frozen=True)
class Demand:
    """What a job asks for. Costs are for one sample."""

    state_bytes: int  # with the tables that go with each
    samples: int
    rows: int  # of the gradient; 0 for results alone
    circuit_work: int
    observable_work: int  # 0 if the measurements cannot be shared out
    spare_bytes: int = 0  # for copies that a sample needs for a while

    @property
    def min_bytes(self) -> int:
        return self.state_bytes * (2 if self.rows else 1) + self.spare_bytes

    @property
    def uncut_bytes(self) -> int:
        return self.samples * (self.state_bytes * (1 + self.rows) + self.spare_bytes)

    @property
    def work(self) -> int:
        return self.samples * (self.sweep_work + self.observable_work)

    @property
    def sweep_work(self) -> int:
        return self.circuit_work * (1 + _BACKWARD_COST * self.rows)


class Piece(NamedTuple):
    samples: slice
    rows: slice
    share: Share

    def is_whole(self, samples: int) -> bool:
        return self.samples == slice(0, samples) and self.share.parts == 1

    def halves(self) -> list["Piece"]:
        """Empty if it cannot be cut."""
        if _length(self.samples) > 1:
            return [self._replace(samples=half) for half in _halves(self.samples)]
        return [self._replace(rows=half) for half in _halves(self.rows) if _length(self.rows) > 1]

    def bytes_for(self, demand: Demand) -> int:
        each = demand.state_bytes * (1 + _length(self.rows)) + demand.spare_bytes
        return _length(self.samples) * each


def deal(demand: Demand, members: int, budget: int, batch_obs: bool | int) -> list[list[Piece]]:
    """Hands: lists of pieces for one member to work through. No piece needs more than `budget`.

    Samples are the first choice, since cutting them repeats nothing. Then come rows, and last the
    terms of the observables: by linearity each share has its own gradient, and those add up.
    """
    wanted = min(demand.work // MIN_WORK, members * _PIECES_PER_MEMBER) if members > 1 else 1
    wanted = wanted - wanted % members if wanted > members else max(wanted, 1)

    # Batching is a convenience, so it leaves half of the memory to the rest of the program.
    room = max(budget // 2, demand.min_bytes)
    cap = _MAX_ROWS if isinstance(batch_obs, bool) else batch_obs
    held_rows = min(demand.rows, (room - demand.spare_bytes) // demand.state_bytes - 1, cap)
    held_samples = room // (demand.state_bytes * (1 + held_rows) + demand.spare_bytes)
    if not isinstance(batch_obs, bool) and demand.rows:
        held_samples = min(held_samples, batch_obs // held_rows)

    samples = _cut(demand.samples, max(wanted, _ceil_div(demand.samples, held_samples)))
    wanted = _ceil_div(wanted, len(samples)) if batch_obs else 1
    rows = _cut(demand.rows, max(wanted, _ceil_div(demand.rows, max(held_rows, 1))))
    wanted = _ceil_div(min(wanted, members), len(rows))
    shares = wanted if demand.observable_work > demand.sweep_work else 1

    hands = [
        [Piece(some, row, Share(part, shares)) for row in rows for part in range(shares)]
        for some in samples
    ]
    return [[piece] for hand in hands for piece in hand] if batch_obs else hands


def assign(works: Sequence[float], speeds: dict[int, float]) -> list[int]:
    """For each hand, the rank that would be done with it first."""
    loads, owners = dict.fromkeys(speeds, 0.0), []
    for work in works:
        _, rank = min(((loads[rank] + work) / speed, rank) for rank, speed in speeds.items())
        loads[rank] += work
        owners.append(rank)
    return owners


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _halves(part: slice) -> tuple[slice, slice]:
    middle = (part.start + part.stop) // 2
    return slice(part.start, middle), slice(middle, part.stop)


def _cut(count: int, parts: int) -> list[slice]:
    parts = max(min(parts, count), 1)
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
