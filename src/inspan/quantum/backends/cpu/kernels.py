"""The CPU's passes over a state.

States come as real arrays. Work is divided into units: unit u is chunk u % chunks of the tiles of
batch element u // chunks. Each unit has its own sums, so results do not depend on the number of
threads. Several passes may be given at once only if a batch element is a single chunk.
"""

import numpy as np

from inspan.core.cpu.jit import kernel, routine
from inspan.core.cpu.simd import (
    lanes_of,
    load,
    splat,
    store,
    total,
)
from inspan.quantum.backends.cpu.axes import apply_axes, undo_axes
from inspan.quantum.backends.cpu.channels import apply_channels
from inspan.quantum.backends.cpu.couplings import (
    apply_wire_coupling,
    couple_axes,
    couple_diagonals,
    undo_wire_coupling,
)
from inspan.quantum.backends.cpu.pairs import apply_pairs, are_idle, undo_pairs
from inspan.quantum.backends.cpu.pauli_groups import GROUPS_PER_TRIP, add_groups
from inspan.quantum.backends.cpu.phases import (
    apply_phases,
    period_of,
    undo_phases,
    walsh_hadamard,
)
from inspan.quantum.backends.cpu.tile import (
    Record,
    get,
    lanes_reading_one,
    load_tile,
    map_tile,
    negate_lanes,
    store_tile,
    tile_base,
)
from inspan.quantum.compiler.tables import (
    AXES,
    AXES_COUPLING,
    DIAGONAL_COUPLING,
    PHASE,
    WIRE_COUPLING,
)
from inspan.quantum.ir.gf2 import ONE

# Buffers for the tiles of ψ and λ, a table of one vector per position, and `map_tile`'s positions.
Scratch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@routine
def _first_lanes(state: np.ndarray, positions: np.ndarray, unit: int, chunks: int) -> range:
    """A unit takes one tile for each lane at a time. These are the first lane's tile numbers."""
    tiles = len(state) // 2 // len(positions) // chunks
    return range(unit % chunks * tiles, (unit % chunks + 1) * tiles, lanes_of(state))


@kernel
def apply_passes(
    passes: np.ndarray,
    stages: np.ndarray,
    masks: np.ndarray,
    parameters: np.ndarray,
    states: np.ndarray,
    chunks: int,
    scratch: Scratch,
    first_unit: int,
    end_unit: int,
) -> None:
    buffer, _, table, positions = scratch
    none, no_sums = buffer[:0], np.empty(0)
    lanes = np.empty(lanes_of(states), np.int64)
    for tile in passes:
        map_tile(tile, positions, lanes)
        for unit in range(first_unit, end_unit):
            element = unit // chunks
            state, own = states[element], parameters[element % len(parameters)]
            for number in _first_lanes(state, positions, unit, chunks):
                base = tile_base(tile.pivots, number)
                if are_idle(stages[tile.first : tile.end], masks, base | ONE, lanes):
                    continue
                load_tile(state, base, positions, lanes, buffer)
                for stage in stages[tile.first : tile.end]:
                    if stage.kind == PHASE:
                        apply_phases(stage, masks, own, base | ONE, lanes, buffer, table)
                    elif stage.kind == AXES:
                        apply_axes(stage, masks, own, base | ONE, lanes, buffer)
                    elif stage.kind == WIRE_COUPLING:
                        apply_wire_coupling(stage, masks, own, base | ONE, lanes, buffer)
                    elif stage.kind == AXES_COUPLING:
                        couple_axes(stage, masks, own, base | ONE, lanes, buffer, none, no_sums)
                    elif stage.kind == DIAGONAL_COUPLING:
                        couple_diagonals(stage, masks, own, base | ONE, lanes, buffer, table, none)
                    else:
                        apply_pairs(stage, masks, own, base | ONE, lanes, buffer)
                store_tile(state, base, positions, lanes, buffer, adds=False)


@kernel
def undo_passes(
    passes: np.ndarray,
    stages: np.ndarray,
    masks: np.ndarray,
    parameters: np.ndarray,
    states: np.ndarray,
    adjoints: np.ndarray,
    overlaps: np.ndarray,  # [unit, row, overlap of these passes]
    chunks: int,
    scratch: Scratch,
    first_unit: int,
    end_unit: int,
) -> None:
    psi, lam, table, positions = scratch
    lanes = np.empty(lanes_of(states), np.int64)
    for tile in passes[::-1]:
        map_tile(tile, positions, lanes)
        first_overlap = tile.first_overlap - passes[0].first_overlap
        for unit in range(first_unit, end_unit):
            element = unit // chunks
            state, own = states[element], parameters[element % len(parameters)]
            for number in _first_lanes(state, positions, unit, chunks):
                base = tile_base(tile.pivots, number)
                if are_idle(stages[tile.first : tile.end], masks, base | ONE, lanes):
                    continue
                for row in range(len(adjoints)):
                    load_tile(state, base, positions, lanes, psi)
                    load_tile(adjoints[row, element], base, positions, lanes, lam)
                    sums = overlaps[unit, row, first_overlap:]
                    for stage in stages[tile.first : tile.end][::-1]:
                        if stage.kind == PHASE:
                            undo_phases(stage, masks, own, base | ONE, lanes, psi, lam, table, sums)
                        elif stage.kind == AXES:
                            undo_axes(stage, masks, own, base | ONE, lanes, psi, lam, sums)
                        elif stage.kind == WIRE_COUPLING:
                            undo_wire_coupling(stage, masks, own, base | ONE, lanes, psi, lam, sums)
                        elif stage.kind == AXES_COUPLING:
                            couple_axes(stage, masks, own, base | ONE, lanes, psi, lam, sums)
                        elif stage.kind == DIAGONAL_COUPLING:
                            couple_diagonals(stage, masks, own, base | ONE, lanes, psi, table, lam)
                        else:
                            undo_pairs(stage, masks, own, base | ONE, lanes, psi, lam, sums)
                    store_tile(adjoints[row, element], base, positions, lanes, lam, adds=False)
                store_tile(state, base, positions, lanes, psi, adds=False)


@kernel
def channel_passes(
    passes: np.ndarray,
    stages: np.ndarray,
    masks: np.ndarray,
    parameters: np.ndarray,
    states: np.ndarray,
    chunks: int,
    scratch: Scratch,
    first_unit: int,
    end_unit: int,
) -> None:
    buffer, _, _, positions = scratch
    lanes, ones = np.empty(lanes_of(states), np.int64), np.empty(len(masks), np.int64)
    for tile in passes:
        map_tile(tile, positions, lanes)
        for unit in range(first_unit, end_unit):
            element = unit // chunks
            state, own = states[element], parameters[element % len(parameters)]
            for number in _first_lanes(state, positions, unit, chunks):
                base = tile_base(tile.pivots, number)
                load_tile(state, base, positions, lanes, buffer)
                for stage in stages[tile.first : tile.end]:
                    apply_channels(stage, masks, own, base | ONE, lanes, ones, buffer)
                store_tile(state, base, positions, lanes, buffer, adds=False)


@kernel
def observe_passes(
    passes: np.ndarray,
    groups: np.ndarray,
    masks: np.ndarray,
    coefficients: np.ndarray,
    states: np.ndarray,
    adjoints: np.ndarray,  # empty if only the values are wanted
    adds: bool,
    values: np.ndarray,  # [unit]
    chunks: int,
    scratch: Scratch,
    first_unit: int,
    end_unit: int,
) -> None:
    psi, image, table, positions = scratch
    starts = np.empty(GROUPS_PER_TRIP + 1, np.int64)
    lanes = np.empty(lanes_of(states), np.int64)
    for tile in passes:
        map_tile(tile, positions, lanes)
        for unit in range(first_unit, end_unit):
            element = unit // chunks
            state, own = states[element], coefficients[element % len(coefficients)]
            for number in _first_lanes(state, positions, unit, chunks):
                base = tile_base(tile.pivots, number)
                load_tile(state, base, positions, lanes, psi)
                image[:] = 0
                in_tile = groups[tile.first : tile.end]
                add_groups(in_tile, masks, own, base | ONE, lanes, psi, image, table, starts)
                values[unit] += _real_overlap(psi, image)
                if len(adjoints):
                    is_started = adds or tile.first > 0
                    store_tile(adjoints[element], base, positions, lanes, image, is_started)


@kernel
def observe_term_passes(
    passes: np.ndarray,
    groups: np.ndarray,
    masks: np.ndarray,
    coefficients: np.ndarray,
    states: np.ndarray,
    values: np.ndarray,  # [term, unit]
    chunks: int,
    scratch: Scratch,
    first_unit: int,
    end_unit: int,
) -> None:
    """A term's value is one entry of the Walsh-Hadamard transform of its group's products."""
    psi, _, table, positions = scratch
    lanes = np.empty(lanes_of(states), np.int64)
    for tile in passes:
        map_tile(tile, positions, lanes)
        for unit in range(first_unit, end_unit):
            state = states[unit // chunks]
            for number in _first_lanes(state, positions, unit, chunks):
                base = tile_base(tile.pivots, number)
                load_tile(state, base, positions, lanes, psi)
                for group in groups[tile.first : tile.end]:
                    _transform_products(group, masks, psi, table)
                    for at in range(group.first, group.end):
                        negative = lanes_reading_one(masks[at].mask, base | ONE, lanes)
                        value = total(negate_lanes(negative, load(table, masks[at].local)))
                        values[at, unit] += coefficients[at] * value


@routine
def _transform_products(
    group: Record, masks: np.ndarray, state: np.ndarray, table: np.ndarray
) -> None:
    """Bits of a position that no term reads are summed over before the transform."""
    period = period_of(masks[group.first : group.end])
    for first in range(period):
        product = splat(table, 0)
        for position in range(first, len(table) // lanes_of(table), period):
            x, y = get(state, position), get(state, position ^ group.flip)
            if group.imaginary:
                product = product + (x[1] * y[0] - x[0] * y[1])
            else:
                product = product + (x[0] * y[0] + x[1] * y[1])
        store(table, first, product)
    walsh_hadamard(table, period)


@routine
def _real_overlap(left: np.ndarray, right: np.ndarray) -> float:
    overlap = splat(left, 0)
    for position in range(len(left) // lanes_of(left) // 2):
        x, y = get(left, position), get(right, position)
        overlap = overlap + (x[0] * y[0] + x[1] * y[1])
    return np.float64(total(overlap))
