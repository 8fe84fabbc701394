"""Where the amplitudes of some wires lie within a shard."""

from typing import NamedTuple

import numpy as np

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import Span, bits_of, combinations_of, set_bits, top_bit
from inspan.quantum.ir.measurements import Controls, Wires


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

    def part(self, first: int, count: int) -> "Grid":
        """The grid of `count` combinations of `own`, a power of two that divides `first`."""
        assert self.origin is not None
        origin, outcome, bits = self.origin, self.first_outcome, bits_of(count)
        for bit in set_bits(first):
            origin, outcome = origin ^ self.own[bit], outcome ^ self.changes[bit]
        return Grid(origin, self.own[:bits], self.rest, outcome, self.changes[:bits])

    def outcomes(self) -> np.ndarray:
        """The outcome of each combination of `own`."""
        return np.asarray(combinations_of(self.changes) ^ self.first_outcome)


def grid_of(frame: Frame, wires: Wires, controls: Controls = ()) -> Grid:
    """The grid of `wires`, in the part of the state where `controls` have their values."""
    origin = frame.origin ^ frame.flip(wire for wire, value in controls if value)
    own = [frame.flips[wire] for wire in reversed(wires)]
    fixed = {*wires, *(wire for wire, _ in controls)}
    # Any basis of the other wires will do, and the reduced one reads memory most in order.
    rest = Span(flip for wire, flip in enumerate(frame.flips) if wire not in fixed).basis
    return grid_within(frame, origin, own, rest)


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
