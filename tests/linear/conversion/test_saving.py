"""The stored format of an fp8 weight, and the ways in which it is saved and loaded."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from inspan.linear import Linear, quantize
from inspan.linear.conversion import is_layer, restore, to_fp8, with_precision
from tests.linear.conversion.layers import E4M3, KINDS, exact, make, saved_weight
from tests.linear.oracle import relative_error

every_kind = pytest.mark.parametrize("kind", KINDS)
SIZES = [(40, 24), (32, 16), (1, 1)]  # with padding, and without


def assert_same(one, other):
    for (key, found), expected in zip(
        one.state_dict().items(), other.state_dict().values(), strict=True
    ):
        assert found.dtype == expected.dtype, key
        assert torch.equal(found.cpu().float(), expected.cpu().float()), key


@every_kind
def test_the_stored_format(kind, any_device):
    """Checkpoints that users hold depend on this. Never change it."""
    orient = (lambda matrix: matrix.T) if kind == "conv1d" else (lambda matrix: matrix)
    weight = torch.tensor([[448.0, -1.0, 0.0], [7.0, 1.75, -56.0]])
    bits = torch.tensor([[0x7E, 0xB8, 0x00], [0x66, 0x56, 0xFE]], dtype=torch.uint8)
    scales = torch.tensor([[1.0], [0.125]])
    layer = make(kind, 3, 2, any_device)
    layer.load_state_dict({"weight": orient(weight), "bias": torch.zeros(2)})
    state = {key: value.cpu() for key, value in to_fp8(layer).state_dict().items()}
    dtypes = [("weight", E4M3), ("weight_scale", torch.float32), ("bias", torch.bfloat16)]
    assert [(key, value.dtype) for key, value in state.items()] == dtypes
    assert torch.equal(state["weight"].view(torch.uint8), orient(bits)[:, None])
    torch.testing.assert_close(state["weight_scale"], orient(scales)[:, None], rtol=2e-7, atol=0)

    matrices = {"weight": orient(bits).view(E4M3), "weight_scale": orient(scales)}
    for stored in matrices, {key: value[:, None] for key, value in matrices.items()}:
        fresh = to_fp8(make(kind, 3, 2, any_device))
        fresh.load_state_dict(stored | {"bias": torch.zeros(2)})
        assert torch.equal(fresh(torch.eye(3).to(fresh.bias)).float().cpu(), weight.T)


@every_kind
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("way", ["torch", "save_file", "save_model"])
def test_files_keep_every_bit(kind, sizes, way, any_device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    saved, loaded = (nn.Sequential(to_fp8(make(kind, *sizes, any_device))) for _ in range(2))
    addresses, path = [each.data_ptr() for each in loaded.buffers()], str(tmp_path / "file")
    if way == "torch":
        torch.save(saved.state_dict(), path)
        loaded.load_state_dict(torch.load(path, weights_only=True))
    elif way == "save_file":
        safetensors.save_file(saved.state_dict(), path)
        loaded.load_state_dict(safetensors.load_file(path))
    else:
        safetensors.save_model(saved, path)
        safetensors.load_model(loaded, path)
    assert_same(loaded, saved)
    assert [each.data_ptr() for each in loaded.buffers()] == addresses
    for rows in 1, 100:
        x = torch.randn(rows, sizes[0]).to(saved[0].bias)
        assert torch.equal(loaded(x), saved(x))


@every_kind
def test_the_states_of_distributed_checkpoints(kind):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, loaded = (nn.Sequential(to_fp8(make(kind))) for _ in range(2))
    set_model_state_dict(loaded, get_model_state_dict(saved))
    assert_same(loaded, saved)
    assert torch.equal(loaded[0].weight_scale, saved.state_dict()["0.weight_scale"])


@every_kind
def test_an_unquantised_state_is_quantised_as_it_loads(kind, any_device):
    plain, layer = make(kind), to_fp8(make(kind, device=any_device))
    layer.load_state_dict(plain.state_dict())
    assert_same(layer, to_fp8(plain.to(any_device)))


@every_kind
def test_other_forms_of_a_scaled_weight_load(kind):
    saved, layer = to_fp8(make(kind)), to_fp8(make(kind))
    state = saved.state_dict()
    layer.load_state_dict({key: value.float() for key, value in state.items()})
    assert relative_error(saved_weight(layer), saved_weight(saved)) < 1e-6
    layer.load_state_dict(state | {"weight_scale": torch.tensor(0.5, dtype=torch.bfloat16)})
    assert torch.equal(saved_weight(layer), state["weight"].double().squeeze(1) / 2)


@every_kind
@pytest.mark.parametrize("is_quantised", [False, True])
def test_a_model_on_the_meta_device_loads_without_ever_being_whole(kind, is_quantised, any_device):
    plain = make(kind, device=any_device)
    saved = to_fp8(copy.deepcopy(plain))
    state = (saved if is_quantised else plain).state_dict()
    filled = to_fp8(make(kind, device="meta"))
    with pytest.warns(UserWarning, match="assign=True") as caught:
        filled.load_state_dict(state)
    assert any("quantised layer" in str(each.message) for each in caught)
    assigned = to_fp8(make(kind, device="meta", dtype=torch.float32))
    assigned.load_state_dict(state, assign=True)
    for buffer in filled.to_empty(device=any_device).buffers():
        buffer.view(torch.uint8).fill_(0xFF)  # NaN, which must not stay in the padding
    filled.load_state_dict(dict(state))
    x = torch.randn(100, 40).to(plain.bias)
    for layer in assigned, filled:
        assert layer.weight.dtype == torch.bfloat16
        assert torch.equal(layer(x), saved(x))


def test_a_state_that_does_not_fit_is_named_and_changes_nothing():
    layer = to_fp8(make("torch"))
    before, other = copy.deepcopy(layer), to_fp8(make("torch")).state_dict()
    weight, scale = other["weight"], other["weight_scale"]
    for state, words in [
        ({"weight": weight}, "quantised weight without weight_scale"),
        ({"weight": weight.bfloat16()}, "quantised weight without weight_scale"),
        ({"weight": weight.squeeze(1)}, "float8_e4m3fn without weight_scale"),
        ({"weight_scale": scale}, "weight_scale without weight"),
        ({"weight": weight[:8], "weight_scale": scale}, r"\(24, 40\), but got .*\[8, 1, 40\]"),
        ({"weight": weight, "weight_scale": scale.view(1, -1)}, r"\(24, 1\), but got .*\[1, 24\]"),
        ({"weight": weight.view(torch.int8), "weight_scale": scale}, "but got .*int8"),
        ({"weight": [1.0]}, "but got a list"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict(state, strict=False)
    keys = layer.load_state_dict({"input_scale": scale}, strict=False)
    assert tuple(keys) == (["bias", "weight", "weight_scale"], ["input_scale"])
    assert_same(layer, before)


def test_a_layer_that_is_not_quantised_refuses_an_fp8_state():
    state = to_fp8(make("torch")).state_dict()
    for options in {}, {"strict": False}, {"strict": False, "assign": True}:
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            nn.Linear(40, 24).load_state_dict(state, **options)
    for layer in Linear(40, 24), with_precision(nn.Linear(40, 24), "fp8"):
        before = copy.deepcopy(layer)
        with pytest.raises(RuntimeError, match=r"Call quantize\(\) before"):
            layer.load_state_dict(state, strict=False)
        assert_same(layer, before)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_so_do_the_loaders_of_other_libraries(name, tmp_path):
    transformers, accelerate = map(pytest.importorskip, ["transformers", "accelerate"])
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(name, intermediate_size=128, **sizes)
    build = partial(transformers.AutoModel.from_config, config)
    config.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(quantize(build(), report=None).state_dict(), file, {"format": "pt"})
    for load in [
        lambda: transformers.AutoModel.from_pretrained(tmp_path),
        lambda: safetensors.load_model(build(), file, strict=False),
        lambda: accelerate.load_checkpoint_in_model(build(), str(file)),
        lambda: accelerate.load_checkpoint_in_model(build(), str(file), device_map={"": "cpu"}),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=r"mismatch|shape"):
            load()


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
def test_and_that_of_diffusers(low_cpu_mem_usage, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4}
    model = diffusers.DiTTransformer2DModel(**sizes)
    to_fp8(model.proj_out_1)
    model.save_config(tmp_path)
    torch.save(model.state_dict(), tmp_path / "diffusion_pytorch_model.bin")
    with pytest.raises((RuntimeError, ValueError), match=r"mismatch|shape"):
        type(model).from_pretrained(tmp_path, low_cpu_mem_usage=low_cpu_mem_usage)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_quantising_a_restored_layer_gives_the_same_weight(kind, dtype):
    layer = to_fp8(make(kind, dtype=dtype))
    before = saved_weight(layer)
    assert relative_error(saved_weight(to_fp8(restore(layer))), before) < 1e-6


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("passes_state", [False, True])
@torch.no_grad()
def test_save_pretrained_writes_what_from_pretrained_reads(name, passes_state, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(name, intermediate_size=48, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for layer in filter(is_layer, model.base_model.modules()):
        to_fp8(layer)
    state = model.state_dict()
    model.save_pretrained(tmp_path, state_dict=state if passes_state else None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    x = torch.arange(8)[None]
    torch.testing.assert_close(loaded(x).logits, model(x).logits)
    for kept in state, model.state_dict():
        assert any(value.dtype == E4M3 for value in kept.values())


@torch.no_grad()
def test_so_does_that_of_the_hubs_mixin(tmp_path):
    class Model(nn.Module, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(40, 24)

    model = Model()
    expected = saved_weight(to_fp8(model.layer)).float()
    model.save_pretrained(tmp_path)
    assert torch.equal(Model.from_pretrained(tmp_path).layer.weight, expected)


@torch.no_grad()
def test_so_does_that_of_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4}
    model = diffusers.SD3Transformer2DModel(caption_projection_dim=16, **sizes)
    expected = saved_weight(to_fp8(model.proj_out)).float()
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).proj_out.weight, expected)

    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["to_q"]))
    model.save_pretrained(tmp_path, safe_serialization=False)
    state = torch.load(tmp_path / "diffusion_pytorch_model.bin")
    assert torch.equal(state["proj_out.weight"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 100])
@torch.no_grad()
def test_a_cuda_graph_reads_what_is_loaded_later(rows):
    layer, other = (to_fp8(make("torch", device="cuda")) for _ in range(2))
    x = torch.randn(rows, 40).to(layer.bias)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.to("cuda").eval().load_state_dict(other.state_dict())
    graph.replay()
    assert relative_error(y, exact(other, x, saved_weight(other))) < 0.04


@every_kind
@pytest.mark.parametrize("sizes", [*SIZES, (32, 24)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_state_reaches_values_and_scales_or_neither(kind, sizes, mode, any_device):
    layer, other = (to_fp8(make(kind, *sizes, any_device)) for _ in range(2))
    is_live = kind != "conv1d" and sizes[0] % 16 == 0
    expected, x = (
        copy.deepcopy(other if is_live else layer),
        torch.randn(3, sizes[0]).to(layer.bias),
    )
    with mode():
        layer(x)
        first, state = layer.state_dict(), layer.state_dict()
        for key, value in other.state_dict().items():
            state[key].copy_(value)
        assert torch.equal(saved_weight(layer), saved_weight(expected))
        assert torch.equal(first["weight_scale"], expected.weight_scale)
        layer.load_state_dict(state)
        assert torch.equal(layer(x), other(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_in_place(tmp_path):
    from torch.distributed import checkpoint

    saved, loaded = (to_fp8(make("torch", 32, 24)) for _ in range(2))
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_same(loaded, saved)


def test_a_state_keeps_its_memory_alive_and_then_frees_it():
    layer = to_fp8(make("torch", 32, 24))
    memory = [weakref.ref(each.untyped_storage()) for each in layer.buffers()]
    addresses = [each().data_ptr() for each in memory]
    expected = copy.deepcopy(layer.state_dict())
    state = layer.state_dict()
    assert all(each.is_shared() for each in layer.share_memory().buffers())
    assert [each().data_ptr() for each in memory] == addresses
    layer.load_state_dict(make("torch", 32, 24).state_dict())
    for key in "weight", "weight_scale":
        assert torch.equal(state[key].float(), expected[key].float())
    del state
    assert [each() for each in memory] == [None, None]


@every_kind
@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_a_loaded_nan_makes_its_scale_one_too(kind, nan, any_device):
    layer = to_fp8(make(kind, device=any_device))
    state = copy.deepcopy(layer.state_dict())
    state["weight"].view(torch.uint8)[3, 0, 3] = nan
    layer.load_state_dict(state)
    expected = [column == 3 for column in range(24)]
    assert layer.weight_scale.flatten().isnan().tolist() == expected
    assert layer(torch.ones(1, 40).to(layer.bias))[0].isnan().tolist() == expected


@pytest.mark.parametrize(("name", "is_tied"), [("llama", False), ("llama", True), ("gpt2", True)])
@torch.no_grad()
def test_the_documented_way_to_load_without_16_bit_weights(name, is_tied, tmp_path):
    transformers, accelerate = map(pytest.importorskip, ["transformers", "accelerate"])
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(
        name, intermediate_size=128, tie_word_embeddings=is_tied, **sizes
    )
    build = partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.bfloat16)
    saved = quantize(build(), report=None).eval()
    torch.save(saved.state_dict(), tmp_path / "fp8.pt")

    with accelerate.init_empty_weights():
        model = build()
    quantize(model, report=None).load_state_dict(torch.load(tmp_path / "fp8.pt"), assign=True)
    model.tie_weights()
    x = torch.arange(8)[None]
    assert torch.equal(model.eval()(x).logits, saved(x).logits)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied
