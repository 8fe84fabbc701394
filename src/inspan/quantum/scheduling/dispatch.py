"""Deciding where each job runs: in pieces on single members, or sharded over all."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

import torch

from inspan.core.errors import DeviceError
from inspan.core.faults import share_out
from inspan.core.lazy import cached_property
from inspan.core.pool import device_types
from inspan.core.team import Group, Team
from inspan.quantum.backends import Backend, select_backend
from inspan.quantum.ir.circuit import MEASURE, Job
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.scheduling.cost_model import demand_of, result_bytes
from inspan.quantum.scheduling.memory import SMALL_BYTES, Survey
from inspan.quantum.scheduling.merging import Parts
from inspan.quantum.scheduling.partition import MIN_WORK, Demand, assign, deal
from inspan.quantum.scheduling.rank_check import SameJobs
from inspan.quantum.scheduling.shard_limits import job_obstacle, team_obstacle
from inspan.quantum.scheduling.tasks import Request, Task, perform, perform_in_what_fits
from inspan.quantum.statevector.worker import Worker

# A GPU's speed over a CPU's. It is a high guess, since a CPU that is late holds up every GPU.
GPU_SPEED = 64

_Done = list[tuple[int, Parts]]  # with the position of the job
_Demands = dict[int, Demand]


class Options(NamedTuple):
    dtype: torch.dtype
    batch_obs: bool | int
    backend: str | None
    shard: bool | None


class Placement(NamedTuple):
    request: Request  # with the seeds of rank 0
    whole: _Demands
    budgets: dict[int, int]  # in bytes, for each rank that can hold the whole states
    sharded: _Demands
    shard_budget: int


class Dispatcher:
    def __init__(self, team: Team, options: Options) -> None:
        self._team = team
        self._options = options
        self._same_jobs = SameJobs(team)

    def run(self, request: Request, unshardable: str | None = None) -> list[Parts]:
        """The outcomes of each job's pieces. `unshardable` is a reason that holds for all."""
        if not request.jobs:
            return []
        request, whole, budgets, sharded, room = self.place(request, unshardable)
        done = self._run_whole(request, whole, budgets) if whole else []
        done += self._run_sharded(request, sharded, room) if sharded else []
        by_job: list[Parts] = [[] for _ in request.jobs]
        for position, parts in done:
            by_job[position] += parts
        return by_job

    def place(self, request: Request, unshardable: str | None = None) -> Placement:
        """Refuses what does not fit. It does no work, so all refusals come before any."""
        others = request.rows, request.vectors, self._options
        request = request._replace(jobs=self._same_jobs.checked(request.jobs, others))
        whole, sharded, survey = self._divide(request, unshardable)
        budgets = self._budgets(request, whole, survey, unshardable) if whole else {}
        room = self._room_for_shards(request, sharded, survey) if sharded else 0
        if survey:
            survey.check_host_room(self._result_bytes(request.jobs, sharded))
        return Placement(request, whole, budgets, sharded, room)

    def _divide(
        self, request: Request, unshardable: str | None
    ) -> tuple[_Demands, _Demands, Survey | None]:
        """The jobs whose states stay whole, and those whose states are sharded."""
        jobs, size, itemsize = request.jobs, self._team.size, self._options.dtype.itemsize
        whole = {at: demand_of(job, request.rows[at], itemsize) for at, job in enumerate(jobs)}
        survey, results = None, self._result_bytes(jobs, range(len(jobs)))
        if results > SMALL_BYTES or not all(map(_is_small, jobs, whole.values())):
            survey = self._survey(request, max(each.min_bytes for each in whole.values()), results)
        sharded = {}
        for at, job in enumerate(jobs if size > 1 else ()):
            fits = not survey or survey.has_room(whole[at].min_bytes)
            if (self._options.shard or not fits) and not self._obstacle(job, unshardable):
                sharded[at] = demand_of(job, whole.pop(at).rows, itemsize, bits_of(size))
        return whole, sharded, survey

    def _survey(self, request: Request, needed: int, result_bytes: int) -> Survey:
        held: Counter[torch.device] = Counter()
        for (device, _), states in request.reusable.items():
            held[device] += states.nbytes
        ask = partial(Survey, self._team, self._backend_for, held, result_bytes)
        # Asking the host takes a millisecond, which GPUs that have room need not wait for.
        has_both = len(set(self._speeds)) > 1 and not self._options.shard
        if has_both and (survey := ask(asks_cpus=False)).has_room(needed):
            return survey
        return ask(asks_cpus=True)

    def _result_bytes(self, jobs: Sequence[Job], sharded: Container[int]) -> int:
        """Each shard's addend is as large as the result, and so are their sums together."""
        copies = self._team.size + 1 if self._team.size > 1 else 1
        sizes = (result_bytes(job, self._options.dtype.itemsize) for job in jobs)
        return sum(size * (copies if at in sharded else 1) for at, size in enumerate(sizes))

    def _obstacle(self, job: Job, unshardable: str | None) -> str | None:
        if self._options.shard is False:
            return "the device has shard=False"
        return unshardable or team_obstacle(self._team.size) or job_obstacle(job, self._team.size)

    def _budgets(
        self, request: Request, demands: _Demands, survey: Survey | None, unshardable: str | None
    ) -> dict[int, int]:
        if not survey:
            return dict.fromkeys(range(self._team.size), 2 * SMALL_BYTES)
        job, demand = _largest(request, demands)
        obstacle = self._team.size > 1 and self._obstacle(job, unshardable)
        advice = f"It is not sharded, since {obstacle}. " if obstacle else ""
        return survey.budgets(demand.min_bytes, self._describe(job, demand), advice)

    def _room_for_shards(self, request: Request, demands: _Demands, survey: Survey | None) -> int:
        if not survey:
            return 2 * SMALL_BYTES
        for fault in survey.faults:
            raise DeviceError(f"A sharded state needs every member. {fault}")
        job, demand = _largest(request, demands)
        return survey.budget_of_shards(demand.min_bytes, self._describe(job, demand))

    def _run_whole(self, request: Request, demands: _Demands, budgets: dict[int, int]) -> _Done:
        speeds = {rank: self._speeds[rank] for rank in budgets}
        fastest = [rank for rank, speed in speeds.items() if speed == max(speeds.values())]
        hands = self._deal(demands, len(fastest), min(budgets[rank] for rank in fastest))
        _drop_unusable(request, [task for hand in hands for task in hand], sharded=False)

        def work_through(hand: list[Task], device: torch.device) -> _Done:
            worker = Worker(self._backend_for(device))
            return [(task.position, perform_in_what_fits(request, task, worker)) for task in hand]

        owners = None
        if len(fastest) < self._team.size:
            cuts = Counter(task.position for hand in hands for task in hand)
            works = [sum(task.demand.work / cuts[task.position] for task in h) for h in hands]
            owners = assign(works, speeds)
        done = share_out(self._team, work_through, hands, owners, [fastest, list(budgets)])
        return [each for hand in done for each in hand]

    def _run_sharded(self, request: Request, demands: _Demands, room: int) -> _Done:
        tasks = [task for hand in self._deal(demands, 1, room) for task in hand]
        _drop_unusable(request, tasks, sharded=True)
        if any(request.rows) and not self._same_jobs.holds_on_all(bool(request.reusable)):
            request.reusable.clear()
        # Every member ends with all outcomes, so none need send them.
        by_rank: dict[int, _Done] = {}

        def attend(group: Group) -> None:
            worker = Worker(self._backend_for(group.device), group)
            by_rank[group.rank] = [
                (task.position, perform(request, task, worker)) for task in tasks
            ]

        self._team.run(attend)
        return by_rank[min(by_rank)]

    def _deal(self, demands: _Demands, members: int, room: int) -> list[list[Task]]:
        # Whole jobs are the best pieces, so each is cut only for its part of the team.
        members = -(-members // len(demands))
        hands = [
            [Task(position, piece, demand, room) for piece in hand]
            for position, demand in demands.items()
            for hand in deal(demand, members, room, self._options.batch_obs)
        ]
        if sum(demand.work for demand in demands.values()) < MIN_WORK:
            return [[task for hand in hands for task in hand]]
        return hands

    @cached_property
    def _speeds(self) -> list[float]:
        return [1 if kind == "cpu" else GPU_SPEED for kind in device_types(self._team)]

    def _describe(self, job: Job, demand: Demand) -> str:
        kind = "gradient" if demand.rows else "state"
        dtype = str(self._options.dtype).removeprefix("torch.")
        extra = ", with what it takes to measure it," * (
            demand.spare_bytes > demand.state_bytes // 2
        )
        return f"A {kind} of {job.circuit.wire_count} qubits in {dtype}{extra}"

    def _backend_for(self, device: torch.device) -> Backend:
        return select_backend(device, self._options.dtype, self._options.backend)


def _is_small(job: Job, demand: Demand) -> bool:
    """A walk may set a batch of branches aside at each measurement."""
    return demand.uncut_bytes * (1 + job.circuit.counts[MEASURE]) <= SMALL_BYTES


def _largest(request: Request, demands: _Demands) -> tuple[Job, Demand]:
    position = max(demands, key=lambda position: demands[position].min_bytes)
    return request.jobs[position], demands[position]


def _drop_unusable(request: Request, tasks: list[Task], sharded: bool) -> None:
    samples = request.jobs[0].inputs.samples
    are_alike = all((shard.bits > 0) == sharded for _, shard in request.reusable)
    if not (are_alike and all(task.piece.is_whole(samples) for task in tasks)):
        request.reusable.clear()
