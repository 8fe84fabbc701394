"""Partitioning a job into chunks that fit a memory budget and keep a team busy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from inspan.quantum.compiler.paulis import Share

# Work counts amplitudes × gates. Less than this does not repay waking another member.
MIN_WORK = 1 << 25
# More chunks than members let the faster ones take more. But each chunk of Jacobian rows repeats
# the forward pass.
_CHUNKS_PER_MEMBER = 2
# Holding more adjoint states at once saves next to nothing.
_MAX_ROWS = 32
BACKWARD_COST = 3  # of one Jacobian row, in forward passes


@dataclass(frozen=True)
class CostEstimate:
    """A job's memory and work. Bytes and work are for one batch element."""

    state_bytes: int  # of one state, with its tables
    batch_size: int
    rows: int  # of the Jacobian; 0 without a gradient
    circuit_work: int
    shareable_work: int  # what a `Share` divides: observables' terms, and noisy trajectories
    spare_bytes: int = 0  # for copies that a batch element needs for a while

    @property
    def min_bytes(self) -> int:
        return self.state_bytes * (2 if self.rows else 1) + self.spare_bytes

    @property
    def uncut_bytes(self) -> int:
        return self.batch_size * (self.state_bytes * (1 + self.rows) + self.spare_bytes)

    @property
    def work(self) -> int:
        return self.batch_size * (self.sweep_work + self.shareable_work)

    @property
    def sweep_work(self) -> int:
        return self.circuit_work * (1 + BACKWARD_COST * self.rows)


class Chunk(NamedTuple):
    elements: slice
    rows: slice
    share: Share

    def is_whole(self, batch_size: int) -> bool:
        return self.elements == slice(0, batch_size) and self.share.parts == 1

    def halves(self) -> list["Chunk"]:
        """Splits the batch, else the Jacobian rows. Returns nothing if both are single."""
        if _length(self.elements) > 1:
            return [self._replace(elements=half) for half in _halves(self.elements)]
        return [self._replace(rows=half) for half in _halves(self.rows) if _length(self.rows) > 1]

    def bytes_for(self, cost: CostEstimate) -> int:
        each = cost.state_bytes * (1 + _length(self.rows)) + cost.spare_bytes
        return _length(self.elements) * each

    def work_for(self, cost: CostEstimate) -> float:
        rows = _length(self.rows)
        shared = cost.shareable_work * (rows / cost.rows if cost.rows else 1) / self.share.parts
        return _length(self.elements) * (cost.circuit_work * (1 + BACKWARD_COST * rows) + shared)


def partition_jobs(
    costs: Sequence[CostEstimate], members: int, budget: int, batch_obs: bool | int
) -> list[tuple[int, list[Chunk]]]:
    """The lists of `partition` for several jobs, each with the position of its job."""
    # Whole jobs make the best chunks, so each job is split only for its share of the team.
    total = sum(cost.work for cost in costs)
    by_cost = {
        cost: partition(cost, _ceil_div(members * cost.work, total), budget, batch_obs)
        for cost in set(costs)
    }
    return [(position, chunks) for position, cost in enumerate(costs) for chunks in by_cost[cost]]


def partition(
    cost: CostEstimate, members: int, budget: int, batch_obs: bool | int
) -> list[list[Chunk]]:
    """Lists of chunks, each for one member to run. No chunk needs more than `budget`.

    Batch elements are the first choice, since cutting them repeats nothing. Then come Jacobian
    rows, and last the terms of the observables: by linearity each share has its own gradient, and
    those add up.
    """
    wanted = min(cost.work // MIN_WORK, members * _CHUNKS_PER_MEMBER) if members > 1 else 1
    wanted = wanted - wanted % members if wanted > members else max(wanted, 1)

    # A chunk could always be smaller, so it leaves half of the memory to the rest of the program.
    usable = max(budget // 2, cost.min_bytes)
    cap = _MAX_ROWS if isinstance(batch_obs, bool) else batch_obs
    held_rows = min(cost.rows, (usable - cost.spare_bytes) // cost.state_bytes - 1, cap)
    held_elements = usable // (cost.state_bytes * (1 + held_rows) + cost.spare_bytes)
    if not isinstance(batch_obs, bool) and cost.rows:
        held_elements = min(held_elements, batch_obs // held_rows)

    elements = even_slices(cost.batch_size, max(wanted, _ceil_div(cost.batch_size, held_elements)))
    wanted = _ceil_div(wanted, len(elements)) if batch_obs else 1
    rows = even_slices(cost.rows, max(wanted, _ceil_div(cost.rows, max(held_rows, 1))))
    wanted = _ceil_div(min(wanted, members), len(rows))
    shares = wanted if cost.shareable_work > cost.sweep_work else 1

    task_lists = [
        [Chunk(some, row, Share(part, shares)) for row in rows for part in range(shares)]
        for some in elements
    ]
    return [[chunk] for task_list in task_lists for chunk in task_list] if batch_obs else task_lists


def assign(works: Sequence[float], speeds: dict[int, float]) -> list[int]:
    """Greedy list scheduling: each task list goes to the rank that would finish it first."""
    loads, owners = dict.fromkeys(speeds, 0.0), []
    for work in works:
        _, rank = min(((loads[rank] + work) / speed, rank) for rank, speed in speeds.items())
        loads[rank] += work
        owners.append(rank)
    return owners


def even_slices(count: int, parts: int) -> list[slice]:
    parts = max(min(parts, count), 1)
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _halves(part: slice) -> tuple[slice, slice]:
    middle = (part.start + part.stop) // 2
    return slice(part.start, middle), slice(middle, part.stop)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
