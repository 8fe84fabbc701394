"""Circuits on several members: who computes what, what moves, and what survives a fault."""

from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from inspan import fhe
from inspan.core.memory import Memory
from inspan.fhe.backends import select_backend
from inspan.fhe.circuits import execution, wires
from inspan.fhe.runtime import workers
from inspan.fhe.runtime.partition import FAILED, Overhead, Speed
from tests.distributed import jobs
from tests.failures import failing_member, own_rank
from tests.fhe import oracle
from tests.fhe.circuits import on_ranks
from tests.fhe.circuits.test_execution import RANDOM, assert_runs_the_random_circuit
from tests.fhe.pairs import pair
from tests.fhe.runtime.test_scheduler import homes

CPU_BACKEND = select_backend(torch.device("cpu"))
LEVELS = RANDOM._plan(fhe.INSECURE_FOR_TESTS).batch_sizes
BY_ELEMENTS, BY_LEVELS = 6, 1  # batches that two or three equal members take in these ways
BOTH_WAYS = pytest.mark.parametrize("count", [BY_ELEMENTS, BY_LEVELS], ids=["elements", "levels"])


def evaluator(devices, throughputs=None, latency=0):
    vm = fhe.Evaluator(pair()[1], devices)
    vm._scheduler._speeds = [Speed(latency, t, 1 << 30) for t in throughputs or [1] * len(devices)]
    return vm


def inputs(count):
    rng = np.random.default_rng(count)
    return [pair()[0].encrypt(rng.random((count, width)) < 0.5) for width in RANDOM.input_widths]


def assert_as_on_one_device(found, values):
    for ours, alone in zip(found, evaluator(["cpu"]).run(RANDOM, *values), strict=True):
        assert oracle.dumps(ours) == oracle.dumps(alone)


@contextmanager
def bootstraps(devices=("cpu",)):
    """Gives the sizes of each member's batches."""
    sizes = defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        for kind in {select_backend(torch.device(device)) for device in devices}:

            def spy(self, ciphertexts, original=kind.bootstrap):
                sizes[own_rank()].append(ciphertexts.shape[1])
                return original(self, ciphertexts)

            patch.setattr(kind, "bootstrap", spy)
        yield sizes


def test_each_member_runs_every_level_on_its_share_and_keeps_the_outputs(devices):
    ranks = range(len(devices))
    shares = [2 * (rank + 1) for rank in ranks]
    vm, values = evaluator(devices, shares), inputs(sum(shares))
    with bootstraps(devices) as sizes, pytest.MonkeyPatch.context() as patch:
        patch.setattr(CPU_BACKEND, "wave", lambda self: 1 << 20)  # so that no level is cut up
        found = vm.run(RANDOM, *values)
    assert sizes == {rank: [gates * shares[rank] for gates in LEVELS] for rank in ranks}
    for output, width in zip(found, RANDOM.output_widths, strict=True):
        assert homes(output) == [(devices[rank], width * shares[rank]) for rank in ranks]
    assert_as_on_one_device(found, values)


def test_a_member_touches_no_wires_but_its_own(monkeypatch):
    users = defaultdict(set)
    for kind, name, owner in [
        (wires.Wires, "store", lambda self: self._lwe_list),
        (wires.Level, "sums", lambda self: self.wires),
    ]:
        original = getattr(kind, name)

        def spy(self, *arguments, original=original, owner=owner):
            users[owner(self)].add(own_rank())
            return original(self, *arguments)

        monkeypatch.setattr(kind, name, spy)
    evaluator(["cpu"] * 3).run(RANDOM, *inputs(BY_ELEMENTS))
    assert sorted(map(list, users.values())) == [[0], [1], [2]]


def test_one_element_has_its_levels_partitioned(devices):
    values = inputs(1)
    with bootstraps(devices) as sizes:
        found = evaluator(devices).run(RANDOM, *values)
    totals = [sum(sizes[rank]) for rank in range(len(devices))]
    assert sum(totals) == sum(LEVELS)
    assert max(totals) - min(totals) <= len(LEVELS) < min(totals)
    assert_as_on_one_device(found, values)


def test_only_wide_levels_leave_the_first_member():
    latency = max(LEVELS) // 2
    with bootstraps() as sizes:
        evaluator(["cpu"] * 2, latency=latency).run(RANDOM, *inputs(1))
    assert len(sizes[0]) == len(LEVELS)
    assert 0 < len(sizes[1]) == sum(0.95 * gates > latency for gates in LEVELS) < len(LEVELS)


def test_a_batch_that_fills_no_member_takes_one():
    with bootstraps() as sizes:
        evaluator(["cpu"] * 3, latency=1e6).run(RANDOM, *inputs(BY_ELEMENTS))
    assert list(sizes) == [0]


@pytest.mark.parametrize("encrypted", [(True, False, True), (False,) * 3])
@pytest.mark.parametrize("throughputs", [[1, 1, 1], [1, 1, 1, 1]], ids=["elements", "levels"])
def test_plain_and_broadcast_inputs(encrypted, throughputs, secret, coins):
    vm = evaluator(["cpu"] * len(throughputs), throughputs)
    assert_runs_the_random_circuit(vm, secret, coins, encrypted)


@settings(max_examples=25)
@given(
    throughputs=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    shape=st.lists(st.integers(1, 4), max_size=2),
    seed=st.integers(0, 1000),
)
def test_integers_are_those_of_one_device_on_any_team(throughputs, shape, seed):
    def program(x, y):
        return ((x + y) << 1) + plain < x.sum(dtype=np.uint8)

    a, b, plain = np.random.default_rng(seed).integers(256, size=(3, *shape), dtype=np.uint8)
    secret, results = pair()[0], []
    x, y = secret.encrypt(a), secret.encrypt(b)
    for vm in evaluator(["cpu"] * len(throughputs), throughputs), evaluator(["cpu"]):
        with vm, pytest.MonkeyPatch.context() as patch:
            patch.setattr(vm._scheduler, "seconds", lambda _, levels: sum(levels))  # one form
            results.append(program(x, y))
    assert oracle.dumps(results[0]) == oracle.dumps(results[1])
    with np.errstate(over="ignore"):
        assert_array_equal(secret.decrypt(results[0]), program(a, b))


def test_results_stay_with_their_operands_from_one_operation_to_the_next(devices, secret):
    x = secret.encrypt(np.arange(6, dtype=np.uint8))
    with evaluator(devices):
        results = [y := x + x, z := y << 1, z + y]
    for each in results:
        assert homes(each) == [(device, 48 // len(devices)) for device in devices]
    assert secret.decrypt(results[-1]).tolist() == [0, 6, 12, 18, 24, 30]


def test_a_circuit_with_no_bootstrap_loads_no_key():
    secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    with fhe.Evaluator(cloud, "cpu,cpu"):
        assert secret.decrypt(secret.encrypt(np.uint8([1, 2])) << 3).tolist() == [8, 16]
    assert not cloud._backends


def test_a_circuit_revises_the_speeds(monkeypatch):
    vm = evaluator(["cpu"] * 2)
    monkeypatch.setattr(CPU_BACKEND, "wave", lambda self: 8)
    vm._scheduler._speeds = [Speed(0, 1e12, 8), Speed(0, 1e12, 9)]
    vm.run(RANDOM, *inputs(BY_ELEMENTS))
    # The second member had other cores when it was measured, so its timing says nothing.
    assert [each.throughput for each in vm._scheduler._speeds] == pytest.approx([5e11, 1e12], 1e-3)


@BOTH_WAYS
@pytest.mark.parametrize("rank", [0, 1])
def test_the_others_take_over_and_progress_counts_each_gate_once(count, rank, monkeypatch):
    vm, values, steps = evaluator(["cpu"] * 3), inputs(count), []

    @contextmanager
    def counting(activity, total):
        steps.append(-total)
        yield steps.append

    monkeypatch.setattr(execution, "counting", counting)
    with failing_member(rank, [CPU_BACKEND], "bootstrap", calls_before=2) as failures:
        with pytest.warns(RuntimeWarning, match=f"Member {rank} on cpu failed with .*it broke"):
            found = vm.run(RANDOM, *values)
        assert (steps[0], sum(steps)) == (-count * sum(LEVELS), 0)
        again = vm.run(RANDOM, *values)
    assert (failures, vm._scheduler._speeds[rank]) == ([rank], FAILED)
    assert_as_on_one_device(found, values)
    assert_as_on_one_device(again, values)


@BOTH_WAYS
def test_when_all_fail_the_error_is_raised_and_the_evaluator_recovers(count):
    vm, values = evaluator(["cpu"] * 2), inputs(count)
    with (
        failing_member(None, [CPU_BACKEND], "bootstrap", calls_before=3),
        pytest.raises(RuntimeError, match="it broke"),
    ):
        vm.run(RANDOM, *values)
    assert_as_on_one_device(vm.run(RANDOM, *values), values)


@BOTH_WAYS
def test_a_member_that_runs_out_of_memory_halves_its_levels(count, monkeypatch):
    values, bootstrap, refused = inputs(count), CPU_BACKEND.bootstrap, []

    def starved(self, ciphertexts):
        if own_rank() == 1 and ciphertexts.shape[1] > 2:
            refused.append(ciphertexts.shape[1])
            raise torch.OutOfMemoryError
        return bootstrap(self, ciphertexts)

    monkeypatch.setattr(CPU_BACKEND, "bootstrap", starved)
    assert_as_on_one_device(evaluator(["cpu"] * 2).run(RANDOM, *values), values)
    assert refused


@pytest.mark.parametrize(("members", "count", "size"), [(2, 8, 2), (4, 8, 1), (2, 5, None)])
def test_members_share_the_memory_that_they_have_in_common(members, count, size, monkeypatch):
    vm, values = fhe.Evaluator(pair()[1], ["cpu"] * members), inputs(count)
    vm._scheduler._measure()
    vm._scheduler._speeds, vm._scheduler._overhead = [Speed(0, 1, 1 << 30)] * members, Overhead()
    ciphertext, sizes, load = 4 * pair()[0].parameters.lwe_size, [], wires.Wires.load
    each = (RANDOM._plan(fhe.INSECURE_FOR_TESTS).wires + 87) * ciphertext + 24 * 24
    free = Memory(count * 87 * ciphertext + 2 * 4 * each, 0)  # for the wires of four elements
    monkeypatch.setattr(execution, "SMALL_BYTES", 0)
    monkeypatch.setattr(workers, "memory_of", lambda _: free)

    def spy(self, plan, given):
        sizes.append(given[0][1].shape[1])
        load(self, plan, given)

    monkeypatch.setattr(wires.Wires, "load", spy)
    found = vm.run(RANDOM, *values)
    # Five elements go by levels, with one set of wires.
    assert sizes == ([size] * (count // size) if size else [3, 2])
    assert_as_on_one_device(found, values)


@pytest.mark.parametrize("check", jobs.checks_of(on_ranks))
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)],
)
def test_on_two_ranks(check, device):
    jobs.assert_passed(on_ranks, check, "gloo", 2, device)
