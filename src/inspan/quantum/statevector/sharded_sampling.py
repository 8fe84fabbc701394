"""The buckets of sampling.py, for a sharded state.

They are the buckets of the unsharded state, wherever exchanges have moved their amplitudes. So a
seed draws the same samples on any number of members, and every member draws them all.
"""

import torch

from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import combinations_of
from inspan.quantum.ir.measurements import Probabilities
from inspan.quantum.statevector.host_readout import read_result
from inspan.quantum.statevector.worker import Worker


class ScatteredBuckets:
    def __init__(self, worker: Worker, state: torch.Tensor, layout: Frame, bits: int) -> None:
        assert worker.group
        self.bits = bits
        self._group, self._state, self._layout = worker.group, state, layout
        upper = tuple(reversed(range(bits, len(layout.flips))))
        self.weights = tensor_like(
            state, worker.total(read_result(worker.backend, layout, Probabilities(upper), state))
        )
        self._within, self._starts = (
            torch.from_numpy(combinations_of(flips)).to(state.device)
            for flips in (layout.flips[:bits], layout.flips[bits:])
        )

    def squares(self, elements: torch.Tensor, buckets: torch.Tensor) -> torch.Tensor:
        indices, bits = self._starts[buckets, None] ^ self._within, self._layout.local_bits
        amplitudes = self._state[elements[:, None], indices & (1 << bits) - 1]
        squares = torch.view_as_real(amplitudes).square_().sum(-1)
        squares.masked_fill_(indices >> bits != self._layout.shard.rank, 0)
        self._group.all_reduce(squares)
        return squares
