import subprocess
import sys
import threading
from functools import partial

import pytest
import torch

from inspan import DeviceError, Pool
from inspan.core.faults import Fault, map_with_failover, try_on_each
from inspan.core.streams import MemberStreams
from tests.failures import own_rank


def squares_but_on(*broken):
    has_broken = threading.Event()

    def square(item, device):
        if own_rank() in broken:
            has_broken.set()
            raise RuntimeError(f"rank {own_rank()} broke\nwith advice")
        assert has_broken.wait(60)  # or it could leave the others no work
        return item**2, own_rank()

    return square


@pytest.mark.parametrize("owners", [None, [0, 1, 2] * 4])
def test_the_others_redo_what_failed(owners):
    with pytest.warns(RuntimeWarning, match="cpu failed with RuntimeError: rank . broke\nIts work"):
        results = map_with_failover(Pool(["cpu"] * 3), squares_but_on(0, 1), range(12), owners)
    assert results == [(item**2, 2) for item in range(12)]


def test_failover_goes_tier_by_tier():
    pool, tiers, failed = Pool(["cpu"] * 4), [[0, 3], [2], [1]], []
    with pytest.warns(RuntimeWarning):
        results = map_with_failover(
            pool, squares_but_on(0, 3), [5, 6], [0, 0], tiers, failed.append
        )
    assert (results, sorted(failed)) == ([(25, 2), (36, 2)], [0, 3])


@pytest.mark.parametrize("size", [1, 2])
def test_when_all_fail_the_error_itself_is_raised(size):
    pool = Pool(["cpu"] * size)
    with pytest.raises(RuntimeError, match="with advice"):
        map_with_failover(pool, squares_but_on(0, 1), range(5))
    with pytest.raises(RuntimeError, match="with advice"):
        try_on_each(pool, lambda device: squares_but_on(0, 1)(2, device))


def test_bad_input_is_no_fault_of_a_member():
    calls = []
    with pytest.raises(ValueError, match="invalid literal"):
        map_with_failover(
            Pool("cpu,cpu"), lambda item, device: calls.append(item) or int(item), ["x"]
        )
    assert calls == ["x"]


def test_each_member_returns_a_result_or_its_fault():
    answers = try_on_each(Pool("cpu,cpu"), partial(squares_but_on(0), 3))
    assert answers == [Fault(0, "cpu", "RuntimeError: rank 0 broke"), (9, 1)]


def test_a_member_may_share_out_work_itself():
    pool = Pool("cpu,cpu")
    results = pool.map(
        lambda *_: map_with_failover(pool, lambda item, _: -item, [1, 2], [0, 1]), [0]
    )
    assert results == [[-1, -2]]


@pytest.fixture
def lose_gpus(mock_gpus, monkeypatch):
    """Negates two items on cuda:1 and cuda:2. The first loses GPUs once the second has ended."""
    has_ended, finish = threading.Event(), MemberStreams.finish
    monkeypatch.setattr(MemberStreams, "finish", lambda *given: (finish(*given), has_ended.set()))

    def lose_gpus(names, lost, tried):
        def negate(item, device):
            if device.index == 1:
                assert has_ended.wait(60)
                mock_gpus.lost = lost
            tried.append(str(device))
            return -torch.tensor(item, device=device)

        return map_with_failover(Pool(names), negate, [5, 6], [0, 1])

    return lose_gpus


@pytest.mark.parametrize(
    ("lost", "homes"), [({0, 1, 2, 3}, ["cpu", "cpu"]), ({1}, ["cuda:2", "cuda:2"])]
)
def test_only_members_that_still_work_take_over_from_a_lost_gpu(lose_gpus, lost, homes):
    tried = []
    with pytest.warns(RuntimeWarning, match=r"(?s)cuda:1 failed .* illegal memory.*Restart"):
        results = lose_gpus("cuda:1,cuda:2,cuda:3,cpu", lost, tried)
    assert [(str(each.device), each.item()) for each in results] == [(homes[0], -5), (homes[1], -6)]
    assert set(tried[2:]) == set(homes)


def test_no_gpu_takes_over_after_an_illegal_address(lose_gpus):
    tried = []
    with pytest.raises(DeviceError, match=r"(?s)cuda:1 .* illegal memory.*Restart.*No member is"):
        lose_gpus("cuda:1,cuda:2,cuda:3", {0, 1, 2, 3}, tried)
    assert tried == ["cuda:2", "cuda:1"]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_pools_error_says_whether_the_gpu_is_lost(mock_gpus, is_lost):
    def fail(group):
        mock_gpus.lost = {1, 2} if is_lost else set()
        raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")

    with pytest.raises(RuntimeError) as caught:
        Pool("cuda:1,cuda:2").run(fail)
    assert any("Restart the process" in note for note in caught.value.__notes__) == is_lost


@pytest.mark.gpu
def test_the_cpu_carries_on_when_the_gpu_is_lost_to_the_process():
    """A failed assertion in a kernel ends every later use of the GPU, as a broken card would."""
    program = """
import numpy as np, pennylane as qml, pytest, torch
from inspan import Pool, fhe
from inspan.fhe.runtime.partition import Speed
from inspan.quantum.backends.cuda import CudaBackend
pool = Pool("cuda:0,cpu")
secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
vm, bits = fhe.Evaluator(cloud, pool), secret.encrypt([True, False] * 50)
vm.nand(bits, bits)
vm._scheduler._speeds = [Speed(0, 1, 1 << 30)] * 2
CudaBackend.undo = lambda *_: torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")].item()
@qml.qnode(qml.device("inspan.qubit", devices=pool))
def circuit(x, width):
    for wire in range(width):
        qml.IsingXX(x, [0, wire + 1])
    return qml.expval(qml.Z(1))
for width in (3, 3, 22):
    with pytest.warns(RuntimeWarning, match="cuda:0 failed"):
        assert qml.grad(circuit)(qml.numpy.array(0.4), width) == pytest.approx(-np.sin(0.4))
with pytest.warns(RuntimeWarning, match="cuda:0 failed"):
    assert secret.decrypt(vm.nand(bits, bits)).tolist() == [False, True] * 50
with vm:
    assert secret.decrypt(secret.encrypt(np.uint8(200)) + secret.encrypt(np.uint8(100))) == 44
print("carried on")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "carried on" in result.stdout, result.stderr[-4000:]


@pytest.mark.gpu
@pytest.mark.parametrize(("names", "owners"), [("cuda:0", None), ("cpu,cuda:0", [1])])
def test_work_for_one_gpu_stays_in_the_callers_thread_but_not_in_its_modes(names, owners):
    def look(item, device):
        square = torch.ones(2, 2, device=device)
        return threading.get_ident(), torch.ones(1).device.type, (square @ square).dtype

    with torch.device("cuda"), torch.autocast("cuda"):
        found = map_with_failover(Pool(names), look, [0], owners)
    assert found == [(threading.get_ident(), "cpu", torch.float32)]
