"""Mixed jobs that stay resident, replay, split into light cones, or spread over a pool."""

from math import comb

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.ir.circuit import KRAUS, POSTSELECT, PREPARE_DENSITY
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.ir.measurements import Density, Probabilities, Square
from inspan.quantum.scheduling import resident
from inspan.quantum.scheduling.cone_split import Derivative
from inspan.quantum.statevector.mixed.checkpoints import Checkpoints
from tests.quantum.oracle import assert_close
from tests.quantum.statevector.mixed.jobs import (
    Builder,
    assert_right,
    cotangents_of,
    expected_of,
    simulator,
)

gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda:0", marks=gpu)]
POOLS = ["cpu,cpu", "cpu,cpu,cpu,cpu", pytest.param("cuda:0,cuda:0", marks=gpu)]


def layers(builder, count, **fields):
    for _ in range(count):
        builder.rotations()
        builder.ring("AmplitudeDamping", 0.05, **fields)
    builder.rotations()
    builder.ring("DepolarizingChannel", *builder.numbers(1, 0.1))
    return builder


def gather_of(job, rows):
    """The values are the angles in `rows`, and the others are constants."""
    angles = job.inputs.angles
    size, offsets = angles[rows].size, angles.copy()
    sources = np.full(angles.shape, size)
    sources[rows], offsets[rows] = np.arange(size).reshape(len(rows), -1), 0
    return AngleGather(size, sources, np.ones(angles.shape), offsets)


def flat(arrays):
    return np.concatenate([np.ascontiguousarray(each).view(float).ravel() for each in arrays])


def assert_function_is_right(make, job):
    cotangents = cotangents_of(job)
    results, (rows, gradient), _ = expected_of(job, cotangents)
    function, values = make(job, gather_of(job, rows)), job.inputs.angles[rows].ravel()
    function.vjp(values + 1, flat(cotangents))  # Its buffers are no longer fresh.
    found, token = function.results(values, True)
    assert_close(found, flat(results))
    assert_close(function.vjp(values, flat(cotangents), token), gradient.ravel())
    return function


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("replays", [True, False])
@pytest.mark.parametrize("arrays", [False, True])
def test_a_resident_job(device, replays, arrays, monkeypatch):
    if not replays:
        monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", 0)
    builder = layers(Builder(4, batch_size=2), 3)
    builder.random(10, trains_channels=False)
    measured = [builder.words(4), *[Probabilities((3, 0)), Density((2, 1))] * arrays]
    function = assert_function_is_right(simulator(device).resident, builder.job(*measured))
    assert function.is_replayed == replays


@pytest.mark.parametrize("device", DEVICES)
def test_halves_replay(device, halves_from_8_wires):
    builder = layers(Builder(8), 1)
    job = builder.job(builder.words(4))
    assert program_of(job).halves
    assert assert_function_is_right(simulator(device).resident, job).is_replayed


def test_a_job_whose_strengths_vary_is_not_resident():
    builder = layers(Builder(3), 1)
    job = builder.job(builder.words(2))
    assert simulator().resident(job, gather_of(job, [0]))
    for row in 9, len(job.inputs.angles) - 1:  # The last is that of a trailing channel.
        assert simulator().resident(job, gather_of(job, [0, row])) is None


@pytest.mark.parametrize("device", DEVICES)
def test_repeats_see_new_strengths(device, forward_passes):
    builder = layers(Builder(3), 2)
    engine, job = simulator(device), builder.job(builder.words(5))
    for row in 9, -1:
        job.inputs.angles[row] = 0.3
        assert_right(engine, job)
    forward_passes.clear()
    job.inputs.angles[0] += 1
    assert_right(engine, job)
    assert not forward_passes


@pytest.mark.parametrize("seed", range(4))
def test_light_cones(seed, monkeypatch):
    monkeypatch.setattr("inspan.quantum.scheduling.dispatch.Dispatcher.job_time", lambda *_: 1)
    builder = Builder(6, seed)
    builder.rotations()
    builder.random(7)
    builder.add("ResetError", [0], 0.1, 0.2, trainable=True)
    job = builder.job(Probabilities((0,)), Density((4,)), Probabilities((5, 2)))
    assert simulator().cuts_cones(job, gradient=True)
    assert_right(simulator(), job)


@pytest.mark.parametrize("pool", POOLS[::2])
def test_a_batch_on_a_pool(pool, partition_small_jobs):
    builder = layers(Builder(3, batch_size=4), 2)
    job, engine = builder.job(builder.words(4), Probabilities((1,))), simulator(pool)
    assert_right(engine, job)
    assert_function_is_right(lambda *given: engine.team_job(*given, Derivative.VJP), job)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_jacobian_on_a_pool_keeps_the_strengths(batch_size, partition_small_jobs):
    builder = layers(Builder(3, batch_size=batch_size), 2)
    job = builder.job(*(builder.words(2) for _ in range(4)))
    ((results, expected),) = simulator().jacobians([job])
    rows = [row for gate in job.circuit.gates if gate.trainable for row in gate.inputs]
    team_job = simulator("cpu,cpu").team_job(job, gather_of(job, rows), Derivative.JACOBIAN)
    found, jacobian = team_job.jacobian(job.inputs.angles[rows].ravel())
    assert_close(np.array(found), np.array(results))
    assert_close(jacobian.angles[rows], expected.angles[rows])


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("seed", range(3))
def test_shards(pool, seed, slabs_for_small_shards):
    builder = Builder(4 + seed, seed, batch_size=1 + seed % 2)
    builder.rotations()
    builder.random(20)
    builder.add_array(KRAUS, [0], builder.kraus(1, 2), trainable=True)
    builder.add_array(PREPARE_DENSITY, [2], builder.density(1), trainable=True)
    builder.add(POSTSELECT, (), controls=((1, 1),))
    builder.random(20)
    arrays = Probabilities((3, 0)), Density((2, 0, 1)), Square(builder.words(3))
    job = builder.job(builder.words(6), *arrays * (seed > 0))
    assert_right(simulator(pool, shard=True), job)


@pytest.mark.parametrize("pool", POOLS[1:])
def test_shards_of_halves(pool, halves_from_8_wires):
    builder = Builder(8)
    builder.rotations()
    builder.add("PhaseDamping", [1], 0.2, trainable=True)
    builder.ring("BitFlip", 0.1)
    builder.rotations()
    assert_right(simulator(pool, shard=True), builder.job(builder.words(6)))


@pytest.mark.parametrize("room", [2.2, 8, 60])
def test_checkpoints_stay_within_the_memory(room, limit_memory, monkeypatch):
    monkeypatch.setattr("inspan.quantum.statevector.mixed.checkpoints._MAX_REQUIRED_BYTES", 0)
    held, advance = [], Checkpoints.advance

    def watched(self, *given):
        yield from advance(self, *given)
        held.append(self.nbytes // (16 << 10))

    monkeypatch.setattr(Checkpoints, "advance", watched)
    limit_memory(room * (16 << 10))
    builder = layers(Builder(5), 8)
    assert_right(simulator(), builder.job(builder.words(3)))
    assert max(held) == min((room - 2) // 2, 7)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(0, 5))
def test_the_schedule_restores_each_point_within_the_binomial_bound(points, copies):
    class Memory:
        empty, copy = torch.zeros, staticmethod(lambda source, target: target.copy_(source))

    state, runs = torch.zeros(1), np.zeros(points + 1)
    checkpoints = Checkpoints(Memory, state, range(1, points + 1))

    def run(positions):
        for position in positions:
            assert state == position
            state.add_(1)
            runs[position] += 1

    run(checkpoints.advance(0, points + 1, copies))
    for point in range(points, 0, -1):
        run(checkpoints.restore(point, copies, state.zero_))
        assert state == point
    assert checkpoints.nbytes <= copies * state.nbytes
    assert comb(copies + int(runs.max()), copies + 1) < points + 2
