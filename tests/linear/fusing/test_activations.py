"""Activations are recognised by what they compute."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.linear.fusing.watching import fused, noise
from tests.linear.oracle import assert_as_accurate

SEEN = []
USES_TANH = False
OF_TRANSFORMERS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_fast", "gelu_new", "gelu_accurate"], "gelu_tanh"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **{"quick_gelu": "quick_gelu", "relu": "relu", "relu2": "relu_squared"},
    **dict.fromkeys(["silu", "swish"], "silu"),
}


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.layer, self.activation = nn.Linear(8, 64), activation

    def forward(self, x):
        return self.activation(self.layer(x))


class Swish(nn.Module):
    def __init__(self, beta=1.0, inplace=False):
        super().__init__()
        self.beta, self.inplace = beta, inplace

    def forward(self, x):
        gate = (self.beta * x).sigmoid()
        return x.mul_(gate) if self.inplace else x * gate


class InFloat32(nn.Module):
    def forward(self, x):
        if x.device.type == "mps":
            return functional.gelu(x.to(dtype=torch.float32)).to(dtype=x.dtype)
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


class BySize(nn.Module):
    def forward(self, x):
        return x.relu() if x.size(0) > 100 else functional.gelu(x)


class ByMode(nn.Module):
    def forward(self, x):
        return x.relu() if self.training else functional.gelu(x)


class Keeping(nn.Module):
    def forward(self, x):
        self.last = x
        return x.relu()


@dataclass
class Unhashable:
    def __call__(self, x):
        return x.relu()


class LeanSwish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        sigmoid = x.sigmoid()
        return gradient * sigmoid * (1 + x * (1 - sigmoid))


class StraightThrough(LeanSwish):
    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Guided(Reversal):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.relu()


def logging(x):
    SEEN.append(x)
    return x.relu()


def by_a_global(x):
    return functional.gelu(x, approximate="tanh" if USES_TANH else "none")


def check(model, calls, expected):
    model.bfloat16().eval()
    original, exact, x = copy.deepcopy(model), copy.deepcopy(model).double(), 3 * noise(8, 8)
    fused(model)
    assert_as_accurate(model(x), original(x), exact(x.double()))
    assert calls == ([expected] if expected else [])


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS.keys() - {"xielu"}))
def test_every_activation_of_transformers_keeps_its_meaning(calls, name):
    check(Block(transformers.activations.ACT2FN[name]), calls, OF_TRANSFORMERS.get(name))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (torch.relu, "relu"),
        (partial(functional.gelu, approximate="tanh"), "gelu_tanh"),
        (lambda x: x / (1 + torch.exp(-x)), "silu"),
        (Swish(), "silu"),
        (Swish(1.702, inplace=True), "quick_gelu"),
        (InFloat32(), "gelu"),
        (ByMode(), "gelu"),
        (Swish(1.7), None),
        (Swish(nn.Parameter(torch.ones(()))), None),
        (lambda x: x.relu() - (x - 1000).relu(), None),
        (lambda x: x.relu().detach(), None),
        (lambda x: x.relu().double(), None),
        (nn.ReLU6(), None),
        (partial(Unhashable()), None),
        (nn.LeakyReLU(), None),
        (BySize(), None),
        (Keeping(), None),
        (by_a_global, "gelu"),
        (lambda x: LeanSwish.apply(x), "silu"),
        (lambda x: StraightThrough.apply(x), None),
        (lambda x: Guided.apply(x).relu(), None),
        (lambda x: Reversal.apply(x).relu(), None),
    ],
)
def test_an_activation_is_known_by_its_values(calls, activation, expected):
    check(Block(activation), calls, expected)


def test_a_custom_function_compiles_to_one_graph(compile_):
    model, x = Block(lambda x: LeanSwish.apply(x)).bfloat16(), noise(64, 8)
    fused(model)
    assert torch.equal(compile_(model)(x), model(x))


def test_fuse_runs_none_of_the_users_code():
    model = Block(logging)
    fused(model)
    assert SEEN == []


@pytest.mark.parametrize(
    ("activation", "change"),
    [
        (Swish(), lambda each: setattr(each, "beta", 2.0)),
        (Swish(), lambda each: setattr(each, "beta", torch.full((64,), 2.0).bfloat16())),
        (nn.GELU(), lambda each: setattr(each, "approximate", "tanh")),
        (ByMode(), nn.Module.train),
        (transformers.activations.GELUActivation(), lambda each: setattr(each, "act", torch.tanh)),
        (transformers.activations.GELUTanh(), lambda e: e.act.keywords.update(approximate="none")),
    ],
)
def test_a_later_change_takes_effect(activation, change):
    model, x = Block(activation).bfloat16().eval(), noise(64, 8)
    fused(model)
    before = model(x)
    change(activation)
    assert torch.equal(model(x), activation(model.layer(x)))
    assert not torch.equal(model(x), before)


def test_a_global_that_changes_takes_effect(monkeypatch):
    model, x = Block(by_a_global).bfloat16(), noise(64, 8)
    fused(model)
    monkeypatch.setitem(globals(), "USES_TANH", True)
    assert torch.equal(model(x), functional.gelu(model.layer(x), approximate="tanh"))
    assert not torch.equal(model(x), functional.gelu(model.layer(x)))


def test_a_closure_that_changes_takes_effect(calls):
    slope = 1.0
    model, x = Block(lambda z: z * torch.sigmoid(slope * z)).bfloat16(), noise(64, 8)
    fused(model)
    model(x)
    slope = 3.0
    assert torch.equal(model(x), model.activation(model.layer(x)))
    assert calls == ["silu"]


def test_a_partial_is_not_taken_for_the_function_that_it_wraps(calls):
    tanh_form = partial(functional.gelu, approximate="tanh")
    outer, inner = Block(functional.gelu), Block(transformers.activations.GELUActivation())
    fused(nn.ModuleList([outer, inner]).bfloat16())
    outer.activation = inner.activation.act = tanh_form
    for model in outer, inner:
        assert torch.equal(model(x := noise(64, 8)), tanh_form(model.layer(x)))
    assert "gelu" not in calls
