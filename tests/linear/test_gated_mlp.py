"""`GatedMLP` on one device. Its splitting is tested with `MLP`'s, in parallel/."""

import copy
import pickle

import pytest
import torch
from torch.func import functional_call

from inspan.linear import MLP, GatedMLP, Linear, quantize, unfuse
from inspan.linear.conversion import to_fp8, with_precision
from tests.linear.oracle import ACTIVATIONS, compare, relative_error
from tests.linear.parallel.splitting import LAYERS, STOCK, assert_close, results

SIZES = 48, 88, 40


def pair(device="cpu", dtype=torch.bfloat16, bias=False, activation="silu", kind=GatedMLP, **more):
    stock = STOCK[kind](SIZES, bias, activation).to(device, dtype)
    ours = kind(*SIZES, bias, device, dtype, activation=activation, **more)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def inputs(device="cpu", dtype=torch.bfloat16):
    return torch.randn(2, 40, SIZES[0]).to(device, dtype).requires_grad_()


@pytest.mark.parametrize(("index", "activation"), list(enumerate(ACTIVATIONS)))
def test_values_and_gradients(index, activation, any_device, dtype):
    ours, stock = pair(any_device, dtype, index % 2 == 0, activation)
    state = stock.state_dict()

    def as_function(model):
        return lambda x, *values: functional_call(model, dict(zip(state, values, strict=True)), x)

    compare(as_function(ours), as_function(stock), [inputs(any_device, dtype), *state.values()])


@pytest.mark.parametrize(("precision", "bound"), [("fp16", 0.005), ("fp8", 0.08)])
def test_lower_precisions_train(precision, bound, any_device):
    ours, stock = pair(any_device, torch.float16, precision=precision)
    x = inputs(any_device, torch.float16)
    found = results(ours, x)
    for key, exact in results(stock.double(), x.double()).items():
        assert relative_error(found[key], exact) < bound, key


@pytest.mark.parametrize("kind", [MLP, GatedMLP])
@pytest.mark.parametrize("way", ["snapshots", "fp8", "fp8 only"])
@torch.no_grad()
def test_each_way_to_fp8_compiles(kind, way, any_device, compile_):
    ours, stock = pair(any_device, kind=kind)
    if way == "snapshots":
        ours.quantize()
    else:
        for layer in ours.children():
            to_fp8(layer) if way == "fp8 only" else with_precision(layer, way)
    if way == "fp8 only":
        assert not any(layer._takes_snapshots for layer in ours.quantize().children())
    x = inputs(any_device)
    for model in ours, compile_(ours):
        assert 0.02 < relative_error(model(x), stock.double()(x.double())) < 0.08


@pytest.mark.parametrize("name", LAYERS[GatedMLP])
def test_a_hook_sees_and_changes_its_layers_result(name):
    ours, stock = pair(dtype=torch.float64)
    for model in ours, stock:
        model.get_submodule(name).register_forward_hook(lambda module, x, y: y.sin())
    x = inputs(dtype=torch.float64)
    assert_close(results(ours, x), results(stock, x))


def test_it_takes_the_weights_of_llamas_mlp():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(hidden_size=48, intermediate_size=88, num_attention_heads=2)
    theirs, ours = llama.LlamaMLP(config).double(), GatedMLP(48, 88, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    x = inputs(dtype=torch.float64)
    for model in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert_close(model(x), theirs(x))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="activation"):
        GatedMLP(8, 8, activation="swiglu")
    with pytest.raises(TypeError, match="bias to be a bool"):
        GatedMLP(8, 8, 8, "silu")
    with pytest.raises(ValueError, match=r"\(3, 7\)"):
        GatedMLP(8, 8)(torch.ones(3, 7))


@pytest.mark.parametrize("kind", [MLP, GatedMLP])
def test_quantize_and_unfuse_cover_inspans_own_mlps(kind):
    mlp, x = kind(128, 256, dtype=torch.bfloat16), torch.randn(4, 128, dtype=torch.bfloat16)
    before = mlp(x)
    state = quantize(mlp, report=None).state_dict()
    assert all(state[f"{name}.weight"].dtype == torch.float8_e4m3fn for name in LAYERS[kind])
    assert 0.01 < relative_error(mlp(x), before.double()) < 0.06
    assert all(type(layer) is Linear for layer in unfuse(mlp).children())
