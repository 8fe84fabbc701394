"""Running a circuit with shots or mid-circuit measurements, as a tree of branches.

There is a trajectory for each shot or, for exact results, for each sequence of outcomes.
Trajectories whose outcomes agree so far form a branch, which has one state. Branches run side by
side as a batch. So the cost follows the number of different paths, not the number of shots.

When there are too many branches, some are set aside for later. They keep their states if there is
room, and otherwise start again from the beginning and replay their recorded outcomes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch

from inspan.core.progress import counting
from inspan.quantum.backends import MAX_PADDING_BITS
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.program import Program
from inspan.quantum.compiler.steps import (
    DrawStep,
    JumpStep,
    MeasureStep,
    PostselectStep,
    Step,
    StochasticStep,
    projector_parameters,
)
from inspan.quantum.compiler.tables import table_bytes
from inspan.quantum.ir.circuit import JUMP, MEASURE, Inputs, Job, Numbers
from inspan.quantum.statevector import states
from inspan.quantum.statevector.adjoint import initial_product
from inspan.quantum.statevector.classical_control import ConditionalInputs
from inspan.quantum.statevector.inputs import DeviceInputs, HostInputs
from inspan.quantum.statevector.mixed.sampling import diagonals_of
from inspan.quantum.statevector.passes import ForwardPass
from inspan.quantum.statevector.steps import Postselection, forward
from inspan.quantum.statevector.worker import Worker

# The most bytes of branches to run together. A larger batch would not fit the cache.
BATCH_BYTES = 32 << 20
_GPU_BATCH_BYTES = 1 << 30  # There, a batch must instead outlast the host's time for it.
# Probabilities below this many rounding errors are taken as 0.
NOISE = 16
_CONDITIONAL_BYTES = 8 << 10  # of one branch's tables for conditional blocks
_PROGRESS_STEPS = 1000


@dataclass
class Trajectories:
    """Trajectories that run together. Each array has an entry for each trajectory."""

    elements: np.ndarray  # its element of the inputs
    shots: np.ndarray  # its number, in ascending order
    branches: np.ndarray  # the index of its state
    weights: np.ndarray  # its probability, or for a shot its part of the work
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


class Split(NamedTuple):
    """How a step divides the branches. Child `ways` × b + outcome comes from branch b."""

    outcomes: np.ndarray  # of each trajectory
    ways: int
    # Turns copies of the parents' states into those of these children, in place.
    collapse: Callable[[torch.Tensor, np.ndarray], None]


class Strategy(Protocol):
    """Sampling or enumeration of outcomes. `stream` numbers a step's random stream."""

    def measure(
        self, batch: Trajectories, stream: int, number: int, probabilities: np.ndarray
    ) -> Trajectories:
        """Records outcomes for measurement `number`. `probabilities` is [trajectory, outcome]."""

    def postselect(
        self, batch: Trajectories, stream: int, probabilities: np.ndarray
    ) -> Trajectories: ...

    def jump(
        self,
        batch: Trajectories,
        stream: int,
        step: JumpStep,
        state: torch.Tensor,
        acts: np.ndarray,
    ) -> Split:
        """`acts` is whether the channel's classical condition holds, for each branch."""

    def draw(
        self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor
    ) -> None: ...

    def finish(self, batch: Trajectories, state: torch.Tensor) -> None: ...


class _Waiting(NamedTuple):
    batch: Trajectories
    position: int = 0  # of its next step
    state: torch.Tensor | None = None


class BranchingRun:
    """A context manager, which shows its progress on a terminal."""

    def __init__(
        self, worker: Worker, job: Job, strategy: Strategy, budget: int, weight: float
    ) -> None:
        """It may hold `budget` bytes of states. `weight` is that of all that it is to follow."""
        self._worker, self._backend = worker, worker.backend
        self._job = job
        self._strategy = strategy
        self._budget = budget
        self._program = program_of(job, worker.shard)
        self._streams = _streams_of(job, self._program)
        # Shards assume the largest padding, so that those on unlike devices make the same choices.
        bits = max(self._program.frame.local_bits, self._backend.min_bits)
        bits = max(bits, MAX_PADDING_BITS) if worker.group else bits
        self._state_bytes = self._backend.empty((0,)).itemsize << bits
        self._waiting: list[_Waiting] = []
        self._weight, self._started, self._shown = weight, 0.0, 0

    def __enter__(self) -> Self:
        self._exits = ExitStack()
        bar = counting("Following the circuit's branches", _PROGRESS_STEPS)
        self._advance = self._exits.enter_context(bar)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def width(self) -> int:
        """How many elements to follow at once, of inputs that may have any number."""
        return self._width(batch_bytes(self._worker), table_bytes(self._job.circuit))

    def follow(
        self, inputs: Inputs, elements: np.ndarray, shots: np.ndarray, weights: np.ndarray
    ) -> None:
        """Follows trajectories from the start to the end. They begin as a branch per element."""
        self._numbers = ConditionalInputs(inputs, self._job.classical_controls)
        # Without a batch, branches share a sweep's tables, except those of its conditional blocks.
        self._table_bytes = (
            table_bytes(self._job.circuit) if inputs.batch_size > 1 else _CONDITIONAL_BYTES
        )
        records = np.zeros((len(elements), self._job.circuit.counts[MEASURE]), np.int8)
        self._started += weights.sum()
        self._waiting = [_Waiting(Trajectories(elements, shots, elements, weights, records))]
        while self._waiting:
            self._follow_next()
            left = sum(np.nansum(waiting.batch.weights) for waiting in self._waiting)
            done = int(_PROGRESS_STEPS * (self._started - left) / self._weight)
            self._advance(done - self._shown)
            self._shown = done

    def _follow_next(self) -> None:
        batch, first, state = self._waiting.pop()
        if state is None:
            elements, batch.branches = renumber(batch.elements)
            inputs = DeviceInputs.of(self._backend, self._numbers.inputs.select(elements))
            product, _ = initial_product(self._worker, self._program, inputs)
            state = states.initial_states(
                self._backend, product, len(elements), self._program.frame.local_bits
            )
        stochastic: dict[type, Callable[..., tuple[Trajectories, torch.Tensor]]] = {
            MeasureStep: self._measure,
            PostselectStep: self._postselect,
            JumpStep: self._jump,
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
        forward(step, ForwardPass(self._worker, HostInputs(self._numbers_of(batch)), state))
        return batch, state

    def _numbers_of(self, batch: Trajectories) -> Numbers:
        each = batch.representatives()
        return self._numbers.of(batch.elements[each], batch.records[each])

    def _draw(
        self, batch: Trajectories, position: int, step: DrawStep, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        self._strategy.draw(batch, self._streams[position], step, state)
        return batch, state

    def _postselect(
        self, batch: Trajectories, position: int, step: PostselectStep, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        run = ForwardPass(self._worker, HostInputs(self._numbers.inputs), state)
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

        def collapse(parents: torch.Tensor, children: np.ndarray) -> None:
            values = np.repeat(children[:, None] & 1, len(step.projector.blocks), axis=1)
            parameters = projector_parameters(values, scales.ravel()[children])
            self._backend.apply(step.projector, tensor_like(parents, parameters), parents)

        return self._split(
            batch, position, state, Split(batch.records[:, step.number], 2, collapse)
        )

    def _jump(
        self, batch: Trajectories, position: int, step: JumpStep, state: torch.Tensor
    ) -> tuple[Trajectories, torch.Tensor]:
        """A jump records nothing. After a restart, the same random numbers draw it again."""
        acts = np.ones(len(state), bool)
        if step.gate.conditional:
            acts &= self._numbers_of(batch).angle_rows(np.array(step.gate.inputs))[0] != 0
        split = self._strategy.jump(batch, self._streams[position], step, state, acts)
        return self._split(batch, position, state, split)

    def _split(
        self, batch: Trajectories, position: int, state: torch.Tensor, split: Split
    ) -> tuple[Trajectories, torch.Tensor]:
        if not len(batch):
            return batch, state
        children, batch.branches = renumber(split.ways * batch.branches + split.outcomes)
        has_jumps = JUMP in self._job.circuit.counts
        limit = batch_bytes(self._worker) if has_jumps else BATCH_BYTES
        width = max(self._width(limit, self._table_bytes), len(children) // split.ways)
        if len(children) > width:
            if has_jumps:  # Rare branches go first. They seldom split again, so few states wait.
                order = np.argsort(np.bincount(batch.branches), kind="stable")
                children, batch.branches = children[order], np.argsort(order)[batch.branches]
            others = np.arange(width, len(children))
            for some in np.array_split(others, max(len(others) // width, 1))[::-1]:
                later = batch.select((batch.branches >= some[0]) & (batch.branches <= some[-1]))
                later.branches -= some[0]
                self._set_aside(later, position, state, split, children[some])
            batch, children = batch.select(batch.branches < width), children[:width]
        state = self._rows(state, children // split.ways)
        split.collapse(state, children)
        return batch, state

    def _set_aside(
        self,
        batch: Trajectories,
        position: int,
        parents: torch.Tensor,
        split: Split,
        children: np.ndarray,
    ) -> None:
        if not self._has_room(parents, len(children)):
            self._waiting.append(_Waiting(batch))
            return
        copies = self._copies(parents, children // split.ways)
        split.collapse(copies, children)
        self._waiting.append(_Waiting(batch, position + 1, copies))

    def _width(self, limit: int, tables: int) -> int:
        return max(min(limit, self._budget // 8) // (self._state_bytes + tables), 1)

    def _probabilities(
        self, step: MeasureStep, state: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities [branch, outcome], and the factors that normalise each collapse."""
        if self._job.circuit.mixed:
            zero, one = diagonals_of(self._worker, step.frame, (step.wire,), state).T
            totals, z = zero + one, zero - one
        else:
            sums, unit = self._backend.reals((2, len(state))), tensor_like(state, np.ones((1, 1)))
            for word, value in zip((step.norm, step.z), sums, strict=True):
                self._backend.observe(word, unit, state, None, False, value)
            totals, z = self._worker.total(to_host(sums).astype(float))
        inverses = states.reciprocals(totals)
        probabilities = outcome_probabilities(z * inverses, state.dtype)
        scales = inverses[:, None] / np.maximum(probabilities, torch.finfo(state.dtype).eps)
        return probabilities, scales if self._job.circuit.mixed else np.sqrt(scales)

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


def batch_bytes(worker: Worker) -> int:
    """Shards may be on unlike devices, but must all make the same choices."""
    return BATCH_BYTES if worker.group or worker.backend.device.type == "cpu" else _GPU_BATCH_BYTES


def outcome_probabilities(means: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """[..., outcome] for Pauli observables with these means, in a state of that precision."""
    probabilities = (1 + means[..., None] * [1, -1]) / 2
    probabilities[probabilities < NOISE * torch.finfo(dtype).eps] = 0
    return np.asarray(probabilities / probabilities.sum(axis=-1, keepdims=True))


def _streams_of(job: Job, program: Program) -> dict[int, int]:
    """The random stream of each stochastic step, by its position. Sharding changes none.

    A state vector's are the unsharded program's positions. A density matrix's are just counted,
    since how its channels fuse depends on whether they are traced.
    """
    positions = _stochastic_positions(program)
    streams = range(len(positions)) if job.circuit.mixed else _stochastic_positions(program_of(job))
    return dict(zip(positions, streams, strict=True))


def _stochastic_positions(program: Program) -> list[int]:
    return [at for at, step in enumerate(program.steps) if isinstance(step, StochasticStep)]


def renumber(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys that occur, in order, and each one's place among those."""
    occurs = np.bincount(keys) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[keys]
