"""Deciding where each job runs: in chunks on single members, or sharded over all."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from inspan.core.errors import DeviceError, OutOfMemoryError
from inspan.core.faults import inspect_each, map_with_failover
from inspan.core.lazy import cached_property
from inspan.core.member import current_task
from inspan.core.out_of_memory import SMALL_BYTES, is_out_of_memory
from inspan.core.pool import Pool, device_types
from inspan.core.team import Group, Team
from inspan.quantum.backends import Backend, select_backend
from inspan.quantum.ir.circuit import MEASURE, Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.scheduling.cone_split import JOB_TIME_ON_CPU, JOB_TIME_ON_GPU, Derivative
from inspan.quantum.scheduling.cost_model import estimate_cost, resident_bytes, result_bytes
from inspan.quantum.scheduling.memory import MemoryProbe
from inspan.quantum.scheduling.merging import ChunkResults
from inspan.quantum.scheduling.partition import MIN_WORK, CostEstimate, assign, partition_jobs
from inspan.quantum.scheduling.rank_check import RankCheck
from inspan.quantum.scheduling.repeats import Repeats
from inspan.quantum.scheduling.requests import Request, request_for
from inspan.quantum.scheduling.resident import ResidentJob, free_memory
from inspan.quantum.scheduling.shard_limits import job_obstacle, team_obstacle
from inspan.quantum.scheduling.subjobs import Subjob, divide
from inspan.quantum.scheduling.tasks import Task, perform, perform_in_what_fits
from inspan.quantum.scheduling.team_job import Members, TeamJob
from inspan.quantum.scheduling.team_size import (
    CHUNK_SECONDS,
    CPU_RATE,
    GPU_RATE,
    RESIDENT_SECONDS,
    Timing,
    members_that_help,
)
from inspan.quantum.statevector.device_job import DeviceJob, needs_host
from inspan.quantum.statevector.worker import Worker

# A GPU's speed over a CPU's. It is a high guess, since a CPU that is late holds up every GPU.
GPU_SPEED = 64
# A member that needs more resident subjobs is short of memory, and then the host's time is small.
_MAX_SUBJOBS = 32

_Done = list[tuple[int, ChunkResults]]  # with the position of the job
_Costs = dict[int, CostEstimate]


class Options(NamedTuple):
    dtype: torch.dtype
    batch_obs: bool | int
    backend: str | None
    shard: bool | None


class Placement(NamedTuple):
    request: Request  # with the seeds of rank 0
    whole: _Costs
    budgets: dict[int, int]  # in bytes, for each rank that can hold the whole states
    sharded: _Costs
    shard_budget: int


class Dispatcher:
    def __init__(self, team: Team, options: Options) -> None:
        self._team = team
        self._options = options
        self._rank_check = RankCheck(team)
        self._repeats = Repeats()

    def run(self, request: Request) -> list[ChunkResults]:
        """For each job, the results of its chunks."""
        if not request.jobs:
            return []
        if replayed := self._replayed(request):
            return replayed
        request, whole, budgets, sharded, budget = self.place(request)
        done = self._run_whole(request, whole, budgets) if whole else []
        done += self._run_sharded(request, sharded, budget) if sharded else []
        by_job: list[ChunkResults] = [[] for _ in request.jobs]
        for position, parts in done:
            by_job[position] += parts
        return by_job

    def place(self, request: Request) -> Placement:
        """Refuses what does not fit. It does no work, so all refusals come before any."""
        try:
            return self._place(request)
        except OutOfMemoryError:
            # Ranks may not all have memory to free, but must all make the same calls.
            if not (free_memory() or self._rank_check.has_processes):
                raise
        return self._place(request)

    def resident(self, request: Request, gather: AngleGather | None) -> ResidentJob | None:
        """The request's only job, if it would run in one chunk, and needs nothing of the host."""
        (job,) = request.jobs
        if not isinstance(self._team, Pool) or job.branches or not job.inputs.batch_size:
            return None
        try:
            _, costs, budgets, sharded, _ = self.place(request)
        except OutOfMemoryError:
            return None
        if sharded or needs_host(job):
            return None
        fastest, task_lists = self._tasks_for(request, costs, budgets)
        backend = self._backend_for(self._team.devices[fastest[0]])
        if not backend.without_waits() or sum(map(len, task_lists)) > 1:
            return None
        nbytes = resident_bytes(job, costs[0], self._options.dtype.itemsize)
        if nbytes > budgets[fastest[0]]:
            return None
        return ResidentJob(DeviceJob(job, gather), backend, nbytes)

    def team_job(self, job: Job, gather: AngleGather, derivative: Derivative) -> TeamJob | None:
        """The job as resident subjobs, unless it needs the host or a pool would not divide it."""
        self._rank_check.checked([], (gather.size, gather.sources, gather.scales))
        try:
            _, _, budgets, sharded, _ = self.place(request_for([job], derivative))
        except OutOfMemoryError:
            return None
        is_finite = np.isfinite(gather.scales + gather.offsets).all()
        if sharded or not (job.inputs.batch_size and is_finite) or needs_host(job):
            return None
        ranks, itemsize = self._fastest(budgets), self._options.dtype.itemsize
        calls = 2 if derivative is Derivative.VJP else 1  # forward, and then backward
        timing, batch_obs = (
            self._timing(ranks[0], calls * RESIDENT_SECONDS),
            self._options.batch_obs,
        )
        whole = Subjob.whole(job, derivative, itemsize)
        lists = divide(whole, len(ranks), timing, self._job_times[ranks[0]], batch_obs)
        if len(lists) == 1 and isinstance(self._team, Pool):
            return None
        budget = min(budgets[rank] for rank in ranks)
        owners = {
            part: rank
            for rank, subjobs in zip(ranks, lists, strict=False)
            for subjob in subjobs
            for part in subjob.within(budget, batch_obs)
        }
        if len(owners) > _MAX_SUBJOBS * len(lists) or any(
            needs_host(each.job) or resident_bytes(each.job, each.cost, itemsize) > budget
            for each in owners
        ):
            return None
        able = inspect_each(self._team, lambda on: bool(self._backend_for(on).without_waits()))
        if not all(able[rank] is True for rank in ranks):
            return None
        failover = ranks, [rank for rank in budgets if able[rank] is True]
        members = Members(self._team, self._rank_check, self._backend_for, failover)
        return TeamJob(job, gather, owners, members)

    def _replayed(self, request: Request) -> list[ChunkResults] | None:
        """Replays run in the caller's thread, so several jobs for several members do not."""
        if not isinstance(self._team, Pool) or current_task():
            return None
        if len(request.jobs) > 1 and self._is_shared_out(request):
            return None
        try:
            return self._repeats.run(request, partial(self.resident, gather=None))
        except (RuntimeError, MemoryError) as error:
            if self._team.size == 1 and not is_out_of_memory(error):
                raise
        # The usual path can make smaller chunks, or leave a failed member's work to the others.
        self._repeats.clear()
        return None

    def _is_shared_out(self, request: Request) -> bool:
        if self._team.size == 1:
            return False
        costs = self._costs(request)
        _, task_lists = self._tasks_for(request, costs, self._budgets(request, costs, None))
        return len(set(self._owners(task_lists, range(self._team.size)))) > 1

    def _place(self, request: Request) -> Placement:
        others = list(map(request.jacobian_rows, request.jobs)), request.vectors, self._options
        request = replace(request, jobs=self._rank_check.checked(request.jobs, others))
        whole, sharded, probe = self._divide(request)
        budgets = self._budgets(request, whole, probe) if whole else {}
        budget = self._shard_budget(request, sharded, probe) if sharded else 0
        if probe:
            probe.check_results(self._result_bytes(request.jobs, sharded))
        return Placement(request, whole, budgets, sharded, budget)

    def job_time(self, request: Request) -> int:
        """The work that the members which help with `request` do while the host prepares a job."""
        times = self._job_times
        if self._team.size == 1:
            return times[0]
        fastest = self._fastest(range(self._team.size))
        members = self._members(request, self._costs(request), fastest)
        return sum(times) if self._options.shard else members * max(times)

    def _costs(self, request: Request) -> _Costs:
        return {
            at: estimate_cost(job, request.jacobian_rows(job), self._options.dtype.itemsize)
            for at, job in enumerate(request.jobs)
        }

    def _divide(self, request: Request) -> tuple[_Costs, _Costs, MemoryProbe | None]:
        """The jobs whose states stay whole, and those whose states are sharded."""
        jobs, size, itemsize = request.jobs, self._team.size, self._options.dtype.itemsize
        whole, probe = self._costs(request), None
        results = self._result_bytes(jobs, range(len(jobs)))
        if results > SMALL_BYTES or not all(map(_is_small, jobs, whole.values())):
            probe = self._probe(request, max(each.min_bytes for each in whole.values()), results)
        sharded = {}
        for at, job in enumerate(jobs if size > 1 else ()):
            fits = not probe or probe.has_room(whole[at].min_bytes)
            if (self._options.shard or not fits) and not self._obstacle(request, job):
                sharded[at] = estimate_cost(job, whole.pop(at).rows, itemsize, bits_of(size))
        return whole, sharded, probe

    def _probe(self, request: Request, needed: int, result_bytes: int) -> MemoryProbe:
        held: Counter[torch.device] = Counter()
        for (device, _), states in request.reusable.items():
            held[device] += states.nbytes
        ask = partial(MemoryProbe, self._team, self._backend_for, held, result_bytes)
        # Probing the host's memory takes a millisecond, so it is skipped if a GPU has room.
        has_both = len(set(self._speeds)) > 1 and not self._options.shard
        if has_both and (probe := ask(asks_cpus=False)).has_room(needed):
            return probe
        return ask(asks_cpus=True)

    def _result_bytes(self, jobs: Sequence[Job], sharded: Container[int]) -> int:
        """A sharded job needs a result's size for each member's partial sum, and one more."""
        copies = self._team.size + 1 if self._team.size > 1 else 1
        sizes = (result_bytes(job, self._options.dtype.itemsize) for job in jobs)
        return sum(size * (copies if at in sharded else 1) for at, size in enumerate(sizes))

    def _obstacle(self, request: Request, job: Job) -> str | None:
        if self._options.shard is False:
            return "the device has shard=False"
        return (
            request.why_unshardable
            or team_obstacle(self._team.size)
            or job_obstacle(job, self._team.size)
        )

    def _budgets(
        self, request: Request, costs: _Costs, probe: MemoryProbe | None
    ) -> dict[int, int]:
        if not probe:
            return dict.fromkeys(range(self._team.size), 2 * SMALL_BYTES)
        job, cost = _largest(request, costs)
        obstacle = self._team.size > 1 and self._obstacle(request, job)
        advice = f"It is not sharded, since {obstacle}. " if obstacle else ""
        return probe.budgets(cost.min_bytes, self._describe(job, cost), advice)

    def _shard_budget(self, request: Request, costs: _Costs, probe: MemoryProbe | None) -> int:
        if not probe:
            return 2 * SMALL_BYTES
        for fault in probe.faults:
            raise DeviceError(f"A sharded state needs every member. {fault}")
        job, cost = _largest(request, costs)
        return probe.budget_of_shards(cost.min_bytes, self._describe(job, cost))

    def _tasks_for(
        self, request: Request, costs: _Costs, budgets: dict[int, int]
    ) -> tuple[list[int], list[list[Task]]]:
        """The fastest ranks that have room, and the lists of tasks to share among them."""
        fastest = self._fastest(budgets)
        members = self._members(request, costs, fastest)
        task_lists = self._partition(costs, members, min(budgets[rank] for rank in fastest))
        if members == len(fastest) or len(task_lists) <= members:
            return fastest, task_lists
        # A team wakes one member for each list.
        merged: dict[int, list[Task]] = {}
        for tasks, owner in zip(
            task_lists, self._owners(task_lists, fastest[:members]), strict=True
        ):
            merged.setdefault(owner, []).extend(tasks)
        return fastest, list(merged.values())

    def _fastest(self, ranks: Collection[int]) -> list[int]:
        best = max(self._speeds[rank] for rank in ranks)
        return [rank for rank in ranks if self._speeds[rank] == best]

    def _members(self, request: Request, costs: _Costs, ranks: Sequence[int]) -> int:
        """How many of `ranks` help. They are all as fast."""
        timing = self._timing(ranks[0], CHUNK_SECONDS)
        if len(ranks) == 1 or sum(cost.work for cost in costs.values()) < MIN_WORK:
            return 1
        options = self._options.batch_obs, request.keeps_states
        return members_that_help(list(costs.values()), len(ranks), timing, *options)

    def _timing(self, rank: int, call_seconds: float) -> Timing:
        rate = CPU_RATE if self._kinds[rank] == "cpu" else GPU_RATE
        return Timing(rate, call_seconds, self._rank_check.has_processes)

    def _owners(self, task_lists: list[list[Task]], ranks: Iterable[int]) -> list[int]:
        works = [sum(task.chunk.work_for(task.cost) for task in tasks) for tasks in task_lists]
        return assign(works, {rank: self._speeds[rank] for rank in ranks})

    def _run_whole(self, request: Request, costs: _Costs, budgets: dict[int, int]) -> _Done:
        fastest, task_lists = self._tasks_for(request, costs, budgets)
        _drop_unusable(request, [task for tasks in task_lists for task in tasks], sharded=False)

        def run_tasks(tasks: list[Task], device: torch.device) -> _Done:
            worker = Worker(self._backend_for(device))
            return [(task.position, perform_in_what_fits(request, worker, task)) for task in tasks]

        owners = self._owners(task_lists, budgets) if len(fastest) < self._team.size else None
        done = map_with_failover(
            self._team, run_tasks, task_lists, owners, [fastest, list(budgets)]
        )
        return [each for tasks in done for each in tasks]

    def _run_sharded(self, request: Request, costs: _Costs, budget: int) -> _Done:
        tasks = [task for each in self._partition(costs, 1, budget) for task in each]
        _drop_unusable(request, tasks, sharded=True)
        if any(cost.rows for cost in costs.values()) and not self._rank_check.holds_on_all(
            bool(request.reusable)
        ):
            request.reusable.clear()
        # Every member ends with all results, so none need send them.
        by_rank: dict[int, _Done] = {}

        def run_shard(group: Group) -> None:
            worker = Worker(self._backend_for(group.device), group)
            by_rank[group.rank] = [
                (task.position, [(task.chunk, perform(request, worker, task))]) for task in tasks
            ]

        self._team.run(run_shard)
        return by_rank[min(by_rank)]

    def _partition(self, costs: _Costs, members: int, budget: int) -> list[list[Task]]:
        positions, each = list(costs), list(costs.values())
        task_lists = [
            [Task(positions[at], chunk, each[at], budget) for chunk in chunks]
            for at, chunks in partition_jobs(each, members, budget, self._options.batch_obs)
        ]
        if sum(cost.work for cost in each) < MIN_WORK:
            return [[task for tasks in task_lists for task in tasks]]
        return task_lists

    @cached_property
    def _kinds(self) -> list[str]:
        return device_types(self._team)

    @property
    def _job_times(self) -> list[int]:
        return [JOB_TIME_ON_CPU if kind == "cpu" else JOB_TIME_ON_GPU for kind in self._kinds]

    @cached_property
    def _speeds(self) -> list[float]:
        return [1 if kind == "cpu" else GPU_SPEED for kind in self._kinds]

    def _describe(self, job: Job, cost: CostEstimate) -> str:
        kind = "gradient" if cost.rows else "state"
        dtype = str(self._options.dtype).removeprefix("torch.")
        extra = ", with what it takes to measure it," * (cost.spare_bytes > cost.state_bytes // 2)
        return f"A {kind} of {job.circuit.wire_count} qubits in {dtype}{extra}"

    def _backend_for(self, device: torch.device) -> Backend:
        return select_backend(device, self._options.dtype, self._options.backend)


def _is_small(job: Job, cost: CostEstimate) -> bool:
    """Whether it needs no memory probe. Each mid-circuit measurement may hold more states."""
    return cost.uncut_bytes * (1 + job.circuit.counts[MEASURE]) <= SMALL_BYTES


def _largest(request: Request, costs: _Costs) -> tuple[Job, CostEstimate]:
    position = max(costs, key=lambda position: costs[position].min_bytes)
    return request.jobs[position], costs[position]


def _drop_unusable(request: Request, tasks: list[Task], sharded: bool) -> None:
    batch_size = request.jobs[0].inputs.batch_size
    are_alike = all((shard.bits > 0) == sharded for _, shard in request.reusable)
    if not (are_alike and all(task.chunk.is_whole(batch_size) for task in tasks)):
        request.reusable.clear()
