"""Trajectories through a circuit's measurements: sampled for shots, or else all enumerated."""

import numpy as np
import torch
from scipy.sparse import csr_array

from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.paulis import WHOLE, Share
from inspan.quantum.compiler.steps import DrawStep, JumpStep
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.measurements import Measurement, Records, is_complex, shape_of
from inspan.quantum.statevector.branching import BATCH_BYTES, BranchingRun, Split, Trajectories
from inspan.quantum.statevector.mixed.readout import MixedReadout
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.shots import Sampling
from inspan.quantum.statevector.worker import Worker


def run_trajectories(
    worker: Worker, job: Job, elements: slice, budget: int, share: Share
) -> list[np.ndarray]:
    """The results of some batch elements of a job that branches, for a share of its shots."""
    if job.draws:
        return list(Sampling(worker, job, elements, budget).run(share))
    job = job._replace(inputs=job.inputs.select(elements))
    strategy, each = _Enumeration(worker, job), np.arange(job.inputs.batch_size)
    with BranchingRun(worker, job, strategy, budget, len(each)) as run:
        run.follow(job.inputs, each, each, np.ones(len(each)))
    return strategy.results()


class _Enumeration:
    """Results are the mean over the paths that postselection leaves, and NaN if there are none."""

    def __init__(self, worker: Worker, job: Job) -> None:
        self._worker = worker
        self._job, self._frame = job, program_of(job, worker.shard).frame
        self._readout = MixedReadout if job.circuit.mixed else Readout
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

    def jump(
        self,
        batch: Trajectories,
        stream: int,
        step: JumpStep,
        state: torch.Tensor,
        acts: np.ndarray,
    ) -> Split:
        raise AssertionError("Only shots unravel channels.")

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
            readout = self._readout(self._worker, self._frame, state[some])
            (result,) = readout.measure([measurement], WHOLE)
            sums += (mix[:, some] @ result.reshape(len(result), -1)).reshape(sums.shape)
