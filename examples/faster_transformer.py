"""Times a Hugging Face transformer before and after `fuse`, and compares its outputs."""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from enum import StrEnum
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
from inspan.linear import fuse

ROUNDS = 7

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
        return transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise ModelError(f"{name} could not be loaded: {error}") from error


def random_input(model: Any, batch: int, tokens: int) -> torch.Tensor:
    config = model.config
    if model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        shape = batch, getattr(config, "num_channels", 3), config.image_size, config.image_size
        return torch.randn(shape).to(model.device, model.dtype)
    if model.main_input_name != "input_ids" or config.is_encoder_decoder:
        raise ModelError(
            f"Expected a model of text or of images alone, but got {config.model_type}."
        )
    if tokens > (limit := getattr(config, "max_position_embeddings", tokens)):
        raise ModelError(f"This model takes at most {limit} tokens, but --tokens is {tokens}.")
    return torch.randint(config.vocab_size, (batch, tokens), device=model.device)


def seconds(call: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    call().flatten()[0].item()  # item() waits for the device
    return time.perf_counter() - start


@torch.inference_mode()
def compare(before: Any, x: torch.Tensor) -> None:
    lines: list[str] = []
    after = fuse(copy.deepcopy(before), report=lines.append)
    output.print("\n".join(lines if len(lines) < 6 else [*lines[:2], "…", *lines[-2:]]))

    calls = {"before": lambda: before(x)[0], "after fuse": lambda: after(x)[0]}
    with terminal.status("Compiling and timing"):
        results = {name: call().float() for name, call in calls.items()}
        rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
        exact = copy.deepcopy(before).float()(x.float() if x.is_floating_point() else x)[0]
    table = Table("Model", "Time", "Largest difference from float32", box=None)
    for name, result in results.items():
        milliseconds = 1000 * statistics.median(each[name] for each in rounds)
        table.add_row(name, f"{milliseconds:.2f} ms", f"{(result - exact).abs().max():.2e}")
    output.print("", table)
    difference = (results["after fuse"] - results["before"]).abs().max()
    output.print(f"Largest difference: {difference:.2e}, in outputs up to {exact.abs().max():.1f}.")


def main(
    name: Annotated[
        str | None,
        typer.Argument(
            help="A model on the hub, such as google-bert/bert-base-uncased, or a folder.",
            show_default="a small BERT with random weights",
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, show_default="64 on a GPU, else 2")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, show_default="256 on a GPU, else 32")] = None,
    dtype: Dtype = Dtype.float16,
    device: Annotated[str | None, typer.Option(show_default="the first GPU, else the CPU")] = None,
) -> None:
    """Run a model on random inputs, before and after fusing its linear layers."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    try:
        place = inspan.Pool(device).devices[0]
        on_gpu = place.type != "cpu"
        model = load(name, on_gpu).to(place, getattr(torch, dtype)).eval()
        x = random_input(model, batch or (64 if on_gpu else 2), tokens or (256 if on_gpu else 32))
        output.print(f"{name or 'A small BERT'} in {dtype} on {place}, input {tuple(x.shape)}")
        compare(model, x)
    except (ModelError, inspan.InspanError) as error:
        terminal.print(f"error: {error}")
        raise typer.Exit(1) from None
    if place.type != "cuda":
        output.print("The fused kernels need an NVIDIA GPU. Here both models run on torch's own.")


if __name__ == "__main__":
    typer.run(main)
