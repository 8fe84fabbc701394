"""The initial product state of a program, and its gradient.

The state is a Kronecker product, which is built as two small halves and then multiplied out in one
pass. Going backward, one pass contracts the adjoint state with each half.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.backends.protocol import Halves
from inspan.quantum.compiler.steps import InitialState
from inspan.quantum.ir.circuit import PREPARE
from inspan.quantum.statevector.inputs import DeviceInputs
from inspan.quantum.statevector.worker import Worker


class ProductState:
    def __init__(self, worker: Worker, initial: InitialState, inputs: DeviceInputs) -> None:
        self._backend, self._initial, self._inputs = worker.backend, initial, inputs
        runs, prepared = len(initial.rotations.runs), initial.prepared
        bits = runs + (len(prepared.wires) if prepared else 0)
        self._split = max(runs - (bits + 1) // 2, 0)  # the runs of the upper half
        # The half that has the top bits. Kernels vectorise along the lower one, so a StatePrep of
        # all wires goes there.
        self._top = 0 if self._split or (prepared and runs) else 1
        size = 1 << (bits if self._top else bits - runs + self._split) - initial.shard.bits
        self._own = slice(size * initial.shard.rank, size * (initial.shard.rank + 1))

        def amplitudes(part: slice) -> torch.Tensor:
            assert prepared
            array = self._amplitudes()[:, part].astype(complex, copy=False)
            return tensor_like(self._backend.empty((0,)), array)

        # Prepared amplitudes that are a half by themselves may be large, so they are not copied.
        self._is_plain_half = bool(prepared) and not self._split
        self._whole = self._built(
            worker.constant(("head", prepared), lambda: amplitudes(slice(None)))
            if prepared and self._split
            else None
        )
        own = list(self._whole)
        if self._is_plain_half:
            own[self._top] = worker.constant(("half", prepared), lambda: amplitudes(self._own))
        elif initial.shard.bits:
            own[self._top] = own[self._top][:, self._own].contiguous()
        self.halves: Halves = own[0], own[1]

    def pull_back(self, adjoints: torch.Tensor, overlaps: torch.Tensor) -> dict[int, np.ndarray]:
        """Writes its runs' overlaps. Returns the gradient of prepared amplitudes, if trainable."""
        contracted = list(self._backend.contract(self.halves, adjoints))
        own, prepared = contracted[self._top], self._initial.prepared
        after = (own.shape[-1] << self._initial.shard.bits) - self._own.stop
        if self._initial.shard.bits and not self._is_plain_half:
            contracted[self._top] = pad(own, (self._own.start, after))
        upper, lower = contracted
        self._backend.factor_overlaps(self._whole, (upper, lower), self._split, overlaps)
        if not (prepared and prepared.trainable):
            return {}
        if self._is_plain_half:
            sums = np.pad(to_host(own), [(0, 0), (0, 0), (self._own.start, after)])
        else:
            of_runs, _ = self._built(None)
            sums = to_host((upper.unflatten(-1, (-1, of_runs.shape[1])) * of_runs[:, None]).sum(-1))
        return {prepared.inputs[0]: self._array_gradient(2 * sums)}

    def _amplitudes(self) -> np.ndarray:
        """For a density matrix, these are its entries."""
        prepared = self._initial.prepared
        assert prepared
        array = self._inputs.arrays[prepared.inputs[0]]
        if self._initial.mixed and prepared.name == PREPARE:
            array = array[:, :, None] * array[:, None].conj()
        return array.reshape(len(array), -1)

    def _array_gradient(self, of_amplitudes: np.ndarray) -> np.ndarray:
        prepared = self._initial.prepared
        assert prepared
        if not self._initial.mixed:
            return of_amplitudes
        array = self._inputs.arrays[prepared.inputs[0]]
        entries = of_amplitudes.reshape(*of_amplitudes.shape[:2], -1, array.shape[-1])
        if prepared.name != PREPARE:
            return entries
        return np.asarray(((entries + entries.conj().mT) @ array.conj()[..., None])[..., 0])

    def _built(self, head: torch.Tensor | None) -> Halves:
        rotations, inputs = self._initial.rotations, self._inputs
        elements = max(inputs.elements_for(rotations), 1 if head is None else len(head))
        return self._backend.halves(rotations, inputs.angles, elements, head, self._split)
