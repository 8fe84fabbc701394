"""How many of a team's members help: a model of a call's time on each number of them.

Work counts amplitudes × gates, as in cost_model.py. The constants come from benchmarks/results/.
"""

from collections.abc import Sequence
from functools import lru_cache
from heapq import heapreplace
from typing import NamedTuple

from inspan.quantum.scheduling.partition import CostEstimate, partition_jobs

# Work a second: `batch` on one core, and `layers` on 26 qubits under `jit` on an H200.
CPU_RATE, GPU_RATE = 8.4e9, 2.9e12
# The host's time for a chunk. Two more of them added 2.2 ms to `batch` in the projection.
CHUNK_SECONDS = 1.1e-3
# The same for a resident job: a whole step of `layers` on 8 qubits under `jit`, on a CPU.
RESIDENT_SECONDS = 0.27e-3
# More members are taken only for this gain, since the estimates are rough.
_MIN_GAIN = 1.1
_AMPLE_BYTES = 1 << 80


class Timing(NamedTuple):
    rate: float  # the work that one member does in a second
    call_seconds: float  # the host's time to start one piece of work, or to wake one member
    has_processes: bool = False  # Threads take turns on the host, and processes do not.

    def seconds(self, task_lists: Sequence[Sequence[float]], members: int) -> float:
        """The time for lists of work, each of which goes to the first member that is free."""
        on_member = self.call_seconds if self.has_processes else 0
        loads = [0.0] * min(members, len(task_lists))
        for works in task_lists:
            heapreplace(loads, loads[0] + sum(works) / self.rate + len(works) * on_member)
        in_turn = 0 if self.has_processes else sum(map(len, task_lists))
        woken = len(loads) if len(loads) > 1 else 0
        return max(loads) + (in_turn + woken) * self.call_seconds


def fewest_members(seconds: Sequence[float]) -> int:
    """The smallest team that is about as quick as any, given the times on 1, 2, ... members."""
    limit = _MIN_GAIN * min(seconds)
    return next(members for members, time in enumerate(seconds, 1) if time <= limit)


def members_that_help(
    costs: Sequence[CostEstimate],
    members: int,
    timing: Timing,
    batch_obs: bool | int = True,
    keeps_states: bool = False,
) -> int:
    """`keeps_states` is whether a job that is not cut spares its gradient a forward pass."""
    return fewest_members(_seconds(tuple(costs), members, timing, batch_obs, keeps_states))


@lru_cache(16)
def _seconds(
    costs: tuple[CostEstimate, ...],
    most: int,
    timing: Timing,
    batch_obs: bool | int,
    keeps_states: bool,
) -> list[float]:
    def on(members: int) -> float:
        task_lists = [
            [chunk.work_for(costs[position]) for chunk in chunks]
            for position, chunks in partition_jobs(costs, members, _AMPLE_BYTES, batch_obs)
        ]
        if keeps_states and len(costs) == 1 and len(task_lists) > 1:
            again = costs[0].batch_size * costs[0].circuit_work / len(task_lists)
            task_lists = [[works[0] + again, *works[1:]] for works in task_lists]
        return timing.seconds(task_lists, members)

    return [on(members) for members in range(1, most + 1)]
