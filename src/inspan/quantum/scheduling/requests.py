"""What a team can be asked to compute: one type of request for each mode.

A request passes one way, from the simulator through the dispatcher to a member. There its `run`
computes one chunk of one job.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, cast

import numpy as np
import torch

from inspan.quantum.compiler.frame import Shard
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.measurements import Expectation
from inspan.quantum.scheduling.cone_split import Derivative
from inspan.quantum.scheduling.cost_model import estimate_cost
from inspan.quantum.scheduling.merging import ChunkResult, Results
from inspan.quantum.scheduling.partition import Chunk
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.forward_mode import measure_tangents, pull_back_tangents
from inspan.quantum.statevector.trajectories import run_trajectories
from inspan.quantum.statevector.worker import Worker

KeptStates = dict[tuple[torch.device, Shard], FinalStates]


@dataclass
class Request(ABC):
    jobs: Sequence[Job]
    # The final states that a forward pass of the only job has left. Running uses them up.
    reusable: KeptStates = field(default_factory=dict, kw_only=True)
    why_unshardable: ClassVar[str | None] = None

    @abstractmethod
    def jacobian_rows(self, job: Job) -> int:
        """How many adjoint states the job needs for each batch element."""

    @abstractmethod
    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        """Computes a chunk of the job at `position`, with at most `budget` bytes of states."""

    @property
    def vectors(self) -> object:
        """The numbers other than the jobs' that the results depend on, for ranks to compare."""
        return None

    @property
    def keeps_states(self) -> bool:
        """Whether a forward pass and its gradient share their states, unless the job is cut."""
        return bool(self.reusable)

    def can_reuse(self, worker: Worker) -> bool:
        return _place_of(worker) in self.reusable

    def _forward(self, job: Job, chunk: Chunk, worker: Worker, budget: int) -> FinalStates:
        rows, spare = self.jacobian_rows(job), 0
        if rows and job.circuit.mixed:
            cost = estimate_cost(job, rows, worker.backend.empty((0,)).itemsize, worker.shard.bits)
            spare = max(budget - chunk.bytes_for(cost), 0) // 2
        if states := self.reusable.pop(_place_of(worker), None):
            states.worker, states.spare_bytes = worker, spare
            return states
        program, inputs = program_of(job, worker.shard), job.inputs.select(chunk.elements)
        return FinalStates(worker, program, inputs, rows > 0, spare)


@dataclass
class Evaluation(Request):
    """The jobs' results. With `keeps`, the final states go to `kept` for a gradient to reuse."""

    keeps: bool = False
    kept: KeptStates = field(default_factory=dict)

    def jacobian_rows(self, job: Job) -> int:
        return int(self.keeps and _is_energy(job))

    @property
    def keeps_states(self) -> bool:
        return self.keeps

    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        job = self.jobs[position]
        if job.branches:
            return ChunkResult(run_trajectories(worker, job, chunk.elements, budget, chunk.share))
        states = self._forward(job, chunk, worker, budget)
        keeps = self.keeps and chunk.is_whole(job.inputs.batch_size)
        if keeps and _is_energy(job):  # Hψ gives the value now, and starts the gradient later.
            results = states.seed_jacobian(_observables(job), chunk.share)
        else:
            results = states.readout.measure(job.measurements, chunk.share)
        if keeps:
            self.kept[_place_of(worker)] = states
        return ChunkResult(results)


class Jacobian(Request):
    """Expectation values, and a Jacobian row for each."""

    def jacobian_rows(self, job: Job) -> int:
        return len(job.measurements)

    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        job = self.jobs[position]
        states = self._forward(job, chunk, worker, budget)
        results = states.seed_jacobian(_observables(job)[chunk.rows], chunk.share)
        return ChunkResult(results, states.backward())


@dataclass
class Vjp(Request):
    """The gradient of Re Σ cotangent × result, in one backward pass."""

    cotangents: Sequence[Results]

    def jacobian_rows(self, job: Job) -> int:
        return 1

    @property
    def vectors(self) -> object:
        return self.cotangents

    @property
    def keeps_states(self) -> bool:
        """One without cotangents is only planned, and stands for a forward pass too."""
        return bool(self.reusable) or not self.cotangents

    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        job = self.jobs[position]
        states = self._forward(job, chunk, worker, budget)
        weights = [cotangent[chunk.elements] for cotangent in self.cotangents[position]]
        if _is_energy(job):
            states.seed_jacobian(_observables(job), chunk.share)
            return ChunkResult([], states.backward().weighted(np.array(weights)))
        states.seed_vjp(job.measurements, weights, chunk.share)
        return ChunkResult([], states.backward())


@dataclass
class Jvp(Request):
    """Forward-mode derivatives along `order` tangents, of jobs from `forward_mode.couple`."""

    scales: Sequence[np.ndarray]
    order: int
    why_unshardable = "forward derivatives need it whole"

    def jacobian_rows(self, job: Job) -> int:
        return 0

    @property
    def vectors(self) -> object:
        return self.scales

    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        job, scales = self.jobs[position], self.scales[position][chunk.elements]
        state, frame = self._forward(job, chunk, worker, budget).state, program_of(job).frame
        results = measure_tangents(
            worker.backend, frame, state, self.order, job.measurements, chunk.share
        )
        return ChunkResult([(result.T * scales).T.astype(result.dtype) for result in results])


@dataclass
class Hvp(Request):
    """The gradient of Re Σ cotangent × tangent of each result, for jobs with one ancilla."""

    cotangents: Sequence[Results]
    scales: Sequence[np.ndarray]
    why_unshardable = "second derivatives need it whole"

    def jacobian_rows(self, job: Job) -> int:
        return 1

    @property
    def vectors(self) -> object:
        return self.cotangents, self.scales

    def run(self, position: int, chunk: Chunk, worker: Worker, budget: int) -> ChunkResult:
        job = self.jobs[position]
        states, ancilla = self._forward(job, chunk, worker, budget), job.circuit.wire_count - 1
        weights = [cotangent[chunk.elements] for cotangent in self.cotangents[position]]
        gradients = pull_back_tangents(states, ancilla, job.measurements, weights, chunk.share)
        return ChunkResult([], gradients)


@dataclass
class PauliHvp(Vjp):
    """The same for jobs from `forward_mode.tangent_observables`."""

    scales: Sequence[np.ndarray]
    why_unshardable = Hvp.why_unshardable

    @property
    def vectors(self) -> object:
        return self.cotangents, self.scales


def request_for(jobs: Sequence[Job], derivative: Derivative) -> Request:
    """A request that can be planned, but has no cotangents to run with."""
    if derivative is Derivative.VJP:
        return Vjp(jobs, [])
    return Jacobian(jobs) if derivative is Derivative.JACOBIAN else Evaluation(jobs)


def _place_of(worker: Worker) -> tuple[torch.device, Shard]:
    return worker.backend.device, worker.shard


def _observables(job: Job) -> Sequence[Expectation]:
    return cast(Sequence[Expectation], job.measurements)


def _is_energy(job: Job) -> bool:
    return len(job.measurements) == 1 and job.only_expectations
