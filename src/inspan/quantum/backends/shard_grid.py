"""Where the amplitudes of some wires lie within a shard."""

from typing import NamedTuple

import numpy as np

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import bits_of, combinations_of, set_bits, top_bit


class Grid(NamedTuple):
    """The local indices origin ^ (any combination of `own` and `rest`).

    The outcome is the value of the wires. Vector own[k] toggles its bits changes[k], and those in
    `rest` leave it as it is.
    """

    origin: int | None  # None if the shard has none of the amplitudes
    own: list[int]
    rest: list[int]
    first_outcome: int
    changes: list[int]

    def outcomes(self, first: int, count: int) -> np.ndarray:
        """The outcomes of `count` combinations of `own`, a power of two that divides `first`."""
        outcome = self.first_outcome
        for bit in set_bits(first):
            outcome ^= self.changes[bit]
        return np.asarray(combinations_of(self.changes[: bits_of(count)]) ^ outcome)


def grid_within(frame: Frame, origin: int, own: list[int], rest: list[int]) -> Grid:
    """Own vector k toggles bit k of the outcome. If those are all local, they stay as they are."""
    leaving: list[tuple[int, int]] = []  # an echelon basis of the non-local vectors

    def reduced(vector: int, change: int) -> tuple[int, int]:
        for other, its_change in leaving:
            if vector & top_bit(other):
                vector, change = vector ^ other, change ^ its_change
        return vector, change

    staying: list[tuple[int, int]] = []
    for pair in [*((v, 0) for v in rest), *((v, 1 << k) for k, v in enumerate(own))]:
        pair = reduced(*pair)
        (staying if frame.is_local(pair[0]) else leaving).append(pair)
    origin, first_outcome = reduced(origin ^ frame.shard.rank << frame.local_bits, 0)
    return Grid(
        origin if frame.is_local(origin) else None,
        [vector for vector, change in staying if change],
        [vector for vector, change in staying if not change],
        first_outcome,
        [change for _, change in staying if change],
    )
