"""Layers that release 0.1.0 pickled, each with its state dict and its result for one input."""

from pathlib import Path

import pytest
import torch

from inspan.linear import linear
from inspan.linear.backends import select_backend

FOLDER = Path(__file__).with_name("release_0_1_0")
MODELS = {
    "layers.pt": ["linear", "quantized", "fused", "cublas"],
    "more_layers.pt": ["mlp", "split", "fused encoder", "cublas gelu", "cublas relu"],
}


@pytest.mark.parametrize(("file", "name"), [(f, n) for f in MODELS for n in MODELS[f]])
@torch.no_grad()
def test_they_open_whole(file, name):
    stored = torch.load(FOLDER / file, weights_only=False)
    x, (model, state, expected) = stored["x"], stored[name]
    torch.testing.assert_close(model(x), expected)
    model.load_state_dict(
        {key: torch.zeros_like(value) for key, value in state.items()}, assign=True
    )
    assert not model(x).any()
    model.load_state_dict(state)
    torch.testing.assert_close(model(x), expected)


def test_the_operators_keep_their_names_and_arguments():
    released = {
        "linear": "x weight bias activation precision keep values scales",
        "mlp": "x weight1 bias1 weight2 bias2 activation precision",
        "derive": "gradient z activation",
        "backpropagate": "gradient weight z activation",
    }
    for name, names in released.items():
        arguments = getattr(torch.ops.inspan, name).default._schema.arguments
        count = len(names.split())
        assert [each.name for each in arguments[:count]] == names.split()
        assert all(each.has_default_value() for each in arguments[count:])


def test_its_saved_graphs_can_call_the_operator():
    """`torch.export` stores arguments by name, and `torch.jit` by position."""
    x, weight = torch.randn(2, 4, 16, dtype=torch.bfloat16)
    values, scales = select_backend(x.device, x.dtype).quantize(-weight)
    named = {"x": x, "weight": weight, "bias": None, "activation": None, "precision": "fp8"}
    named |= {"keep": False, "values": values, "scales": scales}
    for y, _ in torch.ops.inspan.linear(**named), torch.ops.inspan.linear(*named.values()):
        assert torch.equal(y, linear(x, -weight, precision="fp8"))
