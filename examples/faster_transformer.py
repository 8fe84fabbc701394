"""Times a Hugging Face transformer as it is, fused and quantised, and compares the three."""

import copy
import inspect
import math
import statistics
import sys
import time
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

try:
    import transformers
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. In Inspan's folder, run: pip install '.[examples]'")

import torch
import typer
from rich.console import Console
from rich.table import Table

import inspan
from inspan.linear import fuse, quantize

ROUNDS = 7
WINDOW = 512  # tokens of the text that the model sees at once
PROSE = Path(__file__).parents[1] / "README.md"

output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
terminal = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Dtype(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"


class ModelError(Exception):
    pass


def load(name: str | None, on_gpu: bool) -> Any:
    if name is None:
        width = 768 if on_gpu else 128
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 1000}
        config = transformers.BertConfig(num_hidden_layers=4, num_attention_heads=8, **sizes)
        return transformers.BertModel(config)
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ModelError(f"There is no folder {name}.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind: Any = transformers.AutoModel
        if any(
            each.endswith(("ForCausalLM", "LMHeadModel")) for each in config.architectures or []
        ):
            kind = transformers.AutoModelForCausalLM
        return kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
    except Exception as error:  # a damaged file may raise anything
        raise ModelError(f"{name} could not be loaded: {error}") from error


def most_tokens(model: Any) -> int | None:
    """RoBERTa and its like count positions from after the padding token's."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return int(module.num_embeddings - module.padding_idx - 1)
    limit = getattr(model.config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def random_input(model: Any, batch: int, tokens: int) -> torch.Tensor:
    config = model.config
    if model.main_input_name == "pixel_values" and (size := getattr(config, "image_size", None)):
        sides = (size, size) if isinstance(size, int) else size
        shape = batch, getattr(config, "num_channels", 3), *sides
        return torch.randn(shape).to(model.device, model.dtype)
    reads_text = model.main_input_name == "input_ids" and hasattr(config, "vocab_size")
    if not reads_text or config.is_encoder_decoder:
        raise ModelError(
            f"Expected a model of text or of images alone, but got {config.model_type}."
        )
    if tokens > (limit := most_tokens(model) or tokens):
        raise ModelError(f"This model takes at most {limit} tokens, but --tokens is {tokens}.")
    return torch.randint(config.vocab_size, (batch, tokens), device=model.device)


def read_tokens(model: Any, path: Path) -> torch.Tensor:
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"{path} could not be read as UTF-8 text: {error}") from error
    try:
        name = model.name_or_path
        tokens = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)(text)
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"The model's tokenizer could not be loaded: {error}") from error
    if len(tokens.input_ids) < 2:
        raise ModelError(f"The model's tokenizer finds fewer than two tokens in {path}.")
    if max(tokens.input_ids) >= model.config.vocab_size:
        raise ModelError("The model's tokenizer gives tokens that the model does not have.")
    return torch.tensor(tokens.input_ids, device=model.device)


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    """Each token but the first is predicted once, from those before it in its window."""
    length = min(WINDOW, most_tokens(model) or WINDOW)
    total = 0.0
    for given, wanted in zip(tokens[:-1].split(length), tokens[1:].split(length), strict=True):
        logits = model(given[None], use_cache=False).logits[0].float()
        total += torch.nn.functional.cross_entropy(logits, wanted, reduction="sum").item()
    return math.exp(total / (len(tokens) - 1))


def run(model: Any, x: torch.Tensor) -> Any:
    """A language model reads a prompt, and so needs only the last token's logits."""
    if model.can_generate() and "logits_to_keep" in inspect.signature(model.forward).parameters:
        return model(x, use_cache=False, logits_to_keep=1)[0]
    return model(x)[0]


@torch.inference_mode()
def check_runs(model: Any, x: torch.Tensor) -> None:
    """A model may need other inputs, and each says so in its own way."""
    try:
        seconds(partial(run, model, x))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise ModelError(f"The model as it is fails on this input alone, with {reason}") from error


def seconds(call: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    call().flatten()[0].item()  # item() waits for the device
    return time.perf_counter() - start


def twin(model: Any) -> Any:
    """A copy that shares the model's parameters, and so takes no memory."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def converted(model: Any, x: torch.Tensor) -> dict[str, Any]:
    lines: list[str] = []
    models = {"eager": model, "fuse": fuse(twin(model), report=lines.append)}
    output.print("\n".join(lines if len(lines) < 6 else [*lines[:2], "…", *lines[-2:]]))
    try:
        run(quantised := quantize(twin(model), report=None), x)
    except inspan.DeviceError as error:
        output.print(f"quantize is left out: {error}")
        return models
    return models | {"quantize": quantised}


@torch.inference_mode()
def compare(model: Any, x: torch.Tensor, text: torch.Tensor | None, warm_up: float) -> None:
    models = converted(model, x)
    calls = {name: partial(run, each, x) for name, each in models.items()}
    with terminal.status("Compiling and timing"):
        # Inspan compiles and chooses its kernels while the first calls run.
        while (warm_up := warm_up - sum(map(seconds, calls.values()))) > 0:
            pass
        rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
        results = {name: call().float() for name, call in calls.items()}
    with terminal.status("Checking the results"):
        if text is None:
            heading = "Largest difference from float32"
            exact = run(copy.deepcopy(model).float(), x.float() if x.is_floating_point() else x)
            quality = {name: f"{(y - exact).abs().max():.2e}" for name, y in results.items()}
        else:
            heading = f"Perplexity on {len(text):,} tokens"
            found = {name: perplexity(each, text) for name, each in models.items()}
            quality = {
                name: f"{p:.2f} ({p / found['eager'] - 1:+.1%})" for name, p in found.items()
            }

    table = Table("Model", "Time", "Memory", heading, box=None)
    for name, each in models.items():
        milliseconds = 1000 * statistics.median(times[name] for times in rounds)
        size = sum(tensor.nbytes for tensor in (*each.parameters(), *each.buffers()))
        table.add_row(name, f"{milliseconds:.2f} ms", f"{size / 1e6:,.1f} MB", quality[name])
    output.print("", table)
    difference, largest = (results["fuse"] - results["eager"]).abs(), results["eager"].abs().max()
    output.print(
        f"Largest difference: {difference.max():.2e}, after fuse, in outputs up to {largest:.1f}."
    )


def text_for(model: Any, path: Path | None) -> torch.Tensor | None:
    if not model.can_generate():
        if path is not None:
            raise ModelError(
                f"--text needs a causal language model, but got {type(model).__name__}."
            )
        return None
    try:
        return read_tokens(model, path or PROSE)
    except ModelError as error:
        if path is not None:
            raise
        output.print(f"Perplexity is left out. {error}")
        return None


def main(
    name: Annotated[
        str | None,
        typer.Argument(
            help="A model on the hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.",
            show_default="a small BERT with random weights",
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, show_default="64 on a GPU, else 2")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, show_default="256 on a GPU, else 32")] = None,
    dtype: Dtype = Dtype.float16,
    device: Annotated[str | None, typer.Option(show_default="the first GPU, else the CPU")] = None,
    text: Annotated[
        Path | None,
        typer.Option(help="For a language model's perplexity.", show_default="Inspan's README"),
    ] = None,
    warm_up: Annotated[
        float | None, typer.Option(min=0, help="In seconds.", show_default="10 on a GPU, else 0")
    ] = None,
) -> None:
    """Time a model on random inputs as it is, after fuse and after quantize."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    try:
        place = inspan.Pool(device).devices[0]
        on_gpu = place.type != "cpu"
        model = load(name, on_gpu).to(place, getattr(torch, dtype)).eval()
        x = random_input(model, batch or (64 if on_gpu else 2), tokens or (256 if on_gpu else 32))
        output.print(f"{name or 'A small BERT'} in {dtype} on {place}, input {tuple(x.shape)}")
        check_runs(model, x)
        compare(model, x, text_for(model, text), 10 * on_gpu if warm_up is None else warm_up)
    except (torch.OutOfMemoryError, inspan.OutOfMemoryError):
        terminal.print("error: The device ran out of memory. Try a smaller --batch or model.")
        raise typer.Exit(1) from None
    except (ModelError, inspan.InspanError) as error:
        terminal.print(f"error: {error}")
        raise typer.Exit(1) from None
    if place.type != "cuda":
        output.print("The fused kernels need an NVIDIA GPU. Here all models run on torch's own.")


if __name__ == "__main__":
    typer.run(main)
