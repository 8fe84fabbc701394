"""Times `inspan.linear` beside stock PyTorch on a CUDA GPU: python -m benchmarks.linear"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import typer
from rich.console import Console
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import report
from benchmarks.floors import Ceilings, ceilings_of, of_linear
from inspan.linear import MLP, Linear, linear
from inspan.linear.backends.cuda.gemm import autotune

DEVICE = torch.device("cuda:0")
SHAPES = {  # M, K, N
    "square": (8192, 4096, 4096),
    "flux_up": (4608, 3072, 12288),
    "sdxl_ff": (2048, 1280, 5120),
    "bert_up": (16384, 768, 3072),
    "vit_up": (12608, 1024, 4096),
    "tall": (65536, 256, 1024),
    "odd": (4097, 1001, 3003),
    "decode_16": (16, 4096, 16384),
    "decode_1": (1, 4096, 16384),
}
MLP_SHAPE = 16384, 768, 3072
GELUS = {"gelu_tanh": "tanh", "gelu": "none"}
ROUNDS, CALLS, INPUT_SETS = 13, 24, 3
ALIGNMENT = 8  # elements
HOST_CALLS = 500

Step = Callable[[], object]


def eager(x: Tensor, layer: nn.Linear) -> Tensor:
    return functional.gelu(functional.linear(x, layer.weight, layer.bias), approximate="tanh")


def fused_cublaslt(x: Tensor, layer: nn.Linear) -> Tensor:
    return torch._addmm_activation(layer.bias, x, layer.weight.T, use_gelu=True)


def aligned(matrix: Tensor, rows_too: bool = False) -> Tensor:
    rows, columns = matrix.shape
    return functional.pad(matrix, (0, -columns % ALIGNMENT, 0, rows_too * (-rows % ALIGNMENT)))


CONTENDERS = {
    "eager": eager,
    "fused": fused_cublaslt,
    "inspan": lambda x, layer: linear(x, layer.weight, layer.bias, "gelu_tanh"),
    "fp8": lambda x, layer: layer(x),
}


def interleaved(steps: dict[str, Step], seconds: Callable[[Step], float]) -> dict[str, float]:
    """Median seconds. The order changes, since a frugal step leaves power to the one after it."""
    orders = (random.Random(seed).sample([*steps], len(steps)) for seed in range(ROUNDS))
    rounds = [{name: seconds(steps[name]) for name in order} for order in orders]
    return {name: statistics.median(each[name] for each in rounds) for name in steps}


def gpu_seconds(step: Step) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / CALLS


def host_seconds(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(HOST_CALLS):
        step()
    return (time.perf_counter() - start) / HOST_CALLS


def as_graph(function: Callable[..., object], inputs: list[Any]) -> Step:
    for each in inputs:  # This renews any fp8 snapshot that another contender has voided.
        function(*each)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(CALLS):
            function(*inputs[call % len(inputs)])
    return graph.replay


@torch.no_grad()
def inference(name: str, ceilings: Ceilings) -> dict[str, Any]:
    rows, inner, columns = SHAPES[name]
    has_fp8 = torch.cuda.get_device_capability(DEVICE) >= (8, 9)
    inputs = []
    for _ in range(INPUT_SETS):
        layer = Linear(inner, columns, True, DEVICE, torch.float16, activation="gelu_tanh")
        layer.weight.normal_(std=inner**-0.5)
        layer.bias.normal_()
        x = torch.randn(rows, inner, device=DEVICE, dtype=torch.float16)
        inputs.append((x, layer.quantize() if has_fp8 else layer))
    contenders = {name: f for name, f in CONTENDERS.items() if has_fp8 or name != "fp8"}

    x, layer = inputs[0]
    z = functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    exact = functional.gelu(z, approximate="tanh")
    errors = {
        name: float((function(x, layer) - exact).norm() / exact.norm())
        for name, function in contenders.items()
    }
    graphs = {name: as_graph(function, inputs) for name, function in contenders.items()}
    pairs = [(aligned(x), aligned(layer.weight, rows_too=True).T) for x, layer in inputs]
    graphs["matmul"] = as_graph(torch.matmul, pairs)
    seconds = interleaved(graphs, gpu_seconds) | {"floor": of_linear(*SHAPES[name], ceilings)}
    return {"name": name, "shape": SHAPES[name], "seconds": seconds, "errors": errors}


def training(activation: str, launching: str) -> dict[str, float]:
    rows, features, hidden = MLP_SHAPE
    place = {"device": DEVICE, "dtype": torch.bfloat16}
    layers = nn.Linear(features, hidden), nn.GELU(GELUS[activation]), nn.Linear(hidden, features)
    models = {
        "eager": nn.Sequential(*layers).to(**place),
        "inspan": MLP(features, hidden, activation=activation, **place),
    }
    x, cotangent = torch.randn(2, rows, features, **place)
    x.requires_grad_()

    def step(model: nn.Module) -> object:
        return torch.autograd.grad(model(x), [x, *model.parameters()], cotangent)

    def steps(model: nn.Module) -> None:
        for _ in range(CALLS):
            step(model)

    contenders = {
        name: as_graph(step, [(model,)]) if launching == "CUDA graph" else partial(steps, model)
        for name, model in models.items()
    }
    with torch.autograd.set_multithreading_enabled(launching != "no graph, one thread"):
        return interleaved(contenders, gpu_seconds)


def host_time(activation: str, gradients: bool) -> dict[str, float]:
    x, weight, bias = (
        torch.randn(shape, device=DEVICE, dtype=torch.float16, requires_grad=gradients)
        for shape in ((8, 64), (64, 64), (64,))
    )
    form = GELUS[activation]
    steps: dict[str, Step] = {
        "eager": lambda: functional.gelu(functional.linear(x, weight, bias), approximate=form),
        "inspan": lambda: linear(x, weight, bias, activation),
    }
    return interleaved(steps, host_seconds)


@autotune.waiting()
def main() -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    console = Console(stderr=True)
    if not torch.cuda.is_available():
        console.print("error: this benchmark needs a CUDA GPU, and torch sees none.")
        raise typer.Exit(1)
    torch.manual_seed(0)
    ceilings = ceilings_of(DEVICE, torch.float16)
    results: dict[str, Any] = {"ceilings": ceilings, "inference": []}
    for name in SHAPES:
        with console.status(f"Timing {name}"):
            results["inference"].append(inference(name, ceilings))
    with console.status("Timing training"):
        results["training"] = {
            f"{activation}, {launching}": training(activation, launching)
            for launching in ("CUDA graph", "no graph", "no graph, one thread")
            for activation in GELUS
        }
    results["host_time"] = {
        activation + ", with gradients" * gradients: host_time(activation, gradients)
        for gradients in (False, True)
        for activation in GELUS
    }
    console.print(f"Wrote {report.save('linear', DEVICE, results)} and {report.PAGE}.")


if __name__ == "__main__":
    typer.run(main)
