"""Subjobs and pipelined exchanges, on mock GPUs that fail on a wrong device, stream or context.

With `kernels`, the CUDA back end launches but computes nothing, so only the launches are compared.
"""

import pennylane as qml
import pytest
import torch

from inspan.quantum import jit
from inspan.quantum.backends.reference import ReferenceBackend
from inspan.quantum.scheduling import resident
from tests.quantum import programs
from tests.quantum.circuits import random_angles

with_kernels = pytest.mark.parametrize("mock_gpus", [{"kernels": True}], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def streams_of(mock_gpus, kernel):
    return [work.queue for work in mock_gpus.log if work.name == f"{kernel}_pass"]


def gpus_of(mock_gpus, kernel):
    return sorted(queue.index for queue in streams_of(mock_gpus, kernel))


def jitted_layers(width, devices):
    @jit
    @qml.qnode(qml.device("inspan.qubit", devices=devices))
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


def test_the_values_of_subjobs(mock_gpus, partition_small_jobs, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "without_waits", lambda backend: backend)
    monkeypatch.setattr("inspan.quantum.scheduling.dispatch.Dispatcher.run", None)
    mock_gpus.forbidden = {0}
    programs.assert_as_on_one_device(programs.jitted, devices="cuda:1,cuda:2,cuda:3")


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
