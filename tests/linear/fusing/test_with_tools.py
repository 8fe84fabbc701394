"""Fused and quantised models under compilers, adapters, offloading and checkpointing."""

import copy
from functools import partial, wraps
from unittest.mock import patch

import accelerate
import peft
import pytest
import torch
from torch import nn

from inspan.linear import fuse, quantize, unfuse
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.fusing.flow import Flow
from tests.linear.fusing.models import MODELS, run
from tests.linear.fusing.watching import fused, noise, watch_calls
from tests.linear.oracle import assert_as_accurate, relative_error

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 2}


def gradients(model, x):
    run(model, x).float().sin().sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def graphs_of(model, x, **options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    assert torch.equal(run(torch.compile(model, backend=backend, **options), x), run(model, x))
    return graphs


@pytest.mark.parametrize(
    "name",
    [
        "sequential",
        "encoder",
        *(pytest.param(n, marks=pytest.mark.slow) for n in list(MODELS)[:-2]),
    ],
)
def test_a_fused_model_compiles_to_one_graph(name):
    model, x = MODELS[name]()
    (graph,) = graphs_of(fuse(model.bfloat16().eval(), report=None), x, fullgraph=True)
    assert "torch.ops.inspan." in graph


@pytest.mark.slow
@pytest.mark.parametrize("change", [quantize, partial(fuse, precision="fp8")])
def test_a_model_in_fp8_compiles_to_one_graph(change):
    model, x = MODELS["llama"](**WIDE)
    with torch.no_grad():
        (graph,) = graphs_of(change(model.bfloat16().eval(), report=None), x, fullgraph=True)
    assert "torch._C._nn.linear" not in graph


@pytest.mark.slow
def test_a_compiled_method_may_set_an_attribute(any_device, compile_):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls, self.last = nn.Linear(16, 16), 0, None

        def forward(self, x):
            self.calls += 1
            y = torch.relu(self.layer(x))
            self.last = y
            return y

    model = fuse(Counting().to(any_device, torch.bfloat16), report=None)
    y = compile_(model)(noise(4, 16).to(any_device))
    assert (type(model) is Counting, model.calls, torch.equal(model.last, y)) == (False, 1, True)


def test_a_compiled_model_trains(any_device, compile_):
    original, x = MODELS["llama"]()
    original.to(any_device, torch.bfloat16)
    model, exact = fuse(copy.deepcopy(original), report=None), copy.deepcopy(original).double()
    assert_as_accurate(*(gradients(each, x) for each in (compile_(model), original, exact)))


def doubling_if_outermost(forward):
    """Gradient checkpointing in transformers makes the same check."""

    @wraps(forward)
    def wrapper(self, x):
        return forward(self, x) * (2 if type(self).forward is wrapper else 1)

    return wrapper


def test_a_small_compiled_method_runs_as_written_inside_its_decorators(monkeypatch, compile_):
    class Decorated(nn.Sequential):
        @doubling_if_outermost
        def forward(self, x):
            return self[0](x).relu()

    model, x = Decorated(nn.Linear(4, 4)).bfloat16(), noise(4, 4)
    expected = model(x)
    assert fused(model)[0] == "Fused 0 with relu"
    monkeypatch.setattr(ReferenceBackend, "host_bound_work", lambda self: (1 << 30, 1 << 30))
    monkeypatch.setattr(Flow, "route", None)
    assert torch.equal(compile_(model)(x), expected)


def test_so_does_one_that_trains_unless_it_is_captured(monkeypatch):
    model, x = Block().bfloat16(), noise(4, 4).requires_grad_()
    expected, calls = model(x), watch_calls(monkeypatch)
    fused(model)
    monkeypatch.setattr(ReferenceBackend, "host_bound_work", lambda self: (1 << 30, 1 << 30))
    assert torch.equal(model(x), expected)
    assert not calls
    for mode in torch.no_grad(), patch.object(ReferenceBackend, "is_capturing", lambda self: True):
        with mode:
            model(x)
        assert calls
        calls.clear()


@pytest.mark.parametrize(("columns", "is_rewritten"), [(16, False), (64, True)])
def test_in_training_the_size_of_its_own_layers_counts(monkeypatch, columns, is_rewritten):
    model = fuse(nn.Sequential(nn.Linear(16, columns), nn.ReLU()).bfloat16(), report=None)
    monkeypatch.setattr(ReferenceBackend, "host_bound_work", lambda self: (4 * 16 * 32, 1 << 30))
    calls = watch_calls(monkeypatch)
    model(noise(4, 16).requires_grad_())
    assert bool(calls) == is_rewritten


class ChannelsFirst(nn.Sequential):
    def forward(self, x):
        return self[0](x.permute(0, 2, 3, 1)).relu()


@pytest.mark.parametrize("compiled", [False, True])
def test_an_image_with_many_channels_is_not_small(monkeypatch, compile_, compiled):
    model = fuse(ChannelsFirst(nn.Linear(64, 256)).bfloat16(), report=None)
    x = noise(1, 64, 2, 2).requires_grad_()
    half = x.numel() * 256 // 2
    monkeypatch.setattr(ReferenceBackend, "host_bound_work", lambda self: (half, half))
    with patch.object(
        ReferenceBackend, "forward", autospec=True, side_effect=ReferenceBackend.forward
    ) as forward:
        (compile_(model) if compiled else model)(x)
    assert forward.called


class Interrupted(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x.flip(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.inner = nn.Linear(4, 4), nn.Linear(4, 4), Interrupted()

    def forward(self, x):
        return self.b(self.a(x).relu() * self.inner(x)).relu()


def test_a_graph_break_in_a_submodule_costs_no_fusion():
    graphs = graphs_of(fuse(Block().bfloat16(), report=None), noise(4, 4))
    assert "".join(graphs).count("torch.ops.inspan.linear") == 2


class Stopping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
            if x.isnan().any():
                break
        return x


def test_a_graph_break_in_a_loop_compiles_no_helper_by_itself():
    original = Stopping().bfloat16()
    assert len(graphs_of(fuse(copy.deepcopy(original), report=None), noise(4, 4))) <= len(
        graphs_of(original, noise(4, 4))
    )


def test_each_class_has_its_own_budget_of_graphs():
    torch.compiler.reset()
    for number in range(10):
        block = type(f"Block{number}", (nn.Sequential,), {})(nn.Linear(4, 4), nn.GELU())
        x = noise(4)
        fuse(block.bfloat16(), report=None)
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


@pytest.mark.slow
def test_an_exported_model_has_torchs_own_operations():
    model, x = MODELS["sequential"]()
    fuse(model.bfloat16().eval(), report=None)
    program = torch.export.export(model, (x := x.bfloat16(),))
    assert "inspan" not in program.graph_module.code
    assert torch.equal(program.module()(x), model(x))


def with_lora(model):
    torch.manual_seed(1)
    targets = ["v_proj", "up_proj", "down_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )


@pytest.mark.parametrize("fused_first", [False, True])
def test_adapters_train_and_merge(any_device, calls, fused_first):
    original, x = MODELS["llama"]()
    model = copy.deepcopy(original.to(any_device, torch.bfloat16))
    model = with_lora(fuse(model, report=None)) if fused_first else with_lora(model)
    if not fused_first:
        assert any(
            line.endswith("base_layer unfused: an adapter wraps it") for line in fused(model)
        )
    original = with_lora(original)
    exact = copy.deepcopy(original).double()
    models = model, original, exact
    assert_as_accurate(*(gradients(each, x).bfloat16() for each in models[:2]), gradients(exact, x))
    assert "silu" in calls
    assert_as_accurate(*(run(each.merge_and_unload(), x) for each in models))
    assert "gated silu" in calls


def test_adapters_train_over_a_quantised_model(any_device):
    original, x = MODELS["llama"](**WIDE)
    model = quantize(original.to(any_device, torch.bfloat16), report=None)
    exact = unfuse(copy.deepcopy(model)).double()
    assert relative_error(*(gradients(with_lora(each), x) for each in (model, exact))) < 0.06


@pytest.mark.parametrize("fused_first", [False, True])
def test_an_offloaded_model_keeps_its_results(any_device, tmp_path, fused_first):
    model, x = MODELS["llama"](**WIDE)
    expected = run(model.to(any_device, torch.bfloat16), x)
    if fused_first:
        fuse(model, report=None)
    accelerate.disk_offload(model, tmp_path, torch.device(any_device))
    lines = []
    quantize(model, report=lines.append)
    assert "Converted 0 linear layers to fp8 weights." in lines
    assert torch.equal(model(x.to(any_device))[0], expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_still_recomputes(any_device, calls, use_reentrant):
    original, x = MODELS["llama"](use_cache=False)
    original.to(any_device, torch.bfloat16).train()
    model, exact = fuse(copy.deepcopy(original), report=None), copy.deepcopy(original).double()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    recomputed = []
    model.layers[0].input_layernorm.register_forward_hook(lambda *_: recomputed.append(1))
    assert_as_accurate(*(gradients(each, x) for each in (model, original, exact)))
    assert len(recomputed) == 2
    assert "gated silu" in calls


def test_transforms_work_through_a_fused_model():
    original, x = MODELS["sequential"]()
    model, x = fuse(copy.deepcopy(original.bfloat16().eval()), report=None), x.bfloat16()
    ours, theirs = (
        torch.vmap(torch.func.grad(lambda x, m=m: m(x).sum())) for m in (model, original)
    )
    assert torch.equal(ours(x), theirs(x))
