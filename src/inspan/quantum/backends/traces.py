"""The terms of a linear readout: signed sums of a state's entries, as traces of ρ are."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from inspan.core.lazy import cached_property
from inspan.quantum.ir.gf2 import ONE

TERM = np.dtype([("offset", "i8"), ("mask", "i8"), ("imaginary", "i8")])


@dataclass(frozen=True, eq=False)
class Traces:
    """For each outcome of a grid, a term sums over its indices XOR the term's offset.

    It takes the real or the imaginary parts, with a minus where its mask reads 1. Terms with the
    same offset are neighbours, and those with different offsets share no entry.
    """

    terms: np.ndarray
    batch_last: bool  # whether results are [outcome, term, batch], or else [batch, outcome, term]

    @classmethod
    def of(
        cls, offsets: ArrayLike, masks: ArrayLike, imaginary: ArrayLike, batch_last: bool = False
    ) -> "Traces":
        terms = np.zeros(np.size(offsets), TERM)
        terms["offset"], terms["mask"], terms["imaginary"] = offsets, masks, imaginary
        return cls(terms, batch_last)

    def __len__(self) -> int:
        return len(self.terms)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each group of terms with one offset begins, and then where the last ends."""
        return np.flatnonzero(np.diff(self.terms["offset"], prepend=-1, append=-1))

    def strides(self, batch_size: int, outcomes: int) -> tuple[int, int]:
        """Of flat results: from one batch element to the next, and from one term to the next."""
        return (1, batch_size) if self.batch_last else (outcomes * len(self), 1)


REAL_PARTS = Traces.of([0], [0], [0])
BOTH_PARTS = Traces.of([0, 0], [0, 0], [0, 1])
CONJUGATES = Traces.of([0, 0], [0, ONE], [0, 1])
