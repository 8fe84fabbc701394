"""Gates and circuits on mock GPUs, which refuse a wrong device or a race, and log all work."""

import numpy as np
import pytest
import torch

from inspan import fhe
from inspan.core.member import current_task
from inspan.core.memory import Memory
from inspan.fhe.backends.reference import ReferenceBackend
from inspan.fhe.runtime import batch
from inspan.fhe.runtime.partition import Overhead, Speed
from inspan.fhe.scheme import lwe_list
from inspan.fhe.scheme.lwe_list import LweList
from tests.failures import failing_member
from tests.fhe import oracle
from tests.fhe.circuits.netlists import adder
from tests.fhe.circuits.test_execution import RANDOM
from tests.fhe.pairs import pair
from tests.fhe.runtime.test_scheduler import homes

GPUS = ["cuda:1", "cuda:2", "cuda:3"]
ADDER = fhe.Circuit.load(adder(8).encode())
CIPHERTEXT_BYTES = 4 * fhe.INSECURE_FOR_TESTS.lwe_size
BOTH_WAYS = pytest.mark.parametrize("count", [1, 6], ids=["levels", "elements"])


@pytest.fixture(autouse=True)
def gpus(mock_gpus, cloud):
    mock_gpus.forbidden = {0}
    yield mock_gpus
    cloud._unload()
    batch._constant.cache_clear()


@pytest.fixture
def scrambling(monkeypatch):
    """A quick bootstrap, which means nothing but depends on every word of its input."""
    monkeypatch.setattr(ReferenceBackend, "bootstrap", lambda _, sums: sums[0] * 3 + 1)


@pytest.fixture
def late_gathers(monkeypatch):
    """The gathers on another GPU by members that go on to bootstrap, and so could have to wait."""
    found, take, compute = [], lwe_list._take, batch._evaluate
    gathering = set()

    def spy_on_take(source, indices):
        task = current_task()
        is_remote = task and not source.is_cpu and source.device != task.member.device
        if is_remote and not isinstance(lwe_list._simplest(indices), slice):
            gathering.add(task.cancelled)  # which stands for the pool's call
        return take(source, indices)

    def spy_on_evaluate(level, chunk, device, backend):
        results = compute(level, chunk, device, backend)
        if backend and current_task().cancelled in gathering:
            found.append(device)
        return results

    monkeypatch.setattr(lwe_list, "_take", spy_on_take)
    monkeypatch.setattr(batch, "_evaluate", spy_on_evaluate)
    return found


def evaluator(devices):
    vm = fhe.Evaluator(pair()[1], devices, backend="reference")
    vm._scheduler._speeds = [Speed(0, 1, 1 << 30)] * len(devices)
    return vm


def numbers(count):
    return pair()[0].encrypt(np.random.default_rng(0).integers(256, size=count, dtype=np.uint8))


def moved(machine):
    """The ciphertexts that have gone from one GPU to another."""
    copies = (work for work in machine.log if work.name.count("cuda:") == 2)
    return sum(work.nbytes for work in copies) // CIPHERTEXT_BYTES


def assert_as_on_the_cpu(program, devices):
    assert oracle.dumps(program(evaluator(devices))) == oracle.dumps(program(evaluator(["cpu"])))


@BOTH_WAYS
def test_wide_sums_with_zeros(count, secret, coins, scrambling):
    values = [secret.encrypt(coins(count, width)) for width in RANDOM.input_widths]
    assert_as_on_the_cpu(lambda vm: vm.run(RANDOM, *values)[1], GPUS)


@BOTH_WAYS
def test_real_bootstraps(count, secret, coins):
    circuit, bits = fhe.Circuit.load(adder(2).encode()), secret.encrypt(coins(count, 2))
    vm = evaluator(GPUS[:2])
    (total,) = vm.run(circuit, vm.copy(bits), bits[::-1])
    assert oracle.dumps(total) == oracle.dumps(*evaluator(["cpu"]).run(circuit, bits, bits[::-1]))


@pytest.mark.usefixtures("scrambling")
class TestWhatMoves:
    def test_nothing_goes_between_gpus_in_a_chain_of_circuits(self, gpus):
        x = numbers(6)

        def program(vm):
            (y,) = vm.run(ADDER, x, x[::-1])
            with vm:
                return vm.run(ADDER, y << 1, y)[0]

        assert homes(program(evaluator(GPUS))) == [(gpu, 16) for gpu in GPUS]
        assert moved(gpus) == 0
        assert_as_on_the_cpu(program, GPUS)

    @BOTH_WAYS
    def test_whole_operands_go_up_without_a_gather_on_the_host(self, count, monkeypatch):
        x, take, are_views = numbers(count), lwe_list._take, []

        def spy_on_take(source, indices):
            taken = take(source, indices)
            if source is x._lwe_list.shards[0]:
                are_views.append(np.shares_memory(taken.numpy(), source.numpy()))
            return taken

        monkeypatch.setattr(lwe_list, "_take", spy_on_take)
        assert_as_on_the_cpu(lambda vm: vm.run(ADDER, x, x)[0], GPUS)
        assert set(are_views) == {True}

    def test_a_partitioned_level_moves_one_ciphertext_each_way_for_a_gate(self, gpus, late_gathers):
        x = numbers(1)
        levels = ADDER._plan(x.parameters).batch_sizes
        (total,) = evaluator(GPUS[:2]).run(ADDER, x, x)
        assert homes(total) == [(GPUS[0], 8)]
        assert moved(gpus) == 2 * sum(gates - round(gates / 2) for gates in levels) > 0
        assert not late_gathers
        assert_as_on_the_cpu(lambda vm: vm.run(ADDER, x, x)[0], GPUS[:2])

    @pytest.mark.parametrize("devices", [GPUS, ["cpu", *GPUS[:2]]], ids=["gpus", "with a cpu"])
    @pytest.mark.parametrize("has_peer_access", [True, False])
    def test_operands_are_gathered_before_any_member_rotates(
        self, devices, has_peer_access, gpus, late_gathers
    ):
        gpus.has_peer_access, x = has_peer_access, numbers(6)

        def program(vm):
            (y,) = vm.run(ADDER, x, x)
            (z,) = vm.run(ADDER, y[::-1], y[2:3])
            bits = fhe.EncryptedBits._of(z._lwe_list, (6, 8))
            return vm.majority(bits.T, bits[::-1].T, bits[0, 0])

        assert_as_on_the_cpu(program, devices)
        assert not late_gathers

    def test_a_broadcast_operand_crosses_once(self, gpus, secret):
        vm = evaluator(GPUS)
        bits = vm.copy(secret.encrypt([True] * 30))
        vm.xor3(bits, bits[:1], bits[:1])
        assert moved(gpus) == 2

    def test_operands_that_cannot_be_prefetched_are_read_late(
        self, secret, coins, late_gathers, monkeypatch
    ):
        def full(*_):
            raise torch.OutOfMemoryError

        monkeypatch.setattr(LweList, "prefetched", full)
        bits = secret.encrypt(coins(30))
        assert_as_on_the_cpu(lambda vm: vm.nand(bits, vm.copy(bits)[::-1]), GPUS)
        assert late_gathers

    def test_wires_and_results_that_fit_no_gpu_go_to_the_host(self, monkeypatch):
        x = numbers(6)
        monkeypatch.setattr(lwe_list, "SMALL_BYTES", 0)
        monkeypatch.setattr(lwe_list.memory, "memory_of", lambda _: Memory(100, 100))
        assert homes(*evaluator(GPUS).run(ADDER, x, x)) == [("cpu", 16)] * 3
        assert_as_on_the_cpu(lambda vm: vm.run(ADDER, x, x)[0], GPUS)
        assert_as_on_the_cpu(lambda vm: vm.run(ADDER, x[0], x[1])[0], GPUS)

    @BOTH_WAYS
    @pytest.mark.parametrize("rank", [0, 1])
    def test_failover_reads_the_inputs_of_another_gpu(self, count, rank):
        x, vm = numbers(count), evaluator(GPUS[:2])
        (y,) = vm.run(ADDER, x, x)
        with (
            failing_member(rank, [ReferenceBackend], "bootstrap", calls_before=2),
            pytest.warns(RuntimeWarning, match=f"{GPUS[rank]} failed"),
        ):
            (found,) = vm.run(ADDER, y, y[::-1])
        assert oracle.dumps(found) == oracle.dumps(*evaluator(["cpu"]).run(ADDER, y, y[::-1]))

    @BOTH_WAYS
    def test_a_gpu_that_was_lost_between_calls_gets_no_wires(self, count, gpus):
        x, vm = numbers(count), evaluator(GPUS)
        (before,) = vm.run(ADDER, x, x)
        expected, gpus.lost = oracle.dumps(before), {1}
        with pytest.warns(RuntimeWarning, match="cuda:1 failed"):
            assert oracle.dumps(*vm.run(ADDER, x, x)) == expected


@pytest.mark.parametrize("mock_gpus", [{"kernels": True}], indirect=True)
@BOTH_WAYS
def test_each_gpu_launches_its_own_kernels_from_a_side_stream(count, gpus, cloud):
    vm, x = fhe.Evaluator(cloud, GPUS[:2]), numbers(count)
    vm._scheduler._measure()
    vm._scheduler._speeds, vm._scheduler._overhead = [Speed(0, 1, 1 << 30)] * 2, Overhead()
    gpus.log.clear()
    with torch.cuda.stream(torch.cuda.Stream(GPUS[0])):
        (y,) = vm.run(ADDER, x, x)
        vm.run(ADDER, y, y[::-1])
    assert {work.queue.index for work in gpus.log if work.name == "rotate"} == {1, 2}
