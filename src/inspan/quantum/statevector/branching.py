"""Circuits that are sampled, or measured in their middle.

Walkers go through the circuit: one for each shot, or for exact results one for each path of
outcomes. Walkers whose outcomes agree so far share a state, a branch, and branches run side by side
as a batch. So the cost follows the number of different paths, not the number of shots.

When branches grow too many, some are set aside for later. They keep their states if there is room,
and otherwise start again from the beginning, and follow the outcomes that they have on record.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from inspan.core.progress import counting
from inspan.quantum.backends import MAX_PADDING_BITS
from inspan.quantum.backends.indexing import to_host
from inspan.quantum.compiler.lowering import Program, program_of
from inspan.quantum.compiler.product_state import ProductState
from inspan.quantum.compiler.steps import (
    ChanceStep,
    DrawStep,
    MeasureStep,
    PostselectStep,
    projector_parameters,
)
from inspan.quantum.ir.circuit import MEASURE, Job
from inspan.quantum.scheduling.cost_model import table_bytes
from inspan.quantum.statevector import evolution
from inspan.quantum.statevector.classical_control import SwitchedInputs
from inspan.quantum.statevector.worker import Worker

# Of branches that run together. More would only leave the cache.
BATCH_BYTES = 32 << 20
# Chances below this many rounding errors are taken as 0.
_NOISE = 16
_SWITCHED_BYTES = 8 << 10
_PROGRESS_STEPS = 1000


@dataclass
class Party:
    """Walkers that run together. Each array has an entry for each walker."""

    samples: np.ndarray
    shots: np.ndarray
    branches: np.ndarray
    weights: np.ndarray  # its part of its sample
    records: np.ndarray  # [walker, measurement]
    decided: int = 0  # the steps before this one hold no more chance for it

    def __len__(self) -> int:
        return len(self.samples)

    def select(self, which: np.ndarray) -> "Party":
        samples, shots, branches = self.samples[which], self.shots[which], self.branches[which]
        return Party(
            samples, shots, branches, self.weights[which], self.records[which], self.decided
        )

    def leaders(self) -> np.ndarray:
        """A walker of each branch."""
        leaders = np.empty(self.branches.max() + 1, int)
        leaders[self.branches] = np.arange(len(self))
        return leaders


class Fate(Protocol):
    """What chance does to walkers, and what is noted of them. `stream` is unique to the step."""

    walkers_per_sample: int

    def measure(self, party: Party, stream: int, number: int, chances: np.ndarray) -> Party:
        """Puts measurement `number` on record. `chances` is [walker, outcome]."""

    def postselect(self, party: Party, stream: int, chances: np.ndarray) -> Party: ...

    def draw(self, party: Party, stream: int, step: DrawStep, state: torch.Tensor) -> None: ...

    def arrive(self, party: Party, state: torch.Tensor) -> None: ...


class _Waiting(NamedTuple):
    party: Party
    position: int = 0  # of its next step
    state: torch.Tensor | None = None


class Walk:
    def __init__(self, worker: Worker, job: Job, program: Program, fate: Fate, room: int) -> None:
        """`room` is how many bytes of states it may hold."""
        self._worker, self._backend = worker, worker.backend
        self._job = job
        self._fate = fate
        self._room = room
        self._program = program
        positions = _chance_positions(self._program), _chance_positions(program_of(job))
        self._streams = dict(zip(*positions, strict=True))
        # Not the size of a state here, since shards on unlike devices must make the same choices.
        bits = max(self._program.frame.local_bits, self._backend.min_bits)
        bits = max(bits, MAX_PADDING_BITS) if worker.group else bits
        self._state_bytes = self._backend.empty((0,)).itemsize << bits
        self._numbers = SwitchedInputs(job.inputs, job.switches)
        # Tables live for one sweep. Branches share them, but for a few switched blocks or a batch.
        self._table_bytes = table_bytes(job.circuit) if job.inputs.samples > 1 else _SWITCHED_BYTES
        self._waiting: list[_Waiting] = []

    def run(self) -> None:
        count, each = self._job.inputs.samples, self._fate.walkers_per_sample
        samples, shots = np.divmod(np.arange(count * each), each)
        records = np.zeros((len(samples), self._job.circuit.counts[MEASURE]), np.int8)
        weights = np.full(len(samples), 1 / each)
        self._waiting = [_Waiting(Party(samples, shots, samples, weights, records))]
        with counting("Following the circuit's branches", _PROGRESS_STEPS) as advance:
            shown = 0
            while self._waiting:
                self._follow_next()
                left = sum(np.nansum(waiting.party.weights) for waiting in self._waiting) / count
                done = int(_PROGRESS_STEPS * (1 - left))
                advance(done - shown)
                shown = done

    def _follow_next(self) -> None:
        party, first, state = self._waiting.pop()
        if state is None:
            samples, party.branches = _renumber(party.samples)
            product = ProductState(self._program.opening, self._job.inputs.select(samples))
            state = evolution.start(
                self._backend, product, len(samples), self._program.frame.local_bits
            )
        for position, step in enumerate(self._program.steps[first:], first):
            if isinstance(step, MeasureStep):
                party, state = self._measure(party, position, step, state)
            elif isinstance(step, PostselectStep):
                party, state = self._postselect(party, position, step, state)
            elif isinstance(step, DrawStep):
                self._fate.draw(party, self._streams[position], step, state)
            else:
                leaders = party.leaders()
                numbers = self._numbers.of(party.samples[leaders], party.records[leaders])
                evolution.advance(self._worker, step, numbers, state)
            if not len(party):
                return
        self._fate.arrive(party, state)

    def _postselect(
        self, party: Party, position: int, step: PostselectStep, state: torch.Tensor
    ) -> tuple[Party, torch.Tensor]:
        chances = evolution.postselect(self._worker, step, state) ** 2
        if position >= party.decided:
            party = self._fate.postselect(party, self._streams[position], chances[party.branches])
        survivors, party.branches = _renumber(party.branches)
        return party, self._rows(state, survivors)

    def _measure(
        self, party: Party, position: int, step: MeasureStep, state: torch.Tensor
    ) -> tuple[Party, torch.Tensor]:
        chances, scales = self._chances(step, state)
        if position >= party.decided:
            party = self._fate.measure(
                party, self._streams[position], step.number, chances[party.branches]
            )
            party.decided = position + 1
        if step.wanted is not None:
            party = party.select(party.records[:, step.number] == step.wanted)
        # Child 2b + outcome comes from branch b.
        children, party.branches = _renumber(2 * party.branches + party.records[:, step.number])

        def collapsed(parents: torch.Tensor, some: np.ndarray) -> torch.Tensor:
            parameters = projector_parameters(some[:, None] & 1, scales.ravel()[some])
            self._backend.apply(step.projector, parameters, parents)
            return parents

        each = self._state_bytes + self._table_bytes
        width = max(min(BATCH_BYTES, self._room // 8) // each, len(children) // 2, 1)
        if len(children) > width:
            later, others = party.select(party.branches >= width), children[width:]
            later.branches -= width
            party, children = party.select(party.branches < width), children[:width]
            if self._has_room(state, len(others)):
                copy = collapsed(self._copies(state, others >> 1), others)
                self._waiting.append(_Waiting(later, position + 1, copy))
            else:
                self._waiting.append(_Waiting(later))
        return party, collapsed(self._rows(state, children >> 1), children) if len(party) else state

    def _chances(self, step: MeasureStep, state: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """[branch, outcome] of the chances, and of the factors that normalise what is left."""
        sums = [self._backend.observe(w, np.ones((1, 1)), state, None) for w in (step.norm, step.z)]
        totals, z = self._worker.total(to_host(torch.stack(sums)).astype(float))[..., None]
        rounding = torch.finfo(state.dtype).eps
        inverses = evolution.reciprocals(totals)
        chances = (1 + z * inverses * [1, -1]) / 2
        scales = np.sqrt(inverses / np.maximum(chances, rounding))
        chances[chances < _NOISE * rounding] = 0
        return chances / chances.sum(axis=1, keepdims=True), scales

    def _rows(self, state: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Takes over the memory of `state` where it can."""
        in_order = np.array_equal(rows, np.arange(len(rows)))
        return state[: len(rows)] if in_order else self._copies(state, rows)

    def _copies(self, state: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        copies = self._backend.empty((len(rows), state.shape[1]))
        return torch.index_select(state, 0, torch.from_numpy(rows).to(state.device), out=copies)

    def _has_room(self, state: torch.Tensor, branches: int) -> bool:
        held = sum(len(waiting.state) for waiting in self._waiting if waiting.state is not None)
        return (held + len(state) + branches) * self._state_bytes <= self._room // 2


def _chance_positions(program: Program) -> list[int]:
    """Those in the unsharded program name the streams, so sharding changes no sample."""
    return [at for at, step in enumerate(program.steps) if isinstance(step, ChanceStep)]


def _renumber(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys that occur, in order, and each one's place among those."""
    occurs = np.bincount(keys) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[keys]
