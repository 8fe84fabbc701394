"""Passes in the form that the kernels take: the `Pass` of tile.cuh."""

import numpy as np

from inspan.quantum.backends.cuda.sources import Layout
from inspan.quantum.compiler.tables import MAX_AXES, MAX_TILE_BITS, swizzle
from inspan.quantum.ir.gf2 import combinations_of

_PER_THREAD = 1 << MAX_AXES
_PASS = np.dtype(
    [
        ("thread_basis", "i8", (MAX_TILE_BITS - MAX_AXES,)),
        ("strides", "i8", (_PER_THREAD,)),
        ("pivots", "i8"),
        ("slots", "i4", (_PER_THREAD,)),
        ("first", "i4"),
        ("end", "i4"),
        ("overlaps", "i4"),
        ("thread_bits", "i4"),
    ]
)


def kernel_passes(passes: np.ndarray, tile_bits: int, layout: Layout) -> np.ndarray:
    """Kernel arguments are constants to the GPU, so what is in them takes no register."""
    thread_bits = tile_bits - MAX_AXES
    records = np.zeros(len(passes), _PASS)
    for field in ("pivots", "first", "end", "overlaps"):
        records[field] = passes[field]
    records["thread_bits"] = thread_bits
    records["thread_basis"][:, :thread_bits] = passes["basis"][:, :thread_bits]
    records["strides"] = [combinations_of(b[thread_bits:tile_bits]) for b in passes["basis"]]
    slots = [swizzle(k << thread_bits, layout.bank_bits) for k in range(_PER_THREAD)]
    records["slots"] = np.multiply(slots, layout.amplitude_bytes)
    return records
