"""Drawing basis states from states, on their device.

A draw picks a block of amplitudes by its weight, and then an amplitude within it. So the state is
read once, and needs no copy. Weights become integers before they are summed: those sums are exact
in any order, so a seed repeats on a GPU too, and what has no weight is never drawn.
"""

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.quantum.bits import ONE, combinations_of
from inspan.quantum.frame import Frame
from inspan.quantum.indexing import to_host

_MAX_BLOCK_BITS = 10
_MAX_TABLE_BITS = 22  # blocks in a state, unless that makes them too large
_CHUNK_AMPLITUDES = 1 << 22
_UNIFORM_BITS = 53


def draw(
    state: torch.Tensor, frame: Frame, owners: np.ndarray, uniforms: np.ndarray, shots: int
) -> np.ndarray:
    """An outcome from state[owner] for each owner, with the value of wire w in bit w.

    `uniforms` is [owner, 2], and `shots` is how many draws a whole sample gets.
    """
    bits = len(frame.flips)
    block_bits = _block_bits(bits, shots)
    blocks = torch.view_as_real(state)[:, : 1 << bits].unflatten(1, (-1, 1 << block_bits))
    rows = torch.from_numpy(owners).to(state.device)
    # As integers, since not every device has float64.
    fractions = torch.from_numpy((uniforms.T * 2**_UNIFORM_BITS).astype(np.int64)).to(state.device)
    indices = _pick(blocks.flatten(2).norm(dim=-1).square_(), rows, fractions[0]) << block_bits
    for first in range(0, len(rows), _CHUNK_AMPLITUDES >> block_bits) if block_bits else ():
        checkpoint()
        some = slice(first, first + (_CHUNK_AMPLITUDES >> block_bits))
        squares = blocks[rows[some], indices[some] >> block_bits].square_()
        each = torch.arange(len(squares), device=state.device)
        indices[some] += _pick(squares[..., 0] + squares[..., 1], each, fractions[1, some])
    return _wire_values(to_host(indices), frame)


def _block_bits(bits: int, shots: int) -> int:
    """Balances the work on all blocks against that on the blocks that are drawn."""
    balanced = min(max(bits - shots.bit_length(), 0) // 2, _MAX_BLOCK_BITS)
    return max(balanced, bits - _MAX_TABLE_BITS)


def _pick(weights: torch.Tensor, rows: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
    """For each of `rows`, a column of `weights` in proportion to its entry. Uses `weights` up."""
    # All rows share one running sum, in which each has a stretch of about this length.
    length = 1 << min(_UNIFORM_BITS, 62 - len(weights).bit_length())
    weights /= weights.sum(-1, keepdim=True)
    sums = weights.mul_(length).long().view(-1).cumsum_(0)
    ends = sums.view_as(weights)[:, -1]
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    targets = starts[rows] + _scale(fractions, (ends - starts)[rows])
    return torch.searchsorted(sums, targets, right=True) - rows * weights.shape[1]


def _scale(fractions: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
    """Nearly fraction × total / 2^53, and always below the total, with no overflow."""
    upper, lower = fractions >> 26, fractions & (1 << 26) - 1
    high, low = totals >> 27, totals & (1 << 27) - 1
    return upper * high + (upper * low >> 27) + (lower * high >> 26)


def _wire_values(indices: np.ndarray, frame: Frame) -> np.ndarray:
    """The frame is linear, so it can be looked up a byte of the index at a time."""

    def values_at(index: int) -> int:
        return sum(((read & index).bit_count() & 1) << w for w, read in enumerate(frame.reads))

    bits = len(frame.reads)
    values = np.full(len(indices), values_at(ONE))
    for first in range(0, bits, 8):
        table = combinations_of([values_at(1 << bit) for bit in range(first, first + 8)])
        values ^= table[indices >> first & 0xFF]
    return values
