"""QNodes under `torch.compile`, and under the tools that record one whole graph."""

import subprocess
import sys

import pennylane as qml
import pytest
import torch
from pennylane.exceptions import DeviceError
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from inspan.quantum import jit
from tests.quantum.oracle import assert_close

X = torch.tensor([0.3, 0.7], dtype=torch.float64)


def product(x):
    qml.RX(x[0], 0)
    qml.RY(x[1], 0)
    return qml.expval(qml.Z(0))


def node(**options):
    return qml.QNode(product, qml.device("inspan.qubit"), **options)


@pytest.mark.filterwarnings("ignore:jit runs")
@pytest.mark.parametrize("shots", [None, 10])
@pytest.mark.parametrize("wrap", [lambda qnode: qnode, jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    "record",
    [
        lambda f: torch.func.linearize(f, X)[1](X),
        lambda f: make_fx(lambda x: f(x))(X),
        lambda f: make_fx(lambda x: f(x), tracing_mode="fake")(X),
        lambda f: make_fx(lambda x: f(x), pre_dispatch=True)(X),
    ],
    ids=["linearize", "make_fx", "fake", "pre_dispatch"],
)
def test_a_recorded_graph_is_refused(record, wrap, shots):
    qnode = wrap(node(shots=shots))
    qnode(X)
    with pytest.raises(DeviceError, match="records a graph"):
        record(qnode)


def test_a_recorded_backward_pass_is_refused():
    x = X.clone().requires_grad_()
    y = node()(x)
    with pytest.raises(DeviceError, match="records a graph"):
        make_fx(lambda weight: torch.autograd.grad(y, x, weight))(X[0])


def test_other_dispatch_modes_are_welcome():
    with FlopCounterMode(display=False):
        assert_close(node()(X), X.cos().prod())


@pytest.mark.parametrize("options", [{"shots": 10}, {"diff_method": None}])
def test_vmap_names_the_method_that_it_needs(options):
    with pytest.raises(DeviceError, match="need the adjoint method"):
        torch.vmap(node(**options))(X[None])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["best", "parameter-shift"])
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_compiled_training_step(compiler, method):
    @qml.qnode(qml.device("inspan.qubit", wires=2), diff_method=method)
    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, range(2))
        qml.BasicEntanglerLayers(weights, range(2))
        return [qml.expval(qml.Z(wire)) for wire in range(2)]

    def step(inputs):
        model.zero_grad()
        model(inputs).square().sum().backward()
        return torch.cat([parameter.grad.ravel() for parameter in model.parameters()])

    torch.manual_seed(0)
    torch.compiler.reset()
    layer = qml.qnn.TorchLayer(circuit, {"weights": (1, 2)})
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), layer)
    compiled = torch.compile(step, backend=compiler)
    for inputs in torch.rand(3, 3, 2):
        assert_close(compiled(inputs), step(inputs), 1e-6)


@pytest.mark.slow
def test_a_gradient_does_not_import_the_compiler():
    program = """
import sys, pennylane as qml, torch
qnode = qml.QNode(lambda x: (qml.RX(x, 0), qml.expval(qml.Z(0)))[1], qml.device("inspan.qubit"))
qnode(torch.tensor(0.3, requires_grad=True)).backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
