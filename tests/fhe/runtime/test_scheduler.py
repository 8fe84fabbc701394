import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from inspan import OutOfMemoryError, Pool, fhe
from inspan.core import memory
from inspan.core.memory import Memory
from inspan.fhe.backends import select_backend
from inspan.fhe.runtime import batch, measurement, partition, scheduler
from inspan.fhe.runtime.partition import Overhead, Speed
from tests.failures import failing_member
from tests.fhe import oracle
from tests.fhe.pairs import TUNED

GPU, CPU = Speed(1.4e-3, 125_000, 1056), Speed(27e-3, 5000, 128)
SPEEDS = st.lists(
    st.builds(Speed, st.floats(1e-4, 1), st.floats(1, 1e6), st.just(8), st.just(0)),
    min_size=1,
    max_size=9,
)
WIDE, NARROW = [1000] * 50, [2] * 64  # the bootstraps at each depth of a circuit


def homes(bits):
    return [(str(shard.device), len(shard)) for shard in bits._lwe_list.shards]


def spy_on_batches(monkeypatch, device, fail_above=None):
    sizes, kind = [], select_backend(torch.device(device))
    bootstrap = kind.bootstrap

    def spy(self, ciphertexts):
        if fail_above is not None and ciphertexts.shape[1] > fail_above:
            raise torch.OutOfMemoryError
        sizes.append(ciphertexts.shape[1])
        return bootstrap(self, ciphertexts)

    monkeypatch.setattr(kind, "bootstrap", spy)
    return sizes


def test_any_pool_gives_the_same_words(devices, secret, cloud, vm, coins):
    def circuit(vm):
        mixed = vm.mux(vm.nand(a, b), b[::-1], vm.xor(a, plain))
        return vm.majority(mixed, plain, fhe.roll(mixed, 7))[::3]

    (a, b), plain = secret.encrypt(coins(2, 700)), coins(700)
    pooled = fhe.Evaluator(cloud, devices)
    expected = oracle.samples(circuit(vm))
    assert_array_equal(oracle.samples(circuit(pooled)), expected)
    pooled._scheduler._speeds = [Speed(0, 1, 1 << 30)] * len(devices)  # so that every member works
    assert_array_equal(oracle.samples(circuit(pooled)), expected)


def test_shares_follow_speed_and_stay_where_they_were_made(devices, secret, cloud, coins):
    vm, plain = fhe.Evaluator(cloud, devices), coins(60)
    vm._scheduler._speeds = [Speed(0, rank + 1, 1 << 30) for rank in range(len(devices))]
    total = sum(range(len(devices) + 1))
    result = vm.nand(secret.encrypt(plain), secret.encrypt(True))
    expected = [(device, 60 * (rank + 1) // total) for rank, device in enumerate(devices)]
    assert homes(result) == homes(vm.not_(result)) == homes(vm.xor(result, result)) == expected
    assert_array_equal(secret.decrypt(result), ~plain)


def test_the_key_goes_to_each_device_once_and_leaves_with_it(devices, monkeypatch):
    loaded = []
    for kind in {select_backend(torch.device(device)) for device in devices}:

        def load(self, key, device, original=kind.__init__):
            loaded.append((str(device), weakref.ref(self)))
            original(self, key, device)

        monkeypatch.setattr(kind, "__init__", load)
    secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    for _ in range(2):
        fhe.Evaluator(cloud, devices).nand(*secret.encrypt([True, True]))
    assert sorted(device for device, _ in loaded) == sorted(set(devices))
    del cloud
    Pool(devices).run(lambda group: None)
    gc.collect()
    assert not any(backend() for _, backend in loaded)


def test_in_place_results_stay_on_the_devices_too(devices, secret, cloud):
    bits = secret.encrypt([True] * 60)
    view = bits[-2:]
    with fhe.Evaluator(cloud, devices):
        bits ^= True
    assert homes(bits) == [(device, 60 // len(devices)) for device in devices]
    assert not secret.decrypt(view).any()


def test_free_gates_load_no_key():
    secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    assert not secret.decrypt(fhe.Evaluator(cloud, "cpu,cpu").not_(secret.encrypt(True)))
    assert not cloud._backends


def test_a_member_that_sits_out_is_timed_again(secret, cloud, monkeypatch):
    vm, bits = fhe.Evaluator(cloud, "cpu,cpu"), secret.encrypt([True] * 5000)
    monkeypatch.setattr(scheduler, "_REMEASURE_SECONDS", 0)
    monkeypatch.setattr(measurement, "speeds_of", lambda *_: [Speed(0, 1, 64)] * 2)
    vm._scheduler._speeds = [GPU, CPU._replace(throughput=1)]
    assert [len(homes(vm.or_(bits, bits))) for _ in range(2)] == [1, 2]


def test_the_overhead_of_a_call_is_measured(secret, cloud, monkeypatch):
    now = [0]

    def taking_a_second(*arguments):
        now.append(1)
        return batch.compute(*arguments)

    monkeypatch.setattr(measurement, "time", SimpleNamespace(perf_counter=lambda: sum(now)))
    monkeypatch.setattr(measurement, "compute", taking_a_second)
    monkeypatch.setattr(measurement, "speeds_of", lambda *_: [Speed(0, 100, 12)] * 3)
    vm, bits = fhe.Evaluator(cloud, "cpu,cpu,cpu"), secret.encrypt([True] * 900)
    assert [len(homes(vm.or_(bits[:n], bits[:n]))) for n in (100, 400, 900)] == [1, 2, 3]
    assert vm._scheduler._overhead == (1, 1)


@pytest.mark.parametrize("calls_before", [0, 1], ids=["from the start", "in mid-run"])
def test_the_others_take_over_from_a_member_that_fails(devices, calls_before, secret, cloud, coins):
    if len(devices) == 1:
        pytest.skip("has no others")
    vm, plain = fhe.Evaluator(cloud, devices), coins(2, 200)
    a, b = secret.encrypt(plain)
    kinds = {select_backend(torch.device(device)) for device in devices}
    with failing_member(0, kinds, "bootstrap", calls_before) as failures:
        if calls_before:
            vm._scheduler._speeds = [Speed(0, 1, 1 << 30)] * len(devices)  # so that it works
        with pytest.warns(RuntimeWarning, match=f"{devices[0]} failed with .*it broke"):
            result = vm.xor(vm.and_(a, a), b)
        known = len(failures)
        result = vm.nand(result, b)
        assert len(failures) == known, "it sits out from then on"
    assert_array_equal(secret.decrypt(result), ~((plain[0] ^ plain[1]) & plain[1]))


def test_when_every_member_fails_the_error_is_raised(secret, cloud):
    vm, bits = fhe.Evaluator(cloud, "cpu,cpu"), secret.encrypt([True] * 200)
    vm.and_(bits, bits)
    with failing_member(None, [select_backend(torch.device("cpu"))], "bootstrap"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="it broke"):
                vm.and_(bits, bits)
    assert secret.decrypt(vm.and_(bits, bits)).all()


def test_sharing_in_one_process_changes_nothing(secret, cloud):
    assert fhe.share(cloud, Pool("cpu,cpu")) is cloud
    with pytest.raises(TypeError, match="never sent"):
        fhe.share(secret, Pool("cpu"))
    with pytest.raises(TypeError, match="Expected a team"):
        fhe.share(cloud, "cpu")


def test_threads_may_share_an_evaluator(devices, secret, cloud, coins):
    vm, plain = fhe.Evaluator(cloud, devices), coins(8, 2, 50)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda each: vm.xor(*each), secret.encrypt(plain)))
    assert_array_equal(secret.decrypt(fhe.stack(results)), plain[:, 0] ^ plain[:, 1])


@pytest.mark.parametrize("device", TUNED)
class TestLittleMemory:
    def test_a_batch_is_done_in_chunks(self, device, secret, cloud, coins, monkeypatch):
        plain, sizes = coins(2, 100), spy_on_batches(monkeypatch, device)
        monkeypatch.setattr(batch, "SMALL_BYTES", 0)
        monkeypatch.setattr(batch, "memory_of", lambda _: Memory(700_000, 0))
        result = fhe.Evaluator(cloud, device).xor(*secret.encrypt(plain))
        assert_array_equal(secret.decrypt(result), plain[0] ^ plain[1])
        assert max(sizes) < 25

    def test_memory_that_vanishes_halves_them(self, device, secret, cloud, coins, monkeypatch):
        plain, sizes = coins(2, 40), spy_on_batches(monkeypatch, device, fail_above=7)
        result = fhe.Evaluator(cloud, device).xor(*secret.encrypt(plain))
        assert_array_equal(secret.decrypt(result), plain[0] ^ plain[1])
        assert sizes == [5] * 8

    def test_no_room_for_one_gate(self, device, secret, cloud, monkeypatch):
        spy_on_batches(monkeypatch, device, fail_above=0)
        with pytest.raises(OutOfMemoryError, match="even one gate"):
            fhe.Evaluator(cloud, device).xor(*secret.encrypt([[True] * 9] * 2))

    def test_results_that_fit_nowhere(self, device, secret, cloud, monkeypatch):
        bits, sizes = secret.encrypt([True] * 2700), spy_on_batches(monkeypatch, device)
        monkeypatch.setattr(memory, "memory_of", lambda _: Memory(70 << 20, 0))
        with pytest.raises(OutOfMemoryError, match=r"need .* on the host, which has 70 MiB"):
            fhe.Evaluator(cloud, device).xor(bits[:, None], bits[:2600])
        assert not sizes


def test_a_broadcast_beyond_the_limit_is_refused(secret, vm):
    bits = secret.encrypt([True] * 2000)
    with pytest.raises(OutOfMemoryError, match=r"at most 2,147,483,648 bits.*8,000,000,000"):
        vm.xor3(bits[:, None, None], bits[:, None], bits)


@pytest.mark.gpu
def test_a_batch_larger_than_the_gpus_memory():
    program = """
import numpy as np, torch
from inspan import fhe
secret, cloud = fhe.keygen()
vm = fhe.Evaluator(cloud, "cuda:0")
a, b = np.random.default_rng(0).random((2, 420)) < 0.5
x, y = secret.encrypt(a[:, None]), secret.encrypt(b)
torch.cuda.set_per_process_memory_fraction(500e6 / torch.cuda.mem_get_info()[1])
result = vm.nand(x, y)
assert result._lwe_list.shards[0].nbytes > 500e6
assert (secret.decrypt(result) == ~(a[:, None] & b)).all()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_callers_on_side_streams(secret, cloud, coins):
    vm, plain = fhe.Evaluator(cloud, "cuda:0"), coins(500)
    bits = vm.copy(secret.encrypt(plain))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        bits[:] = bits[::-1]
    assert_array_equal(secret.decrypt(vm.and_(bits, bits)), plain[::-1])


class TestPartitioning:
    @pytest.mark.parametrize(
        ("gates", "speeds", "expected"),
        [
            (1, [CPU, GPU], [0, 1]),
            (8192, [GPU, CPU], [8192, 0]),
            (8192, [GPU, GPU], [4096, 4096]),
            (100, [GPU, GPU], [100, 0]),
            (9000, [GPU._replace(throughput=10_000), CPU], [6000, 3000]),
            (256, [CPU, CPU], [128, 128]),
        ],
    )
    def test_cases(self, gates, speeds, expected):
        assert partition.shares(gates, 1, speeds, Overhead()) == expected

    @given(gates=st.integers(1, 1 << 31), speeds=SPEEDS)
    def test_all_is_assigned_and_none_is_much_slower_than_one_member(self, gates, speeds):
        shares = partition.shares(gates, 2, speeds, Overhead())
        assert (sum(shares), min(shares) >= 0) == (gates, True)
        slowest = max(p.seconds(2 * (n - 1)) for p, n in zip(speeds, shares, strict=True) if n)
        assert slowest <= 1.06 * min(speed.seconds(2 * gates) for speed in speeds)

    @pytest.mark.parametrize(("gates", "members"), [(200, 1), (1000, 3), (8192, 6), (10**6, 8)])
    def test_a_member_joins_only_if_it_saves_more_than_it_costs(self, gates, members):
        shares = partition.shares(gates, 1, [GPU] * 8, Overhead(member=1e-3))
        assert sum(map(bool, shares)) == members

    @pytest.mark.parametrize(
        ("levels", "elements", "speeds", "expected"),
        [
            (WIDE, 512, [GPU] * 8, [64] * 8),
            (WIDE, 512, [GPU, GPU._replace(throughput=120_000)], [256, 256]),
            (WIDE, 300, [GPU, GPU._replace(throughput=62_500)], [200, 100]),
            (WIDE, 20, [CPU, GPU], [0, 20]),
            (WIDE, 20, [GPU, partition.FAILED, GPU], [10, 0, 10]),
            (WIDE, 1, [GPU] * 8, None),
            (WIDE, 3, [GPU] * 2, None),
            (NARROW, 1, [GPU] * 8, [1] + [0] * 7),
            (NARROW, 80, [GPU] * 8, [80] + [0] * 7),
            (NARROW, 240, [GPU] * 8, [80] * 3 + [0] * 5),
        ],
    )
    def test_circuits(self, levels, elements, speeds, expected):
        split = partition.split_circuit(levels, elements, speeds, Overhead(1e-4, 1e-4))
        assert split.elements == expected

    def test_part_of_a_wave_is_interpolated(self):
        speed = Speed(latency=1, throughput=10, wave=80, eighth=4)
        found = [speed.seconds(rotations) for rotations in (0.5, 1, 4, 10, 45, 80, 160)]
        assert found == pytest.approx([1, 1, 2, 4, 6, 8, 16])
        # So a batch that fills no GPU is still split, where that costs little.
        speeds = [GPU._replace(eighth=2.8e-3)] * 2
        assert partition.split_circuit(NARROW, 80, speeds, Overhead(0, 1e-3)).elements == [40, 40]

    def test_levels_are_not_partitioned_over_a_slow_link(self):
        assert partition.split_circuit(WIDE, 1, [GPU] * 2, Overhead(0.01)).elements == [1, 0]

    @given(
        levels=st.lists(st.integers(1, 5000), min_size=1, max_size=9),
        elements=st.integers(1, 10_000),
        speeds=SPEEDS,
        overhead=st.builds(Overhead, st.floats(0, 1), st.floats(0, 1)),
    )
    def test_no_circuit_is_slower_than_on_one_member(self, levels, elements, speeds, overhead):
        def seconds(speed, count):
            return sum(speed.seconds(count * gates) for gates in levels) + overhead.call

        estimate, shares = partition.split_circuit(levels, elements, speeds, overhead)
        assert estimate <= 1.000001 * min(seconds(speed, elements) for speed in speeds)
        if shares:
            assert (sum(shares), min(shares) >= 0) == (elements, True)
            times = [seconds(speed, n) for speed, n in zip(speeds, shares, strict=True) if n]
            assert estimate == pytest.approx(max(times) + (len(times) - 1) * overhead.member)

    def test_only_a_significant_timing_revises_a_speed(self):
        assert GPU.revised(10, 1.0) == GPU.revised(125_000, 1.05) == GPU
        assert GPU.revised(125_000, 2.0).throughput == pytest.approx(93_750)
