"""Jitted steps on several members, each of which keeps its subjobs resident."""

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.core.member import current_task
from inspan.quantum.backends.cpu import CpuBackend
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.tiling import TileShape, tile_blocks
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.scheduling import cone_split, replays, resident, subjobs, team_size
from inspan.quantum.scheduling.cone_split import JOB_TIME_ON_GPU, Derivative
from inspan.quantum.scheduling.dispatch import Dispatcher
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.scheduling.subjobs import Subjob, divide
from inspan.quantum.scheduling.team_size import Timing
from tests.failures import failing_member
from tests.quantum import programs
from tests.quantum.circuits import entangle, random_angles, random_gates, random_hamiltonian
from tests.quantum.jitting import Jitted
from tests.quantum.oracle import assert_close

gpu = pytest.mark.gpu
POOLS = ["cpu,cpu", "cpu,cpu,cpu", pytest.param("cuda:0,cuda:0", marks=gpu)]
GPU = Timing(team_size.GPU_RATE, team_size.RESIDENT_SECONDS)


def batch(features, angles):
    qml.AngleEmbedding(2 * features, range(3))
    entangle(angles, range(3))
    return qml.expval(qml.X(0)), qml.probs([2, 1]), qml.state(), qml.var(qml.Y(1))


def terms(angles):
    entangle(angles, range(5))
    return qml.expval(random_hamiltonian(list(range(5)), 200, np.random.default_rng(0)))


def terms_and_a_word(angles):
    return terms(angles), qml.expval(qml.Z(1))


def cones(angles):
    entangle(angles[:6], range(3))
    entangle(angles[6:], range(3, 6))
    qml.RY(0.3, 6)  # The last cone has nothing to train.
    return [qml.expval(qml.X(wire) + qml.Z(wire)) for wire in (0, 4, 2, 5, 6)]


def batch_of_cones(features, angles):
    qml.AngleEmbedding(features, range(6))
    return cones(angles)


STEPS = {
    "batch": (batch, [(7, 3), 6]),
    "terms": (terms, [10]),
    "terms and a word": (terms_and_a_word, [10]),
    "cones": (cones, [12]),
    "batch of cones": (batch_of_cones, [(2, 6), 12]),
}


@pytest.fixture
def ranks(monkeypatch, partition_small_jobs):
    """Makes small jobs be divided, and gives the rank of each call of a resident job."""
    seen, call = [], ResidentJob._call

    def spy(*arguments):
        seen.append(current_task() and current_task().member.rank)
        return call(*arguments)

    monkeypatch.setattr(ResidentJob, "_call", spy)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.RESIDENT_SECONDS", 0)
    monkeypatch.setattr("inspan.quantum.scheduling.cost_model._TERMS_PER_BLOCK", 1)
    return seen


def forbid_planning(monkeypatch):
    monkeypatch.setattr(Dispatcher, "place", lambda *_: pytest.fail("A warm step planned."))


def assert_same_jacobians(step, shapes, seed):
    arguments = [qml.numpy.array(random_angles(shape, seed)) for shape in shapes]
    found, expected = (
        qml.jacobian(lambda *a, f=f: qml.math.stack(f(*a)), argnums=len(shapes) - 1)(*arguments)
        for f in (step.ours, step.oracle)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", STEPS)
def test_a_warm_step_only_replays_on_every_member(name, pool, ranks, forward_passes, monkeypatch):
    circuit, shapes = STEPS[name]
    step = Jitted(circuit, device={"devices": pool})
    step.assert_right(shapes, "torch")
    forbid_planning(monkeypatch)
    ranks.clear()
    forward_passes.clear()
    step.assert_right(shapes, "torch", seeds=[3])
    members = 2 if name == "batch of cones" else len(pool.split(","))
    assert (set(ranks), forward_passes) == (set(range(members)), [])


@pytest.mark.parametrize("pool", [*POOLS, "cpu,cpu,cpu,cpu"])
@pytest.mark.parametrize("name", ["cones", "batch of cones", "terms and a word"])
def test_a_loop_of_jacobians(name, pool, ranks, monkeypatch):
    circuit, shapes = STEPS[name]
    step = Jitted(circuit, device={"devices": pool})
    assert_same_jacobians(step, shapes, 0)
    forbid_planning(monkeypatch)
    for seed in range(1, 3):
        ranks.clear()
        assert_same_jacobians(step, shapes, seed)
    assert len(ranks) == len(set(ranks)) > 1  # one call on each member, results included


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("replayed_bytes", [resident.MAX_REPLAYED_BYTES, 0])
def test_members_with_several_subjobs(pool, replayed_bytes, ranks, monkeypatch):
    monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", replayed_bytes)
    circuit, shapes = STEPS["batch of cones"]
    step = Jitted(circuit, device={"devices": pool, "batch_obs": 1})
    for seed in range(4):
        ranks.clear()
        assert_same_jacobians(step, shapes, seed)
    assert len(ranks) > len(set(ranks)) > 1


@pytest.mark.parametrize("pool", ["cpu,cpu,cpu", pytest.param("cuda:0,cuda:0,cuda:0", marks=gpu)])
def test_cones_that_members_have_traded(pool, ranks, monkeypatch):
    def ring(angles):
        qml.StronglyEntanglingLayers(angles, range(8))
        return [qml.expval(qml.Z(wire)) for wire in range(8)]

    def spy(*arguments):
        trades.append(best_trade(*arguments))
        return trades[-1]

    trades, best_trade = [], cone_split._Balance._best_trade
    monkeypatch.setattr(cone_split._Balance, "_best_trade", spy)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.JOB_TIME_ON_CPU", 0)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.JOB_TIME_ON_GPU", 0)
    step = Jitted(ring, device={"devices": pool})
    for seed in range(3):
        assert_same_jacobians(step, [(2, 8, 3)], seed)
    assert any(trades)


@pytest.mark.parametrize("pool", ["cpu", *POOLS])
@pytest.mark.parametrize("name", ["cones", "batch of cones"])
def test_a_gradient_where_a_jacobian_was_expected(name, pool, ranks):
    circuit, shapes = STEPS[name]
    step = Jitted(circuit, device={"devices": pool})
    for seed in range(3):
        assert_same_jacobians(step, shapes, seed)
    arguments = [qml.numpy.array(random_angles(shape, 3)) for shape in shapes]
    found, expected = (
        qml.grad(lambda *a, f=f: (qml.math.stack(f(*a)) ** 3).sum(), len(shapes) - 1)(*arguments)
        for f in (step.ours, step.oracle)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["batch", "terms", "cones"])
@pytest.mark.parametrize("options", [{"backend": "reference"}, {"batch_obs": 1}])
def test_other_options_under_autograd(name, options, ranks):
    circuit, shapes = STEPS[name]
    Jitted(circuit, device={"devices": "cpu,cpu", **options}).assert_right(shapes, "autograd", [0])
    assert set(ranks) == {0, 1}


@pytest.mark.slow
def test_under_jax_jit(jax, ranks):
    circuit, shapes = STEPS["batch of cones"]
    step, arguments = Jitted(circuit, device={"devices": "cpu,cpu"}), map(random_angles, shapes)
    features, angles = map(jax.numpy.array, arguments)
    ours, oracle = (
        jax.grad(lambda a, f=f: (jax.numpy.stack(f(features, a)) ** 2).sum())
        for f in (step.ours, step.oracle)
    )
    assert_close(jax.jit(ours)(angles), oracle(angles))
    assert set(ranks) == {0, 1}


@settings(max_examples=8)
@given(members=st.integers(2, 5), batch_size=st.integers(1, 3), seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_random_circuits(members, batch_size, seed):
    def circuit(features, angles):
        qml.AngleEmbedding(features, range(6))
        random_gates(angles, 6, gates=6, seed=seed)
        return [qml.expval(qml.X(wire) + qml.Z(wire)) for wire in range(6)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(team_size, "fewest_members", len)
        step, shapes = Jitted(circuit, device={"devices": ["cpu"] * members}), [(batch_size, 6), 16]
        step.assert_right(shapes, "torch", seeds=[0])
        assert_same_jacobians(step, shapes, 1)


def test_large_states_wait_on_each_member_for_their_gradient(ranks, forward_passes, monkeypatch):
    monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", 0)
    step = Jitted(batch, device={"devices": "cpu,cpu,cpu"})
    step.assert_right(STEPS["batch"][1], "torch", seeds=[0])
    assert len(forward_passes) == 3


def test_members_do_not_evict_each_others_replays(ranks, forward_passes, monkeypatch):
    monkeypatch.setattr(replays, "MAX_CACHED_REPLAYS", 1)
    Jitted(batch, device={"devices": "cpu,cpu,cpu"}).assert_right(STEPS["batch"][1], "torch")
    assert len(forward_passes) == 3


def test_the_replays_of_every_member_are_freed(ranks, forward_passes):
    step = Jitted(batch, device={"devices": "cpu,cpu,cpu"})
    step.assert_right(STEPS["batch"][1], "torch", seeds=[0])
    assert resident.free_memory()
    step.assert_right(STEPS["batch"][1], "torch", seeds=[1])
    assert len(forward_passes) == 2 * 3


def test_a_nan_spoils_all_results_as_on_one_device(ranks):
    step, angles = Jitted(cones, device={"devices": "cpu,cpu"}), random_angles(12)
    assert_close(step.ours(angles), step.oracle(angles))
    angles[0] = np.nan
    assert np.isnan(step.ours(angles)).all()


def test_subjobs_are_cut_to_fit(ranks, limit_memory):
    limit_memory(4 * 16 << 8, apart=True)
    step = Jitted(cones, device={"devices": "cpu,cpu"})
    for seed in range(3):
        ranks.clear()
        assert_same_jacobians(step, [12], seed)
    assert len(ranks) == 5


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_memory_that_vanishes_makes_the_subjobs_smaller(ranks, monkeypatch):
    empty, refused = CpuBackend.empty, []

    def scarce(self, shape):
        refused.append(torch.Size(shape[:-1]).numel() > 1)
        return empty(self, (1 << 44,) if refused[-1] else shape)

    monkeypatch.setattr(CpuBackend, "empty", scarce)
    Jitted(batch, device={"devices": "cpu,cpu"}).assert_right(STEPS["batch"][1], "torch", [0])
    assert_same_jacobians(Jitted(cones, device={"devices": "cpu,cpu"}), [12], 0)
    assert any(refused)


def test_the_others_take_over_from_a_member_that_fails(ranks):
    with (
        failing_member(1, [ResidentJob], "_call", calls_before=1),
        pytest.warns(RuntimeWarning, match="Member 1 on cpu failed with RuntimeError: it broke"),
    ):
        programs.assert_as_on_one_device(programs.jitted, devices="cpu,cpu")


def test_a_small_step_stays_in_the_callers_thread(monkeypatch):
    monkeypatch.setattr("inspan.core.pool.Pool._dispatch", lambda *_: pytest.fail("woken"))
    Jitted(batch, device={"devices": "cpu,cpu"}).assert_right(STEPS["batch"][1], "torch", [0])


class TestPlans:
    @staticmethod
    def whole(width, layers, batch_size, measured, derivative):
        gates = [qml.RX(np.ones(batch_size), wire) for wire in range(width)] * (batch_size > 1)
        template = qml.StronglyEntanglingLayers(np.ones((layers, width, 3)), range(width))
        measurements = [qml.expval(qml.Z(wire)) for wire in range(measured)]
        tape = qml.tape.QuantumScript(gates + template.decomposition(), measurements)
        return Subjob.whole(ParsedTape(tape, None, set()).job, derivative, 16)

    @staticmethod
    def moved_amplitudes(subjob):
        """What a GPU reads and writes for a Jacobian, from the passes that it would really make."""
        (sweep,), rows = program_of(subjob.job).steps, len(subjob.measurements)
        passes = len(list(tile_blocks(sweep.blocks, TileShape(sweep.bits, 11, 3))))
        return 1 + 3 * rows + 2 * passes * (2 + rows) << sweep.bits

    def test_the_rows_of_a_large_jacobian_are_balanced(self):
        whole = self.whole(26, 2, 1, 26, Derivative.JACOBIAN)
        lists = divide(whole, 8, GPU, JOB_TIME_ON_GPU)
        rows = [row for own in lists for subjob in own for row in subjob.measurements]
        assert sorted(rows) == list(range(26))
        # Fifteen cones have all wires, and eight take two passes. So some member gets two rows
        # with two passes, but none needs more.
        two_rows = 1 + 3 * 2 + 2 * 2 * (2 + 2) << 26
        assert max(sum(map(self.moved_amplitudes, own)) for own in lists) == two_rows
        (alone,) = divide(whole, 1, GPU, JOB_TIME_ON_GPU)
        assert sum(subjob.cost.work for subjob in alone) > 5 * max(
            sum(subjob.cost.work for subjob in own) for own in lists
        )

    def test_equal_slices_of_a_batch_are_balanced_once(self, monkeypatch):
        calls, balance = [], subjobs.parts_by_member

        def spy(job, derivative, job_time, members):
            calls.append((job.inputs.batch_size, members))
            return balance(job, derivative, job_time, members)

        monkeypatch.setattr(subjobs, "parts_by_member", spy)
        divide(self.whole(12, 1, 4, 12, Derivative.JACOBIAN), 16, GPU, JOB_TIME_ON_GPU)
        assert len(calls) == len(set(calls)) > 4

    def test_a_batch_of_small_states_takes_one_gpu(self):
        for width, gpus in (14, 1), (22, 8):
            whole = self.whole(width, 4, 128, 4, Derivative.VJP)
            assert len(divide(whole, 8, GPU, JOB_TIME_ON_GPU)) == gpus

    def test_measurements_that_see_the_whole_circuit_share_one_adjoint_pass(self):
        assert len(divide(self.whole(26, 8, 1, 26, Derivative.VJP), 8, GPU, JOB_TIME_ON_GPU)) == 1
