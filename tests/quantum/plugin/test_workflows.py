"""What PennyLane builds on top of a device."""

import numpy as np
import pennylane as qml
import pytest
import torch
from pennylane import numpy as pnp

from tests.quantum.circuits import entangle, random_angles
from tests.quantum.oracle import assert_close


def ansatz(angles):
    entangle(angles, range(3))
    qml.IsingXX(angles[0], [0, 2])
    return qml.expval(qml.Z(0) @ qml.X(1) + 0.5 * qml.Y(2))


def with_method(method, **options):
    return lambda qnode: qml.grad(qnode.update(diff_method=method, gradient_kwargs=options))


TRANSFORMS = {
    "parameter-shift": with_method("parameter-shift"),
    "broadcast shifts": with_method("parameter-shift", broadcast=True),
    "hadamard": with_method("hadamard", aux_wire=3),
    "finite differences": with_method("finite-diff", h=1e-3),
    "param_shift": qml.gradients.param_shift,
    "Hessian": qml.gradients.param_shift_hessian,
    "metric tensor": lambda qnode: qml.metric_tensor(qnode, aux_wire=3),
    "block-diagonal metric": lambda qnode: qml.metric_tensor(qnode, approx="block-diag"),
    "classical Fisher": qml.gradients.classical_fisher,
    "natural gradient": lambda qnode: lambda x: qml.QNGOptimizer().step(qnode, x),
    "split_non_commuting": lambda qnode: qml.grad(qml.transforms.split_non_commuting(qnode)),
    "compile": lambda qnode: qml.grad(qml.compile(qnode)),
    "batch_params": lambda qnode: lambda x: qml.batch_params(qnode)(pnp.stack([x, 2 * x], 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    ours, expected = (
        TRANSFORMS[name](qml.QNode(ansatz, qml.device(device, wires=4)))(
            pnp.array(random_angles(6))
        )
        for device in ("inspan.qubit", "default.qubit")
    )
    assert np.abs(expected).max() > 1e-3
    assert_close(ours, expected, 1e-8)


@pytest.mark.parametrize(
    ("diff_method", "shots"), [("adjoint", None), ("parameter-shift", None), ("best", 30)]
)
def test_the_tracker_counts_as_on_default_qubit(diff_method, shots):
    def circuit(x):
        qml.RX(x[0], 0)
        qml.IsingXX(x[1], [0, 1])
        return qml.expval(qml.Z(0)), qml.expval(qml.Z(1)), qml.expval(qml.X(0))

    def totals(name):
        device = qml.device(name, wires=2)
        qnode = qml.QNode(circuit, device, diff_method=diff_method, shots=shots)
        with qml.Tracker(device) as tracker:
            qml.grad(lambda x: sum(qnode(x)))(pnp.array([0.1, 0.2]))
        return tracker.totals

    assert totals("inspan.qubit") == totals("default.qubit")


@pytest.mark.parametrize(
    "make",
    [
        lambda: qml.X(0) + qml.Z(0),
        lambda: 2 * qml.X(0) @ qml.Z(1),
        lambda: qml.Hamiltonian([1.0], [qml.Z(0)]),
    ],
)
def test_the_tracker_names_observables_as_on_default_qubit(make):
    def resources(name):
        with qml.Tracker(device := qml.device(name)) as tracker:
            qml.QNode(lambda: qml.expval(make()), device)()
        return tracker.history["resources"]

    assert resources("inspan.qubit") == resources("default.qubit")


@pytest.mark.parametrize("wires", [None, 4])
def test_snapshots(wires, backend):
    def circuit(x):
        qml.Snapshot()
        qml.RY(x, 0)
        qml.Snapshot("twice", qml.expval(qml.Z(0)))
        qml.CNOT([0, 2])
        qml.X(1)
        qml.Snapshot(measurement=qml.probs([2, 1]))
        qml.Snapshot("twice", qml.var(qml.X(0) @ qml.X(2)))
        qml.Snapshot("bits", qml.sample(wires=1), shots=3)
        return qml.expval(qml.Z(2))

    ours, theirs = (
        qml.snapshots(qml.QNode(circuit, device))(0.4)
        for device in (
            qml.device("inspan.qubit", wires=wires, **backend),
            qml.device("default.qubit", wires=wires),
        )
    )
    assert list(ours) == list(theirs)
    for tag, expected in theirs.items():
        assert_close(ours[tag], np.ravel(expected) if tag == 0 else expected)


def test_a_snapshot_can_be_differentiated():
    @qml.qnode(qml.device("inspan.qubit"))
    def circuit(x):
        qml.RY(x, 0)
        qml.Snapshot("early", qml.probs(0))
        qml.RY(x, 0)
        return qml.expval(qml.Z(0))

    assert_close(
        qml.grad(lambda x: qml.snapshots(circuit)(x)["early"][1])(pnp.array(0.4)), np.sin(0.4) / 2
    )


@pytest.mark.parametrize("wires", [None, 3])
def test_allocated_wires(wires):
    @qml.qnode(qml.device("inspan.qubit", wires=wires))
    def circuit(x):
        qml.RY(x, 0)
        with qml.allocate(1, restored=True) as (spare,):
            for pair in ([0, spare], [spare, 1], [0, spare]):
                qml.CNOT(pair)
        return qml.expval(qml.Z(1))

    assert_close(qml.grad(circuit)(pnp.array(0.4)), -np.sin(0.4))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_torch_layer_in_a_network(place, backend):
    def circuit(inputs, weights, phase):
        qml.AngleEmbedding(inputs, range(3))
        qml.BasicEntanglerLayers(weights, range(3))
        qml.RY(phase, 0)
        return [qml.expval(qml.Z(0)), qml.var(qml.X(1) + qml.Z(2)), qml.purity(2)]

    def gradients(device, place):
        torch.manual_seed(0)
        layer = qml.qnn.TorchLayer(qml.QNode(circuit, device), {"weights": (2, 3), "phase": ()})
        network = torch.nn.Sequential(torch.nn.Linear(5, 3), layer, torch.nn.Linear(3, 1))
        output = network.double().to(place)(torch.randn(6, 5).double().to(place))
        assert output.device == torch.device(place)
        return torch.autograd.grad(output.square().sum(), list(network.parameters()))

    ours = gradients(qml.device("inspan.qubit", **backend), place)
    for actual, expected in zip(ours, gradients(qml.device("default.qubit"), "cpu"), strict=True):
        assert_close(actual.cpu(), expected)
