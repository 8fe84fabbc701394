"""The forward and the backward pass of each kind of step, side by side.

Constructing one of these classes applies its step to the state. The object keeps what `backward`
needs, which undoes the step on ψ and on the adjoint states λ, and adds to the gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.quantum.backends.indexing import Subsystem, real_overlaps, tensor_like, to_host
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.mixed.channels import ChannelStep
from inspan.quantum.compiler.steps import (
    DenseStep,
    EvolutionStep,
    ExchangeStep,
    PipelinedStep,
    PostselectStep,
    ReflectionStep,
    SlabSweep,
    Step,
    SuperoperatorStep,
    projector_parameters,
)
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.statevector.evolution import Evolution
from inspan.quantum.statevector.mixed.channels import Channels, Superoperator
from inspan.quantum.statevector.mixed.diagonals import add_identity, traces_of
from inspan.quantum.statevector.passes import AppliedStep, BackwardPass, ForwardPass
from inspan.quantum.statevector.pipeline import Work, exchange_between, slabs_of
from inspan.quantum.statevector.states import norms_of, reciprocals
from inspan.quantum.statevector.tangent_norms import normalise_tangents, pull_back_normalising
from inspan.quantum.statevector.worker import Worker

# A postselected state below this norm is rounding error. default.qubit has the same limit of 1e-8.
_MIN_NORM = {torch.complex128: 1e-8, torch.complex64: 1e-5}
# In a density matrix, it is the square of the norm that has rounding errors.
_MIN_MIXED_NORM = {torch.complex128: 1e-7, torch.complex64: 1e-3}


def forward(step: Step, run: ForwardPass) -> AppliedStep:
    """Measurements and draws have no backward pass, and are left to `branching.py`."""
    return _KINDS[type(step)](step, run)


class _Sweep(AppliedStep):
    def __init__(self, sweep: Sweep, run: ForwardPass) -> None:
        self._sweep, backend = sweep, run.worker.backend
        self._parameters = run.numbers.parameters(backend, sweep.rotations)
        backend.apply(sweep, self._parameters, run.state)

    def backward(self, run: BackwardPass) -> None:
        overlaps = run.take_overlaps(self._sweep.overlap_count)
        run.worker.backend.undo(self._sweep, self._parameters, run.state, run.adjoints, overlaps)


class _Dense(AppliedStep):
    def __init__(self, step: DenseStep, run: ForwardPass) -> None:
        self._gate, matrix = step.gate, run.numbers.array(step.gate.inputs[0])
        matrix = matrix.conj() if step.gate.conjugate else matrix
        self._matrix = matrix.conj().mT if step.gate.inverse else matrix
        self._subsystem = Subsystem(step.frame, step.gate.wires, step.gate.controls)
        self._subsystem.multiply(run.state, self._matrix)

    @property
    def condition_number(self) -> float:
        """A matrix with NaN passes, since that shows in the results by itself."""
        matrices = self._matrix
        excess = matrices.conj().mT @ matrices - np.eye(matrices.shape[-1])
        error = np.linalg.norm(excess, axis=(-2, -1))
        close, far = error[error < 0.01], matrices[np.isfinite(error) & (error >= 0.01)]
        return float(max([1.0, *np.sqrt((1 + close) / (1 - close)), *map(np.linalg.cond, far)]))

    def backward(self, run: BackwardPass) -> None:
        self._subsystem.multiply(run.state, np.linalg.inv(self._matrix))
        if (gate := self._gate).trainable:
            gradient = 2 * self._subsystem.overlap(run.adjoints, run.state)
            gradient = gradient.conj().mT if gate.inverse else gradient
            run.add_array(gate.inputs[0], gradient.conj() if gate.conjugate else gradient)
        self._subsystem.multiply(run.adjoints, self._matrix.conj().mT)


class _Reflection(AppliedStep):
    """Grover's diffusion operator, which is its own inverse."""

    def __init__(self, step: ReflectionStep, run: ForwardPass) -> None:
        self._step = step
        self._reflect(run.worker, run.state)

    def backward(self, run: BackwardPass) -> None:
        self._reflect(run.worker, run.state)
        self._reflect(run.worker, run.adjoints)

    def _reflect(self, worker: Worker, states: torch.Tensor) -> None:
        checkpoint()
        shape, averaged = self._step.axes()
        grid = states.view(shape)
        means = grid.mean(averaged, keepdim=True)
        if worker.group and self._step.spans_shards:
            worker.group.all_reduce(means, "avg")
        torch.sub(means.mul_(2), grid, out=grid)


class _Exchange(AppliedStep):
    """An all-to-all between the shards, which is its own inverse."""

    def __init__(self, step: ExchangeStep, run: ForwardPass) -> None:
        self._bits = step.local_bits, step.slab_bits
        run.worker.exchange(run.state, *self._bits)

    def backward(self, run: BackwardPass) -> None:
        run.worker.exchange(run.state, *self._bits)
        run.worker.exchange(run.adjoints, *self._bits)


class _Pipelined(AppliedStep):
    """An exchange between sweeps. They overlap for a single state, and else come in turn."""

    def __init__(self, step: PipelinedStep, run: ForwardPass) -> None:
        (worker, numbers, state, _), self._step = run, step
        self._sides = [
            (side, numbers.parameters(worker.backend, side.whole.rotations)) if side else None
            for side in (step.before, step.after)
        ]

        def works(side: SlabSweep, parameters: torch.Tensor) -> list[Work]:
            sweeps = side.slabs if len(state) == 1 else [side.whole]
            pairs = zip(sweeps, slabs_of(state, len(sweeps)), strict=True)
            return [partial(worker.backend.apply, sweep, parameters, slab) for sweep, slab in pairs]

        self._exchange(worker, [state], *(works(*side) if side else [] for side in self._sides))

    def backward(self, run: BackwardPass) -> None:
        backend, states = run.worker.backend, (run.state, run.adjoints)
        sums: list[tuple[torch.Tensor, torch.Tensor]] = []

        def works(side: SlabSweep, parameters: torch.Tensor) -> list[Work]:
            sweeps = side.slabs if run.adjoints.shape[:2] == (1, 1) else [side.whole]
            overlaps = run.take_overlaps(side.whole.overlap_count)
            sums.append((parts := backend.numbers((len(sweeps), *overlaps.shape)), overlaps))
            slabs = zip(sweeps, *(slabs_of(s, len(sweeps)) for s in states), parts, strict=True)
            return [partial(backend.undo, sweep, parameters, *own) for sweep, *own in slabs]

        sides = (works(*side) if side else [] for side in reversed(self._sides))
        self._exchange(run.worker, states, *sides)
        for parts, overlaps in sums:
            torch.sum(parts, 0, out=overlaps)

    def _exchange(
        self, worker: Worker, states: Sequence[torch.Tensor], before: list[Work], after: list[Work]
    ) -> None:
        if len(before or after) > 1:
            return exchange_between(worker, states, before, after)
        bits = self._step.local_bits, self._step.slab_bits
        exchanges: list[Work] = [partial(worker.exchange, each, *bits) for each in states]
        for work in before + exchanges + after:
            work()
        return None


class Postselection(AppliedStep):
    """Projects and normalises. Where nothing is left of a state, it becomes NaN."""

    def __init__(self, step: PostselectStep, run: ForwardPass) -> None:
        worker, _, state, reversible = run
        self._step = step
        self._before = state.clone() if reversible else None  # A projection cannot be undone.
        self._project(worker, np.ones(1), state)
        if frame := step.mixed_frame:
            squares = np.maximum(worker.total(traces_of(worker.backend, frame, state)), 0)
        else:
            squares = worker.total(norms_of(state) ** 2)
        self.norms: np.ndarray = np.sqrt(squares)
        self.norms[self.norms <= (_MIN_MIXED_NORM if frame else _MIN_NORM)[state.dtype]] = 0
        self._scales = reciprocals(self.norms) ** (2 if frame else 1)
        self._project(worker, self._scales, state)
        if step.coupled:
            self._radial = normalise_tangents(self._parts(state))

    @property
    def saved_bytes(self) -> int:
        return 0 if self._before is None else self._before.nbytes

    def backward(self, run: BackwardPass) -> None:
        assert self._before is not None
        for adjoint in run.adjoints:
            if self._step.coupled:
                pull_back_normalising(self._parts(run.state), self._radial, self._parts(adjoint))
            else:
                _remove_radial_part(run.worker, self._step.mixed_frame, run.state, adjoint)
            self._project(run.worker, self._scales, adjoint)
        run.state.copy_(self._before)

    def _parts(self, state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return state[:, : 1 << self._step.projector.bits].chunk(1 << self._step.coupled, dim=1)

    def _project(self, worker: Worker, scales: np.ndarray, state: torch.Tensor) -> None:
        values = np.tile(self._step.values, (len(scales), 1))
        parameters = tensor_like(state, projector_parameters(values, scales))
        worker.backend.apply(self._step.projector, parameters, state)


def _remove_radial_part(
    worker: Worker, mixed_frame: Frame | None, state: torch.Tensor, change: torch.Tensor
) -> None:
    """The derivative of normalising: an adjoint loses its overlap, times ψ or the identity."""
    overlaps = worker.total(to_host(real_overlaps(state, change)))
    if mixed_frame:
        add_identity(worker.backend, mixed_frame, -overlaps, change)
    else:
        change.addcmul_(state, tensor_like(state, overlaps)[:, None].to(state.dtype), value=-1)


_KINDS: dict[type, Callable[[Any, ForwardPass], AppliedStep]] = {
    Sweep: _Sweep,
    DenseStep: _Dense,
    EvolutionStep: Evolution,
    ReflectionStep: _Reflection,
    ExchangeStep: _Exchange,
    PipelinedStep: _Pipelined,
    PostselectStep: Postselection,
    ChannelStep: Channels,
    SuperoperatorStep: Superoperator,
}
