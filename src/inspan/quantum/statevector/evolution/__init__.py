"""Time evolution under a sum of Pauli words, on any number of wires.

It is one step of a program, which chooses its method when it runs, since only then is the time
known. Mostly H is applied to the states (`propagation.py`), and no matrix is ever built.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from inspan.quantum.backends.indexing import Subsystem
from inspan.quantum.compiler.exchanges import most_local_flips
from inspan.quantum.compiler.remapping import remapping_for
from inspan.quantum.compiler.steps import EvolutionStep
from inspan.quantum.statevector.evolution.action import move
from inspan.quantum.statevector.evolution.propagation import MAX_APPLICATIONS, Propagation
from inspan.quantum.statevector.evolution.propagators import Integrated, Spectral, Squared
from inspan.quantum.statevector.evolution.schedule import Schedule, by_angles
from inspan.quantum.statevector.passes import AppliedStep, BackwardPass, ForwardPass
from inspan.quantum.statevector.worker import Worker

_MAX_MATRIX_WIRES = 12
_MAX_MATRIX_ENTRIES = 1 << 28  # of a whole batch
# Rough times in nanoseconds, on a CPU.
_CALL_TIME = 30_000
_FLIP_TIME = 0.5  # for each amplitude, and each flip among the words
_PASS_TIME = 3  # for each amplitude
_GATHER_TIME = 30  # for each amplitude that meets a matrix
_PRODUCT_TIME = 0.2  # for each of the multiplications that follow
_EIGH_TIME = 1  # times the cube of the matrix's size
_GPU_SPEED = 64


class Evolution(AppliedStep):
    def __init__(self, step: EvolutionStep, run: ForwardPass) -> None:
        worker, state, gate, frame = run.worker, run.state, step.gate, step.frame
        self._gate, self._frame = gate, frame
        angles = np.fromiter(gate.inputs, np.int64, len(gate.inputs))
        self._schedule = Schedule.of(gate, run.numbers.strengths(angles))
        propagation = Propagation(self._schedule, state.dtype, has_derivatives=gate.coupled > 0)
        self._propagator = self._choose_propagator(worker, propagation, state)
        if self._propagator:
            with self._made_local(worker, state) as subsystem:
                subsystem.multiply(state, self._propagator.matrices)
        elif gate.controls:
            part = self._controlled_part(state, worker.backend.empty(tuple(state.shape)))
            state -= part
            propagation.evolve(worker, frame, gate.wires, part[:, None])
            state += part
        else:
            propagation.evolve(worker, frame, gate.wires, state[:, None])

    def backward(self, run: BackwardPass) -> None:
        undo = self._undo_matrix if self._propagator else self._undo_propagation
        if rows := undo(run.worker, run.state, run.adjoints):
            gradients = by_angles(self._gate, self._schedule, np.stack(rows, axis=2))
            for angle, gradient in gradients.items():
                run.strengths.finite[angle] += gradient

    def _undo_matrix(
        self, worker: Worker, state: torch.Tensor, adjoints: torch.Tensor
    ) -> list[np.ndarray]:
        assert self._propagator
        inverse = self._propagator.matrices.conj().mT
        with self._made_local(worker, state, adjoints) as subsystem:
            subsystem.multiply(state, inverse)
            rows = [
                self._propagator.pull_back(subsystem.overlap(adjoint[None], state)[0])
                for adjoint in (adjoints if self._gate.trainable else ())
            ]
            subsystem.multiply(adjoints, inverse)
        return rows

    def _undo_propagation(
        self, worker: Worker, state: torch.Tensor, adjoints: torch.Tensor
    ) -> list[np.ndarray]:
        """Each λ goes back beside a copy of ψ, so the workspace does not grow with the rows."""
        gate, rows = self._gate, []
        undoing = Propagation(self._schedule.inverse(), state.dtype, gate.trainable)
        pairs = worker.backend.empty((len(state), 2, state.shape[1]))
        first, second = pairs.unbind(1)
        for row, adjoint in enumerate(adjoints, 1):
            self._controlled_part(state, first)
            adjoint -= self._controlled_part(adjoint, second)
            if row == len(adjoints):
                state -= first
            second.mul_(1j)
            if gate.trainable:
                rows.append(undoing.differentiate(worker, self._frame, gate.wires, pairs))
            else:
                undoing.evolve(worker, self._frame, gate.wires, pairs)
            adjoint.add_(second, alpha=-1j)
        state += first
        return rows

    def _controlled_part(self, state: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        """H leaves the controls alone, so it can evolve the part where they hold by itself."""
        if not self._gate.controls:
            return part.copy_(state)
        Subsystem(self._frame, (), self._gate.controls).expect(state, lambda x: x, part.zero_())
        return part

    @contextmanager
    def _made_local(self, worker: Worker, *states: torch.Tensor) -> Iterator[Subsystem]:
        remapping = remapping_for(self._frame, self._gate.wires)
        move(worker, remapping.forward, *states)
        yield Subsystem(remapping.frame, self._gate.wires, self._gate.controls)
        move(worker, remapping.reverse, *states)

    def _choose_propagator(
        self, worker: Worker, propagation: Propagation, state: torch.Tensor
    ) -> Spectral | Squared | Integrated | None:
        gate, schedule, wires = self._gate, self._schedule, len(self._gate.wires)
        is_possible = (
            wires - gate.coupled <= _MAX_MATRIX_WIRES
            and wires <= most_local_flips(len(self._frame.flips), self._frame.shard.bits)
            and (len(state) if gate.trainable else schedule.kinds.shape[1]) << 2 * wires
            <= _MAX_MATRIX_ENTRIES
            and np.isfinite(schedule.amplitudes).all()
            and np.isfinite(schedule.coefficients.data).all()
        )
        if is_possible and schedule.is_constant and self._matrix_wins(worker, propagation, state):
            return (Squared if gate.coupled else Spectral)(schedule, wires)
        propagation.check_length()
        if is_possible and not schedule.is_constant and 2 * wires < self._frame.local_bits:
            return Integrated(worker.backend, schedule, propagation, wires)
        return None

    def _matrix_wins(self, worker: Worker, propagation: Propagation, state: torch.Tensor) -> bool:
        """All shards must choose alike, so their devices and their padding play no part."""
        schedule, size = self._schedule, 1 << len(self._gate.wires)
        speed = 1 if worker.group or state.device.type == "cpu" else _GPU_SPEED
        amplitudes = (len(state) << self._frame.local_bits) / speed
        flips = len(np.unique(schedule.words.x))
        of_series = _CALL_TIME + amplitudes * (_PASS_TIME + _FLIP_TIME * flips)
        _, _, elements, operators = schedule.amplitudes.shape
        of_matrix = (elements if operators > 1 else 1 + elements / 8) * _EIGH_TIME * size**3
        of_matrix += amplitudes * (_GATHER_TIME + _PRODUCT_TIME * size)
        applications = propagation.applications
        return bool(applications > MAX_APPLICATIONS or of_matrix < applications * of_series)
