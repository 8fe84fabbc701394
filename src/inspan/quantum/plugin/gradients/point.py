"""A `CircuitFunction` at some values: its results, and its derivatives there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inspan.core.lazy import cached_property
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.quantum.ir.circuit import Gradients, Inputs, Job
from inspan.quantum.plugin.gradients.by_rows import jvps, second_derivative_error
from inspan.quantum.plugin.gradients.function import CircuitFunction
from inspan.quantum.plugin.gradients.habit import Sequel
from inspan.quantum.plugin.gradients.wiring import flattened
from inspan.quantum.scheduling.merging import Results
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.scheduling.team_job import TeamJob

# Up to so many wires, a gradient costs less than a second call, in which to compute it if asked.
_MAX_EAGER_WIRES = {"cpu": 10, "cuda": 18}
_MAX_MATRIX_SIZE = 1 << 18
# What a tracker counts for a result that comes with its gradient.
ONE_GRADIENT = {"batches": 1, "simulations": 1, "executions": 1, "vjp_batches": 1, "vjps": 1}


def point_at(function: CircuitFunction, values: Any) -> "Point":
    """`values` may be a tensor only if the function takes tensors on its device."""
    if team_job := function.team_job(values):
        return _ResidentPoint(function, values, team_job)
    if len(values) > 1 or (resident := function.resident) is None:
        return Point(function, values)
    if isinstance(values, np.ndarray) and function.has_cones:
        return Point(function, values)
    return _ResidentPoint(function, values, resident)


class Point:
    """It keeps the numbers of a forward pass for the backward passes.

    Every vector is [copy, real]. The values must not change afterwards.
    """

    def __init__(self, function: CircuitFunction, values: Any) -> None:
        self.function, self.values = function, values
        self._single_rows = 0
        self._jacobians: list[Gradients] | None = None
        self._expected = Sequel.NOTHING
        self._asked_matrix: np.ndarray | None = None  # once the caller is building the Jacobian

    def __del__(self) -> None:
        for job in vars(self).get("_jobs", ()):
            self.function.simulator.forget(job)

    def results(self, gradient_follows: bool) -> Any:
        expected = self.function.habit.begin() if gradient_follows else Sequel.NOTHING
        if expected is Sequel.JACOBIAN and (len(self.values) > 1 or not self._is_on_host):
            expected = Sequel.GRADIENT
        self._expected = expected
        return self._results(gradient_follows, expected)

    @reports_out_of_memory
    def _results(self, gradient_follows: bool, expected: Sequel) -> Any:
        function = self.function
        if function.known_results is not None:
            return function.known_results
        at_once = function.jacobian_at_once or expected is Sequel.JACOBIAN
        if gradient_follows and at_once and function.only_expectations:
            results = self._compute_jacobians()
        else:
            results = function.simulator.evaluate(self._jobs, gradient_follows)
        executions = len(self.values) * sum(w.job.inputs.batch_size for w in function.wirings)
        function.track(batches=1, simulations=self._count, executions=executions)
        return self._flat(results)

    def result_and_gradient(self) -> tuple[Any, Any]:
        """For a function with one result."""
        result = self.results(gradient_follows=True)
        return result, self.vjp(np.ones(result.shape))

    @reports_out_of_memory
    def vjp(self, cotangents: Any) -> Any:
        """Several copies of `cotangents` may share one copy of the values."""
        function = self.function
        function.track(vjp_batches=1, vjps=len(cotangents) * len(function.wirings))
        if self._asked_matrix is None:
            return self._vjp(cotangents)
        return cotangents @ self._asked_matrix

    def _vjp(self, cotangents: Any) -> Any:
        function = self.function
        if is_asked := self._wants_jacobians(cotangents):
            function.habit.note(Sequel.JACOBIAN)
            if not self._jacobians:
                self._compute_jacobians()
            self._asked_matrix = self._matrix
        if self._jacobians:
            # If more rows are likely to follow, the first one takes the matrix too.
            if (is_asked or self._expected is Sequel.JACOBIAN) and self._matrix is not None:
                return cotangents @ self._matrix
            parts = zip(self._jacobians, self._cotangents(cotangents), strict=True)
            return self._pulled_back([_weighted(*part) for part in parts])
        if len(cotangents) != len(self.values):
            return Point(function, self.values.repeat(len(cotangents), 0))._adjoint_pass(cotangents)
        return self._adjoint_pass(cotangents)

    @reports_out_of_memory
    def jvp(self, *tangents: np.ndarray) -> np.ndarray:
        """The first derivative of the results along one tangent, or the second along two."""
        self.function.track(jvp_batches=1, jvps=self._count)
        return self._flat(jvps(self.function.simulator, self._jobs, *map(self._tangents, tangents)))

    @reports_out_of_memory
    def hvp(self, cotangents: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        if any(job.circuit.mixed for job in self._jobs):
            raise second_derivative_error()
        self.function.track(hvp_batches=1, hvps=self._count)
        vectors = self._cotangents(cotangents), self._tangents(tangents)
        return self._pulled_back(self.function.simulator.hvps(self._jobs, *vectors))

    def _adjoint_pass(self, cotangents: Any) -> Any:
        weights = self._cotangents(cotangents)
        return self._pulled_back(self.function.simulator.vjps(self._jobs, weights))

    @cached_property
    def _jobs(self) -> list[Job]:
        """Always the same objects, so that a gradient finds the forward pass's states."""
        return [wiring.job_at(own) for wiring, own in self.function.by_values(self.values)]

    @property
    def _count(self) -> int:
        return len(self.values) * len(self.function.wirings)

    def _wants_jacobians(self, cotangents: Any) -> bool:
        """A second request for a single row means that the caller is building the Jacobian.

        Computing all rows together shares the circuit, and spreads them over the team. Cotangents
        on a GPU are not looked at, since that would make the host wait.
        """
        if len(self.values) > 1 or not (self._is_on_host and self.function.only_expectations):
            return False
        if self._single_rows < 2:
            self._single_rows += sum(np.count_nonzero(row) == 1 for row in cotangents)
        return self._single_rows >= 2

    @property
    def _is_on_host(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @cached_property
    def _matrix(self) -> np.ndarray | None:
        """The Jacobian [result, value], if it is small."""
        assert self._jacobians
        count = self.function.result_count
        angles = sum(jacobian.angles[:, 0].size for jacobian in self._jacobians)
        if count * max(count, angles, self.function.value_count) > _MAX_MATRIX_SIZE:
            return None
        (rows, arrays), *others = self._jacobians
        if rows.shape[2] == 1 and not (arrays or others):  # Each row is that of one result.
            return self._pulled_back([Gradients(rows.swapaxes(1, 2), {})])
        parts = zip(self._jacobians, self._cotangents(np.eye(count)), strict=True)
        return self._pulled_back([_weighted(*part) for part in parts])

    def _compute_jacobians(self) -> list[Results]:
        if team_job := self.function.team_job(self.values, by_rows=True):
            pairs = [team_job.jacobian(self.values[0])]
        else:
            pairs = self.function.simulator.jacobians(self._jobs)
        self._jacobians = [rows for _, rows in pairs]
        return [results for results, _ in pairs]

    def _tangents(self, vectors: np.ndarray) -> list[Inputs]:
        return [wiring.tangents(own) for wiring, own in self.function.by_values(vectors)]

    def _cotangents(self, vectors: np.ndarray) -> list[Results]:
        return [wiring.cotangents(own) for wiring, own in self.function.by_results(vectors)]

    def _flat(self, results: Sequence[Results]) -> np.ndarray:
        arrays = [array for each in results for array in each]
        return flattened(arrays, len(self.values), self.function.dtype)

    def _pulled_back(self, gradients: Sequence[Gradients]) -> np.ndarray:
        parts = [w.pull_back(g) for w, g in zip(self.function.wirings, gradients, strict=True)]
        return flattened(parts, len(parts[0]))


class _ResidentPoint(Point):
    """Its results and first derivatives need no arithmetic on the host."""

    _token: object = None
    _gradient: Any = None

    def __init__(
        self, function: CircuitFunction, values: Any, resident: ResidentJob | TeamJob
    ) -> None:
        super().__init__(function, values)
        self._resident = resident

    def _results(self, gradient_follows: bool, expected: Sequel) -> Any:
        resident, job = self._resident, self.function.wirings[0].job
        if expected is Sequel.JACOBIAN:
            return super()._results(gradient_follows, expected)
        is_small = job.circuit.state_bits <= _MAX_EAGER_WIRES.get(resident.device.type, 0)
        # With the gradient queued at once, the device does not idle while the host catches up.
        if gradient_follows and resident.has_scalar_result and (is_small or expected):
            results, self._gradient = resident.results_and_gradient(self.values[0])
        else:
            results, self._token = resident.results(self.values[0], gradient_follows)
        self.function.track(batches=1, simulations=1, executions=job.inputs.batch_size)
        return results[None]

    def result_and_gradient(self) -> tuple[Any, Any]:
        result, gradient = self._resident.results_and_gradient(self.values[0])
        self.function.track(**ONE_GRADIENT)
        return result[None], gradient[None]

    def _vjp(self, cotangents: Any) -> Any:
        self.function.habit.note(Sequel.GRADIENT)
        return super()._vjp(cotangents) if self._gradient is None else cotangents * self._gradient

    def _adjoint_pass(self, cotangents: Any) -> Any:
        (weights,) = cotangents
        if pairs := [output.span for output in self.function.outputs if output.is_complex]:
            weights = weights * 1  # A copy to conjugate, as in `Wiring.cotangents`.
            for span in pairs:
                weights[span][1::2] *= -1
        return self._resident.vjp(self.values[0], weights, self._token)[None]


def _weighted(jacobian: Gradients, cotangents: Results) -> Gradients:
    """As `Gradients.weighted`, for each copy of the cotangents."""
    rows, batch_size = jacobian.angles.shape[1:]
    weights = np.array(cotangents).reshape(rows, -1, batch_size)
    angles = np.einsum("rcb,arb->acb", weights, jacobian.angles)
    arrays = {
        position: np.einsum("rcb,rb...->cb...", weights, array).reshape(1, -1, *array.shape[2:])
        for position, array in jacobian.arrays.items()
    }
    return Gradients(angles.reshape(len(angles), 1, weights[0].size), arrays)
