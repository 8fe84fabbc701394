"""A fused model stays the user's: it can be hooked, patched, copied and stored."""

import copy
import gc
import inspect
import io
import linecache
import runpy
import subprocess
import sys
import weakref
from functools import wraps
from unittest import mock

import pytest
import torch
from accelerate import hooks
from torch import nn

from inspan.linear import fuse
from tests.linear.fusing.models import MODELS, run
from tests.linear.fusing.watching import fused, noise


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(4, 4), nn.GELU()

    def forward(self, x):
        return self.activation(self.layer(x))


def pair():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU())


CHANGES = [
    (lambda m: m.__setitem__(0, Doubled(4, 4)), "its class, Doubled, is not a plain"),
    (lambda m: m.__setitem__(1, nn.Tanh()), "its output goes to a Tanh"),
    (lambda m: m[0].register_forward_hook(lambda module, inputs, y: -y), "it has a hook"),
    (lambda m: m[0].register_forward_pre_hook(lambda module, inputs: -inputs[0]), "it has a hook"),
    (lambda m: m[1].register_forward_hook(lambda module, inputs, y: -y), "goes to a ReLU"),
    (lambda m: setattr(m[0], "forward", torch.neg), "a patched forward"),
    (lambda m: setattr(m[0], "forward", nn.Linear(4, 4).bfloat16().forward), "a patched forward"),
    (lambda m: nn.utils.parametrizations.weight_norm(m[0]), "its class, ParametrizedLinear"),
]


@pytest.mark.parametrize(("change", "reason"), CHANGES)
def test_what_cannot_be_proved_is_left_alone(calls, change, reason):
    before, after = pair(), pair()
    change(before)
    left, total = fused(before)
    assert left.startswith("Left 0 unfused: ")
    assert reason in left
    assert total == "Fused 0 linear layers in all."
    assert type(before) is nn.Sequential

    change(fuse(after, report=None))
    x = noise(3, 4)
    assert torch.equal(after.bfloat16()(x), after[1](after[0](x)))
    assert calls == []


@pytest.mark.parametrize("name", ["self_attn", "mlp", "mlp.up_proj", "self_attn.k_proj"])
def test_a_hook_on_any_module_sees_and_changes_its_tensors(name):
    original, x = MODELS["llama"]()
    model = fuse(copy.deepcopy(original.bfloat16()), report=None)

    def hook(module, inputs, y):
        return (-y[0], *y[1:]) if isinstance(y, tuple) else -y

    for each in model, original:
        each.layers[0].get_submodule(name).register_forward_hook(hook)
    assert torch.equal(run(model, x), run(original, x))


def test_global_hooks_see_every_block():
    model, x = MODELS["llama"]()
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, inputs, y: seen.append(m)):
        run(fuse(model.bfloat16(), report=None), x)
    assert {model.layers[0].mlp, model.layers[0].self_attn} <= set(seen)


@pytest.mark.parametrize("fused_first", [False, True])
def test_hooks_that_accelerate_has_removed_leave_no_trace(calls, fused_first):
    model, x = MODELS["sequential"]()
    expected = run(model.bfloat16().eval(), x)
    if fused_first:
        fused(model)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert fused(model)[-1] == "Fused 0 linear layers in all."
    hooks.remove_hook_from_module(model, recurse=True)
    assert fused(model)[-1] == "Fused 2 linear layers in all."
    assert torch.equal(run(model, x), expected)
    assert calls == ["gelu_tanh", "silu"]


@pytest.mark.parametrize("kind", [nn.Linear, nn.GELU, Block])
def test_patches_to_a_class_take_effect(monkeypatch, kind):
    plain, x, forward = (
        nn.Sequential(Block(), nn.Linear(4, 4)).bfloat16(),
        noise(3, 4),
        kind.forward,
    )
    early = fuse(copy.deepcopy(plain), report=None)
    monkeypatch.setattr(kind, "forward", wraps(forward)(lambda self, x: forward(self, x) + 1))
    for model in early, fuse(copy.deepcopy(plain), report=None), copy.deepcopy(early):
        assert torch.equal(model(x), plain(x))


def test_a_fused_model_is_still_itself(calls):
    model, x = MODELS["sequential"]()
    model, x = model.bfloat16().eval(), x.bfloat16()
    expected, first = model(x), model[0](x)
    assert fused(model) == fused(model)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for each in model, copy.deepcopy(model), torch.load(file, weights_only=False):
        assert torch.equal(each(x), expected)
    assert len(calls) == 6
    assert torch.equal(model(input=x), expected)
    assert torch.equal(model[:1](x), first)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)


@pytest.mark.slow
def test_a_stored_model_fuses_in_another_process(tmp_path):
    torch.save(fuse(pair().bfloat16(), report=None), tmp_path / "model.pt")
    code = """
import sys, torch
from torch.utils.flop_counter import FlopCounterMode
model = torch.load(sys.argv[1], weights_only=False)
with FlopCounterMode(display=False) as counter:
    model(torch.ones(2, 4).bfloat16())
assert [str(name) for name in counter.get_flop_counts()["Global"]] == ["inspan.linear"]
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


PROGRAM = """
from torch import nn
from torch.nn import functional as F

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(4, 4)

    def forward(self, x):
        {}
"""
STRAIGHT = "value, gate = self.a(x).chunk(2, dim=-1); return x + self.b(value * F.silu(gate))"


@pytest.mark.parametrize(
    ("body", "edited", "expected"),
    [
        (STRAIGHT, None, ["gated silu", "residual"]),
        ("return F.relu(self.b(x))", "return F.gelu(self.b(x))", ["relu"]),
        ("h = self.b(x); x += 1; return F.relu(h)", None, []),
        ("return self.b.bias - self.eval().b(x).relu()", None, []),
        ("return F.relu(self.b(x)) if x.dim() else x", None, []),
        ("return F.relu(self.b(x)) if x.dim() else x", "return F.relu(self.b(-x))", []),
    ],
)
def test_a_source_that_is_gone_or_edited_is_not_trusted(tmp_path, calls, body, edited, expected):
    (path := tmp_path / "program.py").write_text(PROGRAM.format(body))
    original, x = runpy.run_path(str(path))["Model"]().bfloat16(), noise(3, 4)
    path.write_text(PROGRAM.format(edited)) if edited else path.unlink()
    linecache.checkcache()
    lines = fused(model := copy.deepcopy(original))
    assert torch.equal(model(x.clone()), original(x.clone()))
    assert calls == expected
    assert any("Model.forward has no source code" in line for line in lines) == (not expected)


def test_code_that_is_reloaded_in_place_takes_effect(monkeypatch, calls):
    def edited(self, x):
        return 2 * self.activation(self.layer(x))

    model, x = fuse(Block().bfloat16(), report=None), noise(3, 4)
    before = model(x)
    monkeypatch.setattr(Block.forward, "__code__", edited.__code__)
    assert torch.equal(model(x), 2 * before)
    assert torch.equal(fuse(model, report=None)(x), 2 * before)
    assert calls == ["gelu"] * 2


def test_a_fused_class_stands_for_its_original():
    class Counting(Block):
        steps = 0

    plain, model = Counting(), fuse(Counting(), report=None)
    assert type(model) is not Counting
    assert {Counting: "metadata"}[type(model)] == "metadata"
    assert isinstance(plain, type(model))
    assert not isinstance(Block(), type(model))
    with mock.patch.object(type(model), "steps", 5):
        assert model.steps == 5
    type(model).steps += 1
    assert (plain.steps, "steps" in vars(type(model))) == (1, False)


def test_a_class_that_calls_super_by_its_type_is_left():
    class Old(Block):
        def forward(self, x):
            return self.layer(super(self.__class__, self).forward(x)).relu()

    assert fused(model := Old())[0].endswith("the Old around it cannot take another class")
    assert type(model) is Old


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, torch.jit.script])
def test_traced_and_scripted_modules_are_left(calls, convert):
    original, x = nn.Sequential(pair(), convert(pair())).bfloat16(), noise(3, 4)
    expected = original(x)
    assert torch.equal(fuse(original, report=None)(x), expected)
    assert calls == ["relu"]


def test_a_child_that_refers_to_its_parent_is_copied():
    class Child(Block):
        def forward(self, x):
            return self.parents[0][1](self.activation(self.layer(x)))

    model, x = nn.Sequential(Child(), nn.Tanh()).bfloat16(), noise(3, 4)
    model[0].parents = [model]
    assert torch.equal(copy.deepcopy(fuse(model, report=None))(x), model(x))


def test_a_fused_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = fuse(MODELS["llama"]()[0].layers[0].bfloat16(), report=lambda line: None)
        model.mlp(noise(2, 32))
        weight = weakref.ref(model.mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_fused_method_keeps_its_signature():
    original = MODELS["bert"]()[0].encoder.layer[0]
    model = fuse(copy.deepcopy(original), report=None)
    ours, theirs = (inspect.signature(each.feed_forward_chunk) for each in (model, original))
    assert model.feed_forward_chunk.__func__ is not original.feed_forward_chunk.__func__
    assert (ours, str(ours), ours.bind(1).arguments) == (
        theirs,
        str(theirs),
        theirs.bind(1).arguments,
    )
