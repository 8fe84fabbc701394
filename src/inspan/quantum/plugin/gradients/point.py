"""A `CircuitFunction` at some values: its results, and its derivatives there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inspan.core.lazy import cached_property
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.quantum.ir.circuit import Gradients, Inputs, Job
from inspan.quantum.plugin.gradients.function import CircuitFunction
from inspan.quantum.plugin.gradients.wiring import flattened
from inspan.quantum.scheduling.merging import Results


class Point:
    """It keeps the numbers of a forward pass for the backward passes.

    Every vector is [copy, real]. The values must not change afterwards.
    """

    def __init__(self, function: CircuitFunction, values: Any) -> None:
        self.function, self.values = function, values
        self._single_rows = 0
        self._jacobians: list[Gradients] | None = None

    def __del__(self) -> None:
        for job in vars(self).get("_jobs", ()):
            self.function.simulator.forget(job)

    @reports_out_of_memory
    def results(self, gradient_follows: bool) -> Any:
        function = self.function
        if function.known_results is not None:
            return function.known_results
        if gradient_follows and function.jacobian_at_once and function.only_expectations:
            results = self._compute_jacobians()
        else:
            results = function.simulator.evaluate(self._jobs, gradient_follows)
        executions = sum(job.inputs.batch_size for job in self._jobs)
        function.track(batches=1, simulations=self._count, executions=executions)
        return self._flat(results)

    @reports_out_of_memory
    def vjp(self, cotangents: Any) -> Any:
        """Several copies of `cotangents` may share one copy of the values."""
        function = self.function
        function.track(vjp_batches=1, vjps=len(cotangents) * len(function.wirings))
        if self._wants_jacobians(cotangents):
            self._compute_jacobians()
        if self._jacobians:
            parts = zip(self._jacobians, self._cotangents(cotangents), strict=True)
            return self._pulled_back([_weighted(*part) for part in parts])
        point = self
        if len(cotangents) != len(self.values):
            point = Point(function, np.repeat(self.values, len(cotangents), axis=0))
        return self._pulled_back(function.simulator.vjps(point._jobs, self._cotangents(cotangents)))

    @reports_out_of_memory
    def jvp(self, *tangents: np.ndarray) -> np.ndarray:
        """The first derivative of the results along one tangent, or the second along two."""
        self.function.track(jvp_batches=1, jvps=self._count)
        return self._flat(self.function.simulator.jvps(self._jobs, *map(self._tangents, tangents)))

    @reports_out_of_memory
    def hvp(self, cotangents: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        self.function.track(hvp_batches=1, hvps=self._count)
        vectors = self._cotangents(cotangents), self._tangents(tangents)
        return self._pulled_back(self.function.simulator.hvps(self._jobs, *vectors))

    @cached_property
    def _jobs(self) -> list[Job]:
        """Always the same objects, so that a gradient finds the forward pass's states."""
        return [wiring.job_at(own) for wiring, own in self.function.by_values(self.values)]

    @property
    def _count(self) -> int:
        return len(self.values) * len(self.function.wirings)

    def _wants_jacobians(self, cotangents: np.ndarray) -> bool:
        """A second request for a single row means that the caller is building the Jacobian.

        Computing all rows together shares the circuit, and spreads them over the team.
        """
        if self._jacobians or len(self.values) > 1 or not self.function.only_expectations:
            return False
        self._single_rows += int(np.sum(np.count_nonzero(cotangents, axis=1) == 1))
        return self._single_rows >= 2

    def _compute_jacobians(self) -> list[Results]:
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
