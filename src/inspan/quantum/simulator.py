"""Running jobs on a team: results, Jacobians, and their products with vectors."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.core.team import Group, Team
from inspan.quantum.adjoint import FinalStates
from inspan.quantum.backends import Backend, select_backend
from inspan.quantum.budget import SMALL_BYTES, Budget, check_host_room, survey
from inspan.quantum.circuit import MEASURE, POSTSELECT, Gradients, Inputs, Job
from inspan.quantum.dealing import MIN_WORK, Demand, Piece, deal
from inspan.quantum.demands import demand_of, result_bytes
from inspan.quantum.fates import walk
from inspan.quantum.measurements import Expectation
from inspan.quantum.program import program_of
from inspan.quantum.tangents import coupled_job, measure_tangents

Results = list[np.ndarray]  # [sample, ...] for each measurement


class Outcome(NamedTuple):
    results: Results
    gradients: Gradients | None = None


class _Kept(NamedTuple):
    """The final states of the last job, in case its gradient is asked for next."""

    job: Job
    states: FinalStates


_Task = tuple[int, Piece]  # the job's position, and the piece
_Work = Callable[[int, Piece, FinalStates], Outcome]


class Simulator:
    def __init__(
        self, team: Team, dtype: torch.dtype, batch_obs: bool | int, backend: str | None
    ) -> None:
        self.team = team
        self.dtype = dtype
        self._batch_obs = batch_obs
        self._backend = backend
        self._kept: deque[_Kept] = deque(maxlen=1)  # popping is atomic, so threads need no lock

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.team, self.dtype, self._batch_obs, self._backend)

    def evaluate(self, jobs: Sequence[Job], gradient_follows: bool = False) -> list[Results]:
        # Postselected states could be undone only with copies, which may never be needed.
        keep = gradient_follows and len(jobs) == 1 and POSTSELECT not in jobs[0].circuit.counts

        def work(index: int, piece: Piece, states: FinalStates) -> Outcome:
            job = jobs[index]
            if not (keep and _is_whole(piece, job)):
                return Outcome(states.readout.measure(job.measurements, piece.share))
            if _is_energy(job):  # Hψ gives the value now, and starts the gradient later
                results = states.prepare_rows(_observables(job), piece.share)
            else:
                results = states.readout.measure(job.measurements, piece.share)
            self._kept.append(_Kept(job, states))
            return Outcome(results)

        rows = [int(keep and _is_energy(job)) for job in jobs]
        self._kept.clear()
        outcomes = self._run(jobs, rows, work)
        return [_join_results(job, parts) for job, parts in zip(jobs, outcomes, strict=True)]

    def forget(self, job: Job) -> None:
        """Says that no gradient of `job` will follow."""
        if any(kept.job is job for kept in tuple(self._kept)):
            self._kept.clear()

    def jacobians(self, jobs: Sequence[Job]) -> list[tuple[Results, Gradients]]:
        """For jobs of expectation values: those, and a row of gradients for each."""

        def work(index: int, piece: Piece, states: FinalStates) -> Outcome:
            results = states.prepare_rows(_observables(jobs[index])[piece.rows], piece.share)
            return Outcome(results, states.pull_back())

        rows = [len(job.measurements) for job in jobs]
        return [
            (_join_results(job, parts, by_rows=True), _join_gradients(job, count, parts))
            for job, count, parts in zip(jobs, rows, self._run(jobs, rows, work), strict=True)
        ]

    def vjps(self, jobs: Sequence[Job], cotangents: Sequence[Results]) -> list[Gradients]:
        """For each job, the gradient of Re Σ cotangent × result, in one sweep."""

        def work(index: int, piece: Piece, states: FinalStates) -> Outcome:
            job, weights = (
                jobs[index],
                [cotangent[piece.samples] for cotangent in cotangents[index]],
            )
            if _is_energy(job):
                states.prepare_rows(_observables(job), piece.share)
                return Outcome([], states.pull_back().weighted(np.array(weights)))
            states.prepare_product(job.measurements, weights, piece.share)
            return Outcome([], states.pull_back())

        outcomes = self._run(jobs, [1] * len(jobs), work)
        return [_join_gradients(job, 1, parts) for job, parts in zip(jobs, outcomes, strict=True)]

    def jvps(self, jobs: Sequence[Job], tangents: Sequence[Inputs]) -> list[Results]:
        """For each job, how its results change along a tangent of its inputs, in one sweep."""
        coupled = [coupled_job(job, each) for job, each in zip(jobs, tangents, strict=True)]

        def work(index: int, piece: Piece, states: FinalStates) -> Outcome:
            job, sizes = coupled[index]
            frame, state = program_of(job.circuit).frame, states.state
            results = measure_tangents(states.backend, frame, state, job.measurements, piece.share)
            return Outcome([(r.T * sizes[piece.samples]).T.astype(r.dtype) for r in results])

        outcomes = self._run([job for job, _ in coupled], [0] * len(jobs), work)
        return [_join_results(job, parts) for job, parts in zip(jobs, outcomes, strict=True)]

    def _run(
        self, jobs: Sequence[Job], rows: Sequence[int], work: _Work
    ) -> list[list[tuple[Piece, Outcome]]]:
        """Does `work` on each piece of each job, after the circuit. Jobs that branch are walked."""
        if not jobs:
            return []
        reusable = self._take_kept(jobs)
        demands = [demand_of(*pair, self.dtype.itemsize) for pair in zip(jobs, rows, strict=True)]
        budget = self._budget(jobs, demands, reusable)
        hands = self._deal(demands, budget)
        if not all(_is_whole(piece, jobs[index]) for hand in hands for index, piece in hand):
            reusable.clear()

        def evolve(index: int, piece: Piece, device: torch.device) -> FinalStates:
            if device in reusable:
                try:
                    return reusable.pop(device)
                except KeyError:  # another member on this device was quicker
                    pass
            program, inputs = (
                program_of(jobs[index].circuit),
                jobs[index].inputs.select(piece.samples),
            )
            return FinalStates(self._backend_for(device), program, inputs, rows[index] > 0)

        def work_through(hand: list[_Task], device: torch.device) -> list[Outcome]:
            outcomes = []
            for index, piece in hand:
                checkpoint()
                if jobs[index].branches:
                    backend, room = self._backend_for(device), budget.state_bytes
                    outcomes.append(Outcome(walk(backend, jobs[index], piece.samples, room)))
                else:
                    outcomes.append(work(index, piece, evolve(index, piece, device)))
            return outcomes

        def work_alone(group: Group) -> list[Outcome]:
            return work_through(tasks, group.device) if group.rank == budget.lone_rank else []

        tasks = [task for hand in hands for task in hand]
        shared = budget.lone_rank is None
        done = self.team.map(work_through, hands) if shared else self.team.run(work_alone)
        by_job: list[list[tuple[Piece, Outcome]]] = [[] for _ in jobs]
        for (index, piece), outcome in zip(tasks, (o for hand in done for o in hand), strict=True):
            by_job[index].append((piece, outcome))
        return by_job

    def _take_kept(self, jobs: Sequence[Job]) -> dict[torch.device, FinalStates]:
        try:
            job, states = self._kept.pop()
        except IndexError:
            return {}
        matches = len(jobs) == 1 and jobs[0] is job
        return {states.backend.device: states} if matches else {}

    def _budget(
        self, jobs: Sequence[Job], demands: list[Demand], reusable: dict[torch.device, FinalStates]
    ) -> Budget:
        pairs = list(zip(jobs, demands, strict=True))
        results = sum(result_bytes(job, self.dtype.itemsize) for job in jobs)
        # A walk may set a batch of branches aside at each measurement.
        if all(d.uncut_bytes * (1 + j.circuit.counts[MEASURE]) <= SMALL_BYTES for j, d in pairs):
            check_host_room(results)
            return Budget(2 * SMALL_BYTES)
        job, demand = max(pairs, key=lambda pair: pair[1].min_bytes)
        kind = "gradient" if demand.rows else "state"
        dtype = str(self.dtype).removeprefix("torch.")
        description = f"A {kind} of {job.circuit.wire_count} qubits in {dtype}"
        if demand.spare_bytes > demand.state_bytes // 2:
            description += ", with what it takes to measure it,"
        held = {device: states.nbytes for device, states in reusable.items()}
        budget = survey(self.team, self._backend_for, held, demand.min_bytes, description)
        check_host_room(results)
        return budget

    def _deal(self, demands: list[Demand], budget: Budget) -> list[list[_Task]]:
        # Whole jobs are the best pieces, so each is cut only for its part of the team.
        members = -(-self.team.size // len(demands)) if budget.lone_rank is None else 1
        hands = [
            [(index, piece) for piece in hand]
            for index, demand in enumerate(demands)
            for hand in deal(demand, members, budget.state_bytes, self._batch_obs)
        ]
        if sum(demand.work for demand in demands) < MIN_WORK:
            return [[task for hand in hands for task in hand]]
        return hands

    def _backend_for(self, device: torch.device) -> Backend:
        return select_backend(device, self.dtype, self._backend)


def _observables(job: Job) -> Sequence[Expectation]:
    return cast(Sequence[Expectation], job.measurements)


def _is_energy(job: Job) -> bool:
    return len(job.measurements) == 1 and job.only_expectations


def _is_whole(piece: Piece, job: Job) -> bool:
    return piece.samples == slice(0, job.inputs.samples) and piece.share.parts == 1


def _join_results(job: Job, parts: list[tuple[Piece, Outcome]], by_rows: bool = False) -> Results:
    if len(parts) == 1:
        return parts[0][1].results
    joined: dict[int, np.ndarray] = {}
    for piece, outcome in parts:
        for row, result in enumerate(outcome.results, piece.rows.start if by_rows else 0):
            if row not in joined:
                joined[row] = np.zeros((job.inputs.samples, *result.shape[1:]), result.dtype)
            joined[row][piece.samples] += result
    return [joined[row] for row in range(len(joined))]


def _join_gradients(job: Job, rows: int, parts: list[tuple[Piece, Outcome]]) -> Gradients:
    shape = rows, job.inputs.samples
    joined = Gradients(np.zeros((job.circuit.angle_count, *shape)))
    for piece, (_, gradients) in parts:
        assert gradients is not None
        joined.angles[:, piece.rows, piece.samples] += gradients.angles
        for position, array in gradients.arrays.items():
            if position not in joined.arrays:
                joined.arrays[position] = np.zeros(shape + array.shape[2:], complex)
            joined.arrays[position][piece.rows, piece.samples] += array
    return joined
