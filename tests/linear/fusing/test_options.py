"""`precision`, `skip` and the report, and which layers `quantize` converts."""

import copy

import pytest
import torch
import transformers
from torch import nn

import inspan
from inspan.linear import MLP, GatedMLP, conversion, fuse, quantize, unfuse
from tests.linear import providers
from tests.linear.fusing.models import MODELS, run
from tests.linear.fusing.watching import fused, noise
from tests.linear.oracle import relative_error

PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"


def llama(**more):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "vocab_size": 128}
    config = MODELS["llama"](num_hidden_layers=1, **sizes, **more)[0].config
    return transformers.LlamaForCausalLM(config).bfloat16().eval(), torch.randint(128, (2, 200))


def converted(model):
    return {n.split(".")[-1] for n, m in model.named_modules() if conversion.is_converted(m)}


def snapshot(model):
    return [(id(type(m)), sorted(vars(m))) for m in model.modules()], list(model.state_dict())


def test_the_report(capsys):
    model, _ = llama()
    fuse(nn.ModuleDict({"[b]": model}), precision="fp16", skip="*.o_proj")
    block = "[b].model.layers.0"
    attention, mlp = f"{block}.self_attn", f"{block}.mlp"
    assert capsys.readouterr().out.splitlines() == [
        f"Fused {attention}.q_proj, {attention}.k_proj and {attention}.v_proj into one launch",
        f"Fused {mlp}.gate_proj and {mlp}.up_proj as a gated layer with silu",
        f"Fused {mlp}.down_proj with the residual",
        f"Left {attention}.o_proj unfused: skip names it",
        "Left [b].lm_head unfused: its output has more than one reader",
        f"Fused {block}.input_layernorm as an RMS norm",
        f"Fused {block}.post_attention_layernorm as an RMS norm",
        "Fused [b].model.norm as an RMS norm",
        f"Left {attention}.o_proj in its precision: skip names it",
        "Left [b].lm_head in its precision: it is the output head",
        "Converted 6 linear layers to fp16.",
        "Fused 6 linear layers in all.",
    ]


def read_twice(self, x, raw=False):
    h = self.layer(x)
    y = h.relu()
    return (y, h) if raw else y


def read_late(self, x):
    h = self.layer(x)
    x.zero_()
    return h.relu()


def read_by_softmax(self, x):
    return self.layer(x).softmax(-1)


def called_in_a_comprehension(self, x):
    return [self.layer(row).relu() for row in x]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (read_twice, "its output has more than one reader"),
        (read_late, "other code runs before its output is read"),
        (read_by_softmax, "its reader is no activation, gate or residual"),
        (called_in_a_comprehension, "it is called where fuse does not look"),
    ],
)
def test_the_reason_is_named(forward, reason):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.layer = nn.Linear(4, 4)
    assert fused(model)[0].startswith(f"Left layer unfused: {reason}")


@pytest.mark.parametrize("rows", [1, 200])
def test_a_quantised_model_is_half_the_size_and_nearly_the_same(any_device, calls, rows):
    original, x = llama()
    model = quantize(copy.deepcopy(original.to(any_device)), report=None)
    assert converted(model) == set(PROJECTIONS)
    ours, theirs = (
        sum(t.nbytes for t in (*m.model.layers.parameters(), *m.model.layers.buffers()))
        for m in (model, original)
    )
    assert ours <= 0.55 * theirs
    with torch.inference_mode():
        found = run(model, x[:, :rows])
        assert sorted(calls) == ["gated silu", "group of 3", "residual", "residual"]
        assert 0.005 < relative_error(found, run(original, x[:, :rows]).double()) < 0.1
        assert relative_error(found, run(unfuse(model), x[:, :rows]).double()) < 0.07
    assert snapshot(model) == snapshot(original)


def test_a_model_trains_in_fp8(any_device):
    providers.skip_without_fp8(any_device)
    model, x = llama()
    keys, x = list(model.state_dict()), x[:, :32].to(any_device)
    fuse(model.to(any_device).train(), precision="fp8", report=None)
    assert (converted(model), list(model.state_dict())) == (set(PROJECTIONS), keys)
    optimizer, losses = torch.optim.AdamW(model.model.layers.parameters(), 2e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        (loss := model(x, labels=x).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0]
    assert not converted(fuse(model, report=None))


def test_a_lower_precision_leaves_out_heads_ties_and_tiny_layers():
    layers = {name: nn.Linear(128, 128) for name in ("plain", "one", "other", "head")}
    layers["other"].weight = layers["one"].weight
    model = nn.ModuleDict(layers | {"tiny": nn.Linear(1024, 8), "again": layers["plain"]})
    assert [line for line in fused(model, precision="fp8") if "precision" in line] == [
        "Left one in its precision: its weight is tied to another module's",
        "Left other in its precision: its weight is tied to another module's",
        "Left head in its precision: it is the output head",
        "Left tiny in its precision: it is too small to gain",
    ]
    assert converted(model) == {"plain"}
    assert conversion.is_fp8_only(quantize(model["head"], report=None))


@pytest.mark.parametrize("kind", [MLP, GatedMLP])
def test_inspans_own_modules_are_quantised(kind):
    original, x = kind(128, 256, dtype=torch.bfloat16), noise(4, 128)
    lines = []
    model = quantize(copy.deepcopy(original), report=lines.append)
    assert not [line for line in lines if line.startswith("Left")]
    assert type(model) is kind
    assert 0.005 < relative_error(model(x), original(x).double().detach()) < 0.07


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("*.mlp", ["group of 3", "residual"]),
        (["*.self_attn", "*.down_proj"], ["gated silu"]),
        (iter(["*.up_proj", "*.[qo]_proj"]), ["silu", "residual"]),
        ("model", []),
    ],
)
def test_skipped_modules_run_their_own_code(calls, skip, expected):
    model, x = llama()
    run(copy.deepcopy(fuse(fuse(model, report=None), skip=skip, report=None)), x)
    assert calls == expected


def test_a_pattern_that_matches_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match=r"matches 'down_proj' in skip.*'\*.down_proj'") as caught:
        fuse(llama()[0], skip="down_proj", report=None)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int4"}, ValueError, "precision to be one of"),
        ({"skip": [nn.ReLU()]}, TypeError, "patterns of module names"),
        ({"skip": 3}, TypeError, "patterns of module names"),
        ({"report": True}, TypeError, "report to be a function"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    before = snapshot(model := llama()[0])
    with pytest.raises(error, match=message):
        fuse(model, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize("function", [fuse, quantize, unfuse])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module, but got dict"):
        function({})


def test_a_model_that_does_not_fit_is_left_as_it_was(monkeypatch):
    def fail(weight):
        raise torch.OutOfMemoryError("CUDA out of memory")

    before = snapshot(model := llama()[0])
    monkeypatch.setattr(conversion, "quantized", fail)
    with pytest.raises(inspan.OutOfMemoryError):
        quantize(model, skip="*.o_proj")
    assert snapshot(model) == before


@pytest.mark.parametrize("undo", [fuse, unfuse])
def test_a_layer_that_cannot_be_restored_stops_the_call_before_any_change(undo):
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))
    nn.utils.parametrizations.weight_norm(fuse(model, precision="fp8", report=None)[2])
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="parametrization"):
        undo(model)
    assert snapshot(model) == before


def test_a_router_keeps_its_precision():
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(128, 128) for name in names})

    model, lines = nn.ModuleList([layers("gate", "experts"), layers("gate", "up")]), []
    quantize(model, report=lines.append)
    assert "Left 0.gate in its precision: it chooses the experts" in lines
    assert "Converted 3 linear layers to fp8 weights." in lines


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_so_does_a_layer_that_was_loaded_in_float32_for_its_accuracy(dtype, tmp_path):
    model = MODELS["t5"](d_model=128, d_ff=128)[0]
    model.save_pretrained(tmp_path)
    model = quantize(type(model).from_pretrained(tmp_path, dtype=dtype), report=None)
    state = model.encoder.block[0].layer[1].DenseReluDense.state_dict()
    assert state["wi_0.weight"].dtype == torch.float8_e4m3fn
    assert (state["wo.weight"].dtype == torch.float32) == (dtype == torch.float16)
