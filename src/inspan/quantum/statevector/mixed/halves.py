"""An initial density matrix that is the product of two smaller ones, and their adjoint states."""

from functools import partial

import numpy as np
import torch

from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.backends.protocol import Halves
from inspan.quantum.backends.shard_grid import Grid
from inspan.quantum.backends.traces import CONJUGATES
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.statevector.worker import Worker


class MixedHalves:
    """Every shard holds both halves whole, and multiplies out its own part of the upper."""

    def __init__(self, worker: Worker, upper: torch.Tensor, lower: torch.Tensor) -> None:
        self._worker, self._wholes = worker, (upper, lower)
        size = upper.shape[1] >> worker.shard.bits
        self._first = size * worker.shard.rank
        self.halves: Halves = upper[:, self._first : self._first + size].contiguous(), lower

    def pull_back(self, adjoints: torch.Tensor) -> list[torch.Tensor]:
        """The λ of each half. On a shard, they are partial sums."""
        backend, own = self._worker.backend, []
        # An adjoint of traces halves its weights, and the contraction gives conjugates.
        twos = self._worker.constant("twos", partial(tensor_like, adjoints, np.full((1, 2), 2.0)))
        contracted = backend.contract(self.halves, adjoints)
        for sums, whole, first in zip(contracted, self._wholes, (self._first, 0), strict=True):
            own.append(backend.empty((len(adjoints), *whole.shape)))
            backend.clear(own[-1])
            units = [1 << bit for bit in range(bits_of(sums.shape[-1]))]
            grid, weights = Grid(first, units, [], 0, units), torch.view_as_real(sums)
            backend.add_traces_adjoint(CONJUGATES, grid, twos, weights, own[-1].flatten(0, 1))
        return own
