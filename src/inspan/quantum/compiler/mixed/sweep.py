"""The blocks of channels, and the tables by which kernels apply a sweep of them.

Its parameters are a row of reals for each batch element: [block, parity, 2, 2]. Passes are those of
any sweep. A stage is a few commuting blocks with independent flips. It visits each combination of
its `free` vectors, a corner, and there all entries that the flips lead to. A block's masks read the
same from all of those, so they pick its matrix once for each corner.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inspan.quantum.compiler.fusion import commute
from inspan.quantum.compiler.tables import (
    MASK,
    MAX_AXES,
    MAX_TILE_BITS,
    PASS,
    KernelShape,
    across_banks_first,
    record,
    swizzle,
)
from inspan.quantum.compiler.tiling import tile_blocks
from inspan.quantum.ir.gf2 import Span, parity, top_bit

PARAMETERS_PER_CHANNEL = 8
CHANNEL_STAGE = np.dtype(
    [
        ("free", "i4", (MAX_TILE_BITS,)),
        ("flips", "i4", (MAX_AXES,)),
        ("parameters", "i4", (MAX_AXES,)),
        ("masks", "i4", (MAX_AXES + 1,)),  # where each block's begin, and then where the last end
        ("blocks", "i4"),
        ("free_bits", "i4"),
        ("padding", "i4"),
    ]
)


class ChannelBlock(NamedTuple):
    """Two real 2 × 2 matrices for entries i and i ^ flip, where the first mask reads 0 from i.

    The second mask reads which matrix applies. Any others are conditions.
    """

    flip: int
    masks: tuple[int, ...]
    is_symmetric: bool  # whether the order within a pair does not matter, as for Pauli channels
    parameter: int = 0

    @property
    def reads(self) -> tuple[int, ...]:
        return self.masks[self.is_symmetric :]

    @property
    def ancilla(self) -> int:
        return 0

    def commutes_with(self, other: "ChannelBlock") -> bool:
        return commute(self.flip, self.reads, other.flip, other.reads)


@dataclass(frozen=True, eq=False)
class ChannelSweep:
    blocks: tuple[ChannelBlock, ...]


class ChannelTables(NamedTuple):
    passes: np.ndarray
    stages: np.ndarray
    masks: np.ndarray  # The local ones read the number of a corner.


def channel_tables(sweep: ChannelSweep, shape: KernelShape) -> ChannelTables:
    def stored(positions: Sequence[int]) -> list[int]:
        return [swizzle(position, shape.bank_bits) * shape.stride for position in positions]

    passes, stages, masks = [], list[tuple[object, ...]](), list[tuple[int, int]]()
    for tile, taken in tile_blocks(sweep.blocks, shape.tile):
        first = len(stages)
        for group in _stage_groups(taken, shape.axes):
            flips = [tile.local_flip(block.flip) for block in group]
            pivots = set(map(top_bit, Span(flips).basis))
            units = [1 << bit for bit in range(len(tile.basis)) if 1 << bit not in pivots]
            free, bounds = across_banks_first(units, shape.bank_bits), [len(masks)]
            for block in group:
                masks += [(mask, _on_corners(tile.local_mask(mask), free)) for mask in block.masks]
                bounds.append(len(masks))
            stage = record(
                CHANNEL_STAGE,
                free=stored(free),
                flips=stored(flips),
                parameters=[block.parameter for block in group],
                masks=bounds,
                blocks=len(group),
                free_bits=len(free),
            )
            stages.append(stage)
        ranges = {"first": first, "end": len(stages)}
        passes.append(record(PASS, basis=tile.basis, pivots=tile.pivots, **ranges))
    tables = np.array(passes, PASS), np.array(stages, CHANNEL_STAGE), np.array(masks, MASK)
    return ChannelTables(*tables)


def _stage_groups(blocks: Sequence[ChannelBlock], axes: int) -> Iterator[list[ChannelBlock]]:
    """Each takes the earliest blocks that commute with all those before them."""
    while blocks:
        group, later, span = list[ChannelBlock](), [], Span()
        for at, block in enumerate(blocks):
            fits = len(group) < axes and block.flip not in span
            if fits and all(map(block.commutes_with, blocks[:at])):
                group.append(block)
                span.add(block.flip)
            else:
                later.append(block)
        yield group
        blocks = later


def _on_corners(mask: int, free: Sequence[int]) -> int:
    return sum(parity(mask & vector) << bit for bit, vector in enumerate(free))
