"""Real architectures, against themselves in float64."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

from inspan.linear import fuse, unfuse
from tests.linear.fusing.models import MODELS, run
from tests.linear.fusing.watching import fused
from tests.linear.oracle import assert_as_accurate

ATTENTION = {"group of 3": 2, "residual": 4}
CALLS = {
    "bert": ATTENTION | {"gelu": 2},
    "vit": ATTENTION | {"gelu": 2},
    "clip": ATTENTION | {"quick_gelu": 2},
    "gpt2": {"gelu_tanh": 2, "residual": 4},
    "opt": ATTENTION | {"relu": 2},
    "llama": ATTENTION | {"gated silu": 2},
    "gemma3": {"group of 3": 2, "gated gelu_tanh": 2},
    "phi3": {"gated silu": 2, "residual": 4},
    "nemotron": ATTENTION | {"relu_squared": 2},
    "modernbert": {"gated gelu": 2, "residual": 2},
    "distilbert": {"group of 3": 2, "gelu": 2, "residual": 2},
    "t5": {"group of 2": 2, "gated gelu_tanh": 2, "residual": 4},
    "falcon": {"gelu": 2},
    "bloom": {"gelu_tanh": 2},
    "encoder": {"gelu": 2, "residual": 2},
    "sequential": {"gelu_tanh": 1, "silu": 1},
}


@pytest.mark.parametrize("name", MODELS)
def test_models_keep_their_values_and_gradients(any_device, calls, name):
    original, x = MODELS[name]()
    original.to(any_device, torch.bfloat16).eval()
    model, exact = copy.deepcopy(original), copy.deepcopy(original).double()
    parameters = [id(p) for p in model.parameters()]
    fused(model)
    assert list(model.state_dict()) == list(original.state_dict())
    assert [id(p) for p in model.parameters()] == parameters

    models = model, original, exact
    x = x.bfloat16() if x.is_floating_point() else x
    results = [run(each, x) for each in models]
    # Releases of transformers differ in what they put between a layer and its residual.
    expected, found = Counter(CALLS[name]), Counter(calls)
    assert found >= expected
    assert set(found - expected) <= {"residual", "group of 3"}
    assert_as_accurate(*results)
    cotangent = torch.randn(results[0].shape).bfloat16()
    for y in results:
        y.backward(cotangent.to(y))
    gradients = ([p.grad.flatten() for p in m.parameters() if p.grad is not None] for m in models)
    assert_as_accurate(*map(torch.cat, gradients))
    with torch.inference_mode():
        assert_as_accurate(*(run(each, x) for each in models))


@pytest.mark.parametrize("name", MODELS)
def test_unfuse_gives_back_the_classes_and_the_exact_results(any_device, calls, name):
    original, x = MODELS[name]()
    original.to(any_device, torch.bfloat16).eval()
    model = fuse(copy.deepcopy(original), precision="fp16", skip="*1", report=None)
    assert unfuse(model) is model
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(run(model, x), run(original, x))
    assert calls == []


def test_generation_with_a_cache_gives_the_same_tokens():
    config = MODELS["llama"]()[0].config
    original = transformers.LlamaForCausalLM(config).bfloat16().eval()
    prompt, options = torch.randint(3, 50, (2, 5)), {"max_new_tokens": 6, "do_sample": False}
    model = fuse(copy.deepcopy(original), report=None)
    assert torch.equal(model.generate(prompt, **options), original.generate(prompt, **options))


def test_hidden_states_and_attentions_are_still_recorded():
    original, x = MODELS["llama"]()
    original.bfloat16().set_attn_implementation("eager")
    model = fuse(copy.deepcopy(original), report=None)
    ours, theirs = (
        m(x, output_hidden_states=True, output_attentions=True) for m in (model, original)
    )
    assert len(ours.hidden_states) == 3
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states)
    torch.testing.assert_close(ours.attentions, theirs.attentions)


def test_experts_are_named_in_the_report(calls):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    original, x = transformers.MixtralModel(config).bfloat16(), torch.randint(50, (2, 9))
    model = copy.deepcopy(original)
    assert "Left layers.0.mlp.experts unfused: it holds its experts in one tensor" in fused(model)
    assert torch.equal(run(model, x), run(original, x))
    assert "group of 3" in calls


def test_active_dropout_stays():
    for name in "sequential", "bert":
        model, x = MODELS[name]()
        results = []
        for each in copy.deepcopy(model.bfloat16().train()), fuse(model, report=None):
            torch.manual_seed(1)
            results.append(run(each, x))
        assert torch.equal(*results)


def test_float32_runs_the_models_own_code_unless_autocast_is_on(calls):
    original, x = MODELS["gpt2"]()
    model = fuse(copy.deepcopy(original.eval()), report=None)
    assert torch.equal(run(model, x), run(original, x))
    assert calls == []
    exact = run(copy.deepcopy(original).double(), x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_accurate(run(model, x), run(original, x), exact)
    assert "gelu_tanh" in calls


def test_a_module_whose_class_tracks_its_subclasses_is_not_told(calls):
    class Registered(nn.Sequential):
        def __init_subclass__(cls):
            pytest.fail("subclassed")

    model = fuse(Registered(nn.Linear(4, 4), nn.ReLU()).bfloat16(), report=None)
    model(torch.ones(4).bfloat16())
    assert calls == ["relu"]
