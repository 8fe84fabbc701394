import math
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import typer
from typer.testing import CliRunner

from examples import faster_transformer
from inspan.linear import quantize

PROSE = Path(__file__).parents[2] / "docs" / "linear.md"

app = typer.Typer()
app.command()(faster_transformer.main)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def largest_difference(result):
    return float(re.search(r"Largest difference: (\S+),", result.stdout)[1])


@pytest.fixture
def folder(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_positions=40, n_embd=32, n_layer=2, n_head=2)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_small_model(device):
    result = run("--device", device, "--warm-up", 0.1)
    assert "Fused 24 linear layers in all." in result.stdout
    assert largest_difference(result) < 0.03


def test_a_saved_model(folder):
    result = run(folder, "--device", "cpu")
    assert "Fused h.0.mlp.c_fc with gelu_tanh" in result.stdout
    assert largest_difference(result) < 0.03


@pytest.fixture
def language_model(tmp_path):
    words = {word: place for place, word in enumerate(["?", "one", "two", "three"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder = tmp_path / "llama"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 512, "intermediate_size": 512, "max_position_embeddings": 40}
    config = transformers.LlamaConfig(vocab_size=4, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def rows(result):
    """Each model's megabytes and perplexity."""
    found = re.findall(r"(\w+) +\S+ ms +(\S+) MB +(\S+) \(", result.stdout)
    return {name: (float(size), float(perplexity)) for name, size, perplexity in found}


def test_a_language_model(language_model, tmp_path):
    (text := tmp_path / "text").write_text("one two three two " * 15)
    found = rows(result := run(language_model, "--text", text, "--device", "cpu"))
    assert "Perplexity on 60 tokens" in result.stdout
    assert found["quantize"][0] < 0.55 * found["eager"][0] == 0.55 * found["fuse"][0]

    model = transformers.AutoModelForCausalLM.from_pretrained(language_model)
    tokens = torch.tensor([[1, 2, 3, 2] * 15])
    first, second = (model(x, labels=x).loss.item() for x in (tokens[:, :41], tokens[:, 40:]))
    expected = math.exp((40 * first + 19 * second) / 59)
    assert found["eager"][1] == found["fuse"][1] == pytest.approx(expected, abs=0.01)
    assert found["quantize"][1] == pytest.approx(expected, rel=0.1)


def test_a_language_model_with_no_tokenizer_is_still_timed(language_model):
    for file in language_model.glob("token*"):
        file.unlink()
    result = run(language_model, "--device", "cpu")
    assert "Perplexity is left out" in result.stdout
    assert largest_difference(result) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@torch.no_grad()
def test_quantising_a_pretrained_model_costs_little_perplexity(name):
    """Its windows are long, so x is rounded too. Float32 is quicker here, and rounds the same."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokens = faster_transformer.read_tokens(model, PROSE)[:3073]
    before = faster_transformer.perplexity(model, tokens)
    after = faster_transformer.perplexity(quantize(model, report=None), tokens)
    assert 1 < before < 100
    assert before != after < 1.03 * before


def test_errors(folder, language_model):
    (folder / "empty.txt").touch()
    (folder / "[empty]").mkdir()
    for arguments, message in [
        ((folder, "--tokens", 41), "at most 40 tokens"),
        ((folder / "[empty]",), "[empty] could not be loaded"),
        ((folder / "missing",), "There is no folder"),
        ((folder, "--text", folder / "empty.txt"), "needs a causal language model"),
        ((language_model, "--text", folder / "empty.txt"), "fewer than two tokens"),
        ((language_model, "--text", folder / "missing"), "missing could not be read"),
        (("--device", "tpu"), "Unknown device 'tpu'"),
    ]:
        result = run(*arguments)
        assert result.exit_code == 1
        assert message in result.stderr


SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("name", "options", "tokens", "message"),
    [
        ("clip", {"text_config": SMALL, "vision_config": SMALL}, 8, "alone, but got clip"),
        ("roberta", SMALL | {"max_position_embeddings": 34}, 33, "at most 32 tokens"),
        ("roberta", SMALL | {"max_position_embeddings": 34}, 32, None),
        ("vit", SMALL | {"image_size": [32, 16]}, 8, None),
        ("videomae", SMALL | {"image_size": 16}, 8, "fails on this input alone"),
    ],
)
def test_other_models_run_or_are_refused_with_the_reason(name, options, tokens, message, tmp_path):
    config = transformers.AutoConfig.for_model(name, **options)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    result = run(tmp_path, "--tokens", tokens, "--device", "cpu")
    assert result.exit_code == (message is not None)
    assert message is None or message in result.stderr


def test_a_damaged_file_is_named(folder):
    (folder / "model.safetensors").write_bytes(b"damaged")
    assert "could not be loaded" in run(folder, "--device", "cpu").stderr


def test_running_out_of_memory_suggests_a_smaller_batch(folder, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transformers.GPT2Model, "forward", exhaust)
    assert "smaller --batch" in run(folder, "--device", "cpu").stderr
