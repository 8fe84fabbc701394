"""Sums of Pauli words, translated through a frame and sorted for the back ends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.measurements import PauliWords


class Share(NamedTuple):
    """One of `parts` slices of an observable's terms."""

    part: int = 0
    parts: int = 1

    def rotated(self, row: int) -> "Share":
        """Shifts by the Jacobian row, so that one-term observables spread over the shares."""
        return Share((self.part + row) % self.parts, self.parts)


WHOLE = Share()


@dataclass(frozen=True, eq=False)
class PauliSum:
    """Term k adds ±coefficient × ψ[j ^ flips[k]] to amplitude j, times i if imaginary[k].

    The sign is a minus where masks[k] reads 1 from j. Terms are sorted by flip, then by
    `imaginary`, so that those which share both can share one read of the state.
    """

    bits: int
    flips: np.ndarray
    masks: np.ndarray
    imaginary: np.ndarray
    words: np.ndarray  # the word that each term stands for
    signs: np.ndarray
    slabs: tuple["PauliSum", ...] = ()  # the same as each slab sees it, if it stays within them

    def __len__(self) -> int:
        return len(self.flips)

    def select(self, which: np.ndarray) -> "PauliSum":
        columns = self.flips, self.masks, self.imaginary, self.words, self.signs
        return PauliSum(self.bits, *(column[which] for column in columns))

    def with_slabs(self, frame: Frame) -> "PauliSum":
        def within(slab: Frame) -> PauliSum:
            masks = np.array(list(map(slab.local_mask, self.masks.tolist())), np.int64)
            return replace(self, bits=slab.local_bits, masks=masks)

        return replace(self, slabs=tuple(map(within, frame.slabs())))


def sorted_terms(lists: Sequence[PauliWords], frame: Frame) -> PauliSum:
    """Numbers the words of all `lists` consecutively. Their flips need not be local."""
    x = np.concatenate([words.x for words in lists])
    z = np.concatenate([words.z for words in lists])
    flips, masks = np.zeros((2, len(x)), np.int64)
    for wire, (flip, read) in enumerate(zip(frame.flips, frame.reads, strict=True)):
        flips ^= (x >> wire & 1) * flip
        masks ^= (z >> wire & 1) * frame.local_mask(read)
    ys = np.bitwise_count(x & z) % 4  # each Y brings a factor of -i
    order = np.lexsort((ys % 2, flips))
    signs = np.array([1.0, -1.0, -1.0, 1.0])[ys[order]]
    return PauliSum(frame.local_bits, flips[order], masks[order], ys[order] % 2, order, signs)
