import copy
import io
from functools import wraps

import pytest
import torch
import transformers
from accelerate import hooks
from torch import nn
from torch.nn import functional

from inspan.linear import fuse, fusing
from inspan.linear.inspection import chain_of
from tests.linear.oracle import assert_as_accurate

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def bert(**options):
    config = transformers.BertConfig(vocab_size=50, **SMALL, **options)
    return transformers.BertModel(config), torch.randint(50, (2, 9))


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)
    return transformers.ViTModel(config), torch.randn(2, 3, 16, 16)


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2)
    return transformers.GPT2Model(config), torch.randint(50, (2, 9))


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(2, 9, 32)


def sequential():
    shared = nn.Linear(32, 32)
    steps = shared, nn.GELU("tanh"), nn.Linear(32, 32), nn.SiLU(), nn.Dropout(), shared
    return nn.Sequential(*steps), torch.randn(9, 32)


def fused(model):
    lines = []
    assert fuse(model, report=lines.append) is model
    return lines


def run(model, x):
    y = model(x.to(next(model.parameters())) if x.is_floating_point() else x.to(model.device))
    return y if isinstance(y, torch.Tensor) else y[0]


@pytest.fixture
def calls(monkeypatch):
    """The activations of the fused calls that were made."""
    seen, one, two = [], fusing.linear, fusing.fused_mlp
    monkeypatch.setattr(fusing, "linear", lambda *a: seen.append(a[3]) or one(*a))
    monkeypatch.setattr(fusing, "fused_mlp", lambda *a: seen.append(a[2]) or two(*a))
    return seen


@pytest.mark.parametrize(
    ("build", "activations"),
    [
        (bert, ["gelu"] * 2),
        (vit, ["gelu"] * 2),
        (gpt2, ["gelu_tanh"] * 2),
        (encoder, ["gelu"] * 2),
        (sequential, ["gelu_tanh", "silu"]),
    ],
)
def test_models_keep_their_values_and_gradients(any_device, calls, build, activations):
    original, x = build()
    original.to(any_device, torch.bfloat16).eval()
    model, exact = copy.deepcopy(original), copy.deepcopy(original).double()
    parameters = [id(p) for p in model.parameters()]
    lines = fused(model)
    assert [line.split()[-1] for line in lines[:-1]] == activations
    assert lines[-1] == "Fused 2 linear layers in all."
    assert list(model.state_dict()) == list(original.state_dict())
    assert [id(p) for p in model.parameters()] == parameters

    models = model, original, exact
    results = [run(each, x.bfloat16() if x.is_floating_point() else x) for each in models]
    assert calls == activations
    assert_as_accurate(*results)
    cotangent = torch.randn(results[0].shape).bfloat16()
    for y in results:
        y.backward(cotangent.to(y))
    gradients = ([p.grad.flatten() for p in m.parameters() if p.grad is not None] for m in models)
    assert_as_accurate(*map(torch.cat, gradients))


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS.keys() - {"xielu"}))
def test_every_activation_of_transformers_keeps_its_meaning(name):
    model = nn.Sequential(nn.Linear(8, 64), transformers.activations.ACT2FN[name]).double()
    x = 3 * torch.randn(8, 8, dtype=torch.float64)
    expected = model(x)
    torch.testing.assert_close(fuse(model, report=None)(x), expected, rtol=0, atol=1e-9)


def test_the_report(capsys):
    fuse(nn.ModuleDict({"[b]": nn.Sequential(nn.Linear(2, 2), nn.ReLU())}))
    assert capsys.readouterr().out == "Fused [b].0 with relu\nFused 1 linear layer in all.\n"


def test_active_dropout_stays():
    model, x = sequential()
    results = []
    for each in copy.deepcopy(model), fuse(model):
        torch.manual_seed(1)
        results.append(each(x))
    assert torch.equal(*results)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = [
    lambda model: model.__setitem__(0, Doubled(4, 4)),
    lambda model: model.__setitem__(1, nn.Tanh()),
    lambda model: model[0].register_forward_hook(lambda module, inputs, y: -y),
    lambda model: model[0].register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    lambda model: model[1].register_forward_hook(lambda module, inputs, y: -y),
    lambda model: setattr(model[0], "forward", torch.neg),
    lambda model: setattr(model[0], "forward", nn.Linear(4, 4).forward),
    lambda model: nn.utils.parametrizations.weight_norm(model[0]),
]


@pytest.mark.parametrize("change", CHANGES)
def test_what_cannot_be_proved_is_left_alone(calls, change):
    before, after = (nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2))
    change(before)
    assert fused(before) == ["Fused 0 linear layers in all."]
    assert type(before) is nn.Sequential

    change(fuse(after))
    x = torch.randn(3, 4)
    assert torch.equal(after(x), after[1](after[0](x)))
    assert calls == []


@pytest.mark.parametrize("fused_first", [False, True])
def test_hooks_that_accelerate_has_removed_leave_no_trace(calls, compile_, fused_first):
    model, x = sequential()
    expected = model.eval()(x)
    if fused_first:
        fused(model)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert fused(model) == ["Fused 0 linear layers in all."]
    hooks.remove_hook_from_module(model, recurse=True)
    assert fused(model)[-1] == "Fused 2 linear layers in all."
    assert torch.equal(model(x), expected)
    assert calls == ["gelu_tanh", "silu"]
    assert torch.equal(compile_(lambda x: model(x))(x), expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(4, 4), nn.GELU()

    def forward(self, x):
        return self.activation(self.layer(x))


@pytest.mark.parametrize("kind", [nn.Linear, nn.GELU, Block])
def test_patches_to_a_class_take_effect(monkeypatch, kind):
    plain, x, forward = Block(), torch.randn(3, 4), kind.forward
    early = fuse(copy.deepcopy(plain))
    monkeypatch.setattr(kind, "forward", wraps(forward)(lambda self, x: forward(self, x) + 1))
    for model in early, fuse(copy.deepcopy(plain)), copy.deepcopy(early):
        assert torch.equal(model(x), plain(x))


def test_classes_that_watch_their_subclasses_are_left_alone():
    class Registered(Block):
        def __init_subclass__(cls):
            pytest.fail("subclassed")

    assert type(fuse(Registered())) is Registered


def test_each_class_has_its_own_budget_of_graphs():
    torch.compiler.reset()
    for number in range(10):
        block = fuse(type(f"Block{number}", (Block,), {})(), report=None)
        x = torch.randn(4)
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def test_a_fused_model_is_still_itself(calls):
    model, x = sequential()
    expected, first = model.eval()(x), model[0](x)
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


@pytest.mark.parametrize("build", [sequential, gpt2, encoder])
def test_a_fused_model_compiles_to_one_graph(build):
    model, x = build()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(fuse(model.bfloat16().eval()), fullgraph=True, backend=backend)
    assert torch.equal(run(compiled, x), run(model, x))
    assert "inspan.mlp" in graphs[0]


def test_only_plain_chains_are_read():
    def nested(self, x):
        """A docstring is no obstacle."""
        y = self.b(self.a(x))
        return self.a(y)

    def reused(self, x):
        z = self.a(x)
        return self.b(self.c(z), z)

    def forked(self, x):
        z = self.a(x)
        _ = self.b(z)
        return self.c(z)

    def unused(self, x):
        z = self.a(x)
        _ = self.b(z)
        return z

    assert chain_of(nested) == ("a", "b", "a")
    for method in (
        reused,
        forked,
        unused,
        torch.no_grad()(nested),
        lambda self, x: x + self.b(self.a(x)),
        lambda self, x: self.b(self.a(x)) if self.training else x,
        lambda self, x: functional.relu(self.a(x)),
        lambda self, x: self.b(self.a(x).relu()),
        lambda self, x: self.b(self.inner.a(x)),
        lambda self, x, mask=None: self.b(self.a(x)),
    ):
        assert chain_of(method) == ()
