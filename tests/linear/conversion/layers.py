"""Each kind of plain layer, and what its converted form should compute."""

import pytest
import torch
from torch import nn

from inspan.linear import Linear

KINDS = ["torch", "conv1d", "inspan"]
E4M3 = torch.float8_e4m3fn


def make(kind, inner=40, columns=24, device="cpu", dtype=torch.bfloat16):
    if kind == "conv1d":
        layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(columns, inner)
        nn.init.normal_(layer.bias, std=0.02)
    else:
        layer = (nn.Linear if kind == "torch" else Linear)(inner, columns)
    return layer.to(device, dtype)


def saved_weight(layer):
    """In float64, from the state alone, as another library would read it."""
    state = layer.state_dict()
    return (state["weight"].double() * state["weight_scale"].double()).squeeze(1)


def exact(layer, x, weight=None):
    weight = layer.weight if weight is None else weight
    matrix = weight if type(layer).__name__ == "Conv1D" else weight.T
    return x.double() @ matrix.double() + layer.bias.double()
