"""With CUDA tensors, a replay neither copies to the host nor waits."""

from contextlib import contextmanager

import pennylane as qml
import pytest
import torch

from inspan.quantum import jit
from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:jit runs")]


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("wires", [3, 13])
@pytest.mark.parametrize("batch", [(), (5,)])
@pytest.mark.parametrize(
    "measure",
    [
        lambda: qml.expval(qml.Z(0) @ qml.Z(1) + 0.5 * qml.X(2)),
        lambda: [qml.expval(qml.Z(wire)) for wire in range(3)],
        lambda: qml.probs([2, 0]),
    ],
)
def test_a_layer_stays_on_the_gpu(wires, batch, measure):
    def circuit(inputs, weights):
        qml.AngleEmbedding(torch.tanh(inputs), range(wires))
        qml.StronglyEntanglingLayers(2 * weights, range(wires))
        return measure()

    def layer_on(device):
        torch.manual_seed(0)
        return qml.qnn.TorchLayer(qml.QNode(circuit, device), {"weights": (2, wires, 3)}).double()

    def step(layer, inputs):
        results = layer(inputs)
        return results.detach(), *torch.autograd.grad(results.sin().sum(), [layer.weights, inputs])

    ours = jit(layer_on(qml.device("inspan.qubit", devices="cuda:0"))).cuda()
    oracle = layer_on(qml.device("default.qubit"))
    *warming, inputs = torch.tensor(random_angles((4, *batch, wires)), device="cuda").unbind()
    for each in warming:
        step(ours, each.requires_grad_())
    with never_waiting():
        found = step(ours, inputs.requires_grad_())
    for tensor, expected in zip(found, step(oracle, inputs.cpu()), strict=True):
        assert tensor.is_cuda
        assert_close(tensor.cpu(), expected)
