"""Running a job's shots: a sampled trajectory for each, and what it reports."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.compiler.paulis import Share
from inspan.quantum.compiler.steps import DrawStep, JumpStep
from inspan.quantum.ir.channels import needs_unravelling
from inspan.quantum.ir.circuit import DRAW, MEASURE, POSTSELECT, Job
from inspan.quantum.ir.gf2 import packed
from inspan.quantum.statevector.branching import BranchingRun, Split, Trajectories
from inspan.quantum.statevector.draws import StateDraws
from inspan.quantum.statevector.noise.jumps import Shots
from inspan.quantum.statevector.noise.pauli_frames import Frames
from inspan.quantum.statevector.noise.unravelling import Unravelling
from inspan.quantum.statevector.streams import Streams, Use, refuse_nan
from inspan.quantum.statevector.worker import Worker

# The host's memory for the Pauli frames of the shots that are grouped by history at one time.
_ROUND_BYTES = 64 << 20


class Samples(NamedTuple):
    """The results of a job with draws. They are 0 for the shots of other shares."""

    outcomes: np.ndarray  # [batch, draw, shot], with the value of wire w in bit w
    records: np.ndarray  # [batch, shot, measurement]
    kept: np.ndarray  # [batch, shot]: false where postselection discarded the shot
    recipes: np.ndarray  # [batch, shot, wire], with the wires of each shadow in turn


class Sampling:
    """Shots are numbered through the whole job, one batch element after another."""

    def __init__(self, worker: Worker, job: Job, elements: slice, budget: int) -> None:
        assert job.draws
        self._worker, self._elements, self._budget = worker, elements, budget
        self._draws, self._streams = job.draws, Streams(job.draws.seed)
        counts, is_noisy = job.circuit.counts, needs_unravelling(job.circuit)
        if is_noisy and job.draws.fills and POSTSELECT in counts:
            raise ValueError(
                "postselect_mode='fill-shots' would keep noisy trajectories that postselection "
                "should thin out. Use 'hw-like', or inspan.mixed."
            )
        self._noise = Unravelling(job) if is_noisy else None
        self._job = job._replace(circuit=self._noise.circuit) if self._noise else job
        self._state_draws = StateDraws(worker, self._job.circuit, job.draws, budget)
        batch_size, shots = elements.stop - elements.start, job.draws.shots
        self._outcomes = np.zeros((counts[DRAW], batch_size * shots), np.int64)
        self._records = np.zeros((batch_size * shots, counts[MEASURE]), np.int8)
        self._kept = np.zeros(batch_size * shots, bool)
        self._first = elements.start * shots

    def run(self, share: Share) -> Samples:
        each, elements = self._draws.shots, np.arange(self._elements.start, self._elements.stop)
        own = np.arange(each * share.part // share.parts, each * (share.part + 1) // share.parts)
        shots = (each * elements[:, None] + own).ravel()
        with BranchingRun(self._worker, self._job, self, self._budget, len(shots)) as run:
            for some in self._rounds(shots):
                self._follow(run, some)
                self._misread(some)
        kept = self._kept.reshape(-1, each)
        recipes = [np.zeros((each, 0), np.int8), *(s.recipes for s in self._draws.shadows)]
        return Samples(
            self._outcomes.reshape(len(self._outcomes), *kept.shape).swapaxes(0, 1),
            self._records.reshape(*kept.shape, self._records.shape[1]),
            kept,
            np.hstack(recipes) * kept[..., None],
        )

    def measure(
        self, batch: Trajectories, stream: int, number: int, probabilities: np.ndarray
    ) -> Trajectories:
        refuse_nan(probabilities)
        batch.records[:, number] = self._uniforms(batch, stream) < probabilities[:, 1]
        return batch

    def postselect(
        self, batch: Trajectories, stream: int, probabilities: np.ndarray
    ) -> Trajectories:
        refuse_nan(probabilities)
        if not self._draws.fills:
            return batch.select(self._uniforms(batch, stream) < probabilities)
        if not probabilities.all():
            raise ValueError(
                "A postselected outcome has the probability 0, so postselect_mode='fill-shots' "
                "has nothing to draw from."
            )
        return batch

    def jump(
        self,
        batch: Trajectories,
        stream: int,
        step: JumpStep,
        state: torch.Tensor,
        acts: np.ndarray,
    ) -> Split:
        assert self._noise
        elements = batch.shots[batch.representatives()] // self._draws.shots
        shots = Shots(batch.branches, self._uniforms(batch, stream), elements, acts)
        # Postselection takes the norm that it leaves for a probability.
        normalises = POSTSELECT in self._job.circuit.counts
        return self._noise.jumps[step.number].jump(self._worker, step, state, shots, normalises)

    def draw(self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor) -> None:
        outcomes = self._state_draws.outcomes(batch, stream, step, state)
        self._outcomes[step.number, batch.shots - self._first] = outcomes

    def finish(self, batch: Trajectories, state: torch.Tensor) -> None:
        self._records[batch.shots - self._first] = batch.records
        self._kept[batch.shots - self._first] = True

    def _rounds(self, shots: np.ndarray) -> Iterator[np.ndarray]:
        size = _ROUND_BYTES // self._noise.tracker.shot_bytes if self._noise else len(shots)
        size = max(size, 1)
        return (shots[first : first + size] for first in range(0, len(shots), size))

    def _follow(self, run: BranchingRun, shots: np.ndarray) -> None:
        elements = shots // self._draws.shots
        if not self._noise:
            inputs = self._job.inputs.select(self._elements)
            run.follow(inputs, elements - self._elements.start, shots, np.ones(len(shots)))
            return
        frames = self._noise.tracker.sample(self._streams, elements, shots)
        for inputs, some, histories, weights in self._noise.histories(elements, frames, run.width):
            run.follow(inputs, histories, shots[some], weights)
        self._add_errors(shots, frames)

    def _add_errors(self, shots: np.ndarray, frames: Frames) -> None:
        """A Pauli error flips a measured bit if it anticommutes with what was measured."""
        flips = frames.at_draws[:, 0]
        for draw, wires, recipes in self._draws.shadows:
            (x, z), own = frames.at_draws[draw], recipes[shots % self._draws.shots]
            bits = 1 << np.array(wires, int)
            flips[draw] = (x & (own > 0) @ bits) ^ (z & (own < 2) @ bits)
        self._outcomes[:, shots - self._first] ^= flips

    def _misread(self, shots: np.ndarray) -> None:
        """It comes last, so conditions and postselection have seen the true outcomes."""
        if not (chance := self._draws.readout_error):
            return
        places, wires = shots - self._first, self._job.circuit.wire_count
        for number, outcomes in enumerate(self._outcomes):
            uniforms = self._streams.uniforms(Use.MISREAD_DRAW, number, shots, wires)
            outcomes[places] ^= packed(uniforms < chance)
        for number, records in enumerate(self._records.T):
            uniforms = self._streams.uniforms(Use.MISREAD_RECORDS, number, shots)
            records[places] ^= uniforms[:, 0] < chance

    def _uniforms(self, batch: Trajectories, stream: int) -> np.ndarray:
        return self._streams.uniforms(Use.STEP, stream, batch.shots)[:, 0]
