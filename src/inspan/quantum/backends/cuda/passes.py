"""The tables of tables.py, packed into the records that the kernels declare."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from inspan.quantum.backends.cuda.sources import TABLE_BYTES
from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN
from inspan.quantum.compiler.tables import (
    AXES,
    MAX_AXES,
    MAX_TILE_BITS,
    PHASE,
    UNMEASURED,
    KernelShape,
    SweepTables,
    swizzle,
)
from inspan.quantum.ir.gf2 import combinations_of, set_bits

_RANGES = ("first", "end", "overlaps")
_PASS = np.dtype(
    [
        ("basis", "i8", (MAX_TILE_BITS,)),
        ("strides", "i8", (1 << MAX_AXES,)),
        ("pivots", "i8"),
        ("slots", "i4", (1 << MAX_AXES,)),
        *((name, "i4") for name in ("thread_bits", *_RANGES, "first_term", "terms", "terms_at")),
        ("padding", "i4"),
    ]
)
_STAGE = np.dtype(
    [
        ("free", "u2", (MAX_TILE_BITS - 1,)),
        ("numbers_at", "u2"),
        ("flips", "u2", (MAX_AXES,)),
        *((name, "i1") for name in ("kind", "axis", "free_bits")),
        ("last", "u1"),
        ("overlaps", "i2", (MAX_AXES,)),
        ("first", "i4"),
        ("parameters", "i4", (MAX_AXES,)),
    ]
)
_TERM = np.dtype(
    [("mask", "i8"), ("parameter", "i4"), ("local", "u2"), ("number", "u1"), ("last", "u1")]
)
_GRID = np.dtype([("state_bits", "i4"), ("chunks", "i4"), ("step", "i8")])


class PackedSweep(NamedTuple):
    passes: np.ndarray
    stages: np.ndarray
    terms: np.ndarray


def pack_passes(passes: np.ndarray, shape: KernelShape) -> np.ndarray:
    """Kernel arguments are constants to the GPU, so what is in them takes no register."""
    tile_bits, per_thread = shape.tile.bits, 1 << shape.axes
    thread_bits = tile_bits - shape.axes
    records = np.zeros(len(passes), _PASS)
    for field in ("basis", "pivots", *_RANGES):
        records[field] = passes[field]
    records["thread_bits"] = thread_bits
    strides = [combinations_of(basis[thread_bits:tile_bits]) for basis in passes["basis"]]
    slots = [swizzle(k << thread_bits, shape.bank_bits) for k in range(per_thread)]
    records["strides"][:, :per_thread] = np.multiply(strides, shape.stride)
    records["slots"][:, :per_thread] = np.multiply(slots, shape.stride)
    return records


def pack_grid(tile: np.void, state_bits: int, chunks: int) -> np.void:
    step = chunks
    for pivot in set_bits(int(tile["pivots"])):
        step += step >> pivot << pivot
    grid: np.void = np.array([(state_bits, chunks, step)], _GRID)[0]
    return grid


def pack_sweep(tables: SweepTables, shape: KernelShape) -> PackedSweep:
    """Lays out each pass's table in shared memory: its stages, their matrices, then their terms."""
    source = tables.stages
    stages = np.zeros(len(source), _STAGE)
    for field in ("flips", "kind", "axis", "free_bits", "first", "parameters"):
        stages[field] = source[field]
    stages["free"] = source["free"][:, : MAX_TILE_BITS - 1]
    counts, is_phase = source["end"] - source["first"], source["kind"] == PHASE
    stages["last"] = counts - 1
    factors = (2 * shape.axes + (1 << shape.axes)) * shape.stride + 16  # see axes.cuh
    of_pairs = np.where(source["kind"] == AXES, factors, 4 * shape.stride) * ~is_phase
    of_terms = _TERM.itemsize * counts * is_phase
    used = np.arange(MAX_AXES) < source["blocks"][:, None]
    measured = used & (source["overlaps"] != UNMEASURED)
    overlaps = measured.sum(1) * np.where(is_phase, counts, OVERLAPS_PER_RUN)

    parts = list(_split_to_fit(tables.passes, _STAGE.itemsize + of_pairs + of_terms))
    passes = pack_passes(tables.passes[[number for number, _ in parts]], shape)
    terms: list[tuple[int, ...]] = []
    first_overlap = 0
    for tile, (number, own) in zip(passes, parts, strict=True):
        earlier = first_overlap - tables.passes[number]["first_overlap"]
        stages["overlaps"][own] = np.where(
            measured[own], source["overlaps"][own] - earlier, UNMEASURED
        )
        tile["first"], tile["end"] = own.start, own.stop
        tile["overlaps"] = overlaps[own].sum()
        first_overlap += tile["overlaps"]

        pairs_at = _STAGE.itemsize * (own.stop - own.start)
        tile["terms_at"] = pairs_at + of_pairs[own].sum()
        stages["numbers_at"][own] = np.where(
            is_phase[own],
            tile["terms_at"] + of_terms[own].cumsum() - of_terms[own],
            pairs_at + of_pairs[own].cumsum() - of_pairs[own],
        )
        tile["first_term"] = len(terms)
        for stage in source[own][is_phase[own]]:
            masks = tables.masks[stage["first"] : stage["end"]].tolist()
            terms += _sorted_terms(masks, int(stage["parameters"][0]), int(tile["thread_bits"]))
        tile["terms"] = len(terms) - tile["first_term"]
    return PackedSweep(passes, stages, np.array(terms, _TERM))


def _split_to_fit(passes: np.ndarray, stage_bytes: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each pass's number and stages. One whose table is too large becomes several."""
    sizes = stage_bytes.tolist()
    for number, (first, end) in enumerate(passes[["first", "end"]].tolist()):
        used = 0
        for stage in range(first, end):
            if used + sizes[stage] > TABLE_BYTES:
                yield number, slice(first, stage)
                first, used = stage, 0
            used += sizes[stage]
        yield number, slice(first, end)


def _sorted_terms(
    masks: list[tuple[int, int]], parameter: int, thread_bits: int
) -> list[tuple[int, ...]]:
    """A phase block's terms, in the order of phases.cuh."""

    def rank(number: int) -> tuple[int, int]:
        pattern = masks[number][1] >> thread_bits
        return pattern.bit_count(), pattern

    terms: list[tuple[int, ...]] = []
    for _, group in groupby(sorted(range(len(masks)), key=rank), rank):
        numbers = list(group)
        last = len(terms) + len(numbers) - 1
        terms += [(masks[n][0], parameter + n, masks[n][1], n, last) for n in numbers]
    return terms
