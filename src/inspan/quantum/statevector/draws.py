"""One draw: the bits that each shot sees of its state, with the value of wire w in bit w."""

import numpy as np
import torch

from inspan.quantum.compiler.steps import DrawStep
from inspan.quantum.ir.circuit import JUMP, MEASURE, Circuit
from inspan.quantum.ir.measurements import Draws
from inspan.quantum.statevector.branching import Trajectories, batch_bytes
from inspan.quantum.statevector.mixed.diagonals import traces_of
from inspan.quantum.statevector.mixed.sampling import diagonals_of, reduced_by_wires
from inspan.quantum.statevector.sampling import Sampler, buckets_of, draw_from
from inspan.quantum.statevector.shadows import DENSITIES, VECTORS, ShadowTree, in_wire_order
from inspan.quantum.statevector.sharded_shadows import ShardedShadow
from inspan.quantum.statevector.states import norms_of
from inspan.quantum.statevector.streams import Streams, Use, refuse_nan
from inspan.quantum.statevector.worker import Worker

# How far a sampled state's probabilities may be from summing to 1. It allows for amplitudes that
# were typed with few digits.
_MAX_TOTAL_ERROR = {torch.complex128: 1e-3, torch.complex64: 1e-2}
_MAX_LEVELS = 64  # of a shadow's tree, which all hold nodes at once


class StateDraws:
    def __init__(self, worker: Worker, circuit: Circuit, draws: Draws, budget: int) -> None:
        self._worker, self._shots, self._streams = worker, draws.shots, Streams(draws.seed)
        self._is_mixed, self._wires = circuit.mixed, tuple(reversed(range(circuit.wire_count)))
        self._shadows = {shadow.draw: shadow for shadow in draws.shadows}
        self._normalises = MEASURE in circuit.counts or JUMP in circuit.counts
        self._level_bytes = min(batch_bytes(worker) // 2, budget // _MAX_LEVELS)

    def outcomes(
        self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor
    ) -> np.ndarray:
        if step.number in self._shadows:
            return self._shadow(batch, stream, step, state)
        if self._is_mixed:
            diagonals = diagonals_of(self._worker, step.stored, self._wires, state)
            self._check_totals(diagonals.sum(axis=1), state.dtype)
            uniforms = self._streams.uniforms(Use.STEP, stream, batch.shots)
            return draw_from(diagonals, batch.branches, uniforms[:, 0])
        sampler = Sampler(buckets_of(self._worker, state, step.layout, self._shots), step.frame)
        self._check_totals(sampler.totals, state.dtype)
        uniforms = self._streams.uniforms(Use.STEP, stream, batch.shots, 2)
        return sampler.draw(batch.branches, uniforms)

    def _shadow(
        self, batch: Trajectories, stream: int, step: DrawStep, state: torch.Tensor
    ) -> np.ndarray:
        _, wires, recipes = self._shadows[step.number]
        worker, frame, mixed = self._worker, step.stored, self._is_mixed
        totals = traces_of(worker.backend, frame, state) if mixed else norms_of(state) ** 2
        self._check_totals(worker.total(totals), state.dtype)
        uniforms = self._streams.uniforms(Use.STEP, stream, batch.shots, len(wires))
        given = recipes[batch.shots % self._shots], uniforms, self._level_bytes
        if not wires:
            return np.zeros(len(batch), int)
        if worker.group:
            bits = ShardedShadow(worker, frame, wires, mixed).draw(state, batch.branches, *given)
        else:
            form, read = (DENSITIES, reduced_by_wires) if mixed else (VECTORS, in_wire_order)
            nodes = read(worker.backend, frame, wires, state)
            bits = ShadowTree(form, *given).draw(nodes, batch.branches)
        return np.asarray(bits @ (1 << np.array(wires)))

    def _check_totals(self, totals: np.ndarray, dtype: torch.dtype) -> None:
        refuse_nan(totals)
        worst = totals[np.abs(totals - 1).argmax()]
        if not worst or (abs(worst - 1) > _MAX_TOTAL_ERROR[dtype] and not self._normalises):
            raise ValueError(
                "Cannot sample a state whose probabilities do not sum to 1: they sum to "
                f"{worst:.7g}. Normalise prepared amplitudes, and make matrices unitary."
            )
