"""The two ways to meet chance in a circuit: by drawing shots, or by following every path."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.compiler.steps import DrawStep
from inspan.quantum.ir.circuit import DRAW, MEASURE, Job
from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.measurements import Measurement, Records, is_complex, shape_of
from inspan.quantum.statevector.branching import BATCH_BYTES, Party, Walk
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.sampling import Sampler, blocks_of
from inspan.quantum.statevector.worker import Worker

# How far a sampled state's probabilities may be from summing to 1, as typed digits leave them.
_MAX_TOTAL_ERROR = {torch.complex128: 1e-3, torch.complex64: 1e-2}


class Drawn(NamedTuple):
    """The results of a job with draws."""

    outcomes: np.ndarray  # [sample, draw, shot], with the value of wire w in bit w
    records: np.ndarray  # [sample, shot, measurement]
    kept: np.ndarray  # [sample, shot]: false where postselection discarded the shot


def walk(worker: Worker, job: Job, samples: slice, room: int) -> list[np.ndarray]:
    """The results of some samples of a job that branches."""
    job = job._replace(inputs=job.inputs.select(samples))
    program = program_of(job, worker.shard)
    fate = _Shots(worker, job, samples.start) if job.draws else _Paths(worker, job, program.frame)
    Walk(worker, job, program, fate, room).run()
    return fate.results()


class _Shots:
    """A shot's random numbers depend only on the seed and its number, never on how work is cut."""

    def __init__(self, worker: Worker, job: Job, first_sample: int) -> None:
        assert job.draws
        self._worker = worker
        self.walkers_per_sample, self._seed, self._fills = job.draws
        self._first_sample = first_sample
        samples, shots, counts = job.inputs.samples, job.draws.shots, job.circuit.counts
        self._normalises = MEASURE in counts
        self._drawn = Drawn(
            np.zeros((samples, counts[DRAW], shots), np.int64),
            np.zeros((samples, shots, counts[MEASURE]), np.int8),
            np.zeros((samples, shots), bool),
        )

    def results(self) -> list[np.ndarray]:
        return list(self._drawn)

    def measure(self, party: Party, stream: int, number: int, chances: np.ndarray) -> Party:
        _refuse_nan(chances)
        party.records[:, number] = self._uniforms(party, stream, 1)[:, 0] < chances[:, 1]
        return party

    def postselect(self, party: Party, stream: int, chances: np.ndarray) -> Party:
        _refuse_nan(chances)
        if not self._fills:
            return party.select(self._uniforms(party, stream, 1)[:, 0] < chances)
        if not chances.all():
            raise ValueError(
                "A postselected outcome has the probability 0, so postselect_mode='fill-shots' "
                "has nothing to draw from."
            )
        return party

    def draw(self, party: Party, stream: int, step: DrawStep, state: torch.Tensor) -> None:
        blocks = blocks_of(self._worker, state, step.layout, self.walkers_per_sample)
        sampler = Sampler(blocks, step.frame)
        _refuse_nan(sampler.totals)
        worst = sampler.totals[np.abs(sampler.totals - 1).argmax()]
        if not worst or (abs(worst - 1) > _MAX_TOTAL_ERROR[state.dtype] and not self._normalises):
            raise ValueError(
                "Cannot sample a state whose probabilities do not sum to 1: they sum to "
                f"{worst:.7g}. Normalise prepared amplitudes, and make matrices unitary."
            )
        outcomes = sampler.draw(party.branches, self._uniforms(party, stream, 2))
        self._drawn.outcomes[party.samples, step.number, party.shots] = outcomes

    def arrive(self, party: Party, state: torch.Tensor) -> None:
        self._drawn.records[party.samples, party.shots] = party.records
        self._drawn.kept[party.samples, party.shots] = True

    def _uniforms(self, party: Party, stream: int, each: int) -> np.ndarray:
        """[walker, each], out of one stream for each step."""
        numbers = (self._first_sample + party.samples) * self.walkers_per_sample + party.shots
        first = int(numbers[0])  # walkers stay in order
        bits = np.random.PCG64([self._seed, stream]).advance(first * each)
        uniforms = np.random.Generator(bits).random((numbers[-1] + 1 - first, each))
        return uniforms if len(uniforms) == len(numbers) else uniforms[numbers - first]


class _Paths:
    """Results are the mean over the paths that postselection leaves, and NaN if there are none."""

    walkers_per_sample = 1

    def __init__(self, worker: Worker, job: Job, frame: Frame) -> None:
        self._worker = worker
        self._job, self._frame = job, frame
        self._totals = np.zeros(job.inputs.samples)
        self._sums = [
            np.zeros((job.inputs.samples, *shape_of(m)), complex if is_complex(m) else float)
            for m in job.measurements
        ]

    def results(self) -> list[np.ndarray]:
        dtype = np.dtype(f"c{self._worker.backend.empty((0,)).itemsize}")
        with np.errstate(invalid="ignore"):
            means = [(sums.T / self._totals).T for sums in self._sums]
        return [m.astype(dtype if np.iscomplexobj(m) else np.finfo(dtype).dtype) for m in means]

    def measure(self, party: Party, stream: int, number: int, chances: np.ndarray) -> Party:
        # One path is enough to carry a NaN to the results.
        walkers, outcomes = np.nonzero((chances > 0) | (np.isnan(chances) & [True, False]))
        party = party.select(walkers)
        party.records[:, number] = outcomes
        party.weights *= chances[walkers, outcomes]
        return party

    def postselect(self, party: Party, stream: int, chances: np.ndarray) -> Party:
        party.weights *= chances
        return party.select(chances != 0)

    def draw(self, party: Party, stream: int, step: DrawStep, state: torch.Tensor) -> None:
        raise AssertionError("A job without draws has no such step.")

    def arrive(self, party: Party, state: torch.Tensor) -> None:
        np.add.at(self._totals, party.samples, party.weights)
        for measurement, sums in zip(self._job.measurements, self._sums, strict=True):
            if isinstance(measurement, Records):
                outcomes = packed(party.records[:, list(measurement.measurements)])
                np.add.at(sums, (party.samples, outcomes), party.weights)
            else:
                self._add_mean(party, state, measurement, sums)

    def _add_mean(
        self, party: Party, state: torch.Tensor, measurement: Measurement, sums: np.ndarray
    ) -> None:
        shape = len(sums), len(state)
        mix = csr_array((party.weights, (party.samples, party.branches)), shape)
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
