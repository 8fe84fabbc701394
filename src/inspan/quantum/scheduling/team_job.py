"""A job that runs many times on several members, each of which keeps its own subjobs resident.

All planning is done once. A call hands each member the values, and adds up what they return.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.faults import map_with_failover
from inspan.core.member import checkpoint
from inspan.core.out_of_memory import retry_in_parts
from inspan.core.team import Team
from inspan.quantum.backends import Backend
from inspan.quantum.ir.circuit import Gradients, Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.scheduling.cone_split import Derivative
from inspan.quantum.scheduling.cost_model import resident_bytes
from inspan.quantum.scheduling.merging import Results
from inspan.quantum.scheduling.rank_check import RankCheck
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.scheduling.subjobs import Subjob
from inspan.quantum.statevector.device_job import DeviceJob
from inspan.quantum.statevector.readout import result_starts

_Tokens = dict[Subjob, object]


class Members(NamedTuple):
    team: Team
    rank_check: RankCheck
    backend_for: Callable[[torch.device], Backend]
    failover: Sequence[Sequence[int]]  # the ranks that may take over, in tiers


class _Computed(NamedTuple):
    """What a member returns for a subjob. Ranks can send it."""

    elements: slice
    measurements: tuple[int, ...]
    results: np.ndarray | None
    gradient: np.ndarray | None


class TeamJob:
    """Subjobs for a Jacobian serve `jacobian`. Others serve the methods of a `ResidentJob`.

    All arrays are NumPy's, and the values must be finite, since light cones would hide a NaN.
    """

    device = HOST  # of its values and results

    def __init__(
        self, job: Job, gather: AngleGather, owners: dict[Subjob, int], members: Members
    ) -> None:
        self.has_scalar_result = job.only_expectations and (
            len(job.measurements) == job.inputs.batch_size == 1
        )
        self._job, self._gather, self._owners, self._members = job, gather, owners, members
        self._starts = result_starts(job.measurements)
        counts = Counter(owners.values())
        # A member's only subjob is quicker through its replay's own buffers on the host.
        self._alone = {subjob for subjob, rank in owners.items() if counts[rank] == 1}
        self._residents: dict[tuple[Subjob, torch.device], ResidentJob] = {}

    def results(self, values: np.ndarray, gradient_follows: bool) -> tuple[np.ndarray, _Tokens]:
        tokens: _Tokens = {}

        def compute(subjob: Subjob, resident: ResidentJob) -> tuple[Any, Any]:
            keeps = gradient_follows and subjob.is_trainable
            results, tokens[subjob] = resident.results(values, keeps)
            return results, None

        self._check("results", values)
        return self._joined_results(self._run(compute, list(self._owners))), tokens

    def vjp(self, values: np.ndarray, cotangents: np.ndarray, token: object = None) -> np.ndarray:
        tokens = token if isinstance(token, dict) else {}

        def compute(subjob: Subjob, resident: ResidentJob) -> tuple[Any, Any]:
            own = [cotangents[span] for span in self._spans(subjob.elements, subjob.measurements)]
            return None, resident.vjp(values, np.concatenate(own), tokens.get(subjob))

        self._check("vjp", values, cotangents)
        # A member still has the states of its last subjob.
        subjobs = [subjob for subjob in reversed(self._owners) if subjob.is_trainable]
        return self._summed_gradients(self._run(compute, subjobs))

    def results_and_gradient(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a job with a scalar result."""
        self._check("gradient", values)
        done = self._run(partial(self._with_derivatives, lambda _: values), list(self._owners))
        return self._joined_results(done), self._summed_gradients(done)

    def jacobian(self, values: np.ndarray) -> tuple[Results, Gradients]:
        """As `Simulator.jacobians`, for the job at these values."""
        self._check("jacobian", values)
        angles = self._gather.angles(values[None])
        compute = partial(self._with_derivatives, lambda subjob: angles[:, subjob.elements].ravel())
        done = self._run(compute, list(self._owners))
        results = np.zeros((len(self._job.measurements), angles.shape[1]))
        jacobian = np.zeros((len(angles), *results.shape))
        for elements, own, found, gradient in done:
            # A single row is a slice, which NumPy adds to much sooner than to a list of rows.
            rows = slice(own[0], own[0] + 1) if len(own) == 1 else list(own)
            assert found is not None
            results[rows, elements] += found.reshape(len(own), -1)
            if gradient is not None:
                jacobian[:, rows, elements] += gradient.reshape(len(angles), len(own), -1)
        return list(results), Gradients(jacobian, {})

    def _run(
        self, compute: Callable[[Subjob, ResidentJob], tuple[Any, Any]], subjobs: list[Subjob]
    ) -> list[_Computed]:
        def on_member(rank: int, device: torch.device) -> list[_Computed]:
            def attempt(subjob: Subjob) -> tuple[Any, Any]:
                checkpoint()
                return compute(subjob, self._resident(subjob, device, rank))

            done = [
                each
                for planned in by_rank[rank]
                for each in retry_in_parts(attempt, planned, lambda subjob: subjob.halves)
            ]
            transfer.finish(device)  # Copies to the host may still be under way.
            return [
                _Computed(part.elements, part.measurements, *map(_as_array, pair))
                for part, pair in done
            ]

        by_rank: dict[int, list[Subjob]] = {}
        for subjob in subjobs:
            by_rank.setdefault(self._owners[subjob], []).append(subjob)
        team, _, _, failover = self._members
        done = map_with_failover(team, on_member, [*by_rank], [*by_rank], failover)
        return [computed for parts in done for computed in parts]

    def _with_derivatives(
        self, values_of: Callable[[Subjob], np.ndarray], subjob: Subjob, resident: ResidentJob
    ) -> tuple[Any, Any]:
        values = values_of(subjob)
        if not subjob.is_trainable:
            return resident.results(values, gradient_follows=False)
        if subjob in self._alone or resident.device == HOST or not resident.replays_jacobians:
            return resident.results_and_gradient(values)
        # A GPU goes from one subjob to the next without waiting for the host.
        uploaded = torch.tensor(values, device=HOST).to(resident.device, non_blocking=True)
        results, gradient = resident.results_and_gradient(uploaded)
        return results.to(HOST, non_blocking=True), gradient.to(HOST, non_blocking=True)

    def _resident(self, subjob: Subjob, device: torch.device, rank: int) -> ResidentJob:
        if resident := self._residents.get((subjob, device)):
            return resident
        job, gather = subjob.job, self._gather.select(subjob.elements)
        # A Jacobian's rows are by the angles, so those are its values.
        on_device = DeviceJob(job, gather, by_angles=subjob.derivative is Derivative.JACOBIAN)
        nbytes = resident_bytes(job, subjob.cost, subjob.amplitude_bytes)
        resident = ResidentJob(on_device, self._members.backend_for(device), nbytes, rank)
        return self._residents.setdefault((subjob, device), resident)

    def _check(self, call: str, values: np.ndarray, *vectors: np.ndarray) -> None:
        if self._members.rank_check.has_processes:
            inputs = self._job.inputs._replace(angles=self._gather.angles(values[None]))
            self._members.rank_check.checked([self._job._replace(inputs=inputs)], (call, vectors))

    def _spans(self, elements: slice, measurements: Sequence[int]) -> Iterator[slice]:
        """Where a subjob's flat results lie among the job's."""
        for at in measurements:
            first = self._starts[at] * self._job.inputs.batch_size
            size = self._starts[at + 1] - self._starts[at]
            yield slice(first + size * elements.start, first + size * elements.stop)

    def _joined_results(self, done: list[_Computed]) -> np.ndarray:
        joined = None
        for elements, measurements, results, _ in done:
            assert results is not None
            if joined is None:
                joined = np.zeros(self._starts[-1] * self._job.inputs.batch_size, results.dtype)
            for span in self._spans(elements, measurements):
                size = span.stop - span.start
                joined[span] += results[:size]
                results = results[size:]
        assert joined is not None
        return joined

    def _summed_gradients(self, done: list[_Computed]) -> np.ndarray:
        gradients = (each.gradient for each in done if each.gradient is not None)
        return sum(gradients, np.zeros(self._gather.size))


def _as_array(vector: Any) -> Any:
    return vector.numpy() if isinstance(vector, torch.Tensor) else vector
