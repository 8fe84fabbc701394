"""Quantum jumps: drawing one of a channel's Kraus operators for each shot, and applying it.

Operator K has the probability <ψ|K†K|ψ>, which is at least the smallest eigenvalue of K†K. A shot
whose random number falls within those lower bounds needs no look at its state. Under weak noise,
nearly all do. A state is normalised only when it is looked at.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends.indexing import Subsystem, tensor_like
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.compiler.steps import JumpStep
from inspan.quantum.ir.measurements import Density, Expectation, PauliWords
from inspan.quantum.statevector.branching import NOISE, Split
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.states import reciprocals
from inspan.quantum.statevector.streams import refuse_nan
from inspan.quantum.statevector.worker import Worker

_PAULIS = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])


class Shots(NamedTuple):
    branches: np.ndarray  # of each shot
    uniforms: np.ndarray  # of each shot
    elements: np.ndarray  # of each branch, in the job's batch
    acts: np.ndarray  # on each branch


class KrausChannel:
    """Its tables are [batch element, operator, ...]. An extra last operator is the identity."""

    def __init__(self, operators: np.ndarray, batch_size: int) -> None:
        """`operators` is [batch or 1, operator, size, size]."""
        own, (count, self._idle, size, _) = operators.astype(complex), operators.shape
        own = np.hstack([own, np.broadcast_to(np.eye(size), (count, 1, size, size))])
        left, singular, right = np.linalg.svd(own)

        def table(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, (batch_size, *array.shape[1:]))

        self._operators, self._effects = table(own), (own.conj().mT @ own)[:, :-1]  # not broadcast
        self._factors = table(np.stack([right, singular[..., None] * np.eye(size), left], axis=2))
        self._lower, self._upper = table(singular[:, :-1, -1] ** 2), table(singular[..., 0] ** 2)
        self._thresholds = table(np.cumsum(singular[:, :-1, -1] ** 2, axis=1))
        self._reads_coherences = not _are_diagonal(self._effects)

    def jump(
        self, worker: Worker, step: JumpStep, state: torch.Tensor, shots: Shots, normalises: bool
    ) -> Split:
        """`normalises` is whether to look at every state, so that all come out normalised."""
        branches, uniforms, elements, acts = shots
        outcomes = np.zeros(len(branches), int)
        for thresholds in self._thresholds[elements].T:
            outcomes += uniforms >= thresholds[branches]
        are_open = (outcomes == self._idle) & acts[branches]
        outcomes[~acts[branches]] = self._idle
        squared_norms = self._upper[elements]
        seen = np.flatnonzero(acts) if normalises else np.unique(branches[are_open])
        if len(seen):
            some = state if len(seen) == len(state) else state[torch.from_numpy(seen)]
            weights = self._weights(worker, step, elements[seen], some)
            totals = weights.sum(axis=1, keepdims=True)
            chances = weights * reciprocals(totals)
            refuse_nan(chances)
            rounding = NOISE * torch.finfo(state.dtype).eps * self._upper[elements[seen], :-1]
            squared_norms[seen, :-1] = totals * np.maximum(chances, rounding)
            chances[chances < rounding] = 0
            own = branches[are_open]
            outcomes[are_open] = self._draw(
                elements[own], uniforms[are_open], chances[np.searchsorted(seen, own)]
            )

        def collapse(parents: torch.Tensor, children: np.ndarray) -> None:
            rows, operators = np.divmod(children, self._idle + 1)
            scales = squared_norms[rows, operators] ** -0.5
            self._apply(worker, step, (elements[rows], operators), scales, parents)

        return Split(outcomes, self._idle + 1, collapse)

    def _draw(self, elements: np.ndarray, uniforms: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """For random numbers beyond the lower bounds. `chances` is [shot, operator]."""
        settled = self._thresholds[elements, -1]
        excess = np.maximum(chances - self._lower[elements], 0)
        # Bounds that fall short of 1 only by rounding leave no excess to draw from.
        sums = np.where(excess.any(axis=1, keepdims=True), excess, chances).cumsum(axis=1)
        fractions = np.minimum((uniforms - settled) / (1 - settled), 1 - 2**-40)
        return np.asarray((sums <= fractions[:, None] * sums[:, -1:]).sum(axis=1))

    def _weights(
        self, worker: Worker, step: JumpStep, elements: np.ndarray, state: torch.Tensor
    ) -> np.ndarray:
        """[branch, operator] of the squared norms that the operators would leave."""
        readout, wires = Readout(worker, step.frame, state), step.gate.wires
        if len(wires) == 1:
            words = _one_wire_words(*wires)[: 4 if self._reads_coherences else 2]
            means = np.array(readout.measure(words, WHOLE), float)
            densities = np.einsum("pb,pij->bij", means / 2, _PAULIS[: len(words)])
        else:
            (densities,) = readout.measure([Density(wires)], WHOLE)
        effects = self._effects if len(self._effects) == 1 else self._effects[elements]
        return np.asarray(np.einsum("bkij,bji->bk", effects, densities).real)

    def _apply(
        self,
        worker: Worker,
        step: JumpStep,
        chosen: tuple[np.ndarray, np.ndarray],
        scales: np.ndarray,
        state: torch.Tensor,
    ) -> None:
        """`chosen` has each state's batch element and operator."""
        matrices = self._operators[chosen] * scales[:, None, None]
        if len(step.gate.wires) > 1:
            Subsystem(step.frame, step.gate.wires).multiply(state, matrices)
            return
        sweep = step.diagonal
        if not _are_diagonal(matrices):  # A sweep takes only unitary and diagonal matrices.
            sweep, matrices = step.factored, self._factors[chosen]
            matrices[:, 1] *= scales[:, None, None]
        parameters = np.ascontiguousarray(matrices).reshape(len(state), -1).view(float)
        worker.backend.apply(sweep, tensor_like(state, parameters), state)


def _are_diagonal(matrices: np.ndarray) -> bool:
    return not (matrices * (1 - np.eye(matrices.shape[-1]))).any()


@cache
def _one_wire_words(wire: int) -> list[Expectation]:
    """I, Z, X and Y. They are kept, since plans are cached on their words."""
    letters = np.array([[[0], [0]], [[0], [1]], [[1], [0]], [[1], [1]]]) << wire
    return [Expectation(PauliWords(x, z), np.ones(1)) for x, z in letters]
