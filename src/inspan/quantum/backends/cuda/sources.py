"""The kernels' sources, and the constants that they are compiled with."""

from pathlib import Path
from typing import NamedTuple

import torch

from inspan.core.cuda.nvrtc import Source
from inspan.quantum.backends.cuda.layouts import bank_bits, max_tile_bits
from inspan.quantum.compiler import rotations, tables
from inspan.quantum.compiler.tiling import MAX_BLOCKS_PER_PASS

PATCH_WIDTH = 256
# Of shared memory, for a pass's stages. It is what three blocks of `undo_pass` leave on Hopper.
TABLE_BYTES = 10 << 10

_REGISTERS = 1 << 16  # of a multiprocessor


class PassKernel(NamedTuple):
    file: str
    name: str
    tiles: int  # that a block holds at once
    planned_tiles: int  # that its plans leave room for
    registers: dict[int, int]  # that a thread needs, by the bytes that it holds of one tile


APPLY = PassKernel("apply.cu", "apply_pass", 1, 2, {64: 64, 128: 80, 256: 128})
UNDO = PassKernel("undo.cu", "undo_pass", 2, 2, {64: 96, 128: 128, 256: 168})
CHANNELS = PassKernel("channels.cu", "channel_pass", 1, 2, {64: 64, 128: 96, 256: 128})
OBSERVE = PassKernel("observe.cu", "observe_pass", 1, 1, {64: 64, 128: 80, 256: 128})


def source_of(name: str, dtype: torch.dtype) -> Source:
    of_runs = ("AXIS_X", "AXIS_Y", "AXIS_Z", "AXIS_I", "AXIS_OF_TERM", "OVERLAPS_PER_RUN")
    defines: dict[str, str | int] = {constant: getattr(rotations, constant) for constant in of_runs}
    defines |= {
        "RESIDUE": repr(rotations.RESIDUE),
        "REAL": "double" if dtype == torch.complex128 else "float",
        "PATCH_WIDTH": PATCH_WIDTH,
    }
    return Source(Path(__file__).with_name(name), tuple(defines.items()))


def pass_source(kernel: PassKernel, dtype: torch.dtype, axes: int) -> Source:
    threads = 1 << max_tile_bits(axes, kernel.planned_tiles, dtype.itemsize) - axes
    of_tables = ("MAX_TILE_BITS", "MAX_AXES", "PAIR", "AXES", "PHASE", "SKIP", "UNMEASURED")
    defines = {constant: getattr(tables, constant) for constant in of_tables} | {
        "ANY_AXIS": tables.ANY_AXIS,
        "REGISTER_BITS": axes,
        "BANK_BITS": bank_bits(dtype.itemsize),
        "MAX_THREADS": threads,
        "MIN_BLOCKS": _REGISTERS // (threads * kernel.registers[dtype.itemsize << axes]),
        "MAX_STAGES": MAX_BLOCKS_PER_PASS,
        "TABLE_BYTES": TABLE_BYTES,
    }
    source = source_of(kernel.file, dtype)
    return Source(source.path, (*source.defines, *defines.items()))
