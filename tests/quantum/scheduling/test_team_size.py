"""A team takes only the members that help."""

import math

import pennylane as qml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan import Pool
from inspan.core.member import current_task
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.scheduling import team_size
from inspan.quantum.scheduling.cost_model import estimate_cost
from inspan.quantum.scheduling.memory import MemoryProbe
from inspan.quantum.scheduling.partition import CostEstimate
from inspan.quantum.scheduling.team_size import Timing, fewest_members, members_that_help
from inspan.quantum.statevector.adjoint import FinalStates
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close

CORE = Timing(team_size.CPU_RATE, team_size.CHUNK_SECONDS)
GPU = Timing(team_size.GPU_RATE, team_size.CHUNK_SECONDS)


def tape_of(width, layers, batch_size=1, measured=4, seed=0):
    gates = [
        qml.AngleEmbedding(random_angles((batch_size, width), seed), range(width)),
        qml.StronglyEntanglingLayers(random_angles((layers, width, 3), seed), range(width)),
    ]
    return qml.tape.QuantumScript(gates, [qml.expval(qml.Z(wire)) for wire in range(measured)])


def cost_of(tape, rows):
    (tape,), _ = qml.device("inspan.qubit").preprocess_transforms()([tape])
    return estimate_cost(ParsedTape(tape, None, set()).job, rows, 16)


def test_the_time_of_lists_of_work():
    lists = [[30, 10], [20], [30]]
    assert Timing(10, 0.5).seconds(lists, 1) == 9 + 4 * 0.5
    assert Timing(10, 0.5).seconds(lists, 2) == 5 + (4 + 2) * 0.5
    assert Timing(10, 0.5).seconds(lists, 8) == 4 + (4 + 3) * 0.5
    assert Timing(10, 0.5, has_processes=True).seconds(lists, 2) == (5 + 2 * 0.5) + 2 * 0.5


def test_a_small_gain_takes_no_more_members():
    assert fewest_members([10, 9.5, 9.2]) == 1
    assert fewest_members([10, 6, 5.6, 7]) == 2


def test_the_benchmarks_workloads():
    """The measurements show that `batch` gains from a second core, but not from a second GPU."""
    batch = [cost_of(tape_of(14, 4, batch_size=128), rows=1)]
    assert members_that_help(batch, 2, CORE, keeps_states=True) == 2
    assert [members_that_help(batch, gpus, GPU) for gpus in (2, 4, 8)] == [1, 1, 1]
    assert members_that_help([cost_of(tape_of(28, 2, measured=28), rows=28)], 8, GPU) >= 7
    assert members_that_help([cost_of(tape_of(28, 4), rows=1)], 8, GPU) == 1  # It cannot be cut.


def test_only_processes_gain_where_the_host_sets_the_time():
    tapes = [cost_of(tape_of(12, 4), rows=0)] * 400
    assert members_that_help(tapes, 8, GPU) == 1
    assert members_that_help(tapes, 8, GPU._replace(has_processes=True)) == 8


@settings(max_examples=100)
@given(
    jobs=st.lists(
        st.tuples(st.integers(1, 40), st.integers(0, 9), st.integers(20, 38), st.integers(0, 38)),
        min_size=1,
        max_size=4,
    ),
    timing=st.sampled_from([CORE, GPU, GPU._replace(has_processes=True)]),
    batch_obs=st.sampled_from([True, False, 2]),
)
def test_a_larger_team_is_never_predicted_to_be_slower(jobs, timing, batch_obs):
    costs = [CostEstimate(1, batch, rows, 1 << a, 1 << b) for batch, rows, a, b in jobs]
    seconds = team_size._seconds(tuple(costs), 8, timing, batch_obs, False)
    chosen = [members_that_help(costs, size, timing, batch_obs) for size in range(1, 9)]
    times = [seconds[members - 1] for members in chosen]
    assert all(members <= size for size, members in enumerate(chosen, 1))
    assert times == sorted(times, reverse=True)
    assert min(seconds) >= sum(cost.work for cost in costs) / timing.rate / 8


@pytest.fixture
def runners(monkeypatch):
    """The rank of each forward pass, or None if the caller's thread made or recorded it."""
    ranks, start = [], FinalStates.__init__

    def spy(*arguments):
        ranks.append(current_task() and current_task().member.rank)
        start(*arguments)

    monkeypatch.setattr(FinalStates, "__init__", spy)
    return ranks


@pytest.mark.parametrize(("rate", "fewest", "most"), [(1e6, 5, 8), (2e9, 2, 3), (1e12, 1, 1)])
def test_faster_members_are_fewer(rate, fewest, most, monkeypatch):
    def spy(pool, task, choose, *others):
        woken.append(len(choose()) if pool._members else None)
        dispatch(pool, task, choose, *others)

    pool, woken, dispatch = Pool(["cpu"] * 8), [], Pool._dispatch
    pool.run(lambda group: None)
    monkeypatch.setattr(Pool, "_dispatch", spy)
    monkeypatch.setattr("inspan.quantum.scheduling.partition.MIN_WORK", 1)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.MIN_WORK", 1)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.CPU_RATE", rate)
    tape = tape_of(12, 6, batch_size=64, measured=12)
    found = qml.execute([tape], qml.device("inspan.qubit", devices=pool))
    assert fewest <= max(woken) <= most
    assert_close(found, qml.execute([tape], qml.device("inspan.qubit", devices="cpu")))


def test_tapes_that_one_member_takes_replay_as_on_one_device(runners):
    device, oracle = qml.device("inspan.qubit", devices="cpu,cpu"), qml.device("default.qubit")
    for seed in range(3):
        runners.clear()
        tapes = [tape_of(4, layers, seed=seed) for layers in (1, 2)]
        assert_close(qml.execute(tapes, device), qml.execute(tapes, oracle))
    assert not runners


def test_a_job_that_runs_in_cones_is_checked_against_one_members_memory(monkeypatch):
    def spy(probe, *arguments, **options):
        start(probe, *arguments, **options)
        asked.append(len(probe._members))

    asked, start = [], MemoryProbe.__init__
    monkeypatch.setattr(MemoryProbe, "__init__", spy)
    gates = [qml.RX(0.1 * wire, wire) for wire in range(24)]
    gates += [qml.IsingXX(0.3, (wire, wire + 1)) for wire in range(0, 24, 2)]
    tape = qml.tape.QuantumScript(gates, [qml.expval(qml.Z(1))])
    (found,) = qml.execute([tape], qml.device("inspan.qubit", devices="cpu,cpu,cpu"))
    assert (found, asked) == (pytest.approx(math.cos(0.1) * math.cos(0.3)), [1])
