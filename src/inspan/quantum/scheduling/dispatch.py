"""Deciding where each job runs: in chunks on single members, or sharded over all."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from inspan.core.errors import DeviceError, OutOfMemoryError
from inspan.core.faults import inspect_each, map_with_failover
from inspan.core.member import current_task
from inspan.core.out_of_memory import SMALL_BYTES, is_out_of_memory
from inspan.core.pool import Pool
from inspan.core.team import Group, Team
from inspan.quantum.backends import Backend, select_backend
from inspan.quantum.ir.circuit import MEASURE, Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.scheduling.cone_split import Derivative
from inspan.quantum.scheduling.cost_model import (
    checkpoint_bytes,
    estimate_cost,
    noisy_trajectories,
    resident_bytes,
    result_bytes,
)
from inspan.quantum.scheduling.memory import MemoryProbe, saving
from inspan.quantum.scheduling.merging import ChunkResults
from inspan.quantum.scheduling.partition import CostEstimate
from inspan.quantum.scheduling.rank_check import RankCheck
from inspan.quantum.scheduling.repeats import Repeats
from inspan.quantum.scheduling.requests import Request, request_for
from inspan.quantum.scheduling.resident import MAX_REPLAYED_BYTES, ResidentJob, free_memory
from inspan.quantum.scheduling.roster import Costs, Roster
from inspan.quantum.scheduling.shard_limits import job_obstacle, team_obstacle
from inspan.quantum.scheduling.subjobs import Subjob
from inspan.quantum.scheduling.tasks import Task, perform, perform_in_what_fits
from inspan.quantum.scheduling.team_job import Members, TeamJob
from inspan.quantum.statevector.device_job import DeviceJob, needs_host
from inspan.quantum.statevector.worker import Worker

# A member that needs more resident subjobs is short of memory, and then the host's time is small.
_MAX_SUBJOBS = 32

_Done = list[tuple[int, ChunkResults]]  # with the position of the job


class Options(NamedTuple):
    dtype: torch.dtype
    batch_obs: bool | int
    backend: str | None
    shard: bool | None


class Placement(NamedTuple):
    request: Request  # with the seeds of rank 0
    whole: Costs
    budgets: dict[int, int]  # in bytes, for each rank that can hold the whole states
    sharded: Costs
    shard_budget: int


class Dispatcher:
    def __init__(self, team: Team, options: Options) -> None:
        self._team = team
        self._options = options
        self._rank_check = RankCheck(team)
        self._roster = Roster(team, self._rank_check, options.batch_obs)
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

    def check_fits(self, request: Request) -> None:
        """Refuses what `place` would. One member with room settles that, so no more are probed."""
        self.place(request, asks_all=bool(self._options.shard))

    def place(self, request: Request, asks_all: bool = True) -> Placement:
        """Refuses what does not fit. It does no work, so all refusals come before any."""
        try:
            return self._place(request, asks_all)
        except OutOfMemoryError:
            # Ranks may not all have memory to free, but must all make the same calls.
            if not (free_memory() or self._rank_check.has_processes):
                raise
        return self._place(request, asks_all)

    def resident(self, request: Request, gather: AngleGather | None) -> ResidentJob | None:
        """The request's only job, if it would run in one chunk, and needs nothing of the host."""
        (job,) = request.jobs
        if not isinstance(self._team, Pool) or job.branches or not job.inputs.batch_size:
            return None
        try:
            _, costs, budgets, sharded, _ = self.place(request)
        except OutOfMemoryError:
            return None
        if sharded or needs_host(job, gather):
            return None
        fastest = self._roster.fastest(budgets)
        task_lists = self._roster.task_lists(costs, budgets, request.keeps_states)
        backend = self._backend_for(self._team.devices[fastest[0]])
        if not backend.without_waits() or sum(map(len, task_lists)) > 1:
            return None
        nbytes = resident_bytes(job, costs[0], self._options.dtype.itemsize)
        if nbytes > budgets[fastest[0]]:
            return None
        spare = min(checkpoint_bytes(job, costs[0]), (budgets[fastest[0]] - nbytes) // 2)
        if nbytes <= MAX_REPLAYED_BYTES:  # More checkpoints save less time than a replay does.
            spare = min(spare, MAX_REPLAYED_BYTES - nbytes)
        return ResidentJob(DeviceJob(job, gather, spare), backend, nbytes + spare)

    def team_job(self, job: Job, gather: AngleGather, derivative: Derivative) -> TeamJob | None:
        """The job as resident subjobs, unless it needs the host or a pool would not divide it."""
        self._rank_check.checked([], (gather.size, gather.sources, gather.scales))
        try:
            _, _, budgets, sharded, _ = self.place(request_for([job], derivative))
        except OutOfMemoryError:
            return None
        is_finite = np.isfinite(gather.scales + gather.offsets).all()
        if sharded or not (job.inputs.batch_size and is_finite) or needs_host(job, gather):
            return None
        itemsize = self._options.dtype.itemsize
        owners = self._roster.subjobs(Subjob.whole(job, derivative, itemsize), budgets)
        counts = Counter(owners.values())
        if max(counts.values()) > _MAX_SUBJOBS or (
            len(counts) == 1 and isinstance(self._team, Pool)
        ):
            return None
        for each, rank in owners.items():
            if (
                needs_host(each.job)
                or resident_bytes(each.job, each.cost, itemsize) > budgets[rank]
            ):
                return None
        answers = inspect_each(self._team, lambda on: bool(self._backend_for(on).without_waits()))
        able = [rank for rank in budgets if answers[rank] is True]
        if counts.keys() - able:
            return None
        failover = self._roster.fastest(able), able
        members = Members(self._team, self._rank_check, self._backend_for, failover)
        return TeamJob(job, gather, owners, members)

    def job_time(self, request: Request) -> int:
        """The work that the members which help with `request` do while the host prepares a job."""
        times = self._roster.job_times
        if self._team.size == 1:
            return times[0]
        helpers = self._roster.helpers(
            self._costs(request), range(len(times)), request.keeps_states
        )
        return sum(times) if self._options.shard else sum(times[rank] for rank in helpers)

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
        budgets = self._budgets(request, costs, None)
        task_lists = self._roster.task_lists(costs, budgets, request.keeps_states)
        return len(set(self._roster.owners(task_lists, budgets))) > 1

    def _place(self, request: Request, asks_all: bool) -> Placement:
        others = list(map(request.jacobian_rows, request.jobs)), request.vectors, self._options
        request = replace(request, jobs=self._rank_check.checked(request.jobs, others))
        if cost := self._cost_in_kept_shards(request):
            budget = 2 * cost.uncut_bytes  # A chunk takes only half of its budget.
            return Placement(request, {}, {}, {0: cost}, budget)
        whole, sharded, probe = self._divide(request, asks_all)
        budgets = self._budgets(request, whole, probe) if whole else {}
        budget = self._shard_budget(request, sharded, probe) if sharded else 0
        if probe:
            probe.check_results(self._result_bytes(request.jobs, sharded))
        return Placement(request, whole, budgets, sharded, budget)

    def _cost_in_kept_shards(self, request: Request) -> CostEstimate | None:
        """A member's cost, if the shards that a forward pass has left are about all that it needs.

        That spares a pool its memory probe, which asks one GPU after the other.
        """
        # After a failover, each member may have kept a whole state instead.
        shards = [states for (_, shard), states in request.reusable.items() if shard.bits]
        if not isinstance(self._team, Pool) or len(shards) != (size := self._team.size):
            return None
        (job,) = request.jobs
        if job.circuit.mixed or self._obstacle(request, job):  # Spare memory buys checkpoints.
            return None
        rows, itemsize = request.jacobian_rows(job), self._options.dtype.itemsize
        cost = estimate_cost(job, rows, itemsize, bits_of(size))
        held = min(states.nbytes for states in shards)
        return cost if size * (cost.uncut_bytes - held) <= SMALL_BYTES else None

    def _costs(self, request: Request) -> Costs:
        return {
            at: estimate_cost(job, request.jacobian_rows(job), self._options.dtype.itemsize)
            for at, job in enumerate(request.jobs)
        }

    def _divide(self, request: Request, asks_all: bool) -> tuple[Costs, Costs, MemoryProbe | None]:
        """The jobs whose states stay whole, and those whose states are sharded."""
        jobs, size, itemsize = request.jobs, self._team.size, self._options.dtype.itemsize
        whole, probe = self._costs(request), None
        results = self._result_bytes(jobs, range(len(jobs)))
        if results > SMALL_BYTES or not all(map(_is_small, jobs, whole.values())):
            needed = max(each.min_bytes for each in whole.values())
            probe = self._probe(request, needed, results, asks_all)
        sharded = {}
        for at, job in enumerate(jobs if size > 1 else ()):
            fits = not probe or probe.has_room(whole[at].min_bytes)
            if (self._options.shard or not fits) and not self._obstacle(request, job):
                sharded[at] = estimate_cost(job, whole.pop(at).rows, itemsize, bits_of(size))
        return whole, sharded, probe

    def _probe(
        self, request: Request, needed: int, result_bytes: int, asks_all: bool
    ) -> MemoryProbe:
        held: Counter[torch.device] = Counter()
        for (device, _), states in request.reusable.items():
            held[device] += states.nbytes
        enough = math.inf if asks_all else needed
        ask = partial(MemoryProbe, self._team, self._backend_for, held, result_bytes, enough=enough)
        # Probing the host's memory takes a millisecond, so it is skipped if a GPU has room.
        has_both = len(set(self._roster.speeds)) > 1 and not self._options.shard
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

    def _budgets(self, request: Request, costs: Costs, probe: MemoryProbe | None) -> dict[int, int]:
        if not probe:
            return dict.fromkeys(range(self._team.size), 2 * SMALL_BYTES)
        job, cost = _largest(request, costs)
        obstacle = self._team.size > 1 and self._obstacle(request, job)
        advice = f"It is not sharded, since {obstacle}. " if obstacle else ""
        return probe.budgets(cost.min_bytes, self._describe(job, cost), advice + saving(job))

    def _shard_budget(self, request: Request, costs: Costs, probe: MemoryProbe | None) -> int:
        if not probe:
            return 2 * SMALL_BYTES
        for fault in probe.faults:
            raise DeviceError(f"A sharded state needs every member. {fault}")
        job, cost = _largest(request, costs)
        return probe.budget_of_shards(cost.min_bytes, self._describe(job, cost), saving(job))

    def _run_whole(self, request: Request, costs: Costs, budgets: dict[int, int]) -> _Done:
        fastest = self._roster.fastest(budgets)
        task_lists = self._roster.task_lists(costs, budgets, request.keeps_states)
        _drop_unusable(request, [task for tasks in task_lists for task in tasks], sharded=False)

        def run_tasks(tasks: list[Task], device: torch.device) -> _Done:
            worker = Worker(self._backend_for(device))
            return [(task.position, perform_in_what_fits(request, worker, task)) for task in tasks]

        owners = (
            self._roster.owners(task_lists, budgets) if len(fastest) < self._team.size else None
        )
        done = map_with_failover(
            self._team, run_tasks, task_lists, owners, [fastest, list(budgets)]
        )
        return [each for tasks in done for each in tasks]

    def _run_sharded(self, request: Request, costs: Costs, budget: int) -> _Done:
        tasks = [task for each in self._roster.partition(costs, 1, budget) for task in each]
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

    def _describe(self, job: Job, cost: CostEstimate) -> str:
        kind = "gradient" if cost.rows else "state"
        if job.circuit.mixed:
            kind = "gradient through a density matrix" if cost.rows else "density matrix"
        dtype = str(self._options.dtype).removeprefix("torch.")
        extra = ", with what it takes to measure it," * (cost.spare_bytes > cost.state_bytes // 2)
        return f"A {kind} of {job.circuit.wire_count} qubits in {dtype}{extra}"

    def _backend_for(self, device: torch.device) -> Backend:
        return select_backend(device, self._options.dtype, self._options.backend)


def _is_small(job: Job, cost: CostEstimate) -> bool:
    """Whether it needs no memory probe. Mid-circuit measurements and noise hold more states."""
    states = 1 + job.circuit.counts[MEASURE] + noisy_trajectories(job)
    return cost.uncut_bytes * states <= SMALL_BYTES


def _largest(request: Request, costs: Costs) -> tuple[Job, CostEstimate]:
    position = max(costs, key=lambda position: costs[position].min_bytes)
    return request.jobs[position], costs[position]


def _drop_unusable(request: Request, tasks: list[Task], sharded: bool) -> None:
    batch_size = request.jobs[0].inputs.batch_size
    are_alike = all((shard.bits > 0) == sharded for _, shard in request.reusable)
    if not (are_alike and all(task.chunk.is_whole(batch_size) for task in tasks)):
        request.reusable.clear()
