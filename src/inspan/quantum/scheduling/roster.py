"""Choosing the members of a team that get some work, and what each of them gets."""

from collections.abc import Collection, Iterable, Sequence

from inspan.core.lazy import cached_property
from inspan.core.pool import device_types
from inspan.core.team import Team
from inspan.quantum.scheduling.cone_split import JOB_TIME_ON_CPU, JOB_TIME_ON_GPU, Derivative
from inspan.quantum.scheduling.partition import MIN_WORK, CostEstimate, assign, partition_jobs
from inspan.quantum.scheduling.rank_check import RankCheck
from inspan.quantum.scheduling.subjobs import Subjob, divide
from inspan.quantum.scheduling.tasks import Task
from inspan.quantum.scheduling.team_size import (
    CHUNK_SECONDS,
    CPU_RATE,
    GPU_RATE,
    RESIDENT_SECONDS,
    Timing,
    members_that_help,
)

# A GPU's speed over a CPU's. It is a high guess, since a CPU that is late holds up every GPU.
GPU_SPEED = 64

Costs = dict[int, CostEstimate]  # by the positions of the jobs
Budgets = dict[int, int]  # in bytes, for each rank that has room


class Roster:
    """Its first use is a collective call."""

    def __init__(self, team: Team, rank_check: RankCheck, batch_obs: bool | int) -> None:
        self._team, self._rank_check, self._batch_obs = team, rank_check, batch_obs

    @cached_property
    def speeds(self) -> list[float]:
        return [GPU_SPEED if is_gpu else 1 for is_gpu in self._are_gpus]

    @property
    def job_times(self) -> list[int]:
        """The work that each member does while the host prepares one more job."""
        return [JOB_TIME_ON_GPU if is_gpu else JOB_TIME_ON_CPU for is_gpu in self._are_gpus]

    def fastest(self, ranks: Collection[int]) -> list[int]:
        best = max(self.speeds[rank] for rank in ranks)
        return [rank for rank in ranks if self.speeds[rank] == best]

    def helpers(self, costs: Costs, ranks: Collection[int], keeps_states: bool) -> list[int]:
        """As many of the fastest of `ranks` as help."""
        fastest = self.fastest(ranks)
        timing, each = self._timing(fastest[0], CHUNK_SECONDS), list(costs.values())
        if len(fastest) == 1 or sum(cost.work for cost in each) < MIN_WORK:
            return fastest[:1]
        count = members_that_help(each, len(fastest), timing, self._batch_obs, keeps_states)
        return fastest[:count]

    def task_lists(self, costs: Costs, budgets: Budgets, keeps_states: bool) -> list[list[Task]]:
        """A team wakes a member for each list. So unless all help, there are no more than do."""
        fastest, helpers = self.fastest(budgets), self.helpers(costs, budgets, keeps_states)
        task_lists = self.partition(costs, len(helpers), min(budgets[rank] for rank in fastest))
        if helpers == fastest or len(task_lists) <= len(helpers):
            return task_lists
        merged: dict[int, list[Task]] = {}
        for tasks, owner in zip(task_lists, self.owners(task_lists, helpers), strict=True):
            merged.setdefault(owner, []).extend(tasks)
        return list(merged.values())

    def partition(self, costs: Costs, members: int, budget: int) -> list[list[Task]]:
        positions, each = list(costs), list(costs.values())
        task_lists = [
            [Task(positions[at], chunk, each[at], budget) for chunk in chunks]
            for at, chunks in partition_jobs(each, members, budget, self._batch_obs)
        ]
        if sum(cost.work for cost in each) < MIN_WORK:
            return [[task for tasks in task_lists for task in tasks]]
        return task_lists

    def owners(self, task_lists: Sequence[Sequence[Task]], ranks: Iterable[int]) -> list[int]:
        works = [sum(task.chunk.work_for(task.cost) for task in tasks) for tasks in task_lists]
        return assign(works, {rank: self.speeds[rank] for rank in ranks})

    def subjobs(self, whole: Subjob, budgets: Budgets) -> dict[Subjob, int]:
        """Each subjob with its rank, in the order in which they run."""
        ranks = self.fastest(budgets)
        calls = 2 if whole.derivative is Derivative.VJP else 1  # forward, and then backward
        timing = self._timing(ranks[0], calls * RESIDENT_SECONDS)
        lists = divide(whole, len(ranks), timing, self.job_times[ranks[0]], self._batch_obs)
        return {
            part: rank
            for rank, subjobs in zip(ranks, lists, strict=False)
            for subjob in subjobs
            for part in subjob.within(budgets[rank], self._batch_obs)
        }

    def _timing(self, rank: int, call_seconds: float) -> Timing:
        rate = GPU_RATE if self._are_gpus[rank] else CPU_RATE
        return Timing(rate, call_seconds, self._rank_check.has_processes)

    @cached_property
    def _are_gpus(self) -> list[bool]:
        return [kind != "cpu" for kind in device_types(self._team)]
