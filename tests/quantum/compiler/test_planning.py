"""Planning is pure, so these tests need no device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.quantum.compiler.lowering import lower
from inspan.quantum.compiler.sweep import PairBlock, PhaseBlock
from inspan.quantum.compiler.tables import AXES, MAX_AXES, SKIP, KernelShape, sweep_tables, swizzle
from inspan.quantum.compiler.tiling import Tile, TileShape, tile_blocks, tile_flips
from inspan.quantum.ir.circuit import Circuit, Gate
from inspan.quantum.ir.gf2 import ONE, Span, combinations_of, parity
from inspan.quantum.scheduling.partition import MIN_WORK, CostEstimate, assign, partition


def cnot(control, target):
    return Gate("PauliX", (target,), controls=((control, 1),))


def sweep_of(width, gates):
    (sweep,) = lower(Circuit(width, 1, tuple(gates))).steps
    return sweep


def layers(width, depth):
    for layer in range(depth):
        yield from (Gate("Rot", (wire,), (0, 0, 0)) for wire in range(width))
        yield from (cnot(wire, (wire + layer + 1) % width) for wire in range(width))


def test_cnots_and_the_first_layer_take_no_blocks_and_few_passes_remain():
    sweep = sweep_of(26, layers(26, 4))
    assert len(sweep.blocks) == 3 * 26
    assert len(list(tile_blocks(sweep.blocks, TileShape(26, 11, 3)))) <= 7


def test_runs_and_phases_merge():
    gates = [Gate("IsingZZ", (wire, (wire + 1) % 8), (0,)) for wire in range(8)]
    gates += [Gate(name, (wire,), (0,)) for name in ("RZ", "RX", "RY") for wire in range(8)]
    assert [type(block) for block in sweep_of(8, gates).blocks] == [PhaseBlock] + [PairBlock] * 8


@given(st.lists(st.integers(0, 255), max_size=6))
def test_a_span_holds_just_the_combinations_of_its_vectors(vectors):
    span = Span(vectors)
    assert {v for v in range(256) if v in span} == set(combinations_of(vectors).tolist())
    assert len(set(combinations_of(span.basis).tolist())) == 2 ** len(span)


@given(st.lists(st.integers(0, 2**12 - 1), min_size=1, max_size=40))
def test_every_flip_is_in_the_tile_that_serves_it(flips):
    served = []
    for tile, chosen in tile_flips(np.array(flips), TileShape(12, 5, 2)):
        assert (len(tile.basis), tile.basis[:2]) == (5, [1, 2])
        assert all(
            combinations_of(tile.basis)[tile.local_flip(flips[k])] == flips[k] for k in chosen
        )
        served += chosen.tolist()
    assert sorted(served) == list(range(len(flips)))


@given(st.lists(st.integers(0, 2**12 - 1), max_size=5), st.integers(0, 4))
def test_a_tile_leaves_its_lowest_spare_bits_to_the_lanes(flips, lane_bits):
    narrowest = Tile(Span(flips), TileShape(12, len(Span(flips)), 0))
    tile = Tile(Span(flips), TileShape(12, 8, 0, lane_bits))
    spare = [bit for bit in range(12) if not narrowest.pivots >> bit & 1]
    left = [bit for bit in range(12) if not tile.pivots >> bit & 1]
    assert left == spare[:lane_bits] + spare[len(spare) - 4 + lane_bits :]
    assert all(flip in Span(tile.basis) for flip in flips)


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), bank_bits=st.sampled_from([0, 3, 4]))
def test_each_stage_visits_exactly_the_pairs_of_its_blocks(seed, bank_bits):
    """Reads the tables as the CUDA kernels do."""
    rng, gates = np.random.default_rng(seed), list(layers(9, 2))
    for _ in range(10):
        a, b, *others = rng.permutation(9).tolist()
        controls = tuple((wire, wire % 2) for wire in others[: rng.integers(8)])
        gates += [cnot(a, b), Gate("PauliX", (a,)), Gate("RY", (b,), (0,), controls)]
    sweep = sweep_of(9, gates)
    blocks = {block.parameter: block for block in sweep.blocks}
    tables = sweep_tables(sweep, KernelShape(TileShape(9, 7, 2), MAX_AXES, bank_bits))

    for tile in tables.passes:
        offsets = np.empty(128, int)
        offsets[[swizzle(p, bank_bits) for p in range(128)]] = combinations_of(tile["basis"][:7])
        for stage in tables.stages[tile["first"] : tile["end"]]:
            flips = list(stage["flips"][: MAX_AXES if stage["kind"] == AXES else 1])
            for axis, parameter in enumerate(stage["parameters"][: stage["blocks"]]):
                block, visited = blocks.pop(parameter), []
                free = [*stage["free"][: stage["free_bits"]], *flips[:axis], *flips[axis + 1 :]]
                for base in (index for index in range(512) if not index & tile["pivots"]):
                    shifts = tables.masks[stage["first"] : stage["end"]].tolist()
                    taken = [offset for mask, offset in shifts if parity(mask & (base | ONE))]
                    if SKIP not in taken:
                        origin = np.bitwise_xor.reduce([0, *taken])
                        visited += (base ^ offsets[origin ^ combinations_of(free)]).tolist()
                wanted = [
                    i for i in range(512) if not any(parity(m & (i | ONE)) for m in block.masks)
                ]
                assert (sorted(visited), offsets[flips[axis]]) == (wanted, block.flip)
    assert not blocks


@settings(max_examples=300)
@given(
    samples=st.integers(1, 20),
    rows=st.integers(0, 40),
    works=st.tuples(*[st.sampled_from([1, MIN_WORK, 100 * MIN_WORK])] * 2),
    members=st.integers(1, 5),
    budget=st.integers(2, 200),
    batch_obs=st.sampled_from([True, False, 1, 3]),
)
def test_chunks_cover_a_job_once_within_the_budget(
    samples, rows, works, members, budget, batch_obs
):
    covered = np.zeros((samples, max(rows, 1)))
    for task_list in partition(CostEstimate(1, samples, rows, *works), members, budget, batch_obs):
        for chunk in task_list:
            held, held_rows = (part.stop - part.start for part in (chunk.elements, chunk.rows))
            assert 0 < held * (1 + held_rows) <= budget
            assert isinstance(batch_obs, bool) or held * held_rows <= batch_obs
            covered[chunk.elements, chunk.rows if rows else 0] += 1 / chunk.share.parts
    assert covered == pytest.approx(1)


def test_a_slow_member_gets_only_what_it_can_finish_in_time():
    speeds = {0: 1, 1: 64, 2: 64}
    assert set(assign([1] * 100, speeds)) == {1, 2}
    assert np.bincount(assign([1] * 1290, speeds)).tolist() == [10, 640, 640]
