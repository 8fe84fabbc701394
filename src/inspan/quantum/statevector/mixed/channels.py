"""The maps of a density matrix that are not unitary. Adjoint states go back through their adjoints.

Each has the forward pass in its constructor. `backward` needs the matrix from before that pass
only if the map is trainable.
"""

from functools import partial

import numpy as np
import torch

from inspan.quantum.backends.indexing import Subsystem, tensor_like, to_host
from inspan.quantum.compiler.mixed.channels import ChannelStep
from inspan.quantum.compiler.steps import SuperoperatorStep
from inspan.quantum.ir.circuit import KRAUS
from inspan.quantum.statevector.mixed.strengths import add_strength_derivatives
from inspan.quantum.statevector.passes import AppliedStep, BackwardPass, ForwardPass


class Channels(AppliedStep):
    def __init__(self, step: ChannelStep, run: ForwardPass) -> None:
        worker, numbers, state, _ = run
        self._step, self._numbers = step, numbers
        worker.backend.apply_channels(
            step.sweep, worker.constant(step, partial(self._parameters, state)), state
        )

    def backward(self, run: BackwardPass) -> None:
        if self._step.trainable:
            add_strength_derivatives(self._step, self._numbers.strengths(self._step.rows), run)
        make = partial(self._parameters, run.state, transposed=True)
        parameters = run.worker.constant((self._step, "transposed"), make)
        for adjoint in run.adjoints:
            run.worker.backend.apply_channels(self._step.reverse, parameters, adjoint)

    def _parameters(self, state: torch.Tensor, transposed: bool = False) -> torch.Tensor:
        matrices = self._step.matrices(self._numbers.strengths(self._step.rows))
        return tensor_like(state, matrices.mT if transposed else matrices).flatten(1)


class Superoperator(AppliedStep):
    """Plain PyTorch, on the blocks of ρ that the gate's wires span."""

    def __init__(self, step: SuperoperatorStep, run: ForwardPass) -> None:
        self._gate = gate = step.gate
        self._array = run.numbers.array(gate.inputs[0]).astype(complex, copy=False)
        self._subsystem = Subsystem(step.frame, gate.wires, gate.controls)
        self._map(run.state, adjoint=False)

    def backward(self, run: BackwardPass) -> None:
        if self._gate.trainable:
            gradient = 2 * self._gradient(run.adjoints, run.state)
            run.add_array(self._gate.inputs[0], gradient)
        self._map(run.adjoints, adjoint=True)

    def _map(self, states: torch.Tensor, adjoint: bool) -> None:
        array, size = self._array, self._array.shape[-1]
        if self._gate.name != KRAUS:
            one = tensor_like(states, np.eye(size, dtype=complex).reshape(1, -1, 1))
            new = tensor_like(states, array.reshape(len(array), -1, 1))
            read, written = (new.conj(), one) if adjoint else (one, new)
            self._subsystem.transform(states, lambda groups: groups @ read * written.mT)
            return
        array = array.conj().mT if adjoint else array
        if size <= max(2 * array.shape[1], 4):  # One product then beats two for each operator.
            matrix = np.einsum("bkij,bklm->biljm", array, array.conj())
            self._subsystem.multiply(states, matrix.reshape(len(array), size**2, size**2))
            return
        operators = tensor_like(states, array)[:, :, None].unbind(1)

        def action(groups: torch.Tensor) -> torch.Tensor:
            blocks = groups.unflatten(-1, (size, size))
            total: torch.Tensor = operators[0] @ blocks @ operators[0].mH
            for operator in operators[1:]:
                total += operator @ blocks @ operator.mH
            return total.flatten(-2)

        self._subsystem.transform(states, action)

    def _gradient(self, adjoints: torch.Tensor, state: torch.Tensor) -> np.ndarray:
        """Half of it, as [row, batch, ...]. Neither λ nor ρ need be Hermitian."""
        array = tensor_like(state, self._array)
        total = state.new_zeros((*adjoints.shape[:2], *array.shape[1:]))
        for after, before in self._subsystem.paired_groups(adjoints, state):
            after, before = (each.unflatten(-1, array.shape[-2:]) for each in (after, before))
            if self._gate.name != KRAUS:
                total += (after.conj() * before.diagonal(0, -2, -1).sum(-1)[..., None, None]).sum(2)
                continue
            for number, operator in enumerate(array[:, :, None].unbind(1)):
                both = after @ operator @ before.mH + after.mH @ operator @ before
                total[:, :, number] += both.sum(2).conj()
        return to_host(total)
