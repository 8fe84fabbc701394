"""What the engine computes: results, Jacobians, and their products with vectors."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from inspan.core.team import Team
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.ir.circuit import POSTSELECT, Gradients, Inputs, Job
from inspan.quantum.ir.measurements import Expectation
from inspan.quantum.scheduling.dispatch import Dispatcher, Options
from inspan.quantum.scheduling.merging import Outcome, Results, join_gradients, join_results
from inspan.quantum.scheduling.partition import Piece
from inspan.quantum.scheduling.tasks import Held, Request, place_of
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.forward_mode import coupled_job, measure_tangents


class _Kept(NamedTuple):
    """The final states of the last job, in case its gradient is asked for next."""

    job: Job
    states: Held


class Simulator:
    def __init__(
        self,
        team: Team,
        dtype: torch.dtype,
        batch_obs: bool | int,
        backend: str | None,
        shard: bool | None = None,
    ) -> None:
        """Devices that users have pickled call this, so arguments can only be added."""
        self.team, self.dtype = team, dtype
        self._options = Options(dtype, batch_obs, backend, shard)
        self._dispatcher = Dispatcher(team, self._options)
        self._kept: deque[_Kept] = deque(maxlen=1)  # popping is atomic, so threads need no lock

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.team, *self._options)

    def evaluate(self, jobs: Sequence[Job], gradient_follows: bool = False) -> list[Results]:
        # Postselected states could be undone only with copies, which may never be needed.
        keep = gradient_follows and len(jobs) == 1 and POSTSELECT not in jobs[0].circuit.counts
        held: Held = {}

        def work(index: int, piece: Piece, states: FinalStates) -> Outcome:
            job = jobs[index]
            if not (keep and piece.is_whole(job.inputs.samples)):
                return Outcome(states.readout.measure(job.measurements, piece.share))
            if _is_energy(job):  # Hψ gives the value now, and starts the gradient later
                results = states.prepare_rows(_observables(job), piece.share)
            else:
                results = states.readout.measure(job.measurements, piece.share)
            held[place_of(states.worker)] = states
            return Outcome(results)

        rows = [int(keep and _is_energy(job)) for job in jobs]
        self._kept.clear()
        outcomes = self._dispatcher.run(Request(jobs, rows, work, {}))
        if held:
            self._kept.append(_Kept(jobs[0], held))
        return [join_results(job, parts) for job, parts in zip(jobs, outcomes, strict=True)]

    def check_room(self, job: Job, gradient: bool = False) -> None:
        """Raises the error that running `job` would, if the team cannot hold it."""
        self._kept.clear()
        self._dispatcher.place(Request([job], [int(gradient)], lambda *_: Outcome([]), {}))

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
        outcomes = self._dispatcher.run(Request(jobs, rows, work, self._take_kept(jobs)))
        return [
            (join_results(job, parts, by_rows=True), join_gradients(job, count, parts))
            for job, count, parts in zip(jobs, rows, outcomes, strict=True)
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

        request = Request(jobs, [1] * len(jobs), work, self._take_kept(jobs), cotangents)
        outcomes = self._dispatcher.run(request)
        return [join_gradients(job, 1, parts) for job, parts in zip(jobs, outcomes, strict=True)]

    def jvps(self, jobs: Sequence[Job], tangents: Sequence[Inputs]) -> list[Results]:
        """For each job, how its results change along a tangent of its inputs, in one sweep."""
        coupled = [coupled_job(job, each) for job, each in zip(jobs, tangents, strict=True)]

        def work(index: int, piece: Piece, states: FinalStates) -> Outcome:
            job, sizes = coupled[index]
            backend, frame = states.worker.backend, program_of(job).frame
            results = measure_tangents(backend, frame, states.state, job.measurements, piece.share)
            return Outcome([(r.T * sizes[piece.samples]).T.astype(r.dtype) for r in results])

        self._kept.clear()
        request = Request([job for job, _ in coupled], [0] * len(jobs), work, {}, tangents)
        outcomes = self._dispatcher.run(request, "forward derivatives need it whole")
        return [join_results(job, parts) for job, parts in zip(jobs, outcomes, strict=True)]

    def _take_kept(self, jobs: Sequence[Job]) -> Held:
        if not jobs:
            return {}
        try:
            job, states = self._kept.pop()
        except IndexError:
            return {}
        return states if len(jobs) == 1 and jobs[0] is job else {}


def _observables(job: Job) -> Sequence[Expectation]:
    return cast(Sequence[Expectation], job.measurements)


def _is_energy(job: Job) -> bool:
    return len(job.measurements) == 1 and job.only_expectations
