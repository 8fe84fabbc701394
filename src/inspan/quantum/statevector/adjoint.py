"""The adjoint method, on a state or a shard of one. It is written once, above the back ends.

Every gradient starts from an adjoint state λ, for which the output changes by 2 Re <λ|dψ>. The
adjoint pass undoes the program on ψ and λ together, and gets each step's derivative on the way.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from inspan.quantum.backends.indexing import to_host
from inspan.quantum.compiler.lowering import Program
from inspan.quantum.compiler.paulis import WHOLE, Share
from inspan.quantum.ir.circuit import Gradients, Inputs
from inspan.quantum.ir.measurements import Expectation, Measurement
from inspan.quantum.statevector import states
from inspan.quantum.statevector.inputs import DeviceInputs
from inspan.quantum.statevector.product_state import ProductState
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.steps import BackwardPass, ForwardPass, forward
from inspan.quantum.statevector.worker import Worker

# Undoing matrices that are not unitary multiplies rounding errors by their condition numbers.
_MAX_CONDITION = {torch.complex128: 1e5, torch.complex64: 1e2}


class FinalStates:
    """Runs a program on a batch, and holds the final states. The adjoint pass uses them up.

    The methods that take NumPy arrays or return them wrap those that stay on the device.
    """

    def __init__(
        self, worker: Worker, program: Program, inputs: Inputs | DeviceInputs, reversible: bool
    ) -> None:
        """`reversible` is whether a gradient may follow."""
        self.worker = worker
        self._program = program
        if isinstance(inputs, Inputs):
            inputs = DeviceInputs.of(worker.backend, inputs)
        self._angles = inputs.angles
        self._adjoints: torch.Tensor | None = None
        self._values: list[np.ndarray] = []

        self._product = ProductState(worker, program.initial, inputs)
        self.state = states.initial_states(
            worker.backend, self._product, inputs.batch_size, program.frame.local_bits
        )
        first = program.first_trainable if reversible else len(program.steps)
        self._steps = [
            forward(step, ForwardPass(worker, inputs, self.state, reversible=position >= first))
            for position, step in enumerate(program.steps)
        ]

    @property
    def readout(self) -> Readout:
        return Readout(self.worker, self._program.frame, self.state)

    @property
    def nbytes(self) -> int:
        adjoints = 0 if self._adjoints is None else self._adjoints.nbytes
        return self.state.nbytes + adjoints + sum(step.saved_bytes for step in self._steps)

    def seed(self, adjoints: torch.Tensor) -> None:
        """Sets the λ [row, batch, index] that the caller has made."""
        self._adjoints = adjoints

    def seed_jacobian(self, observables: Sequence[Expectation], share: Share) -> list[np.ndarray]:
        """Sets λ = Hψ for each observable, as one Jacobian row each. Returns their values."""
        if self._adjoints is None:
            values = self.worker.backend.reals((len(observables), len(self.state)))
            self.seed_rows(observables, values, share)
            self._values = list(self.worker.total(to_host(values)))
        return self._values

    def seed_vjp(
        self, measurements: Sequence[Measurement], cotangents: Sequence[np.ndarray], share: Share
    ) -> torch.Tensor:
        """Sets and returns one λ, whose Jacobian row is the gradient of Re Σ cotangent × result."""
        adjoint = self._new_adjoints(1)[0]
        self.readout.write_adjoint(measurements, cotangents, share, adjoint)
        return adjoint

    def backward(self) -> Gradients:
        """The adjoint pass, which gives the Jacobian rows that were seeded."""
        derivatives, of_arrays = self.pull_back()
        backend = self.worker.backend
        angles = backend.numbers((len(self._angles), *derivatives.shape[1:]))
        backend.combine(self._program.angle_sums, derivatives.flatten(1), angles.flatten(1))
        arrays = {key: self.worker.total(array) for key, array in of_arrays.items()}
        return Gradients(self.worker.total(to_host(angles)), arrays)

    def seed_rows(
        self, observables: Sequence[Expectation], values: torch.Tensor, share: Share = WHOLE
    ) -> None:
        """As `seed_jacobian`, but it writes the values [row, batch]."""
        adjoints, readout = self._new_adjoints(len(observables)), self.readout
        for row, observable in enumerate(observables):
            readout.expect([observable], share.rotated(row), values[row], adjoints[row])

    def seed_flat(self, measurements: Sequence[Measurement], cotangents: torch.Tensor) -> None:
        """As `seed_vjp`, from flat cotangents."""
        self.readout.write_flat_adjoint(measurements, cotangents, self._new_adjoints(1)[0])

    def pull_back(
        self, weights: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, dict[int, np.ndarray]]:
        """The adjoint pass. On a shard, it gives partial sums.

        Returns the derivatives [θ, row, batch] by the program's `undone_rotations`, times
        weights[batch], and the gradients of trainable arrays.
        """
        adjoints, backend, program = self._adjoints, self.worker.backend, self._program
        assert adjoints is not None
        steps, rotations = self._steps[program.first_trainable :], program.undone_rotations
        _check_reversible(math.prod(step.condition_number for step in steps), self.state.dtype)
        overlaps = backend.numbers((rotations.overlap_count, *adjoints.shape[:2]))
        run = BackwardPass(self.worker, self.state, adjoints, overlaps)
        for step in reversed(steps):
            step.backward(run)
        if program.initial.trainable:
            run.arrays |= self._product.pull_back(adjoints, run.overlaps)
        return backend.differentiate(rotations, self._angles, overlaps, weights), run.arrays

    def _new_adjoints(self, rows: int) -> torch.Tensor:
        self._adjoints = self.worker.backend.empty((rows, *self.state.shape))
        return self._adjoints


def _check_reversible(condition: float, dtype: torch.dtype) -> None:
    if condition > (limit := _MAX_CONDITION[dtype]):
        raise ValueError(
            "Adjoint differentiation must undo every gate, but the circuit's matrices are singular "
            f"or too far from unitary: their condition numbers multiply to {condition:.3g}, and "
            f"the limit is {limit:g}. Make them unitary, or use diff_method='parameter-shift'."
        )
