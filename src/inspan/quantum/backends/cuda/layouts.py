"""The shape of a pass's tiles, and how many of a tile's amplitudes each thread holds."""

from collections.abc import Callable
from typing import NamedTuple

from inspan.quantum.compiler.tables import MAX_AXES, MAX_TILE_BITS, KernelShape
from inspan.quantum.compiler.tiling import TileShape
from inspan.quantum.ir.gf2 import bits_of

WARP = 32
# The kernels are compiled for these two numbers of axes. More axes take fewer trips through shared
# memory. Fewer make for more threads, which is better while a batch cannot fill the GPU.
FEW_AXES, MANY_AXES = 3, MAX_AXES
MIN_STATE_BITS = FEW_AXES + bits_of(WARP)
FILLING_AMPLITUDES = 1 << 19

_SMALL_TILE_BITS = 10
_MAX_AMPLITUDES_FOR_HALF_TILES = 1 << 16
_BLOCK_BYTES = 64 << 10  # of a block's tiles, so that three blocks fit in a multiprocessor
_BANK_BYTES = 128
# DRAM is fast only for whole lines. Half lines will do for a state that stays in the level-2 cache.
_LINE_BYTES = 128
_CACHED_BYTES = 32 << 20


class Layout(NamedTuple):
    """All that a plan depends on, apart from its work. Bits count amplitudes."""

    axes: int
    state_bits: int
    tile_bits: int
    amplitude_bytes: int

    @property
    def threads(self) -> int:
        return 1 << self.tile_bits - self.axes

    def shape(self, count_passes: Callable[[TileShape], int]) -> KernelShape:
        size = self.amplitude_bytes
        tile = TileShape(self.state_bits, self.tile_bits, bits_of(_LINE_BYTES // size))
        if self.tile_bits < self.state_bits and size << self.state_bits <= _CACHED_BYTES:
            halved = tile._replace(contiguous_bits=tile.contiguous_bits - 1)
            tile = min(tile, halved, key=count_passes)
        return KernelShape(tile, self.axes, bank_bits(size), size)


def layout_of(
    state_bits: int, amplitudes: int, amplitude_bytes: int, tiles: int, max_shared_bytes: int
) -> Layout:
    """For a batch of so many `amplitudes`, and blocks that hold so many `tiles` at once."""
    fills = amplitudes >= FILLING_AMPLITUDES and state_bits >= MANY_AXES + bits_of(WARP)
    axes = MANY_AXES if fills else FEW_AXES
    fitting = bits_of(max_shared_bytes // (tiles * amplitude_bytes))
    bits = min(max_tile_bits(axes, tiles, amplitude_bytes), fitting)
    if bits < state_bits and amplitudes <= _MAX_AMPLITUDES_FOR_HALF_TILES:
        bits -= 1
    return Layout(axes, state_bits, min(bits, state_bits), amplitude_bytes)


def max_tile_bits(axes: int, tiles: int, amplitude_bytes: int) -> int:
    if axes == FEW_AXES:
        return _SMALL_TILE_BITS
    return min(bits_of(_BLOCK_BYTES // (tiles * amplitude_bytes)), MAX_TILE_BITS)


def bank_bits(amplitude_bytes: int) -> int:
    return bits_of(_BANK_BYTES // amplitude_bytes)
