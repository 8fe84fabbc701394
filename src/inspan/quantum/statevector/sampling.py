"""Drawing basis states from states, on their device.

A draw picks a bucket of amplitudes by its weight, and then an amplitude within it. So the state is
read once, and needs no copy. Weights become integers before they are summed: those sums are exact
in any order, so a seed repeats on a GPU too, and what has no weight is never drawn.
"""

from typing import Protocol

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.quantum.backends.indexing import to_host
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import ONE, combinations_of
from inspan.quantum.statevector.sharded_sampling import ScatteredBuckets
from inspan.quantum.statevector.worker import Worker

_MIN_BUCKET_BITS = 3  # Smaller buckets do not repay the second level.
_MAX_BUCKET_BITS = 10
_MAX_TABLE_BITS = 22  # buckets in a state, unless that makes them too large
_CHUNK_AMPLITUDES = 1 << 22
_UNIFORM_BITS = 53


class Buckets(Protocol):
    """A batch of states, cut into buckets of 2^bits amplitudes."""

    bits: int
    weights: torch.Tensor  # [batch, bucket]

    def squares(self, elements: torch.Tensor, buckets: torch.Tensor) -> torch.Tensor:
        """[draw, amplitude] of the probabilities within each of these buckets."""


class _WholeBuckets:
    def __init__(self, state: torch.Tensor, state_bits: int, bits: int) -> None:
        self.bits = bits
        amplitudes = torch.view_as_real(state)[:, : 1 << state_bits]
        self._buckets = amplitudes.unflatten(1, (-1, 1 << bits)).flatten(2)
        self.weights = self._buckets.norm(dim=-1).square_()

    def squares(self, elements: torch.Tensor, buckets: torch.Tensor) -> torch.Tensor:
        squares: torch.Tensor = self._buckets[elements, buckets].square_()
        return squares[:, 0::2] + squares[:, 1::2]


def buckets_of(worker: Worker, state: torch.Tensor, layout: Frame, shots: int) -> Buckets:
    """The buckets for one round of draws, in which each state gets at most `shots`."""
    bits = _bucket_bits(len(layout.flips), shots)
    if worker.group:
        return ScatteredBuckets(worker, state, layout, bits)
    return _WholeBuckets(state, len(layout.flips), bits)


class Sampler:
    def __init__(self, buckets: Buckets, frame: Frame) -> None:
        self._buckets, self._frame = buckets, frame
        self.totals = to_host(buckets.weights.sum(-1))

    def draw(self, owners: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Draws one outcome from each state that `owners` names, with wire w in bit w.

        `uniforms` is [owner, 2]. No total may be 0 or NaN.
        """
        device, bucket_bits = self._buckets.weights.device, self._buckets.bits
        rows = torch.from_numpy(owners).to(device)
        fractions = _fractions(uniforms).to(device)
        buckets = _pick_from_rows(self._buckets.weights, rows, fractions[:, 0])
        indices, step = buckets << bucket_bits, max(_CHUNK_AMPLITUDES >> bucket_bits, 1)
        for first in range(0, len(rows), step) if bucket_bits else ():
            checkpoint()
            some = slice(first, first + step)
            squares = self._buckets.squares(rows[some], buckets[some])
            indices[some] += _pick_from_each(squares, fractions[some, 1])
        return _wire_values(to_host(indices), self._frame)


def draw_from(probabilities: np.ndarray, owners: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """As `Sampler.draw`, from a table [batch, outcome] on the host. It takes one number a draw."""
    weights, rows = torch.from_numpy(probabilities), torch.from_numpy(owners)
    return to_host(_pick_from_rows(weights, rows, _fractions(uniforms)))


def _fractions(uniforms: np.ndarray) -> torch.Tensor:
    """As integers, since not every device has float64."""
    return torch.from_numpy((uniforms * 2**_UNIFORM_BITS).astype(np.int64))


def _bucket_bits(bits: int, shots: int) -> int:
    """Balances the work on all buckets against that on the buckets that are drawn."""
    balanced = min((bits - shots.bit_length() + 3) // 2, _MAX_BUCKET_BITS, bits)
    balanced = balanced if balanced >= _MIN_BUCKET_BITS else 0
    return max(balanced, bits - _MAX_TABLE_BITS)


def _pick_from_rows(
    weights: torch.Tensor, rows: torch.Tensor, fractions: torch.Tensor
) -> torch.Tensor:
    """Draws a column by weight for each of `rows`. One cumulative sum serves all rows."""
    bits = min(_UNIFORM_BITS, 62 - len(weights).bit_length())
    sums = _integers(weights, bits).view(-1).cumsum_(0)
    ends = sums.view_as(weights)[:, -1]
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    targets = starts[rows] + _scale(fractions, (ends - starts)[rows])
    return torch.searchsorted(sums, targets, right=True) - rows * weights.shape[1]


def _pick_from_each(weights: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
    sums = _integers(weights, _UNIFORM_BITS).cumsum_(-1)
    return torch.searchsorted(sums, _scale(fractions, sums[:, -1])[:, None], right=True)[:, 0]


def _integers(weights: torch.Tensor, bits: int) -> torch.Tensor:
    """Rounds each row to integers in the same proportions, with a sum near 2^bits."""
    return (weights / weights.sum(-1, keepdim=True)).mul_(1 << bits).long()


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
