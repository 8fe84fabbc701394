"""Plans for shards are pure, so these tests need no device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inspan.quantum.backends.shard_grid import grid_within
from inspan.quantum.compiler.exchanges import exchanged, most_local_flips, plan_shears, sheared
from inspan.quantum.compiler.frame import Frame, Shard
from inspan.quantum.compiler.lowering import lower
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.compiler.remapping import readout_plan
from inspan.quantum.compiler.steps import ExchangeStep, PipelinedStep
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.ir.circuit import Circuit, Gate
from inspan.quantum.ir.gf2 import combinations_of, parity
from inspan.quantum.ir.measurements import PauliWords
from tests.quantum.compiler.test_planning import layers

BITS = 7
UNITS = tuple(1 << bit for bit in range(BITS))
shards = st.integers(1, 3).flatmap(lambda g: st.builds(Shard, st.just(g), st.integers(0, 2**g - 1)))


@given(shards, st.lists(st.integers(0, 2**BITS - 1), max_size=10), st.integers(0, 2**BITS - 1))
def test_an_exchange_moves_amplitudes_as_it_says_and_makes_flips_local(shard, flips, first):
    frame, flips = Frame(UNITS, UNITS, shard), [first | 1 << BITS - 1, *flips]
    shears = plan_shears(frame, flips)
    held = np.arange(2**BITS)  # which amplitude each place holds
    for bit, mask in shears:
        assert frame.is_local(bit)
        held = held[[place ^ bit * parity(place & mask) for place in range(2**BITS)]]
    held = held.reshape(2**shard.bits, 2**shard.bits, -1).swapaxes(0, 1).ravel()
    after = exchanged(sheared(frame, shears))
    places = combinations_of(after.flips)
    assert held[places].tolist() == list(range(2**BITS))
    assert all(parity(after.reads[3] & place) == held[place] >> 3 & 1 for place in range(2**BITS))
    assert all(map(after.is_local, places[flips[: most_local_flips(BITS, shard.bits)]].tolist()))
    assert len(shears) <= 2 * shard.bits


@given(
    shard_bits=st.integers(1, 2),
    slab_bits=st.integers(1, 2),
    flips=st.lists(st.integers(0, 2**BITS - 1), max_size=10),
    into_slabs=st.booleans(),
)
def test_an_exchange_of_slabs(shard_bits, slab_bits, flips, into_slabs):
    frame, flips = Frame(UNITS, UNITS, Shard(shard_bits, 0), slab_bits), [1 << BITS - 1, *flips]
    shears, held = plan_shears(frame, flips, into_slabs), np.arange(2**BITS)
    for bit, mask in shears:
        assert frame.is_local(bit)
        held = held[[place ^ bit * parity(place & mask) for place in range(2**BITS)]]
    held = held.reshape(2**shard_bits, 2**slab_bits, 2**shard_bits, -1).swapaxes(0, 2).ravel()
    after = exchanged(sheared(frame, shears))
    places, most = combinations_of(after.flips), most_local_flips(BITS, shard_bits)
    assert held[places].tolist() == list(range(2**BITS))
    assert all(map(after.is_local, places[flips[:most]].tolist()))
    if into_slabs:
        assert all(map(after.is_in_slab, places[flips[: most - slab_bits]].tolist()))
        leaving = [flip for flip in places[flips].tolist() if not after.is_local(flip)]
        assert all(after.is_in_slab(flip % 2**after.local_bits) for flip in leaving[:1])


@given(shards, st.permutations(range(BITS)), st.integers(0, 4), st.integers(0, 3), st.randoms())
def test_a_grid_holds_the_shards_part_of_a_subsystem(shard, order, owned, free, random):
    vectors = [1 << bit | random.getrandbits(BITS) & (1 << bit) - 1 for bit in order]
    own, rest, origin = vectors[:owned], vectors[owned : owned + free], random.getrandbits(BITS)
    frame = Frame(UNITS, UNITS, shard)
    expected = {
        (index % 2**frame.local_bits, number % 2**owned)
        for number, index in enumerate((origin ^ combinations_of(own + rest)).tolist())
        if index >> frame.local_bits == shard.rank
    }
    grid, found = grid_within(frame, origin, own, rest), set()
    if grid.origin is not None:
        for number, index in enumerate(grid.origin ^ combinations_of(grid.own + grid.rest)):
            found.add((index, grid.part(number % 2 ** len(grid.own), 1).outcomes()[0]))
    assert found == expected


def exchanges(gates, shard):
    steps = lower(Circuit(28, 1, tuple(gates)), shard).steps
    return sum(isinstance(step, ExchangeStep | PipelinedStep) for step in steps)


def test_all_that_follows_the_exchange_of_large_shards_overlaps_it():
    circuit, flipped = Circuit(31, 1, tuple(layers(31, 4))), [1 << wire for wire in range(31)]
    program = lower(circuit, Shard(3, 5), flipped)
    assert list(map(type, program.steps)) == [Sweep, PipelinedStep]
    assert len(program.steps[1].before.whole.blocks) >= 24
    words = PauliWords(np.array(flipped), np.zeros(31, np.int64))
    stages = readout_plan((words,), program.frame, WHOLE).stages
    assert [type(step) for remapping, _ in stages for step in remapping.forward] == [ExchangeStep]
    assert sum(len(terms) for _, terms in stages if terms.slabs) > 20
    assert stages[-1][1].slabs  # the terms that are measured in a copy


@pytest.mark.parametrize("shard", [Shard(1, 0), Shard(2, 3), Shard(3, 5)])
def test_exchanges_are_few(shard):
    chain = [Gate("IsingXX", (wire, wire + 1), (0,)) for wire in range(27)]
    phases = [Gate("IsingZZ", (wire, (wire + 5) % 28), (0,)) for wire in range(28)]
    controlled = [Gate("RY", (wire,), (0,), ((0, 1), (1, 0))) for wire in range(3, 28)]
    fields = [Gate("RZ", (wire,), (0,)) for wire in range(28)]
    assert exchanges([*phases, *controlled, *fields], shard) == 0
    assert exchanges(layers(28, 4), shard) == 1
    assert exchanges(layers(28, 20), shard) < 20
    assert exchanges([*chain, *fields] * 10, shard) <= 2
