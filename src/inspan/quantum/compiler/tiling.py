"""Dividing a sweep, or a sum of Pauli words, into few passes over memory.

A pass loads the state one tile at a time. A tile is all indices that differ from some base by a
combination of the tile's basis vectors. Any block whose flip is such a combination can be applied
within it, however many wires it has: conditions and phases need no room in the tile.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from inspan.quantum.compiler.fusion import commute
from inspan.quantum.ir.gf2 import Span, parity, top_bit

MAX_BLOCKS_PER_PASS = 64
# So many flips fit in one tile of a large state, on every back end.
FLIPS_IN_A_PASS = 8
# How many blocks a pass steps over in search of more. A bound keeps planning linear in time.
_LOOKAHEAD = 96


class Tiled(Protocol):
    """A block of any kind, or a bundle of them."""

    @property
    def flip(self) -> int: ...

    @property
    def reads(self) -> tuple[int, ...]: ...

    @property
    def ancilla(self) -> int: ...


_Block = TypeVar("_Block", bound=Tiled)


class TileShape(NamedTuple):
    state_bits: int
    bits: int
    contiguous_bits: int  # every tile has this many of the lowest bits, so that it loads quickly
    lane_bits: int = 0  # 2^this neighbouring tiles load together, and get the lowest spare bits


class Tile:
    """Position p within a tile is the index base ^ (the basis vectors that p's bits select)."""

    def __init__(self, span: Span, shape: TileShape) -> None:
        taken = sum(map(top_bit, span.basis))
        spare = [1 << bit for bit in range(shape.state_bits) if not taken >> bit & 1]
        for vector in spare[shape.lane_bits :][: shape.bits - len(span)]:
            span.add(vector)
        self.basis = span.basis
        self._pivots = [top_bit(vector) for vector in self.basis]

    @property
    def pivots(self) -> int:
        """The bases of the tiles are the indices that have none of these bits."""
        return sum(self._pivots)

    def local_flip(self, flip: int) -> int:
        return sum(1 << bit for bit, pivot in enumerate(self._pivots) if flip & pivot)

    def local_mask(self, mask: int) -> int:
        """`mask` on positions in the tile. XOR its parity with that of `mask` on the base."""
        return sum(parity(mask & vector) << bit for bit, vector in enumerate(self.basis))


def tile_blocks(blocks: Sequence[_Block], shape: TileShape) -> Iterator[tuple[Tile, list[_Block]]]:
    """Each pass takes the earliest blocks that fit, and later ones that commute past the rest."""
    waiting = deque(blocks)
    while waiting:
        span = _lowest_bits(shape)
        taken: list[_Block] = []
        skipped: list[_Block] = []
        obstacles: list[tuple[int, tuple[int, ...]]] = []
        while waiting and len(skipped) < _LOOKAHEAD and len(taken) < MAX_BLOCKS_PER_PASS:
            block = waiting.popleft()
            flip, reads = block.flip, block.reads
            if _fits(block, span, shape.bits) and all(
                commute(flip, reads, *other) for other in obstacles
            ):
                span.add(flip)
                if block.ancilla:
                    span.add(block.ancilla)
                taken.append(block)
            else:
                skipped.append(block)
                obstacles.append((flip, reads))
        waiting.extendleft(reversed(skipped))
        yield Tile(span, shape), taken


def tile_flips(flips: np.ndarray, shape: TileShape) -> Iterator[tuple[Tile, np.ndarray]]:
    """Yields tiles, each with the indices of the `flips` in its span. Flips may be reordered."""
    waiting = np.arange(len(flips))
    while len(waiting):
        span = _lowest_bits(shape)
        remainders = flips[waiting] >> len(span) << len(span)
        while len(span) < shape.bits and remainders.any():
            # Greedily add the vector that covers the most flips, and the lowest one on a tie.
            candidates, counts = np.unique(remainders[remainders != 0], return_counts=True)
            vector = int(candidates[counts.argmax()])
            span.add(vector)
            remainders = np.where(remainders & top_bit(vector), remainders ^ vector, remainders)
        yield Tile(span, shape), waiting[remainders == 0]
        waiting = waiting[remainders != 0]


def _fits(block: Tiled, span: Span, bits: int) -> bool:
    """A tiny block brings its ancilla, with which a tile serves gates and their tangents alike."""
    if not block.ancilla:
        return len(span) < bits or block.flip in span
    return len(span) + len(Span(map(span.remainder, (block.flip, block.ancilla)))) <= bits


def _lowest_bits(shape: TileShape) -> Span:
    return Span(1 << bit for bit in range(shape.contiguous_bits))
