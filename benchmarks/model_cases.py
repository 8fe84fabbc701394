"""The stages of one case of `benchmarks.models`. Each returns what it adds to the results."""

import copy
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.linear import INPUT_SETS, Step, as_graph, gpu_seconds, interleaved
from benchmarks.model_workloads import WORKLOADS, noise
from inspan.linear import fuse, gated_linear, quantize
from inspan.linear.backends.cuda.gemm import autotune

GATED_SHAPES = [  # M, K, N
    (4096, 4096, 14336),
    (8192, 1024, 3072),
    (16384, 768, 1152),
    (8192, 640, 2560),
    (1, 4096, 14336),
]
TURN_SECONDS = 0.04

Results = dict[str, Any]


class Case:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def call_first(self) -> Results:
        """Runs with an empty kernel cache."""
        return {}

    def tune(self) -> Results:
        return {}

    def time(self) -> Results:
        return {}

    def compile(self) -> Results:
        return {}

    def time_compiled(self) -> Results:
        return {}

    def seconds(self, step: Step, calls: int = 1) -> float:
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return (time.perf_counter() - start) / calls


class WholeModel(Case):
    def __init__(self, name: str, device: torch.device, is_tiny: bool) -> None:
        super().__init__(device)
        self.workload = workload = WORKLOADS[name]
        torch.set_grad_enabled(workload.trains)
        with device:
            model, self.step = workload.build(workload.sizes.tiny() if is_tiny else workload.sizes)
        self.models: dict[str, Any] = {"eager": model.to(torch.bfloat16).train(workload.trains)}

    def call_first(self) -> Results:
        first, converting = {"eager": self.seconds(self._call("eager"))}, {}
        for convert in (fuse,) if self.workload.trains else (fuse, quantize):
            name = convert.__name__
            self.models[name] = model = copy.deepcopy(self.models["eager"])
            converting[name] = self.seconds(partial(convert, model, report=None))
            first[name] = self.seconds(self._call(name))
        about = {"description": self.workload.description, "compiles": self.workload.compiles}
        return about | {"first_seconds": first, "converting_seconds": converting}

    def tune(self) -> Results:
        outputs = {}
        for name, model in self.models.items():
            torch.manual_seed(1)  # for dropout
            with autotune.waiting():
                outputs[name] = self.step(model).float()
        eager = outputs.pop("eager")
        return {"differences": {n: _difference(y, eager) for n, y in outputs.items()}}

    def time(self) -> Results:
        return {"seconds": self._time([*self.models])}

    def compile(self) -> Results:
        if not self.workload.compiles:
            return {}
        self.models.pop("quantize", None)
        seconds = {}
        for name, source in ("compile", "eager"), ("both", "fuse"):
            self.models[name] = torch.compile(self.models[source])
            seconds[name] = self.seconds(self._call(name))
        return {"compiling_seconds": seconds}

    def time_compiled(self) -> Results:
        if not self.workload.compiles:
            return {}
        return {"compiled_seconds": self._time(["eager", "compile", "both"])}

    def _call(self, name: str) -> Step:
        return partial(self.step, self.models[name])

    def _time(self, names: list[str]) -> dict[str, float]:
        steps = {name: self._call(name) for name in names}
        with autotune.waiting():  # a compiled model may pose new problems
            for step in steps.values():
                step()
        if self.workload.is_replayed and self.device.type == "cuda":
            steps = {name: _replayed(step) for name, step in steps.items()}
        calls = min(max(2, int(TURN_SECONDS / self.seconds(steps["eager"], 2))), 100)
        return interleaved(steps, partial(self.seconds, calls=calls))


def _eager(x: Tensor, gate: Tensor, up: Tensor, both: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


GATED: dict[str, Any] = {
    "eager": _eager,
    "matmul": lambda x, gate, up, both: functional.linear(x, both),
    "inspan": lambda x, gate, up, both: gated_linear(x, gate, up),
}


class GatedProducts(Case):
    def __init__(self, device: torch.device, is_tiny: bool) -> None:
        super().__init__(device)
        self.shapes = [(40, 64, 128)] if is_tiny else GATED_SHAPES
        torch.set_grad_enabled(False)

    def call_first(self) -> Results:
        for shape in self.shapes:  # this starts the compiler
            gated_linear(*self._operands(*shape)[:3])
        return {}

    def tune(self) -> Results:
        with autotune.waiting():
            return self.call_first()

    def time(self) -> Results:
        return {"shapes": [self._time(shape) for shape in self.shapes]}

    def _operands(self, rows: int, inner: int, columns: int) -> list[Tensor]:
        with self.device:
            both = noise(2 * columns, inner) * inner**-0.5
            return [noise(rows, inner), *(half.clone() for half in both.chunk(2)), both]

    def _time(self, shape: tuple[int, int, int]) -> Results:
        inputs = [self._operands(*shape) for _ in range(INPUT_SETS)]
        exact = _eager(*(each.double() for each in inputs[0]))
        errors = {n: _difference(GATED[n](*inputs[0]), exact) for n in ("inspan", "eager")}
        if self.device.type == "cuda":
            graphs = {name: as_graph(call, inputs) for name, call in GATED.items()}
            seconds = interleaved(graphs, gpu_seconds)
        else:
            steps: Any = {name: partial(call, *inputs[0]) for name, call in GATED.items()}
            seconds = interleaved(steps, self.seconds)
        return {"shape": shape, "seconds": seconds, "errors": errors}


def _difference(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _replayed(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay
