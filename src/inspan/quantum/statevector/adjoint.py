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
from inspan.quantum.compiler.paulis import Share
from inspan.quantum.compiler.product_state import ProductState
from inspan.quantum.ir.circuit import Gradients, Inputs
from inspan.quantum.ir.measurements import Expectation, Measurement
from inspan.quantum.statevector import states
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.steps import BackwardPass, ForwardPass, forward
from inspan.quantum.statevector.worker import Worker

# Undoing matrices that are not unitary multiplies rounding errors by their condition numbers.
_MAX_CONDITION = {torch.complex128: 1e5, torch.complex64: 1e2}


class FinalStates:
    """Runs a program on a batch, and holds the final states. The adjoint pass uses them up."""

    def __init__(self, worker: Worker, program: Program, inputs: Inputs, reversible: bool) -> None:
        """`reversible` is whether a gradient may follow."""
        self.worker = worker
        self._program = program
        self._inputs = inputs
        self._adjoints: torch.Tensor | None = None
        self._values: list[np.ndarray] = []

        self._product = ProductState(program.initial, inputs)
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

    def seed_jacobian(self, observables: Sequence[Expectation], share: Share) -> list[np.ndarray]:
        """Sets λ = Hψ for each observable, as one Jacobian row each. Returns their values."""
        if self._adjoints is None:
            self._adjoints = self.worker.backend.empty((len(observables), *self.state.shape))
            values = [
                self.readout.expect([observable], None, share.rotated(row), self._adjoints[row])
                for row, observable in enumerate(observables)
            ]
            self._values = list(self.worker.total(to_host(torch.stack(values))))
        return self._values

    def seed_vjp(
        self, measurements: Sequence[Measurement], cotangents: Sequence[np.ndarray], share: Share
    ) -> None:
        """Sets one λ, whose Jacobian row is the gradient of Re Σ cotangent × result."""
        self._adjoints = self.worker.backend.empty((1, *self.state.shape))
        self.readout.write_adjoint(measurements, cotangents, share, self._adjoints[0])

    def backward(self) -> Gradients:
        """The adjoint pass, which gives the Jacobian rows that were seeded."""
        adjoints, backend = self._adjoints, self.worker.backend
        assert adjoints is not None
        gradients = Gradients(np.zeros((len(self._inputs.angles), *adjoints.shape[:2])), {})
        steps = self._steps[self._program.first_trainable :]
        _check_reversible(math.prod(step.condition_number for step in steps), self.state.dtype)
        run = BackwardPass(self.worker, self.state, adjoints, gradients)
        for step in reversed(steps):
            step.backward(run)
        for sweep, overlaps in run.overlaps:
            sweep.pull_back(to_host(overlaps), gradients.angles)
        if self._program.initial.trainable:
            sums = backend.contract(self._product.upper, self._product.lower, adjoints)
            self._product.pull_back(*sums, gradients)
        arrays = {key: self.worker.total(array) for key, array in gradients.arrays.items()}
        return Gradients(self.worker.total(gradients.angles), arrays)


def _check_reversible(condition: float, dtype: torch.dtype) -> None:
    if condition > (limit := _MAX_CONDITION[dtype]):
        raise ValueError(
            "Adjoint differentiation must undo every gate, but the circuit's matrices are singular "
            f"or too far from unitary: their condition numbers multiply to {condition:.3g}, and "
            f"the limit is {limit:g}. Make them unitary, or use diff_method='parameter-shift'."
        )
