"""Running a circuit with shots or mid-circuit measurements, as a tree of branches.

There is a trajectory for each shot or, for exact results, for each sequence of outcomes.
Trajectories whose outcomes agree so far form a branch, which has one state. Branches run side by
side as a batch. So the cost follows the number of different paths, not the number of shots.

When there are too many branches, some are set aside for later. They keep their states if there is
room, and otherwise start again from the beginning and replay their recorded outcomes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from inspan.core.progress import counting
from inspan.quantum.backends import MAX_PADDING_BITS
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.compiler.lowering import Program, program_of
from inspan.quantum.compiler.steps import (
    DrawStep,
    MeasureStep,
    PostselectStep,
    Step,
    StochasticStep,
    projector_parameters,
)
from inspan.quantum.compiler.tables import table_bytes
from inspan.quantum.ir.circuit import MEASURE, Job
from inspan.quantum.statevector import states
from inspan.quantum.statevector.classical_control import ConditionalInputs
from inspan.quantum.statevector.inputs import DeviceInputs, HostInputs
from inspan.quantum.statevector.product_state import ProductState
from inspan.quantum.statevector.steps import ForwardPass, Postselection, forward
from inspan.quantum.statevector.worker import Worker

# The most bytes of branches to run together. A larger batch would not fit the cache.
BATCH_BYTES = 32 << 20
_GPU_BATCH_BYTES = 1 << 30  # There, a batch must instead outlast the host's time for it.
# Probabilities below this many rounding errors are taken as 0.
_NOISE = 16
_CONDITIONAL_BYTES = 8 << 10  # of one branch's tables for conditional blocks
_PROGRESS_STEPS = 1000


@dataclass
class Trajectories:
    """Trajectories that run together. Each array has an entry for each trajectory."""

    elements: np.ndarray  # its batch element
    shots: np.ndarray
    branches: np.ndarray  # the index of its state
    weights: np.ndarray  # its share of its batch element's probability
    records: np.ndarray  # [trajectory, measurement]
    replay_until: int = 0  # Steps before this one replay the recorded outcomes.

    def __len__(self) -> int:
        return len(self.elements)

    def select(self, which: np.ndarray) -> "Trajectories":
        elements, shots, branches = self.elements[which], self.shots[which], self.branches[which]
        return Trajectories(
            elements, shots, branches, self.weights[which], self.records[which], self.replay_until
        )

    def representatives(self) -> np.ndarray:
        """The index of one trajectory of each branch."""
        representatives = np.empty(self.branches.max() + 1, int)
        representatives[self.branches] = np.arange(len(self))
        return representatives


class Strategy(Protocol):
    """Sampling or enumeration of outcomes. `stream` numbers a step's random stream."""

    trajectories_per_element: int

    def measure(
        self, batch: Trajectories, stream: int, number: int, probabilities: np.ndarray
    ) -> Trajectories:
        """Records outcomes for measurement `number`. `probabilities` is [trajectory, outcome]."""

    def postselect(
        self, batch: Trajectories, stream: int, probabilities: np.ndarray
    ) -> Trajectories: ...

    def draw(
        self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor
    ) -> None: ...

    def finish(self, batch: Trajectories, state: torch.Tensor) -> None: ...


class _Waiting(NamedTuple):
    batch: Trajectories
    position: int = 0  # of its next step
    state: torch.Tensor | None = None


class BranchingRun:
    def __init__(
        self, worker: Worker, job: Job, program: Program, strategy: Strategy, budget: int
    ) -> None:
        """`budget` is how many bytes of states it may hold."""
        self._worker, self._backend = worker, worker.backend
        self._job = job
        self._strategy = strategy
        self._budget = budget
        self._program = program
        positions = _stochastic_positions(self._program), _stochastic_positions(program_of(job))
        self._streams = dict(zip(*positions, strict=True))
        # Shards assume the largest padding, so that those on unlike devices make the same choices.
        bits = max(self._program.frame.local_bits, self._backend.min_bits)
        bits = max(bits, MAX_PADDING_BITS) if worker.group else bits
        self._state_bytes = self._backend.empty((0,)).itemsize << bits
        self._numbers = ConditionalInputs(job.inputs, job.classical_controls)
        # Without a batch, branches share a sweep's tables, except those of its conditional blocks.
        self._table_bytes = (
            table_bytes(job.circuit) if job.inputs.batch_size > 1 else _CONDITIONAL_BYTES
        )
        self._waiting: list[_Waiting] = []

    def run(self) -> None:
        count, each = self._job.inputs.batch_size, self._strategy.trajectories_per_element
        elements, shots = np.divmod(np.arange(count * each), each)
        records = np.zeros((len(elements), self._job.circuit.counts[MEASURE]), np.int8)
        weights = np.full(len(elements), 1 / each)
        self._waiting = [_Waiting(Trajectories(elements, shots, elements, weights, records))]
        with counting("Following the circuit's branches", _PROGRESS_STEPS) as advance:
            shown = 0
            while self._waiting:
                self._follow_next()
                left = sum(np.nansum(waiting.batch.weights) for waiting in self._waiting) / count
                done = int(_PROGRESS_STEPS * (1 - left))
                advance(done - shown)
                shown = done

    def _follow_next(self) -> None:
        batch, first, state = self._waiting.pop()
        if state is None:
            elements, batch.branches = renumber(batch.elements)
            inputs = DeviceInputs.of(self._backend, self._job.inputs.select(elements))
            product = ProductState(self._worker, self._program.initial, inputs)
            state = states.initial_states(
                self._backend, product, len(elements), self._program.frame.local_bits
            )
        stochastic: dict[type, Callable[..., tuple[Trajectories, torch.Tensor]]] = {
            MeasureStep: self._measure,
            PostselectStep: self._postselect,
            DrawStep: self._draw,
        }
        for position, step in enumerate(self._program.steps[first:], first):
            batch, state = stochastic.get(type(step), self._evolve)(batch, position, step, state)
            if not len(batch):
                return
        self._strategy.finish(batch, state)

    def _evolve(
        self, batch: Trajectories, position: int, step: Step, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        each = batch.representatives()
        numbers = self._numbers.of(batch.elements[each], batch.records[each])
        forward(step, ForwardPass(self._worker, HostInputs(numbers), state))
        return batch, state

    def _draw(
        self, batch: Trajectories, position: int, step: DrawStep, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        self._strategy.draw(batch, self._streams[position], step, state)
        return batch, state

    def _postselect(
        self, batch: Trajectories, position: int, step: PostselectStep, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        run = ForwardPass(self._worker, HostInputs(self._job.inputs), state)
        probabilities = Postselection(step, run).norms ** 2
        if position >= batch.replay_until:
            batch = self._strategy.postselect(
                batch, self._streams[position], probabilities[batch.branches]
            )
        survivors, batch.branches = renumber(batch.branches)
        return batch, self._rows(state, survivors)

    def _measure(
        self, batch: Trajectories, position: int, step: MeasureStep, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        probabilities, scales = self._probabilities(step, state)
        if position >= batch.replay_until:
            batch = self._strategy.measure(
                batch, self._streams[position], step.number, probabilities[batch.branches]
            )
            batch.replay_until = position + 1
        if step.wanted is not None:
            batch = batch.select(batch.records[:, step.number] == step.wanted)
        # Child 2b + outcome comes from branch b.
        children, batch.branches = renumber(2 * batch.branches + batch.records[:, step.number])

        def collapsed(parents: torch.Tensor, some: np.ndarray) -> torch.Tensor:
            parameters = projector_parameters(some[:, None] & 1, scales.ravel()[some])
            self._backend.apply(step.projector, tensor_like(parents, parameters), parents)
            return parents

        each = self._state_bytes + self._table_bytes
        width = max(min(BATCH_BYTES, self._budget // 8) // each, len(children) // 2, 1)
        if len(children) > width:
            later, others = batch.select(batch.branches >= width), children[width:]
            later.branches -= width
            batch, children = batch.select(batch.branches < width), children[:width]
            if self._has_room(state, len(others)):
                copy = collapsed(self._copies(state, others >> 1), others)
                self._waiting.append(_Waiting(later, position + 1, copy))
            else:
                self._waiting.append(_Waiting(later))
        return batch, collapsed(self._rows(state, children >> 1), children) if len(batch) else state

    def _probabilities(
        self, step: MeasureStep, state: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities [branch, outcome], and the factors that normalise each collapse."""
        sums, one = self._backend.reals((2, len(state))), tensor_like(state, np.ones((1, 1)))
        for word, value in zip((step.norm, step.z), sums, strict=True):
            self._backend.observe(word, one, state, None, False, value)
        totals, z = self._worker.total(to_host(sums).astype(float))[..., None]
        rounding = torch.finfo(state.dtype).eps
        inverses = states.reciprocals(totals)
        probabilities = outcome_probabilities((z * inverses)[:, 0], state.dtype)
        return probabilities, np.sqrt(inverses / np.maximum(probabilities, rounding))

    def _rows(self, state: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Selects states from the batch, as a view of `state` where that is possible."""
        in_order = np.array_equal(rows, np.arange(len(rows)))
        return state[: len(rows)] if in_order else self._copies(state, rows)

    def _copies(self, state: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        copies = self._backend.empty((len(rows), state.shape[1]))
        return torch.index_select(state, 0, torch.from_numpy(rows).to(state.device), out=copies)

    def _has_room(self, state: torch.Tensor, branches: int) -> bool:
        held = sum(len(waiting.state) for waiting in self._waiting if waiting.state is not None)
        return (held + len(state) + branches) * self._state_bytes <= self._budget // 2


def batch_bytes(device: torch.device) -> int:
    return BATCH_BYTES if device.type == "cpu" else _GPU_BATCH_BYTES


def outcome_probabilities(means: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """[..., outcome] for Pauli observables with these means, in a state of that precision."""
    probabilities = (1 + means[..., None] * [1, -1]) / 2
    probabilities[probabilities < _NOISE * torch.finfo(dtype).eps] = 0
    return np.asarray(probabilities / probabilities.sum(axis=-1, keepdims=True))


def _stochastic_positions(program: Program) -> list[int]:
    """The unsharded program's positions number the streams, so sharding changes no sample."""
    return [at for at, step in enumerate(program.steps) if isinstance(step, StochasticStep)]


def renumber(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys that occur, in order, and each one's place among those."""
    occurs = np.bincount(keys) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[keys]
