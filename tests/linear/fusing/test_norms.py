"""RMS norms that are written as separate steps, against themselves in float64."""

import copy
import importlib
import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from inspan.linear import fuse, unfuse
from inspan.linear.fusing import norm_calls
from tests.linear.fusing.models import MODELS, run
from tests.linear.fusing.watching import fused, noise
from tests.linear.oracle import assert_as_accurate

WIDTH = 40


def kernel(x, shape, weight, eps):
    factor = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * factor * (1 if weight is None else weight)).to(x.dtype), factor


def backward_kernel(grad_y, x, shape, factor, weight, wanted):
    unit, grad_unit = x * factor, grad_y.float() * (1 if weight is None else weight)
    grad_x = factor * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))
    grad_weight = None if weight is None else (grad_y * unit).sum_to_size(shape).to(weight.dtype)
    return grad_x.to(x.dtype), grad_weight


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """Lists the inputs that reach torch's kernel.

    The CPU gets one here, so that autograd saves what it saves on a GPU.
    """
    seen, rms_norm = [], torch.rms_norm
    monkeypatch.setattr(norm_calls, "_has_kernel", lambda x: True)
    monkeypatch.setattr(torch, "rms_norm", lambda x, *rest: seen.append(x) or rms_norm(x, *rest))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", kernel, "CPU")
        library.impl("_fused_rms_norm_backward", backward_kernel, "CPU")
        yield seen


class Norm(nn.Module):
    def __init__(self, width=WIDTH, eps=1e-3):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), eps

    def forward(self, x):
        return self.weight * self.unit(x.float()).to(x.dtype)

    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Divided(Norm):
    def unit(self, x):
        return x / torch.sqrt(torch.mean(x * x, dim=-1, keepdim=True) + self.eps)


class OneMore(Norm):
    def forward(self, x):
        return (self.unit(x.float()) * (1 + self.weight.float())).type_as(x)


class Optional(Norm):
    def forward(self, x):
        y = self.unit(x.float()).to(x.dtype)
        if self.weight is not None:
            y = y * self.weight
        return y


class WeightInHelper(Norm):
    def forward(self, x):
        return self.weighted(self.unit(x.float()).to(x.dtype))

    def weighted(self, y):
        return y * self.weight


class Clipped(Norm):
    def forward(self, x):
        y = self.unit(x.float())
        return self.weight * (y - torch.relu(y - 8)).to(x.dtype)


class Doubled(Norm):
    def forward(self, x):
        return self.weight * self.unit(x.to(torch.float64)).to(x.dtype)


class Failing(Norm):
    def forward(self, x):
        return x / math.sqrt(self.weight)


class Overwriting(Norm):
    def unit(self, x):
        return torch.mul(x, torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps), out=x)


class Centred(Norm):
    def forward(self, x):
        wide = x.float()
        return self.weight * self.unit(wide - wide.mean(-1, keepdim=True)).to(x.dtype)


class EpsilonOutside(Norm):
    def unit(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


class SecondAxis(Norm):
    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)


class Scaled(Norm):
    def unit(self, x):
        return 1.001 * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Widened(Norm):
    def forward(self, x):
        return self.weight * self.unit(x.float())


class Narrow(Norm):
    def forward(self, x):
        return self.weight * self.unit(x)


class Detached(Norm):
    def unit(self, x):
        return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + self.eps)


class InPlace(Norm):
    def unit(self, x):
        return x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class Biased(Norm):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return self.weight * self.unit(x.float()).to(x.dtype) + self.bias


class OtherInTraining(Norm):
    def unit(self, x):
        eps = 2 * self.eps if self.training else self.eps
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Recording(Norm):
    def unit(self, x):
        self.variance = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(self.variance + self.eps)


def of_transformers(model, name):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    norm = getattr(module, name)(WIDTH, eps=1e-3)
    nn.init.normal_(norm.weight)
    return norm


NORMS = {
    **{kind.__name__: kind for kind in (Norm, Divided, OneMore, Optional, WeightInHelper)},
    "llama": lambda: of_transformers("llama", "LlamaRMSNorm"),
    "gemma": lambda: of_transformers("gemma2", "Gemma2RMSNorm"),
    "olmo": lambda: of_transformers("olmo2", "Olmo2RMSNorm"),
    "t5": lambda: of_transformers("t5", "T5LayerNorm"),
}
OTHERS = [
    *(Centred, Clipped, EpsilonOutside, SecondAxis, Scaled, Widened, Narrow, Detached),
    *(
        InPlace,
        Overwriting,
        Doubled,
        Failing,
        Biased,
        OtherInTraining,
        Recording,
        lambda: Norm(eps=0.0),
    ),
]


def model_with(*norms):
    return nn.Sequential(*norms, nn.Linear(WIDTH, WIDTH), nn.ReLU())


def fused_copy(norm):
    return fuse(model_with(copy.deepcopy(norm)), report=None)[0]


def exactly(norm, x):
    """The formula itself, since the modules compute in float32 whatever they are given."""
    eps = getattr(norm, "eps", None) or norm.variance_epsilon
    adds_one = "Gemma" in type(norm).__name__ or isinstance(norm, OneMore)
    scale = 1 if norm.weight is None else norm.weight + adds_one
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * scale


def check_against_float64(norm, x):
    ours, exact, cotangent = fused_copy(norm), copy.deepcopy(norm).double(), torch.randn_like(x)
    results = []
    for module, call in (ours, ours), (norm, norm), (exact, lambda x: exactly(exact, x)):
        leaf = x.to(torch.float64 if module is exact else x.dtype).detach().requires_grad_()
        y = call(leaf)
        results.append((y, *torch.autograd.grad(y, [leaf, *module.parameters()], cotangent.to(y))))
    for each in zip(*results, strict=True):
        assert_as_accurate(*each)
    return results[0][0], results[1][0]


@pytest.mark.parametrize("name", NORMS)
def test_values_and_gradients(any_device, dtype, kernel_calls, name):
    rng = random.Random(name)
    norm = NORMS[name]().to(any_device, dtype)
    for _ in range(4):
        shape = *(rng.randint(2, 9) for _ in range(rng.randint(1, 3))), WIDTH
        x = torch.randn(shape) * rng.choice([0.01, 1, 1000])
        check_against_float64(norm, x.to(any_device, dtype))
    assert len(kernel_calls) == 4


@pytest.mark.parametrize("make", OTHERS)
def test_what_only_resembles_one_is_left(make):
    model = model_with(norm := make())
    kind = type(norm)
    assert fused(model) == ["Fused 1 with relu", "Fused 1 linear layer in all."]
    assert type(norm) is kind


def test_the_report_and_skip_and_unfuse(kernel_calls):
    model, x = model_with(Norm(), Norm()).bfloat16(), noise(3, WIDTH)
    expected = model(x)
    assert fused(model)[1:-1] == ["Fused 0 as an RMS norm", "Fused 1 as an RMS norm"]
    assert fused(model, skip="0")[1:-1] == ["Fused 1 as an RMS norm"]
    model(x)
    assert len(kernel_calls) == 1
    assert torch.equal(unfuse(model)(x), expected)
    assert type(model[1]) is Norm


def test_a_norm_needs_no_layer_and_those_that_are_left_are_named():
    assert fused(Norm())[0] == "Fused the model as an RMS norm"
    gated, skipped, patched = (type("RMSNorm", (kind,), {})() for kind in (Biased, Norm, Norm))
    patched.forward = torch.neg
    assert fused(nn.Sequential(gated, skipped, patched, nn.RMSNorm(4)), skip="1")[:-1] == [
        "Left 0 unfused: it does more than a plain RMS norm, or its code could not be followed",
        "Left 1 unfused: skip names it",
        "Left 2 unfused: it has a patched forward",
    ]


def test_the_default_dtype_does_not_matter():
    torch.set_default_dtype(torch.float16)
    try:
        lines = fused(nn.Sequential(Norm(eps=0.007), nn.Linear(WIDTH, 8), nn.GELU()))
    finally:
        torch.set_default_dtype(torch.float32)
    assert lines[:2] == ["Fused 1 with gelu", "Fused 0 as an RMS norm"]


def test_instances_of_one_class_may_differ(any_device, kernel_calls):
    norms = Optional(), Optional(eps=0.5), Optional()
    norms[2].weight = None
    for norm in norms:
        check_against_float64(norm.to(any_device).bfloat16(), noise(7, WIDTH).to(any_device))
    assert len(kernel_calls) == 3


def test_a_small_weight_is_not_lost_beside_the_one(any_device):
    norm, x = OneMore().to(any_device).bfloat16(), noise(4096, WIDTH).to(any_device)
    nn.init.constant_(norm.weight, 0.003)
    mean_square = fused_copy(norm)(x).double().square().mean().item()
    assert mean_square == pytest.approx(1.003**2 / 1.001, abs=1e-3)


def test_changes_take_effect(monkeypatch, kernel_calls):
    norm, x = Norm().bfloat16(), noise(3, WIDTH)
    ours = fused_copy(norm)
    norm.eps = ours.eps = 0.123
    assert torch.equal(ours(x), norm(x))
    norm.eps = ours.eps = 1e-3
    with monkeypatch.context() as patch:
        patch.setattr(Norm, "unit", Scaled.unit)
        assert torch.equal(ours(x), norm(x))
        patch.setattr(Norm, "forward", lambda self, x: -x)
        assert torch.equal(ours(x), -x)
    assert kernel_calls == []
    y = ours(x)
    ours.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert torch.equal(ours(x), 2 * y)
    assert len(kernel_calls) == 2


def test_other_calls_run_its_own_code(any_device, kernel_calls):
    norm = Norm().to(any_device).bfloat16()
    ours, x = fused_copy(norm), noise(6, 5, WIDTH).to(any_device)
    for each in x.float(), x.half(), x[:0], x[:, ::2], x[..., :1], x.permute(2, 0, 1)[:, :, :1]:
        torch.testing.assert_close(ours(each), norm(each), rtol=0, atol=0)
    assert torch.equal(ours(x=x), norm(x))
    assert torch.equal(torch.vmap(ours)(x), norm(x))
    assert torch.equal(torch.fx.symbolic_trace(ours)(x), norm(x))
    assert torch.equal(ours.float()(x.float()), norm.float()(x.float()))
    with pytest.raises(RuntimeError, match="must match the size"):
        ours.bfloat16()(x[..., :3].contiguous())
    assert kernel_calls == []


def test_the_cpu_runs_its_own_code(monkeypatch):
    monkeypatch.undo()
    norm, x = Norm().bfloat16(), noise(64, WIDTH)
    assert torch.equal(fused_copy(norm)(x), norm(x))


def test_transposed_heads_keep_their_strides(any_device, kernel_calls):
    x = noise(2, 5, 3, WIDTH).to(any_device).transpose(1, 2)
    ours, theirs = check_against_float64(OneMore().to(x), x)
    assert (ours.stride(), ours._is_view()) == (theirs.stride(), False)
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gemma", "t5"])
def test_autocast(any_device, kernel_calls, name, held):
    norm, x = NORMS[name]().to(any_device, held), torch.randn(64, WIDTH).to(any_device, held)
    with torch.autocast(x.device.type, torch.bfloat16):
        check_against_float64(norm, x)
    assert len(kernel_calls) == 1


def test_second_derivatives_and_batched_gradients(any_device):
    norm, x = Norm().to(any_device).bfloat16(), noise(64, WIDTH).to(any_device)
    exact, cotangents = copy.deepcopy(norm).double(), noise(3, 64, WIDTH)

    def derivatives(call, x):
        y, batch = call(x := x.detach().requires_grad_()), cotangents.to(x)
        (first,) = torch.autograd.grad(y, x, batch[0], create_graph=True)
        (second,) = torch.autograd.grad(first, x, batch[1], retain_graph=True)
        return second, torch.autograd.grad(y, x, batch, is_grads_batched=True)[0]

    results = derivatives(fused_copy(norm), x), derivatives(norm, x)
    for each in zip(*results, derivatives(lambda x: exactly(exact, x), x.double()), strict=True):
        assert_as_accurate(*each)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(any_device, is_reentrant):
    ours = fused_copy(Norm().to(any_device).bfloat16())
    x, again = (noise(9, WIDTH).to(any_device).requires_grad_() for _ in range(2))
    again.data.copy_(x)
    ours(x).sum().backward()
    checkpoint(ours, again, use_reentrant=is_reentrant).sum().backward()
    assert torch.equal(again.grad, x.grad)


@pytest.mark.parametrize("kind", [Norm, OneMore])
@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_its_input_may_be_overwritten(any_device, kernel_calls, kind, held, is_checkpointed):
    """Checkpointing hides such a write from autograd's own check."""
    norm, x = kind().to(any_device, held), torch.randn(64, WIDTH).to(any_device, held)

    def gradient(norm):
        def block(x):
            h = x * 2
            h += norm(h)
            return h.square()

        with torch.autocast(x.device.type, torch.bfloat16):
            y = checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)
        return torch.autograd.grad(y.sum(), norm.weight)[0]

    torch.testing.assert_close(gradient(fused_copy(norm)), gradient(norm), rtol=0.02, atol=1)
    assert kernel_calls


def test_it_trains_on_features_from_inference_mode(any_device):
    norm = Norm().to(any_device).bfloat16()
    with torch.inference_mode():
        x = noise(64, WIDTH).to(any_device)
    found, expected = (
        torch.autograd.grad(each(x).sum(), each.weight) for each in (fused_copy(norm), norm)
    )
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.1)


def test_a_parametrization_runs_once():
    norm, x, results = Norm().bfloat16(), noise(3, WIDTH), []
    for each in fused_copy(norm), norm:
        parametrize.register_parametrization(each, "weight", nn.Dropout())
        torch.manual_seed(1)
        results.append(each(x))
    assert torch.equal(*results)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_compilers_and_tracers_get_its_own_code(compile_, kernel_calls):
    norm, x = Norm().bfloat16(), noise(3, WIDTH)
    assert torch.equal(compile_(fused_copy(norm))(x), norm(x))
    assert torch.equal(torch.jit.trace(fused_copy(norm), x, check_trace=False)(x), norm(x))
    assert torch.equal(torch.export.export(fused_copy(norm), (x,)).module()(x), norm(x))
    assert kernel_calls == []


@pytest.mark.parametrize(("name", "count"), [("llama", 5), ("gemma3", 13), ("t5", 5), ("phi3", 5)])
def test_models(any_device, kernel_calls, name, count):
    original, x = MODELS[name]()
    original.to(any_device, torch.bfloat16).eval()
    models = fuse(copy.deepcopy(original), report=None), original, copy.deepcopy(original).double()
    assert_as_accurate(*(run(each, x) for each in models))
    assert len(kernel_calls) == count


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), Norm()

    def forward(self, x):
        q = self.norm(self.q(x))
        k = self.k(x)
        return torch.cat([q, k])


@torch.no_grad()
def test_layers_around_one_share_a_launch_while_it_writes_nothing(monkeypatch, calls):
    model, x = fuse(Attention().bfloat16(), report=None), noise(3, WIDTH)
    model(x)
    assert calls == ["group of 2"]
    monkeypatch.setattr(Norm, "forward", lambda self, q: q + x.zero_())
    model(x)
    assert calls == ["group of 2"]


def test_a_pickle_is_fused_in_a_new_process():
    code = """
import math
import pickle, sys, torch
from inspan.linear.fusing import norm_calls
norm_calls._has_kernel = lambda x: True
norm, x, y = pickle.load(sys.stdin.buffer)
sys.exit(not torch.equal(norm(x), y))
"""
    norm, x = Norm().bfloat16(), noise(64, WIDTH)
    ours = fused_copy(norm)
    y = ours(x).detach()
    assert not torch.equal(y, norm(x))
    data, root = pickle.dumps((ours, x, y)), Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", code], input=data, cwd=root, check=True)
