"""Bundles of forward mode's tiny blocks, for kernels that can apply a bundle in one stage.

Such a block has a cosine of 1, and what it adds to ψ is below rounding. So a kernel need only add
a multiple of ψ, where the ancilla is 0, to the tangent, where it is 1.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from inspan.quantum.compiler.sweep import Block, PairBlock
from inspan.quantum.ir.gf2 import ONE, Span, parity

# Their signed sums cost as much as a few blocks.
_MIN_DIAGONAL_BLOCKS = 4


class WireCoupling(NamedTuple):
    """Tiny rotations of one pair of states, and the block just before them on the same pairs."""

    in_plane: PairBlock  # about X and Y
    along_z: PairBlock | None = None  # on the second state
    before: PairBlock | None = None

    @property
    def ancilla(self) -> int:
        return self.in_plane.ancilla

    @property
    def flip(self) -> int:
        return self.in_plane.flip ^ self.ancilla

    @property
    def reads(self) -> tuple[int, ...]:
        return self.in_plane.masks

    @property
    def axis(self) -> str | None:
        """X or Y, if it is just a rotation about that axis without conditions, and its tangent."""
        tiny = self.in_plane
        is_simple = not (self.along_z or tiny.trainable) and len(tiny.masks) == 1
        return tiny.axis if is_simple and self.before and self.before.axis == tiny.axis else None


class DiagonalCoupling(NamedTuple):
    """The tangents of diagonal gates. Each flips only the ancilla, under one condition or none."""

    blocks: tuple[PairBlock, ...]
    reads: tuple[int, ...]  # the conditions, with 0 for a block that has none

    @property
    def ancilla(self) -> int:
        return self.blocks[0].ancilla

    @property
    def flip(self) -> int:
        return self.ancilla


Bundle = Block | WireCoupling | DiagonalCoupling


def bundled(blocks: Sequence[Block]) -> list[Bundle]:
    return list(_gather_diagonals(_gather_wires(blocks)))


def _gather_wires(blocks: Sequence[Block]) -> list[Bundle]:
    bundles: list[Bundle] = []
    for block, following in zip_longest(blocks, blocks[1:]):
        last = bundles[-1] if bundles else None
        if isinstance(last, WireCoupling) and block is last.along_z:
            continue
        if not (isinstance(block, PairBlock) and block.ancilla and not block.flips_only_ancilla):
            bundles.append(block)
            continue
        coupling = WireCoupling(block, _along_z(following, block))
        if isinstance(last, PairBlock) and (last.flip, last.masks) == (coupling.flip, block.masks):
            bundles[-1] = coupling._replace(before=last)
        else:
            bundles.append(coupling if coupling.along_z else block)
    return bundles


def _along_z(block: Block | None, in_plane: PairBlock) -> PairBlock | None:
    """`block`, if it is the tiny rotation about Z of the same pairs as `in_plane`."""
    if not (isinstance(block, PairBlock) and block.flip == block.ancilla == in_plane.ancilla):
        return None
    select, *conditions = in_plane.masks
    return block if set(block.reads) == {select ^ ONE, *conditions} else None


def _gather_diagonals(bundles: Sequence[Bundle]) -> Iterator[Bundle]:
    """Holds them back for as long as they commute with what follows."""
    held: list[PairBlock] = []
    read = Span()
    for bundle in bundles:
        if (
            isinstance(bundle, PairBlock)
            and bundle.flips_only_ancilla
            and not bundle.trainable
            and len(bundle.reads) <= 1
            and (bundle.reads or held)
        ):
            held.append(bundle)
            read.add(sum(bundle.reads) & ~ONE)
            continue
        if any(parity(bundle.flip & mask) for mask in read.basis):
            yield from _diagonals(held)
            held, read = [], Span()
        yield bundle
    yield from _diagonals(held)


def _diagonals(blocks: Sequence[PairBlock]) -> Iterator[Bundle]:
    for ancilla in sorted({block.ancilla for block in blocks}):
        own = tuple(block for block in blocks if block.ancilla == ancilla)
        if len(own) < _MIN_DIAGONAL_BLOCKS:
            yield from own
        else:
            yield DiagonalCoupling(own, tuple(sum(block.reads) for block in own))
