"""A subclass of `nn.Linear` is a layer if it computes the same, and only then."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from inspan.linear import fuse, quantize, unfuse
from tests.linear.fusing.watching import fused, noise
from tests.linear.oracle import assert_as_accurate, relative_error


class Initialised(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.normal_(self.weight, std=0.1)


class InSteps(nn.Linear):
    def forward(self, x):
        y = torch.matmul(x, self.weight.t())
        if self.bias is not None:
            y = self.bias + y
        return y


class ByFunction(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight, self.bias)


class Untransposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class WithoutBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Twice(nn.Linear):
    def forward(self, x):
        x = functional.linear(x, self.weight, self.bias)
        return functional.linear(x, self.weight, self.bias)


class Keeping(nn.Linear):
    def forward(self, x):
        self.last = x
        return functional.linear(x, self.weight, self.bias)


class Called(nn.Linear):
    def __call__(self, x):
        return -super().__call__(x)


def block(kind, bias=True):
    return nn.Sequential(kind(128, 128, bias), nn.GELU()).bfloat16()


@pytest.mark.parametrize("kind", [Initialised, InSteps, ByFunction])
@pytest.mark.parametrize("bias", [False, True])
def test_one_that_computes_the_same_is_fused_and_quantised(kind, bias, calls):
    original, x = block(kind, bias), noise(8, 128)
    model, exact = copy.deepcopy(original), copy.deepcopy(original).double()(x.double())
    assert fused(model)[0] == "Fused 0 with gelu"
    assert_as_accurate(model(x), original(x), exact)
    model = pickle.loads(pickle.dumps(quantize(model, report=None)))
    assert model.state_dict()["0.weight"].dtype == torch.float8_e4m3fn
    assert relative_error(model(x), exact) < 0.06
    assert calls == ["gelu", "gelu"]
    assert type(unfuse(model)[0]) is kind


@pytest.mark.parametrize("kind", [Untransposed, WithoutBias, Twice, Keeping, Called])
def test_any_other_is_left(kind):
    model, x, lines = block(kind), noise(8, 128), []
    expected = model(x)
    assert torch.equal(quantize(model, report=lines.append)(x), expected)
    assert f"its class, {kind.__name__}, is not" in lines[0]


@pytest.mark.parametrize("convert", [fuse, quantize])
def test_a_later_forward_takes_effect(convert, compile_, monkeypatch):
    model, x = convert(block(InSteps), report=None), noise(8, 128)
    compiled = compile_(model)
    assert torch.allclose(compiled(x), model(x), atol=0.02)
    monkeypatch.setattr(InSteps, "forward", lambda self, x: x)
    for each in model, compiled:
        assert torch.equal(each(x), functional.gelu(x))


def test_a_bias_that_widens_the_result_under_autocast_still_does():
    model, x = block(InSteps).float(), torch.randn(8, 128)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
        torch.testing.assert_close(fuse(model, report=None)(x), expected)
