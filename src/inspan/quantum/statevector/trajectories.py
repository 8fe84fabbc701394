"""Trajectories through a circuit's measurements: sampled for shots, or else all enumerated."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.paulis import WHOLE, Share
from inspan.quantum.compiler.steps import DrawStep
from inspan.quantum.ir.circuit import DRAW, MEASURE, Job
from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.measurements import Measurement, Records, is_complex, shape_of
from inspan.quantum.statevector.branching import (
    BATCH_BYTES,
    BranchingRun,
    Trajectories,
    batch_bytes,
)
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.sampling import Sampler, buckets_of
from inspan.quantum.statevector.shadows import VECTORS, ShadowTree, in_wire_order
from inspan.quantum.statevector.states import norms_of
from inspan.quantum.statevector.worker import Worker

# How far a sampled state's probabilities may be from summing to 1. It allows for amplitudes that
# were typed with few digits.
_MAX_TOTAL_ERROR = {torch.complex128: 1e-3, torch.complex64: 1e-2}
_MAX_LEVELS = 64  # of a shadow's tree, which all hold nodes at once
_READOUT, _RECORDS_STREAM = 1, 1 << 31


class Samples(NamedTuple):
    """The results of a job with draws."""

    outcomes: np.ndarray  # [batch, draw, shot], with the value of wire w in bit w
    records: np.ndarray  # [batch, shot, measurement]
    kept: np.ndarray  # [batch, shot]: false where postselection discarded the shot
    recipes: np.ndarray  # [batch, shot, wire], with the wires of each shadow in turn


def run_trajectories(
    worker: Worker, job: Job, elements: slice, budget: int, share: Share = WHOLE
) -> list[np.ndarray]:
    """The results of some batch elements of a job that branches."""
    job = job._replace(inputs=job.inputs.select(elements))
    program = program_of(job, worker.shard)
    strategy = (
        _Sampling(worker, job, elements.start, budget)
        if job.draws
        else _Enumeration(worker, job, program.frame)
    )
    BranchingRun(worker, job, program, strategy, budget).run()
    return strategy.results()


class _Sampling:
    """A shot's random numbers depend only on the seed and its number, not on the partition."""

    def __init__(self, worker: Worker, job: Job, first_element: int, budget: int) -> None:
        assert job.draws
        self._worker = worker
        self._draws, self.trajectories_per_element = job.draws, job.draws.shots
        self._shadows = {shadow.draw: shadow for shadow in job.draws.shadows}
        self._level_bytes = min(batch_bytes(worker.backend.device) // 2, budget // _MAX_LEVELS)
        self._first_element = first_element
        batch_size, shots, counts = job.inputs.batch_size, job.draws.shots, job.circuit.counts
        self._normalises = MEASURE in counts
        self._drawn = Samples(
            np.zeros((batch_size, counts[DRAW], shots), np.int64),
            np.zeros((batch_size, shots, counts[MEASURE]), np.int8),
            np.zeros((batch_size, shots), bool),
            np.zeros((batch_size, shots, 0), np.int8),
        )
        self._wire_count = job.circuit.wire_count

    def results(self) -> list[np.ndarray]:
        kept, recipes = self._drawn.kept, [shadow.recipes for shadow in self._shadows.values()]
        if not recipes:
            return list(self._drawn)
        return list(self._drawn._replace(recipes=np.hstack(recipes) * kept[..., None]))

    def measure(
        self, batch: Trajectories, stream: int, number: int, probabilities: np.ndarray
    ) -> Trajectories:
        _refuse_nan(probabilities)
        batch.records[:, number] = self._uniforms(batch, stream, 1)[:, 0] < probabilities[:, 1]
        return batch

    def postselect(
        self, batch: Trajectories, stream: int, probabilities: np.ndarray
    ) -> Trajectories:
        _refuse_nan(probabilities)
        if not self._draws.fills:
            return batch.select(self._uniforms(batch, stream, 1)[:, 0] < probabilities)
        if not probabilities.all():
            raise ValueError(
                "A postselected outcome has the probability 0, so postselect_mode='fill-shots' "
                "has nothing to draw from."
            )
        return batch

    def draw(self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor) -> None:
        is_shadow = step.number in self._shadows
        outcomes = (self._draw_shadow if is_shadow else self._draw_bits)(batch, stream, step, state)
        if self._draws.readout_error:
            outcomes ^= packed(self._misread(batch, stream, self._wire_count))
        self._drawn.outcomes[batch.elements, step.number, batch.shots] = outcomes

    def finish(self, batch: Trajectories, state: torch.Tensor) -> None:
        records = batch.records
        if self._draws.readout_error and records.size:  # Conditions have seen the true outcomes.
            records = records ^ self._misread(batch, _RECORDS_STREAM, records.shape[1])
        self._drawn.records[batch.elements, batch.shots] = records
        self._drawn.kept[batch.elements, batch.shots] = True

    def _draw_bits(
        self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor
    ) -> np.ndarray:
        buckets = buckets_of(self._worker, state, step.layout, self._draws.shots)
        sampler = Sampler(buckets, step.frame)
        self._check_totals(sampler.totals, state.dtype)
        return sampler.draw(batch.branches, self._uniforms(batch, stream, 2))

    def _draw_shadow(
        self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor
    ) -> np.ndarray:
        _, wires, recipes = self._shadows[step.number]
        self._check_totals(norms_of(state) ** 2, state.dtype)
        uniforms = self._uniforms(batch, stream, len(wires))
        tree = ShadowTree(VECTORS, recipes[batch.shots], uniforms, self._level_bytes)
        nodes = in_wire_order(self._worker.backend, step.frame, wires, state)
        return tree.draw(nodes, batch.branches) @ (1 << np.array(wires, int))

    def _misread(self, batch: Trajectories, stream: int, bits: int) -> np.ndarray:
        return self._uniforms(batch, stream, bits, _READOUT) < self._draws.readout_error

    def _check_totals(self, totals: np.ndarray, dtype: torch.dtype) -> None:
        _refuse_nan(totals)
        worst = totals[np.abs(totals - 1).argmax()]
        if not worst or (abs(worst - 1) > _MAX_TOTAL_ERROR[dtype] and not self._normalises):
            raise ValueError(
                "Cannot sample a state whose probabilities do not sum to 1: they sum to "
                f"{worst:.7g}. Normalise prepared amplitudes, and make matrices unitary."
            )

    def _uniforms(self, batch: Trajectories, stream: int, each: int, use: int = 0) -> np.ndarray:
        """Uniform numbers [trajectory, each], from the step's own stream."""
        numbers = (
            self._first_element + batch.elements
        ) * self.trajectories_per_element + batch.shots
        first = int(numbers[0])  # trajectories stay in order
        bits = np.random.PCG64([self._draws.seed, stream, use]).advance(first * each)
        uniforms = np.random.Generator(bits).random((numbers[-1] + 1 - first, each))
        return uniforms if len(uniforms) == len(numbers) else uniforms[numbers - first]


class _Enumeration:
    """Results are the mean over the paths that postselection leaves, and NaN if there are none."""

    trajectories_per_element = 1

    def __init__(self, worker: Worker, job: Job, frame: Frame) -> None:
        self._worker = worker
        self._job, self._frame = job, frame
        self._totals = np.zeros(job.inputs.batch_size)
        self._sums = [
            np.zeros((job.inputs.batch_size, *shape_of(m)), complex if is_complex(m) else float)
            for m in job.measurements
        ]

    def results(self) -> list[np.ndarray]:
        dtype = np.dtype(f"c{self._worker.backend.empty((0,)).itemsize}")
        with np.errstate(invalid="ignore"):
            means = [(sums.T / self._totals).T for sums in self._sums]
        return [m.astype(dtype if np.iscomplexobj(m) else np.finfo(dtype).dtype) for m in means]

    def measure(
        self, batch: Trajectories, stream: int, number: int, probabilities: np.ndarray
    ) -> Trajectories:
        # One path is enough to carry a NaN to the results.
        trajectories, outcomes = np.nonzero(
            (probabilities > 0) | (np.isnan(probabilities) & [True, False])
        )
        batch = batch.select(trajectories)
        batch.records[:, number] = outcomes
        batch.weights *= probabilities[trajectories, outcomes]
        return batch

    def postselect(
        self, batch: Trajectories, stream: int, probabilities: np.ndarray
    ) -> Trajectories:
        batch.weights *= probabilities
        return batch.select(probabilities != 0)

    def draw(self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor) -> None:
        raise AssertionError("A job without draws has no such step.")

    def finish(self, batch: Trajectories, state: torch.Tensor) -> None:
        np.add.at(self._totals, batch.elements, batch.weights)
        for measurement, sums in zip(self._job.measurements, self._sums, strict=True):
            if isinstance(measurement, Records):
                outcomes = packed(batch.records[:, list(measurement.measurements)])
                np.add.at(sums, (batch.elements, outcomes), batch.weights)
            else:
                self._add_mean(batch, state, measurement, sums)

    def _add_mean(
        self, batch: Trajectories, state: torch.Tensor, measurement: Measurement, sums: np.ndarray
    ) -> None:
        shape = len(sums), len(state)
        mix = csr_array((batch.weights, (batch.elements, batch.branches)), shape)
        step = max(BATCH_BYTES // sums[0].nbytes, 1)
        for first in range(0, len(state), step):
            some = slice(first, first + step)
            (result,) = Readout(self._worker, self._frame, state[some]).measure(
                [measurement], WHOLE
            )
            sums += (mix[:, some] @ result.reshape(len(result), -1)).reshape(sums.shape)


def _refuse_nan(numbers: np.ndarray) -> None:
    if not np.isfinite(numbers).all():
        raise ValueError(
            "Cannot sample a state that holds NaN or infinity, or that is 0. Check the circuit's "
            "angles, matrices and prepared amplitudes."
        )
