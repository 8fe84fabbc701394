"""Plain requests, served by replays once their small jobs have come before with other angles."""

from collections.abc import Callable, Hashable
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from inspan.core.plan_cache import PlanCache
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.ir.channels import strength_rows
from inspan.quantum.ir.circuit import Gradients, Inputs, Job
from inspan.quantum.ir.measurements import (
    Expectation,
    Measurement,
    Square,
    is_complex,
    shape_of,
    sums_in,
)
from inspan.quantum.scheduling.merging import ChunkResult, ChunkResults, Results
from inspan.quantum.scheduling.partition import Chunk
from inspan.quantum.scheduling.requests import Evaluation, Jacobian, PauliHvp, Request, Vjp
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.statevector.inputs import varying_rows
from inspan.quantum.statevector.readout import result_starts

_MAX_ARRAY_BYTES = 64 << 10  # of prepared amplitudes, which are compared at each call
_CAPACITY = 1 << 18  # gates, angles and Pauli words
_ENTRY_OVERHEAD = 1 << 11


class _Forward(NamedTuple):
    angles: np.ndarray
    results: np.ndarray
    token: object


class _Repeat:
    """Jobs that differ only in their angles."""

    def __init__(self, job: Job) -> None:
        words = sum(len(observable.words) for observable in sums_in(job.measurements))
        self.weight = _ENTRY_OVERHEAD + len(job.circuit) + job.inputs.angles.size + words
        self.is_placed = False
        self.resident: ResidentJob | None = None
        self.latest: _Forward | None = None  # the last pass that a gradient may follow

    def run(self, request: Request, position: int) -> ChunkResult:
        job, resident = request.jobs[position], self.resident
        assert resident
        angles, batch_size = job.inputs.angles.astype(float).ravel(), job.inputs.batch_size
        if isinstance(request, Evaluation):
            results, token = resident.results(angles, request.keeps)
            if request.keeps:  # The results are needed again only for an energy's Jacobian.
                self.latest = _Forward(angles, results[:batch_size].copy(), token)
            return ChunkResult(_unflattened(job, results))
        latest = self.latest
        latest = latest if latest and np.array_equal(latest.angles, angles) else None
        if isinstance(request, Vjp):
            cotangents = _flattened(job, request.cotangents[position])
            values, gradient = [], resident.vjp(angles, cotangents, latest and latest.token)
        elif latest and len(job.measurements) == 1:
            values = [latest.results.copy()]
            gradient = resident.vjp(angles, np.ones(batch_size), latest.token)
        else:
            results, gradient = resident.results_and_gradient(angles)
            values = _unflattened(job, results)
        shape = job.circuit.angle_count, request.jacobian_rows(job), batch_size
        return ChunkResult(values, Gradients(gradient.reshape(shape), {}))


class Repeats:
    """Coefficients, amplitudes and strengths are part of the key, so new ones are a new job."""

    def __init__(self) -> None:
        self._seen = PlanCache[_Repeat](_CAPACITY, lambda repeat: repeat.weight)

    def run(
        self, request: Request, place: Callable[[Request], ResidentJob | None]
    ) -> list[ChunkResults] | None:
        """It is None unless all the request's jobs can replay."""
        if type(request) not in (Evaluation, Jacobian, Vjp, PauliHvp) or request.reusable:
            return None
        rows = [max(request.jacobian_rows(job), 1) for job in request.jobs]
        found = list(map(self._seen_before, request.jobs, rows))
        repeats = [repeat for repeat in found if repeat]
        if len(repeats) < len(found):
            return None
        for repeat, job, count in zip(repeats, request.jobs, rows, strict=True):
            if not repeat.is_placed:
                own = [_snapshot(job)]
                resident = place(Jacobian(own) if count > 1 else Vjp(own, []))
                repeat.resident = resident if resident and resident.replays_jacobians else None
                repeat.is_placed = True
            if not (repeat.resident and (repeat.resident.is_replayed or type(request) is Jacobian)):
                return None
        chunks = (
            Chunk(slice(0, job.inputs.batch_size), slice(0, count), WHOLE)
            for job, count in zip(request.jobs, rows, strict=True)
        )
        return [[(chunk, repeats[at].run(request, at))] for at, chunk in enumerate(chunks)]

    def clear(self) -> None:
        self._seen.clear()

    def _seen_before(self, job: Job, rows: int) -> _Repeat | None:
        angles, arrays = job.inputs
        if job.branches or sum(array.nbytes for array in arrays) > _MAX_ARRAY_BYTES:
            return None
        if not all(observable.only_words for observable in sums_in(job.measurements)):
            return None
        key = (
            (job.circuit, rows, angles.shape, varying_rows(angles).tobytes()),
            *map(_measurement_key, job.measurements),
            *map(_array_key, arrays),
            job.circuit.mixed and angles[strength_rows(job.circuit)].tobytes(),
        )
        if not (repeat := self._seen.get(key)):
            self._seen.add(key, _Repeat(job))
        return repeat


def _measurement_key(measurement: Measurement) -> Hashable:
    if isinstance(measurement, Square):
        return "Square", _measurement_key(measurement.observable)
    if isinstance(measurement, Expectation):
        return measurement.words, _array_key(measurement.coefficients)
    return type(measurement).__name__, measurement


def _array_key(array: np.ndarray) -> Hashable:
    return array.shape, array.dtype, array.tobytes()


def _snapshot(job: Job) -> Job:
    """A copy of the job's numbers, which its caller may go on to change in place."""
    shared = {id(observable.words): observable.words for observable in sums_in(job.measurements)}
    inputs = Inputs(job.inputs.angles, deepcopy(job.inputs.arrays))
    return job._replace(inputs=inputs, measurements=deepcopy(job.measurements, shared))


def _unflattened(job: Job, flat: np.ndarray) -> Results:
    batch_size, starts = job.inputs.batch_size, result_starts(job.measurements)
    results = []
    for measurement, first, end in zip(job.measurements, starts, starts[1:], strict=False):
        part = flat[first * batch_size : end * batch_size]
        if is_complex(measurement):
            part = np.require(part.view(f"c{2 * flat.itemsize}"), requirements="A")
        results.append(part.reshape(batch_size, *shape_of(measurement)))
    return results


def _flattened(job: Job, cotangents: Results) -> np.ndarray:
    parts = []
    for measurement, cotangent in zip(job.measurements, cotangents, strict=True):
        shape = job.inputs.batch_size, *shape_of(measurement)
        part = np.empty(shape, complex if is_complex(measurement) else float)
        part[...] = cotangent if is_complex(measurement) else cotangent.real
        parts.append(part.reshape(-1).view(float))
    return np.concatenate(parts)
