"""The kernels' sources, and the constants that they are compiled with."""

from pathlib import Path
from typing import NamedTuple

import torch

from inspan.core.cuda.nvrtc import Source
from inspan.quantum.compiler import rotations, tables
from inspan.quantum.compiler.tiling import MAX_BLOCKS_PER_PASS
from inspan.quantum.ir.gf2 import bits_of

WARP = 32
PATCH_WIDTH = 256

_TILE_BYTES = 32 << 10
_CONTIGUOUS_BYTES = 128  # a cache line
_BANK_BYTES = 128
# Blocks to a multiprocessor, for kernels that hold one tile and two. This sets their registers.
_RESIDENT_BLOCKS = {"ONE_TILE_BLOCKS": 3, "TWO_TILE_BLOCKS": 2}


class Layout(NamedTuple):
    """Sizes in one precision. Bits count amplitudes."""

    amplitude_bytes: int
    max_tile_bits: int
    contiguous_bits: int
    bank_bits: int


def layout_of(dtype: torch.dtype) -> Layout:
    sizes = _TILE_BYTES, _CONTIGUOUS_BYTES, _BANK_BYTES
    return Layout(dtype.itemsize, *(bits_of(size // dtype.itemsize) for size in sizes))


def source_of(name: str, dtype: torch.dtype) -> Source:
    layout = layout_of(dtype)
    shared = ("MAX_TILE_BITS", "MAX_AXES", "AXES", "PHASE", "SKIP", "UNMEASURED")
    defines: dict[str, str | int] = {constant: getattr(tables, constant) for constant in shared}
    of_runs = ("AXIS_X", "AXIS_Y", "AXIS_Z", "AXIS_I", "AXIS_OF_TERM", "OVERLAPS_PER_RUN")
    defines |= {constant: getattr(rotations, constant) for constant in of_runs}
    defines |= {
        "RESIDUE": repr(rotations.RESIDUE),
        "REAL": "double" if dtype == torch.complex128 else "float",
        "BANK_BITS": layout.bank_bits,
        "MAX_THREADS": 1 << layout.max_tile_bits - tables.MAX_AXES,
        "MAX_STAGES": MAX_BLOCKS_PER_PASS,
        "PATCH_WIDTH": PATCH_WIDTH,
        **_RESIDENT_BLOCKS,
    }
    return Source(Path(__file__).with_name(name), tuple(defines.items()))
