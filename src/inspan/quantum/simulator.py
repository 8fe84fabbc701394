"""The engine's entry point: results, Jacobians, and their products with vectors."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from inspan.core.team import Team
from inspan.quantum.ir.circuit import POSTSELECT, Circuit, Gradients, Inputs, Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.scheduling.cone_split import ConeSplit, Derivative
from inspan.quantum.scheduling.dispatch import Dispatcher, Options
from inspan.quantum.scheduling.merging import Results, join_gradients, join_results
from inspan.quantum.scheduling.metric import metric_of
from inspan.quantum.scheduling.requests import (
    Evaluation,
    Hvp,
    Jacobian,
    Jvp,
    KeptStates,
    PauliHvp,
    Request,
    Vjp,
    request_for,
)
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.scheduling.team_job import TeamJob
from inspan.quantum.statevector.forward_mode import couple, tangent_observables, uncoupled_gradients


class _Kept(NamedTuple):
    """The final states of the last job, in case its gradient is asked for next."""

    job: Job
    circuit: Circuit  # the job's, or the light cone that ran in its place
    states: KeptStates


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
        split = self._split(jobs, Derivative.VJP if keep else Derivative.NONE)
        self._kept.clear()
        if split.is_cut:
            self._dispatcher.check_fits(Evaluation(jobs, keeps=keep))
        request = Evaluation(split.jobs, keeps=keep and len(split.jobs) == 1)
        done = self._dispatcher.run(request)
        if request.kept:
            self._kept.append(_Kept(jobs[0], split.jobs[0].circuit, request.kept))
        return split.results(list(map(join_results, split.jobs, done)))

    def resident(self, job: Job, gather: AngleGather) -> ResidentJob | None:
        """`job` as a function of the values that `gather` reads, with its other numbers fixed.

        It is None if the team would split the job or has no room for it, or if it needs the host.
        """
        self._kept.clear()
        is_trainable = any(gate.trainable for gate in job.circuit.gates)
        return self._dispatcher.resident(
            Vjp([job], []) if is_trainable else Evaluation([job]), gather
        )

    def team_job(self, job: Job, gather: AngleGather, derivative: Derivative) -> TeamJob | None:
        """As `resident`, for values on the host, where several members would keep a part each."""
        if self.team.size == 1:
            return None
        self._kept.clear()
        return self._dispatcher.team_job(job, gather, derivative)

    def cuts_cones(self, job: Job, gradient: bool) -> bool:
        """Whether `job` runs as the light cones of its measurements. A resident job never does."""
        return self._split([job], Derivative.VJP if gradient else Derivative.NONE).is_cut

    def check_room(self, job: Job, gradient: bool = False) -> None:
        """Raises the error that running `job` would, if the team cannot hold it."""
        self._kept.clear()
        self._dispatcher.check_fits(Vjp([job], []) if gradient else Evaluation([job]))

    def forget(self, job: Job) -> None:
        """Frees the states of `job`, since no gradient of it will follow."""
        if any(kept.job is job for kept in tuple(self._kept)):
            self._kept.clear()

    def jacobians(self, jobs: Sequence[Job]) -> list[tuple[Results, Gradients]]:
        """For jobs of expectation values: those values, and a Jacobian row for each."""
        split = self._split(jobs, Derivative.JACOBIAN)
        kept = self._take_kept(jobs, split)
        if split.is_cut:
            self._dispatcher.check_fits(Jacobian(jobs, reusable=kept))
        done = self._dispatcher.run(Jacobian(split.jobs, reusable=kept))
        pairs = list(zip(split.jobs, done, strict=True))
        results = [join_results(job, chunks, by_rows=True) for job, chunks in pairs]
        rows = [join_gradients(job, len(job.measurements), chunks) for job, chunks in pairs]
        return list(zip(split.results(results), split.gradients(rows, by_rows=True), strict=True))

    def vjps(self, jobs: Sequence[Job], cotangents: Sequence[Results]) -> list[Gradients]:
        """For each job, the gradient of Re Σ cotangent × result, in one adjoint pass."""
        split = self._split(jobs, Derivative.VJP)
        kept = self._take_kept(jobs, split)
        if split.is_cut:
            self._dispatcher.check_fits(Vjp(jobs, cotangents, reusable=kept))
        done = self._dispatcher.run(Vjp(split.jobs, split.cotangents(cotangents), reusable=kept))
        sums = [join_gradients(job, 1, each) for job, each in zip(split.jobs, done, strict=True)]
        return split.gradients(sums, by_rows=False)

    def jvps(self, jobs: Sequence[Job], *tangents: Sequence[Inputs]) -> list[Results]:
        """For each job, how its results change along a tangent of its inputs, in one pass.

        With a second list of tangents, it gives the mixed second derivatives.
        """
        coupled = [couple(job, each) for job, *each in zip(jobs, *tangents, strict=True)]
        self._kept.clear()
        request = Jvp([job for job, _ in coupled], [scales for _, scales in coupled], len(tangents))
        done = self._dispatcher.run(request)
        return [join_results(job, chunks) for job, chunks in zip(jobs, done, strict=True)]

    def hvps(
        self, jobs: Sequence[Job], cotangents: Sequence[Results], tangents: Sequence[Inputs]
    ) -> list[Gradients]:
        """For each job, how the gradient that `vjps` gives changes along a tangent."""
        coupled = [couple(job, [t], trainable=True) for job, t in zip(jobs, tangents, strict=True)]
        self._kept.clear()
        scales = [each.scales for each in coupled]
        of_sums = [job for each in coupled if (job := tangent_observables(each.job))]
        request: Request = (
            PauliHvp(of_sums, cotangents, scales)
            if len(of_sums) == len(jobs)
            else Hvp([each.job for each in coupled], cotangents, scales)
        )
        return [
            uncoupled_gradients(job, each, join_gradients(each.job, 1, chunks))
            for job, each, chunks in zip(jobs, coupled, self._dispatcher.run(request), strict=True)
        ]

    def metric(self, job: Job, tangents: Inputs) -> np.ndarray:
        """The Fubini-Study metric of one state, between each pair of a batch of tangents."""
        self._kept.clear()
        return metric_of(self._dispatcher, job, tangents)

    def _split(self, jobs: Sequence[Job], derivative: Derivative) -> ConeSplit:
        """Callers still check the whole jobs, so that refusals do not depend on the cones."""
        return ConeSplit(jobs, derivative, self._dispatcher.job_time(request_for(jobs, derivative)))

    def _take_kept(self, jobs: Sequence[Job], split: ConeSplit) -> KeptStates:
        if not jobs:
            return {}
        try:
            job, circuit, states = self._kept.pop()
        except IndexError:
            return {}
        are_same = len(split.jobs) == 1 and jobs[0] is job and split.jobs[0].circuit is circuit
        return states if are_same else {}
