"""What models and libraries do with a layer that holds its weight only in fp8."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from inspan.linear import quantize
from inspan.linear.conversion import is_layer, restore, to_fp8
from tests.linear.conversion.layers import KINDS, exact, make, saved_weight
from tests.linear.oracle import relative_error

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 50}


def quantised(model):
    """The model with fp8 weights, and a stock copy that has those weights dequantised."""
    stock = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if is_layer(layer) and "lm_head" not in name and "lora" not in name:
            stock.get_submodule(name).weight.data.copy_(saved_weight(to_fp8(layer)))
    return model, stock


def language_model(name, **more):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, num_attention_heads=2, **SIZES, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_weight_reads_as_before(kind, mode, any_device):
    layer = make(kind, device=any_device)
    before = layer.weight
    weight = to_fp8(layer).weight
    assert (weight.shape, weight.dtype, weight.device) == (
        before.shape,
        before.dtype,
        before.device,
    )
    expected = saved_weight(layer).float().bfloat16()
    x = torch.randn(3, weight.shape[1]).to(expected)
    for read in [
        lambda weight: functional.linear(x, weight),
        lambda weight: x @ weight.T,
        lambda weight: torch.cat([weight.data[:2], weight.detach().chunk(2)[1]]),
        lambda weight: weight.clone().add_(weight),
        lambda weight: torch.zeros_like(weight).copy_(weight),
        lambda weight: weight.to("cpu", torch.float64),
        lambda weight: torch.tensor(weight.tolist()),
        lambda weight: copy.deepcopy(weight),
        lambda weight: pickle.loads(pickle.dumps(weight)),
    ]:
        with mode():
            found = read(weight)
            assert type(found) is torch.Tensor
            torch.testing.assert_close(found, read(expected))


def writes_to(layer):
    ones = torch.ones_like(layer.weight)

    def replace_data():
        layer.weight.data = ones

    def replace():
        layer.weight = nn.Parameter(ones)

    def set_item():
        layer.weight[0] = 1.0

    def after_a_graph_break():
        view = layer.weight.T
        torch._dynamo.graph_break()
        view.mul_(2)

    return [
        lambda: nn.init.zeros_(layer.weight),
        lambda: nn.init.kaiming_uniform_(layer.weight),
        lambda: layer.weight.data.add_(ones),
        lambda: layer.weight.T[0].fill_(1),
        lambda: layer.weight.requires_grad_(),
        lambda: torch.add(ones, ones, out=layer.weight),
        lambda: torch._foreach_add_([layer.weight], [ones]),
        *(replace_data, replace, set_item, after_a_graph_break),
    ]


@torch.no_grad()
def test_every_compiled_write_to_the_weight_is_refused(compile_):
    for write in writes_to(to_fp8(make("torch"))):
        with pytest.raises(RuntimeError, match="only in fp8"):
            compile_(write, fullgraph=False)()


class ReadsWeight(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        weight = self.layer.weight
        return x.to(weight.dtype) @ weight.T + weight.float().mul_(2)[:, 0]


def test_compiled_and_exported_code_reads_the_weight(compile_):
    ours, stock = quantised(ReadsWeight(make("torch")))
    x = torch.randn(3, 40, requires_grad=True)
    expected = stock(x)
    (gradient,) = torch.autograd.grad(expected.sum(), x)
    for model in compile_(ours), torch.export.export(ours, (x,)).module():
        torch.testing.assert_close(y := model(x), expected)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], gradient)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_write_to_the_weight_is_refused(kind):
    layer = to_fp8(make(kind))
    before = saved_weight(layer)
    for write in writes_to(layer):
        with pytest.raises(RuntimeError, match="only in fp8"):
            write()
    for export in lambda weight: weight.data_ptr(), torch.from_dlpack:
        with pytest.raises(RuntimeError, match="custom kernel"):
            export(layer.weight)
    layer.weight = layer.weight.requires_grad_(False)
    assert torch.equal(saved_weight(layer), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_t5_casts_to_the_dtype_of_a_weight(dtype, compile_):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    block = t5.T5DenseGatedActDense(t5.T5Config(d_model=32, d_ff=48)).bfloat16().eval()
    block.wo.to(dtype)
    ours, stock = quantised(block)
    x = torch.randn(4, 32, dtype=torch.bfloat16)
    for model in ours, compile_(ours):
        assert model(x).dtype == dtype
        assert relative_error(model(x), stock(x).double()) < 0.02


@torch.no_grad()
def test_torchs_transformer_with_its_fast_path():
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    ours, stock = quantised(nn.TransformerEncoder(layer, 2).eval())
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    torch.testing.assert_close(ours(x), stock(x))
    found, expected = (model(x, src_key_padding_mask=padding) for model in (ours, stock))
    torch.testing.assert_close(found[~padding], expected[~padding])


@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
@torch.no_grad()
def test_language_models_keep_their_dtype_and_generate(name):
    ours, stock = quantised(language_model(name))
    x = torch.arange(3, 9)[None]
    torch.testing.assert_close(ours(x).logits, stock(x).logits)
    assert torch.equal(*(model.generate(x, max_new_tokens=3) for model in (ours, stock)))
    assert ours.half().dtype == next(ours.parameters()).dtype == torch.float16


@pytest.mark.parametrize(("name", "target"), [("llama", "up_proj"), ("gpt2", "c_fc")])
@pytest.mark.parametrize("comes_first", [False, True])
def test_lora_trains_but_merges_only_after_restoring(name, target, comes_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "fan_in_fan_out": name == "gpt2"}
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=[target], **options)
        ).eval()

    base = language_model(name)
    ours, stock = quantised(adapt(base)) if comes_first else map(adapt, quantised(base))
    x = torch.arange(3, 9)[None]
    for model in ours, stock:
        model(x, labels=x).loss.backward()
    gradients = [
        {n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (ours, stock)
    ]
    assert len(gradients[0]) == 2
    torch.testing.assert_close(*gradients)
    for is_safe in False, True:
        with pytest.raises(RuntimeError, match="unfuse"):
            ours.merge_adapter(safe_merge=is_safe)
    merged = ours.apply(restore).merge_and_unload()
    torch.testing.assert_close(merged(x).logits, stock(x).logits)


@torch.no_grad()
def test_accelerate_offloads_the_rest_of_the_model():
    accelerate = pytest.importorskip("accelerate")
    ours, stock = quantised(language_model("gpt2"))
    x = torch.arange(3, 9)[None]
    for offloads_buffers in False, True:
        model = accelerate.cpu_offload(copy.deepcopy(ours), "cpu", offloads_buffers)
        assert model.transformer.h[0].mlp.c_fc.bias.is_meta
        torch.testing.assert_close(model(x).logits, stock(x).logits)
        with pytest.raises(RuntimeError, match="accelerate's hooks"):
            model.apply(restore)
        accelerate.hooks.remove_hook_from_submodules(model)
        torch.testing.assert_close(model.apply(restore)(x).logits, stock(x).logits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript_traces_the_dequantised_weight(kind):
    model = nn.Sequential(make(kind, 128, 136), nn.GELU(), make(kind, 136, 128))
    x, other = torch.randn(2, 4, 128).bfloat16()
    quantize(model, report=None)(x)
    torch.jit.save(torch.jit.trace(model, x), file := io.BytesIO())
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    hidden = functional.gelu(exact(model[0], other, saved_weight(model[0])))
    assert relative_error(traced(other), exact(model[2], hidden, saved_weight(model[2]))) < 0.01
