"""The engines on several mock GPUs, from a caller on side streams. None may touch cuda:0."""

from contextlib import ExitStack

import numpy as np
import pennylane as qml
import pytest
import torch

import inspan.distributed as dist
from inspan import Pool, fhe, quantum
from inspan.linear import GatedMLP
from tests.distributed.jobs import checks_of
from tests.linear.parallel import splitting
from tests.quantum import programs
from tests.quantum.circuits import entangle, random_angles
from tests.quantum.conftest import partition_small_jobs  # noqa: F401
from tests.quantum.oracle import assert_matches_oracle

GPUS = "cuda:2,cuda:1"
with_kernels = pytest.mark.parametrize(
    "mock_gpus", [{"kernels": True}], indirect=True, ids=["kernels"]
)


@pytest.fixture(autouse=True)
def side_streams(mock_gpus):
    mock_gpus.forbidden = {0}
    with ExitStack() as stack:
        for index in 1, 2, 3:
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(index)))
        yield


def gpus_that_ran(machine, name):
    return {work.queue.index for work in machine.log if work.name == name}


@pytest.mark.parametrize(
    "check",
    # Autocast goes by the device that a tensor is really on.
    [check for check in checks_of(splitting) if check != "check_autocast"],
)
def test_a_split_mlp(check):
    getattr(splitting, check)(Pool(GPUS), "cuda:1", GatedMLP)


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (each.__name__ in ("energy", "samples")))
        for each in programs.PROGRAMS
    ],
)
def test_a_sharded_state(program):
    programs.assert_as_on_one_device(program, devices=GPUS, shard=True)


@pytest.mark.usefixtures("partition_small_jobs")
def test_a_batch_of_circuits():
    def circuit(features, angles):
        qml.AngleEmbedding(features, range(3))
        entangle(angles, range(3))
        return qml.expval(qml.X(0)), qml.probs([2, 1])

    assert_matches_oracle(circuit, random_angles((7, 3)), random_angles(6), devices=GPUS)


@with_kernels
@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize(("names", "indices"), [("cuda:2", {2}), (GPUS, {1, 2})])
def test_quantum_kernels_and_graphs(mock_gpus, names, indices, is_jitted):
    @qml.qnode(qml.device("inspan.qubit", devices=names, shard=names == GPUS))
    def circuit(angles):
        entangle(angles, range(12))
        return qml.expval(qml.sum(*map(qml.X, range(12))))

    step = quantum.jit(circuit) if is_jitted else circuit
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream(2)):
            angles = torch.tensor(random_angles(24), device="cuda:1", requires_grad=True)
            step(angles).backward()
        assert angles.grad.device == angles.device
    assert gpus_that_ran(mock_gpus, "observe_pass") == indices


@pytest.fixture
def keys():
    return fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)


@pytest.mark.slow
def test_encrypted_gates_and_circuits(keys):
    secret, vm = keys[0], fhe.Evaluator(keys[1], GPUS)
    a, b = np.random.default_rng(0).integers(2, size=(2, 9)).astype(bool)
    x, y = secret.encrypt(a), secret.encrypt(b)
    assert secret.decrypt(vm.xor(vm.nand(x, y)[::-1], y)).tolist() == (~(a & b)[::-1] ^ b).tolist()
    numbers = secret.encrypt(np.uint8([200, 7, 100]))
    with vm:
        assert secret.decrypt(numbers + numbers[::-1]).tolist() == [44, 14, 44]


@with_kernels
def test_encrypted_kernels(mock_gpus, keys):
    numbers = keys[0].encrypt(np.arange(40, dtype=np.uint8))
    with fhe.Evaluator(keys[1], GPUS):
        numbers + numbers[::-1]
    assert gpus_that_ran(mock_gpus, "rotate") == {1, 2}


@pytest.mark.parametrize("async_op", [False, True])
def test_a_rank_sends_gpu_tensors_through_the_host(monkeypatch, async_op):
    monkeypatch.setenv("INSPAN_DEVICES", "cuda:1")
    world = dist.init("gloo")
    try:
        column = torch.arange(6.0, device=world.device).view(3, 2)[:, 1]
        gathered = torch.empty(3, device=world.device)
        works = [
            dist.all_reduce(column, async_op=async_op),
            dist.all_gather_into_tensor(gathered, column, async_op=async_op),
        ]
        for work in filter(None, works):
            work.wait()
        assert gathered.tolist() == [1, 3, 5]
    finally:
        dist.destroy_process_group()
