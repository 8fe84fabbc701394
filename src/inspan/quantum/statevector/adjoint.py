"""The adjoint method on a state or a shard of one, written once above the back ends.

Every gradient starts from an adjoint state λ, for which the output changes by 2 Re <λ|dψ>. Undoing
the program on ψ and λ together then gives the derivative of each step in passing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends.indexing import to_host
from inspan.quantum.compiler.lowering import Program
from inspan.quantum.compiler.paulis import Share
from inspan.quantum.compiler.product_state import ProductState
from inspan.quantum.compiler.steps import (
    DrawStep,
    ExchangeStep,
    MeasureStep,
    PostselectStep,
    ReflectionStep,
    Step,
)
from inspan.quantum.compiler.sweep import BoundSweep
from inspan.quantum.ir.circuit import Gradients, Inputs
from inspan.quantum.ir.measurements import Expectation, Measurement
from inspan.quantum.statevector import evolution
from inspan.quantum.statevector.evolution import BoundMatrix
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.worker import Worker

# Undoing matrices that are not unitary multiplies rounding errors by their condition numbers.
_MAX_CONDITION = {torch.complex128: 1e5, torch.complex64: 1e2}


class _Postselected(NamedTuple):
    step: PostselectStep
    scales: np.ndarray
    before: torch.Tensor | None  # since a projection cannot be undone


_Applied = BoundSweep | BoundMatrix | ReflectionStep | ExchangeStep | _Postselected


class FinalStates:
    """The final states of a program, for a batch of samples. A gradient uses them up."""

    def __init__(self, worker: Worker, program: Program, inputs: Inputs, reversible: bool) -> None:
        """`reversible` is whether a gradient may follow."""
        self.worker = worker
        self._program = program
        self._inputs = inputs
        self._adjoints: torch.Tensor | None = None
        self._values: list[np.ndarray] = []

        self._product = ProductState(program.opening, inputs)
        self.state = evolution.start(
            worker.backend, self._product, inputs.samples, program.frame.local_bits
        )
        self._steps = [
            self._apply(step, reversible and position >= program.first_trainable)
            for position, step in enumerate(program.steps)
        ]

    @property
    def readout(self) -> Readout:
        return Readout(self.worker, self._program.frame, self.state)

    @property
    def nbytes(self) -> int:
        saved = (step.before for step in self._steps if isinstance(step, _Postselected))
        return sum(held.nbytes for held in (self.state, self._adjoints, *saved) if held is not None)

    def prepare_rows(self, observables: Sequence[Expectation], share: Share) -> list[np.ndarray]:
        """Makes each observable a row of the coming gradient, and returns their values."""
        if self._adjoints is None:
            self._adjoints = self.worker.backend.empty((len(observables), *self.state.shape))
            values = [
                self.readout.expect([observable], None, share.rotated(row), self._adjoints[row])
                for row, observable in enumerate(observables)
            ]
            self._values = list(self.worker.total(to_host(torch.stack(values))))
        return self._values

    def prepare_product(
        self, measurements: Sequence[Measurement], cotangents: Sequence[np.ndarray], share: Share
    ) -> None:
        """Makes Re Σ cotangent × result the one row of the coming gradient."""
        self._adjoints = self.worker.backend.empty((1, *self.state.shape))
        self.readout.write_adjoint(measurements, cotangents, share, self._adjoints[0])

    def pull_back(self) -> Gradients:
        """The gradients of the rows that were prepared."""
        adjoints = self._adjoints
        assert adjoints is not None
        gradients = Gradients(np.zeros((len(self._inputs.angles), *adjoints.shape[:2])), {})
        steps = self._steps[self._program.first_trainable :]
        matrices = [step.matrix for step in steps if isinstance(step, BoundMatrix)]
        _check_reversible(matrices, _MAX_CONDITION[self.state.dtype])
        backend, swept = self.worker.backend, []
        for step in reversed(steps):
            if isinstance(step, BoundSweep):
                swept.append(
                    (step, backend.undo(step.sweep, step.parameters, self.state, adjoints))
                )
            else:
                self._undo(step, adjoints, gradients)
        for sweep, overlaps in swept:  # only now, so that a GPU never waits for the host
            sweep.pull_back(to_host(overlaps), gradients.angles)
        if self._program.opening.trainable:
            sums = backend.contract(self._product.upper, self._product.lower, adjoints)
            self._product.pull_back(*sums, gradients)
        arrays = {key: self.worker.total(array) for key, array in gradients.arrays.items()}
        return Gradients(self.worker.total(gradients.angles), arrays)

    def _apply(self, step: Step, reversible: bool) -> _Applied:
        assert not isinstance(step, MeasureStep | DrawStep)
        if not isinstance(step, PostselectStep):
            return evolution.advance(self.worker, step, self._inputs, self.state)
        before = self.state.clone() if reversible else None
        norms = evolution.postselect(self.worker, step, self.state)
        return _Postselected(step, evolution.reciprocals(norms), before)

    def _undo(self, applied: _Applied, adjoints: torch.Tensor, gradients: Gradients) -> None:
        match applied:
            case BoundMatrix():
                self._undo_matrix(applied, adjoints, gradients)
            case ReflectionStep():
                evolution.reflect(self.worker, applied, self.state)
                evolution.reflect(self.worker, applied, adjoints)
            case ExchangeStep(local_bits):
                self.worker.exchange(self.state, local_bits)
                self.worker.exchange(adjoints, local_bits)
            case _Postselected(step, scales, before):
                assert before is not None
                for row in adjoints:
                    evolution.hold_norm(self.worker, self.state, row)
                    evolution.project(self.worker.backend, step, scales, row)
                self.state.copy_(before)

    def _undo_matrix(
        self, bound: BoundMatrix, adjoints: torch.Tensor, gradients: Gradients
    ) -> None:
        subsystem, gate = bound.subsystem, bound.step.gate
        subsystem.multiply(self.state, np.linalg.inv(bound.matrix))
        if gate.trainable:
            gradient = 2 * subsystem.overlap(adjoints, self.state)
            gradients.arrays[gate.inputs[0]] = gradient.conj().mT if gate.inverse else gradient
        subsystem.multiply(adjoints, bound.matrix.conj().mT)


def _check_reversible(matrices: Sequence[np.ndarray], limit: float) -> None:
    condition = math.prod(map(_condition, matrices))
    if condition > limit:
        raise ValueError(
            "Adjoint differentiation must undo every gate, but the circuit's matrices are singular "
            f"or too far from unitary: their condition numbers multiply to {condition:.3g}, and "
            f"the limit is {limit:g}. Make them unitary, or use diff_method='parameter-shift'."
        )


def _condition(matrices: np.ndarray) -> float:
    """An upper bound over the samples. NaN passes, since it shows in the results by itself."""
    excess = matrices.conj().mT @ matrices - np.eye(matrices.shape[-1])
    error = np.linalg.norm(excess, axis=(-2, -1))
    close, far = error[error < 0.01], matrices[np.isfinite(error) & (error >= 0.01)]
    bounds = [1.0, *np.sqrt((1 + close) / (1 - close)), *map(np.linalg.cond, far)]
    return float(max(bounds))
