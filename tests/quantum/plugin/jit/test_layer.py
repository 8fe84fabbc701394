"""`jit` of a `TorchLayer`."""

import copy
import pickle

import pennylane as qml
import pytest
import torch
from torch.nn.utils import prune

from inspan.quantum import jit
from tests.quantum.jitting import pennylane_calls
from tests.quantum.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error:jit runs")

SHAPES = {"weights": (2, 3, 3), "bias": 1}


def circuit(inputs, weights, bias):
    qml.AngleEmbedding(inputs, range(3))
    qml.StronglyEntanglingLayers(weights, range(3))
    qml.RY(bias, 0)
    return [qml.expval(qml.Z(wire)) for wire in range(3)]


def layer_on(name, kind=qml.qnn.TorchLayer, **options):
    torch.manual_seed(0)
    return kind(qml.QNode(circuit, qml.device(name, wires=3, **options)), SHAPES).double()


def inputs_of(*shape):
    return torch.rand(*shape, 3, dtype=torch.float64)


def assert_same(ours, oracle, inputs, tolerance=1e-10):
    found, expected = ours(inputs), oracle(inputs)
    assert found.dtype == expected.dtype
    assert_close(found.detach().cpu(), expected.detach().cpu(), tolerance)
    slopes = (
        torch.autograd.grad(result.square().sum(), list(model.parameters()))
        for result, model in ((found, ours), (expected, oracle))
    )
    for first, second in zip(*slopes, strict=True):
        assert_close(first.cpu(), second.cpu(), tolerance)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 2)])
def test_a_layer_matches_default_qubit(shape, backend):
    ours, oracle = jit(layer_on("inspan.qubit", **backend)), layer_on("default.qubit")
    for _ in range(2):
        assert_same(ours, oracle, inputs_of(*shape))
    assert_same(ours.float(), oracle.float(), inputs_of(*shape).float(), 1e-5)


def test_it_shares_the_parameters_and_the_state_dict():
    layer = layer_on("inspan.qubit")
    ours, oracle = jit(layer), layer_on("default.qubit")
    assert [(name, id(p)) for name, p in ours.named_parameters()] == [
        (name, id(p)) for name, p in layer.named_parameters()
    ]
    assert_same(ours, oracle, inputs_of(2))
    for assign in (False, True):
        torch.nn.init.normal_(oracle.weights)
        ours.load_state_dict(copy.deepcopy(oracle.state_dict()), assign=assign)
        assert_same(ours, oracle, inputs_of(2))


def test_a_warm_step_runs_none_of_pennylane():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), jit(layer_on("inspan.qubit"))).double()
    model(inputs_of(4))
    with pennylane_calls() as calls:
        model(inputs_of(4)).sum().backward()
    assert calls == []
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_has_weights_of_its_own(clone):
    ours = jit(layer_on("inspan.qubit", devices="cpu"))
    ours(inputs_of(2))
    twin = clone(ours)
    torch.nn.init.zeros_(ours.weights)
    assert_same(twin, layer_on("default.qubit"), inputs_of(2))


def test_functional_call_replaces_the_weights():
    ours, oracle, inputs = jit(layer_on("inspan.qubit")), layer_on("default.qubit"), inputs_of(2)
    for _ in range(10):
        torch.nn.init.normal_(oracle.weights)
        weights = {name: value.clone() for name, value in oracle.state_dict().items()}
        assert_close(torch.func.functional_call(ours, weights, inputs), oracle(inputs).detach())


class Dressed(qml.qnn.TorchLayer):
    scale = 2

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.before = torch.nn.Linear(3, 3)

    def forward(self, inputs):
        return super().forward(self.before(inputs)) * (1 if self.training else self.scale)


def test_a_subclass_keeps_its_forward_and_its_children():
    ours, oracle = jit(layer_on("inspan.qubit", Dressed)), layer_on("default.qubit", Dressed)
    assert ours.state_dict().keys() == oracle.state_dict().keys()
    for training in (True, False):
        assert_same(ours.train(training), oracle.train(training), inputs_of(2))
    ours.scale = oracle.scale = 3
    assert_same(ours, oracle, inputs_of(2))


def test_hooks_and_pruning_carry_over():
    layers = layer_on("inspan.qubit"), layer_on("default.qubit")
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, output: 2 * output)
        prune.l1_unstructured(layer, "weights", 0.5)
    assert_same(jit(layers[0]), layers[1], inputs_of(2))


def test_a_layer_takes_a_jitted_qnode():
    ours = layer_on("inspan.qubit", lambda node, shapes: qml.qnn.TorchLayer(jit(node), shapes))
    for _ in range(2):
        assert_same(ours, layer_on("default.qubit"), inputs_of(2))


@pytest.mark.slow
def test_it_runs_within_torch_compile():
    ours = torch.compile(jit(layer_on("inspan.qubit")), backend="eager")
    for _ in range(2):
        assert_same(ours, layer_on("default.qubit"), inputs_of(2))


@pytest.mark.parametrize("other", [torch.nn.Linear(1, 1), 3])
def test_other_things_are_refused(other):
    with pytest.raises(TypeError, match="Expected a QNode or a TorchLayer"):
        jit(other)


def test_per_sample_gradients():
    ours, oracle, inputs = jit(layer_on("inspan.qubit")), layer_on("default.qubit"), inputs_of(3)
    gradient = torch.func.grad(lambda own, x: torch.func.functional_call(ours, own, x).sum())
    slopes = torch.vmap(gradient, (None, 0))(dict(ours.named_parameters()), inputs)["weights"]
    for slope, sample in zip(slopes.detach(), inputs, strict=True):
        assert_close(slope, torch.autograd.grad(oracle(sample).sum(), oracle.weights)[0])
