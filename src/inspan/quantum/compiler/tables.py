"""The tables that the CPU and CUDA kernels interpret, so that a new circuit compiles nothing.

A sweep is a list of passes, and a pass a list of stages.

A stage of pair blocks visits the positions origin ^ (any combination of its `free` vectors): just
those that meet its conditions, so kernels test nothing per amplitude. The origin depends on the
tile, through the stage's shifts. A shift is a mask and an offset. Each shift whose mask reads 1
from the tile's base XORs its offset into the origin.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from inspan.quantum.compiler.couplings import Bundle, DiagonalCoupling, WireCoupling, bundled
from inspan.quantum.compiler.fusion import commute
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.rotations import AXIS_X, AXIS_Y, OVERLAPS_PER_RUN
from inspan.quantum.compiler.sweep import Block, PairBlock, PhaseBlock, Sweep
from inspan.quantum.compiler.tiling import Tile, TileShape, tile_blocks, tile_flips
from inspan.quantum.ir.circuit import Circuit
from inspan.quantum.ir.gf2 import Span, parity

MAX_TILE_BITS = 12
MAX_AXES = 4
_TABLE_BYTES = 128  # for each gate and each angle

# The kinds of stage.
PAIR = 0  # one pair block
AXES = 1  # up to MAX_AXES commuting pair blocks without conditions, on amplitudes in registers
PHASE = 2  # one phase block
# Stages of couplings.py. The last of their flips is the ancilla's.
WIRE_COUPLING = 3  # one `WireCoupling`, whose blocks may be ABSENT
AXES_COUPLING = 4  # two of them about the same axis: both blocks before, and then both tiny ones
DIAGONAL_COUPLING = 5  # Its masks are each block's condition, and then where each matrix begins.

SKIP = -1  # as the offset of a shift: where its mask reads 1, no pair of the tile takes part
UNMEASURED = -1  # as the overlap of a block that is not trainable
ABSENT = -1  # as the parameter of a block
ANY_AXIS = -1  # as the axis of a stage, unless all its rotations are about X or all about Y

PASS = np.dtype(
    [
        ("basis", "i8", (MAX_TILE_BITS,)),
        ("pivots", "i8"),
        ("first", "i4"),  # its stages, or its groups
        ("end", "i4"),
        ("first_overlap", "i4"),
        ("overlaps", "i4"),
    ]
)
STAGE = np.dtype(
    [
        ("free", "u2", (MAX_TILE_BITS,)),
        ("kind", "i2"),
        ("free_bits", "i2"),
        ("blocks", "i2"),
        ("axis", "i2"),
        ("first", "i4"),  # its shifts, or its terms
        ("end", "i4"),
        ("flips", "i4", (MAX_AXES,)),
        ("parameters", "i4", (MAX_AXES,)),
        ("overlaps", "i4", (MAX_AXES,)),  # counted from the pass's first
    ]
)
# A shift, with its offset; or a term, with its local mask.
MASK = np.dtype([("mask", "i8"), ("local", "i8")])
# Pauli terms that read the same partner amplitude.
GROUP = np.dtype([("flip", "i4"), ("imaginary", "i4"), ("first", "i4"), ("end", "i4")])


class KernelShape(NamedTuple):
    tile: TileShape
    axes: int = 1  # pair blocks per stage, up to MAX_AXES
    bank_bits: int = 0  # 2^this neighbouring amplitudes span the banks of shared memory
    stride: int = 1  # of the stored amplitudes: 1 to count slots, or their size to count bytes
    pads: bool = True  # whether a lone block without conditions makes a stage of AXES too
    couples: bool = False  # whether the kernels have the kinds of stage for couplings


class SweepTables(NamedTuple):
    passes: np.ndarray
    stages: np.ndarray
    masks: np.ndarray
    overlap_order: np.ndarray  # where each of the kernels' overlaps belongs among the sweep's


class PauliTables(NamedTuple):
    passes: np.ndarray
    groups: np.ndarray
    masks: np.ndarray  # one for each term


def table_bytes(circuit: Circuit) -> int:
    """An estimate for the parameters and overlaps that go with one state."""
    return _TABLE_BYTES * (len(circuit) + circuit.angle_count)


def swizzle(position: int, bank_bits: int) -> int:
    """Where a position is stored. Folding the upper bits into the lowest spreads strided reads."""
    folded = 0
    for shift in range(bank_bits, MAX_TILE_BITS, bank_bits) if bank_bits else ():
        folded ^= position >> shift
    return position ^ (folded & ((1 << bank_bits) - 1))


def sweep_tables(sweep: Sweep, shape: KernelShape) -> SweepTables:
    passes = []
    stages: list[tuple[object, ...]] = []
    masks: list[tuple[int, int]] = []
    overlap_order: list[int] = []
    bundles = bundled(sweep.blocks) if shape.couples else sweep.blocks
    for tile, taken in tile_blocks(bundles, shape.tile):
        first_stage = len(stages)
        measured: list[int] = []
        for group in _stage_groups(taken, shape.axes):
            kind, flips, free, stage_masks = _lay_out(group, tile, shape)
            blocks = _listed_blocks(group)
            stage = record(
                STAGE,
                kind=kind,
                free=free,
                free_bits=len(free),
                blocks=len(blocks),
                axis=_shared_axis(group),
                first=len(masks),
                end=len(masks) + len(stage_masks),
                flips=flips,
                parameters=[block.parameter if block else ABSENT for block in blocks],
                overlaps=[_reserve_overlaps(block, measured) for block in blocks],
            )
            stages.append(stage)
            masks += stage_masks
        overlaps = {"first_overlap": len(overlap_order), "overlaps": len(measured)}
        passes.append(_pass(tile, first=first_stage, end=len(stages), **overlaps))
        overlap_order += measured
    tables = np.array(passes, PASS), np.array(stages, STAGE), np.array(masks, MASK)
    return SweepTables(*tables, np.array(overlap_order, int))


def pauli_tables(terms: PauliSum, shape: TileShape) -> PauliTables:
    keys = 2 * terms.flips + terms.imaginary
    bounds = [0, *(np.flatnonzero(np.diff(keys)) + 1).tolist(), len(terms)]
    ranges = list(pairwise(bounds))
    passes = []
    groups: list[tuple[int, ...]] = []
    masks = np.zeros(len(terms), MASK)
    masks["mask"] = terms.masks
    for tile, chosen in tile_flips(terms.flips[bounds[:-1]], shape):
        passes.append(_pass(tile, first=len(groups), end=len(groups) + len(chosen)))
        for first, end in (ranges[group] for group in chosen):
            flip = tile.local_flip(int(terms.flips[first]))
            groups.append((flip, terms.imaginary[first], first, end))
        members = np.concatenate([np.arange(*ranges[group]) for group in chosen])
        reads = np.bitwise_count(terms.masks[members, None] & np.array(tile.basis)) & 1
        masks["local"][members] = reads @ (1 << np.arange(len(tile.basis)))
    return PauliTables(np.array(passes, PASS), np.array(groups, GROUP), masks)


def _stage_groups(blocks: Sequence[Bundle], axes: int) -> Iterator[list[Bundle]]:
    """List scheduling: of the blocks that are ready, those with the longest chains after them."""
    families = list(map(_family, blocks))
    if axes == 1 or sum(map(bool, families)) < 2:
        yield from ([block] for block in blocks)
        return
    keys = [(block.flip, block.reads) for block in blocks]
    needs = [{i for i, a in enumerate(keys[:j]) if not commute(*a, *b)} for j, b in enumerate(keys)]
    chains = [0] * len(blocks)
    for later in reversed(range(len(blocks))):
        for earlier in needs[later]:
            chains[earlier] = max(chains[earlier], chains[later] + 1)
    waiting = sorted(range(len(blocks)), key=lambda i: (bool(families[i]), -chains[i]))
    while waiting:
        ready = [i for i in waiting if needs[i].isdisjoint(waiting)]
        family = families[ready[0]]
        group = [i for i in ready if families[i] == family][: axes if family else 1]
        waiting = [i for i in waiting if i not in group]
        yield [blocks[i] for i in group]


def _family(bundle: Bundle) -> Hashable:
    """Commuting bundles can share a stage if they have the same family, other than None."""
    if isinstance(bundle, WireCoupling):
        return bundle.axis and (bundle.axis, bundle.ancilla)
    # A stage's flips must leave each other's first masks alone, and many flips have the ancilla.
    return AXES if _is_plain(bundle) and bundle.reads else None


def _listed_blocks(group: Sequence[Bundle]) -> Sequence[Block | None]:
    """Those whose parameters and overlaps the stage itself points to."""
    match group:
        case [DiagonalCoupling()]:
            return ()
        case [WireCoupling() as coupling]:
            return coupling
        case [WireCoupling() as first, WireCoupling() as second]:
            return first.before, second.before, first.in_plane, second.in_plane
    return cast(Sequence[Block], group)


def _shared_axis(group: Sequence[Bundle]) -> int:
    axes = {block.axis if isinstance(block, PairBlock | WireCoupling) else None for block in group}
    return AXIS_X if axes == {"X"} else AXIS_Y if axes == {"Y"} else ANY_AXIS


def _is_plain(block: Bundle) -> bool:
    return isinstance(block, PairBlock) and len(block.masks) == 1


def _lay_out(
    group: Sequence[Bundle], tile: Tile, shape: KernelShape
) -> tuple[int, list[int], list[int], list[tuple[int, int]]]:
    """A stage's kind, flips, free vectors and masks."""
    first, solution = group[0], _Solution(tile)
    if isinstance(first, PhaseBlock | DiagonalCoupling):
        terms = [(mask, tile.local_mask(mask)) for mask in first.reads]
        if isinstance(first, PhaseBlock):
            return PHASE, [], [], terms
        places = [(0, block.parameter) for block in first.blocks]
        return DIAGONAL_COUPLING, [tile.local_flip(first.flip)], [], terms + places
    flips = [tile.local_flip(block.flip) for block in group]
    for block, flip in zip(group, flips, strict=True):
        solution.require(block.masks[0] if isinstance(block, PairBlock) else block.reads[0], flip)
    if isinstance(first, WireCoupling):
        flips.append(tile.local_flip(first.ancilla))
        solution.require(first.ancilla, flips[-1])
        for condition in first.reads[1:]:
            solution.require(condition)
        kind = WIRE_COUPLING if len(group) == 1 else AXES_COUPLING
        return kind, flips, solution.free, solution.shifts
    for condition in first.masks[1:]:
        solution.require(condition)

    def stored(position: int) -> int:
        return position if position == SKIP else swizzle(position, shape.bank_bits) * shape.stride

    flips = list(map(stored, flips))
    free = list(map(stored, across_banks_first(solution.free, shape.bank_bits)))
    is_padded = shape.pads and shape.axes > 1 and _is_plain(first)
    kind = AXES if len(group) > 1 or is_padded else PAIR
    while kind == AXES and len(flips) < shape.axes:  # Unused axes just load more amplitudes.
        flips.append(free.pop())
    return kind, flips, free, [(mask, stored(offset)) for mask, offset in solution.shifts]


class _Solution:
    """The positions of a tile from which some masks all read 0, by Gaussian elimination."""

    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self.free = [1 << bit for bit in range(len(tile.basis))]
        self.shifts: list[tuple[int, int]] = []

    def require(self, mask: int, flip: int | None = None) -> None:
        """Adds a mask. A given `flip` becomes its shift, and must leave earlier masks alone."""
        local = self._tile.local_mask(mask)
        for earlier, offset in self.shifts:
            if offset != SKIP and parity(local & offset):
                mask ^= earlier
        offset = flip or next((v for v in reversed(self.free) if parity(local & v)), SKIP)
        self.shifts.append((mask, offset))
        if offset != SKIP:
            self.free = Span(v ^ offset if parity(local & v) else v for v in self.free).basis


def across_banks_first(vectors: list[int], bank_bits: int) -> list[int]:
    """Neighbouring threads differ by the first vectors, which should lead to different banks."""
    banks = Span()
    leading = []
    for vector in vectors:
        if (bank := swizzle(vector, bank_bits) & ((1 << bank_bits) - 1)) not in banks:
            banks.add(bank)
            leading.append(vector)
    return leading + [vector for vector in vectors if vector not in leading]


def _reserve_overlaps(block: Block | None, measured: list[int]) -> int:
    """Appends the block's overlaps to those of its pass, and returns where they begin."""
    if not (block and block.trainable):
        return UNMEASURED
    count = len(block.masks) if isinstance(block, PhaseBlock) else OVERLAPS_PER_RUN
    measured += range(block.overlap, block.overlap + count)
    return len(measured) - count


def _pass(tile: Tile, **ranges: int) -> tuple[object, ...]:
    return record(PASS, basis=tile.basis, pivots=tile.pivots, **ranges)


def record(dtype: np.dtype, **fields: int | list[int]) -> tuple[object, ...]:
    """A row for `dtype`, with zeros for what is left out."""
    row = []
    for name in dtype.names or ():
        value = fields.get(name, 0)
        if isinstance(value, list):
            value = value + [0] * (dtype[name].shape[0] - len(value))
        row.append(value)
    return tuple(row)
