"""A circuit as one differentiable function from a vector of reals to a vector of reals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pennylane as qml

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.quantum.ir.circuit import Gradients, Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.plugin.convert.parameter_slots import ParameterSlot
from inspan.quantum.plugin.gradients.wiring import Wiring, flattened
from inspan.quantum.simulator import Simulator

# For each operand, how many reals it has, and whether it needs a gradient.
Pattern = tuple[tuple[int, bool], ...]


class CircuitFunction:
    def __init__(
        self,
        simulator: Simulator,
        job: Job,
        gather: AngleGather,
        array_slots: Sequence[ParameterSlot],
        batched: bool,
        tracker: qml.Tracker,
    ) -> None:
        self.simulator, self.tracker = simulator, tracker
        self.wiring = Wiring(job, gather, array_slots, batched)
        self.outputs = self.wiring.outputs
        self.dtype = np.dtype(f"f{simulator.dtype.itemsize // 2}")
        self._narrowed: dict[Pattern, Wiring] = {}

    def narrowed(self, pattern: Pattern) -> Wiring:
        if (wiring := self._narrowed.get(pattern)) is None:
            sizes, flags = zip(*pattern, strict=True) if pattern else ((), ())
            wanted = np.repeat(np.array(flags, bool), np.array(sizes, int))
            if len(wanted) != self.wiring.value_count:
                raise ValueError(
                    f"Expected operands of {self.wiring.value_count} reals, but got {len(wanted)}."
                )
            wiring = self._narrowed[pattern] = self.wiring.narrowed(wanted)
        return wiring

    def track(self, **counts: int) -> None:
        if self.tracker.active:
            self.tracker.update(**counts)
            self.tracker.record()


class Evaluation:
    """A forward pass, with the numbers that its backward passes need."""

    _job: Job | None = None

    @reports_out_of_memory
    def __init__(self, function: CircuitFunction, values: Any, pattern: Pattern) -> None:
        self._function, self._wiring = function, function.narrowed(pattern)
        self._job = job = self._wiring.job_at(values[None])
        self._single_rows = 0
        self._jacobian: Gradients | None = None
        (results,) = function.simulator.evaluate([job], self._wiring.is_trainable)
        function.track(batches=1, simulations=1, executions=job.inputs.batch_size)
        self.results = flattened(results, 1)[0].astype(function.dtype, copy=False)

    def __del__(self) -> None:
        if self._job:
            self._function.simulator.forget(self._job)

    @reports_out_of_memory
    def vjp(self, cotangents: Any) -> Any:
        function, wiring, job = self._function, self._wiring, self._job
        assert job
        function.track(vjp_batches=1, vjps=1)
        if not wiring.is_trainable:
            return np.zeros(wiring.value_count)
        weights = wiring.cotangents(cotangents[None])
        self._single_rows += job.only_expectations and np.count_nonzero(cotangents) == 1
        if self._single_rows >= 2 and self._jacobian is None:
            ((_, self._jacobian),) = function.simulator.jacobians([job])
        if self._jacobian:
            return wiring.pull_back(self._jacobian.weighted(np.array(weights)))[0]
        return wiring.pull_back(function.simulator.vjps([job], [weights])[0])[0]
