"""Subjobs and pipelined exchanges, on mock GPUs that fail on a wrong device, stream or context.

With `kernels`, the CUDA back end launches but computes nothing, so only the launches are compared.
"""

import pennylane as qml
import pytest
import torch

from inspan.core.member import current_task
from inspan.quantum import jit
from inspan.quantum.backends.reference import ReferenceBackend
from inspan.quantum.scheduling import resident
from inspan.quantum.scheduling.dispatch import Dispatcher
from inspan.quantum.scheduling.requests import Evaluation
from tests.failures import break_down
from tests.mock_cuda.machine import HOST
from tests.quantum import programs
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close

with_kernels = pytest.mark.parametrize("mock_gpus", [{"kernels": True}], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def streams_of(mock_gpus, kernel):
    return [work.queue for work in mock_gpus.log if work.name == f"{kernel}_pass"]


def gpus_of(mock_gpus, kernel):
    return sorted(queue.index for queue in streams_of(mock_gpus, kernel))


def jitted_layers(width, devices, **options):
    @jit
    @qml.qnode(qml.device("inspan.qubit", devices=devices, **options))
    def circuit(features, weights):
        qml.AngleEmbedding(features, range(width))
        qml.StronglyEntanglingLayers(weights, range(width))
        return [qml.expval(qml.Z(wire)) for wire in range(width)]

    return circuit


def train(circuit, width, batch_size, device="cpu"):
    features = torch.tensor(random_angles((batch_size, width)), device=device)
    weights = torch.tensor(random_angles((4, width, 3)), device=device, requires_grad=True)
    torch.stack(circuit(features, weights)).sum().backward()
    assert weights.grad.device == weights.device


@with_kernels
@pytest.mark.parametrize("replayed_bytes", [resident.MAX_REPLAYED_BYTES, 0])
@pytest.mark.parametrize("home", ["cpu", "cuda:2"])
def test_a_jitted_batch(mock_gpus, home, replayed_bytes, partition_small_jobs, monkeypatch):
    monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", replayed_bytes)
    mock_gpus.forbidden, circuit = {0}, jitted_layers(8, "cuda:1,cuda:2,cuda:3")
    for _ in range(2):
        mock_gpus.log.clear()
        train(circuit, 8, 6, home)
    assert gpus_of(mock_gpus, "apply") == gpus_of(mock_gpus, "undo") == [1, 2, 3]


@with_kernels
@pytest.mark.parametrize("replayed_bytes", [resident.MAX_REPLAYED_BYTES, 0])
def test_a_jitted_jacobian(mock_gpus, replayed_bytes, partition_small_jobs, monkeypatch):
    monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", replayed_bytes)
    mock_gpus.forbidden, circuit = {0}, jitted_layers(8, "cuda:1,cuda:2,cuda:3")
    jacobian = qml.jacobian(lambda weights: qml.math.stack(circuit(random_angles(8), weights)))
    for _ in range(3):
        mock_gpus.log.clear()
        jacobian(qml.numpy.array(random_angles((4, 8, 3))))
    assert gpus_of(mock_gpus, "apply") == gpus_of(mock_gpus, "undo") == [1, 2, 3]


@with_kernels
def test_the_host_waits_only_for_a_members_last_subjob(
    mock_gpus, partition_small_jobs, monkeypatch
):
    circuit, waits = jitted_layers(8, "cuda:1,cuda:2", batch_obs=1), []
    jacobian = qml.jacobian(lambda weights: qml.math.stack(circuit(random_angles(8), weights)))
    for _ in range(4):
        jacobian(qml.numpy.array(random_angles((4, 8, 3))))

    def wait(clock, wait=HOST.wait):
        if task := current_task():
            waits.append(gpus_of(mock_gpus, "undo").count(task.member.device.index))
        wait(clock)

    monkeypatch.setattr(HOST, "wait", wait)
    mock_gpus.log.clear()
    jacobian(qml.numpy.array(random_angles((4, 8, 3))))
    assert set(waits) - {0} == {4}


def test_the_values_of_subjobs(mock_gpus, partition_small_jobs, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "without_waits", lambda backend: backend)
    monkeypatch.setattr("inspan.quantum.scheduling.dispatch.Dispatcher.run", None)
    mock_gpus.forbidden = {0}
    programs.assert_as_on_one_device(programs.jitted, devices="cuda:1,cuda:2,cuda:3")


def test_the_values_of_subjobs_that_are_queued_together(
    mock_gpus, partition_small_jobs, monkeypatch
):
    """Mock kernels compute nothing, so the reference back end stands in for the replays."""
    kinds, compute = set(), resident.ResidentJob.results_and_gradient

    def as_if_replayed(job, values):
        kinds.add(type(values))
        job.replays_jacobians = False
        outputs = compute(job, values)
        job.replays_jacobians = True  # From its second call, the team queues it.
        return outputs

    monkeypatch.setattr(resident.ResidentJob, "results_and_gradient", as_if_replayed)
    monkeypatch.setattr(ReferenceBackend, "without_waits", lambda backend: backend)
    circuit = jitted_layers(4, "cuda:1,cuda:2", batch_obs=1)
    oracle = qml.QNode(circuit.__wrapped__.func, qml.device("default.qubit"))
    for seed in range(3):
        weights = qml.numpy.array(random_angles((2, 4, 3), seed))
        jacobians = (
            qml.jacobian(lambda w, f=f: qml.math.stack(f(random_angles(4), w)))(weights)
            for f in (circuit, oracle)
        )
        assert_close(*jacobians)
    assert torch.Tensor in kinds


def test_whole_states_on_every_member_are_not_taken_for_shards(mock_gpus, monkeypatch):
    """A member that fails as its forward pass ends leaves its states, as does the next."""
    run, failed = Evaluation.run, []

    def fail_at_the_end(request, position, chunk, worker, budget):
        result = run(request, position, chunk, worker, budget)
        if not failed:
            failed.append(worker.backend.device)
            break_down()
        return result

    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(4))
        return qml.probs([0, 3])

    monkeypatch.setattr(Evaluation, "run", fail_at_the_end)
    monkeypatch.setattr(Dispatcher, "_run_sharded", lambda *_: pytest.fail("It was sharded."))
    devices = qml.device("inspan.qubit", devices="cuda:1,cpu"), qml.device("default.qubit")
    with pytest.warns(RuntimeWarning, match="it broke"):
        found, expected = [
            programs.differentiated(circuit, device, random_angles((2, 4, 3))) for device in devices
        ]
    assert_close(found[1], expected[1])


@with_kernels
def test_a_step_that_one_gpu_does_quickly_launches_as_on_one(mock_gpus):
    logs = []
    for devices in "cuda:0", "cuda:0,cuda:1,cuda:2,cuda:3":
        node = jitted_layers(12, devices)
        for circuit in node, node.__wrapped__:
            for _ in range(3):
                mock_gpus.log.clear()
                train(circuit, 12, 128)
            logs.append(list(mock_gpus.log))
    assert logs[:2] == logs[2:]
    assert all(logs)


@pytest.mark.parametrize("has_peer_access", [True, False])
@pytest.mark.slow
def test_pipelined_exchanges(mock_gpus, has_peer_access, slabs_for_small_shards, monkeypatch):
    monkeypatch.setattr("inspan.core.transfer._MIN_STAGED_BYTES", 1 << 10)
    mock_gpus.forbidden, mock_gpus.has_peer_access = {0}, has_peer_access
    programs.assert_as_on_one_device(programs.layers, devices="cuda:1,cuda:2", shard=True)


@with_kernels
def test_the_passes_beside_an_exchange_have_a_stream_of_their_own(
    mock_gpus, slabs_for_small_shards
):
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(12))
        return qml.expval(qml.sum(*map(qml.X, range(12))))

    mock_gpus.forbidden = {0}
    device = qml.device("inspan.qubit", devices="cuda:1,cuda:2", shard=True)
    qml.grad(qml.QNode(circuit, device))(qml.numpy.array(random_angles((3, 12, 3))))
    copying = {work.queue for work in mock_gpus.log if work.name.count("cuda:") == 2}
    for kernel in "apply", "observe", "undo":
        assert {queue.index for queue in set(streams_of(mock_gpus, kernel)) - copying} == {1, 2}
