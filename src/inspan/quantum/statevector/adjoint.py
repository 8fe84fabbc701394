"""The adjoint method, on a state or a shard of one. It is written once, above the back ends.

Every gradient starts from an adjoint state λ, for which the output changes by 2 Re <λ|dψ>. The
adjoint pass undoes the program on ψ and λ together, and gets each step's derivative on the way.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from inspan.quantum.backends import MAX_PADDING_BITS
from inspan.quantum.backends.indexing import to_host
from inspan.quantum.compiler.paulis import WHOLE, Share
from inspan.quantum.compiler.program import Program
from inspan.quantum.ir.circuit import Gradients, Inputs
from inspan.quantum.ir.measurements import Expectation, Measurement
from inspan.quantum.statevector import states
from inspan.quantum.statevector.inputs import DeviceInputs
from inspan.quantum.statevector.mixed.checkpoints import Checkpoints, required_checkpoints
from inspan.quantum.statevector.mixed.halves import MixedHalves
from inspan.quantum.statevector.mixed.readout import MixedReadout
from inspan.quantum.statevector.passes import BackwardPass, ForwardPass
from inspan.quantum.statevector.product_state import ProductState
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.steps import forward
from inspan.quantum.statevector.worker import Worker

# Undoing matrices that are not unitary multiplies rounding errors by their condition numbers.
_MAX_CONDITION = {torch.complex128: 1e5, torch.complex64: 1e2}
_HALF_SHARE = 64  # A half may have this fraction of the spare memory.


class FinalStates:
    """Runs a program on a batch, and holds the final states. The adjoint pass uses them up.

    The methods that take NumPy arrays or return them wrap those that stay on the device.
    """

    def __init__(
        self,
        worker: Worker,
        program: Program,
        inputs: Inputs | DeviceInputs,
        reversible: bool,
        spare_bytes: int = 0,
    ) -> None:
        """`reversible` is whether a gradient may follow. `spare_bytes` is for more checkpoints."""
        self.worker, self.spare_bytes = worker, spare_bytes
        self._program = program
        if isinstance(inputs, Inputs):
            inputs = DeviceInputs.of(worker.backend, inputs)
        self._inputs, self._angles = inputs, inputs.angles
        self._adjoints: torch.Tensor | None = None
        self._values: list[np.ndarray] = []

        self._product, self._halves = initial_product(
            worker, program, inputs, reversible, spare_bytes
        )
        self.state: torch.Tensor = states.initial_states(
            worker.backend, self._product, inputs.batch_size, program.frame.local_bits
        )
        self._checkpoints = Checkpoints(worker.backend, self.state, program.restored)
        first = program.first_trainable if reversible else len(program.steps)
        self._steps = [
            forward(program.steps[at], ForwardPass(worker, inputs, self.state, at >= first))
            for at in self._checkpoints.advance(0, len(program.steps), reversible and self._copies)
        ]

    @property
    def readout(self) -> Readout:
        frame, trailing = self._program.frame, self._program.trailing
        if not self._program.initial.mixed:
            return Readout(self.worker, frame, self.state)
        strengths = self._inputs.strengths(trailing.rows)
        return MixedReadout(self.worker, frame, self.state, trailing, strengths)

    @property
    def nbytes(self) -> int:
        adjoints = 0 if self._adjoints is None else self._adjoints.nbytes
        saved = self._checkpoints.nbytes + sum(step.saved_bytes for step in self._steps)
        return self.state.nbytes + adjoints + saved + sum(half.nbytes for half in self._halves)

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
        derivatives, run = self.pull_back()
        backend = self.worker.backend
        angles = backend.numbers((len(self._angles), *derivatives.shape[1:]))
        backend.combine(self._program.angle_sums, derivatives.flatten(1), angles.flatten(1))
        arrays = {key: self.worker.total(array) for key, array in run.arrays.items()}
        totals = self.worker.total(to_host(angles))
        run.strengths.add_to(totals, self.worker)
        return Gradients(totals, arrays)

    def seed_rows(
        self, observables: Sequence[Expectation], values: torch.Tensor, share: Share = WHOLE
    ) -> None:
        """As `seed_jacobian`, but it writes the values [row, batch]."""
        adjoints, readout = self._new_adjoints(len(observables)), self.readout
        for row, observable in enumerate(observables):
            readout.write_row(observable, share.rotated(row), values[row], adjoints[row])

    def seed_flat(self, measurements: Sequence[Measurement], cotangents: torch.Tensor) -> None:
        """As `seed_vjp`, from flat cotangents."""
        self.readout.write_flat_adjoint(measurements, cotangents, self._new_adjoints(1)[0])

    def pull_back(self, weights: torch.Tensor | None = None) -> tuple[torch.Tensor, BackwardPass]:
        """The adjoint pass. On a shard, it gives partial sums.

        Returns the derivatives [θ, row, batch] by the program's `undone_rotations`, times
        weights[batch], and the finished pass, which has those that the host adds up.
        """
        adjoints, backend = self._adjoints, self.worker.backend
        assert adjoints is not None
        rotations = self._program.undone_rotations
        overlaps = backend.numbers((rotations.overlap_count, *adjoints.shape[:2]))
        self._undo(run := BackwardPass(self.worker, self.state, adjoints, overlaps))
        return backend.differentiate(rotations, self._angles, overlaps, weights), run

    @property
    def _copies(self) -> int:
        """How many checkpoints it may hold. Shards must agree, so it assumes the most padding."""
        size = self.state.itemsize << max(self._program.frame.local_bits, MAX_PADDING_BITS)
        required = required_checkpoints(len(self._program.restored), size)
        return required + self.spare_bytes // (size * max(len(self.state), 1))

    def _undo(self, run: BackwardPass) -> None:
        program, first = self._program, self._program.first_trainable
        conditions = (step.condition_number for step in self._steps[first:])
        _check_reversible(math.prod(conditions), self.state.dtype)
        restored = set(program.restored)
        for position in reversed(range(first, len(self._steps))):
            if position in restored:
                self._restore(position, run.worker)
            self._steps[position].backward(run)
        if not program.initial.trainable:
            return
        if isinstance(self._product, ProductState):
            run.arrays |= self._product.pull_back(run.adjoints, run.overlaps)
            return
        pairs = zip(self._halves, self._product.pull_back(run.adjoints), strict=True)
        for half, adjoints in reversed(list(pairs)):
            overlaps = run.take_overlaps(half._program.undone_rotations.overlap_count)
            alone = run.worker._replace(group=None)
            half._undo(
                replace(run, worker=alone, state=half.state, adjoints=adjoints, overlaps=overlaps)
            )

    def _restore(self, position: int, worker: Worker) -> None:
        start = partial(worker.backend.expand, self._product.halves, self.state)
        for at in self._checkpoints.restore(position, self._copies, start):
            forward(self._program.steps[at], ForwardPass(worker, self._inputs, self.state))

    def _new_adjoints(self, rows: int) -> torch.Tensor:
        self._adjoints = self.worker.backend.empty((rows, *self.state.shape))
        return self._adjoints


def initial_product(
    worker: Worker,
    program: Program,
    inputs: DeviceInputs,
    reversible: bool = False,
    spare_bytes: int = 0,
) -> tuple[ProductState | MixedHalves, list[FinalStates]]:
    """The product that a program begins with, and the runs of any programs that make its halves."""
    if not program.halves:
        return ProductState(worker, program.initial, inputs), []
    alone, spare_bytes = worker._replace(group=None), spare_bytes // _HALF_SHARE
    halves = [FinalStates(alone, half, inputs, reversible, spare_bytes) for half in program.halves]
    return MixedHalves(worker, *(half.state for half in halves)), halves


def _check_reversible(condition: float, dtype: torch.dtype) -> None:
    if condition > (limit := _MAX_CONDITION[dtype]):
        raise ValueError(
            "Adjoint differentiation must undo every gate, but the circuit's matrices are singular "
            f"or too far from unitary: their condition numbers multiply to {condition:.3g}, and "
            f"the limit is {limit:g}. Make them unitary, or use diff_method='parameter-shift'."
        )
