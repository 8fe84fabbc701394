"""The blocks that back ends apply, and the sweeps that they come in.

A sweep's parameters are a row of reals for each batch element: the 2 × 2 matrix of each pair block
(real and imaginary parts, by rows), then a phase for each term, in units of π. Its overlaps are the
four of each pair block (see rotations.py), then one for each term.
"""

from dataclasses import dataclass
from typing import NamedTuple

from inspan.quantum.compiler.rotations import Rotations

MAX_TERMS_PER_BLOCK = 256


def reads_of(flip: int, masks: tuple[int, ...], ancilla: int) -> tuple[int, ...]:
    """The masks that decide what a block commutes with. X on an ancilla needs no order of pairs."""
    return masks[1:] if flip == ancilla != 0 else masks


class PairBlock(NamedTuple):
    """A 2 × 2 matrix on amplitudes i and i ^ flip, for each index i that all masks read as 0.

    The flip changes what the first mask reads, and none of the others: they are conditions.
    """

    flip: int
    masks: tuple[int, ...]
    trainable: bool
    parameter: int  # where its matrix begins
    overlap: int  # where its overlaps begin
    # The axis of all its rotations, if they share one. For X and Y, just one overlap matters.
    axis: str | None = None
    ancilla: int = 0  # for forward mode's tiny rotations, the bit of their ancilla

    @property
    def flips_only_ancilla(self) -> bool:
        return self.flip == self.ancilla != 0

    @property
    def reads(self) -> tuple[int, ...]:
        return reads_of(self.flip, self.masks, self.ancilla)


class PhaseBlock(NamedTuple):
    """Multiplies amplitude i by exp(iπ Σ ±phase), with a minus where a term's mask reads 1.

    A term's overlap is Σ ±Im conj(λ) ψ.
    """

    masks: tuple[int, ...]
    trainable: bool
    parameter: int
    overlap: int

    @property
    def flip(self) -> int:
        return 0

    @property
    def ancilla(self) -> int:
        return 0

    @property
    def reads(self) -> tuple[int, ...]:
        return self.masks


Block = PairBlock | PhaseBlock


@dataclass(frozen=True, eq=False)
class Sweep:
    bits: int
    blocks: tuple[Block, ...]
    rotations: Rotations  # a run for each pair block, and the terms of the phase blocks

    @property
    def trainable(self) -> bool:
        return any(block.trainable for block in self.blocks)

    @property
    def overlap_count(self) -> int:
        return self.rotations.overlap_count
