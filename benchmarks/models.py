"""Times whole models with and without Inspan on a CUDA GPU: python -m benchmarks.models

Each case has a process of its own, with empty caches. They build and compile their models side by
side, and whatever is timed runs with the machine to itself.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from benchmarks import report
from benchmarks.pages import models as page
from inspan.core.disk_cache import CACHE_VARIABLE

MODELS = "bert bert_1 vit gpt2 llama decode decode_graph dit bert_train qwen_train"
CASES = [*MODELS.split(), "gated"]
PEERS = {"transformers": "transformers"}
TIMING_SECONDS = 3  # about what one compiled case takes to time

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def serve(pipe: Connection, name: str, device: torch.device, is_tiny: bool, folder: Path) -> None:
    """Runs the stages that the pipe names. An exception ends the process, and so the case."""
    os.environ[CACHE_VARIABLE] = str(folder / "inspan")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other cases have the other cores
    from benchmarks.model_cases import GatedProducts, WholeModel  # the parent needs no models

    torch.manual_seed(0)
    torch.set_num_threads(1)
    case = GatedProducts(device, is_tiny) if name == "gated" else WholeModel(name, device, is_tiny)
    torch.cuda.empty_cache()
    pipe.send({})
    while stage := pipe.recv():
        results = getattr(case, stage)()
        torch.cuda.empty_cache()  # the cases share the card
        pipe.send(results)


class Run:
    """The cases' processes and results. A case that fails or is late keeps what it has."""

    def __init__(self, names: Sequence[str], device: torch.device, tiny: bool, folder: Path):
        self.start, self.device, self.is_stored = time.monotonic(), device, not tiny
        self.cases: dict[str, dict[str, Any]] = {name: {} for name in names}
        self.workers: dict[str, tuple[Any, Connection]] = {}
        self.is_complete = True
        context = multiprocessing.get_context("spawn")
        for name in names:
            ours, theirs = context.Pipe()
            arguments = theirs, name, device, tiny, folder / name
            process = context.Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            self.workers[name] = process, ours

    def together(self, stage: str, limit: float) -> None:
        if stage != "build":
            for name in self.workers:
                self._ask(name, stage)
        for name in [*self.workers]:
            self._collect(name, stage, limit)

    def in_turn(self, stage: str, limit: float) -> None:
        for name in [*self.workers]:
            self._ask(name, stage)
            self._collect(name, stage, limit)

    def end(self, names: Sequence[str], patience: float = 3) -> None:
        deadline = time.monotonic() + patience
        for name in names:
            self._ask(name, None)
        for name in names:
            process, _ = self.workers.pop(name)
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()

    def _ask(self, name: str, stage: str | None) -> None:
        with suppress(OSError):  # `_collect` reports a process that has ended
            self.workers[name][1].send(stage)

    def _collect(self, name: str, stage: str, limit: float) -> None:
        _, pipe = self.workers[name]
        try:
            if not pipe.poll(max(0, self.start + limit - time.monotonic())):
                raise TimeoutError
            self.cases[name] |= (results := pipe.recv())
        except (EOFError, OSError) as error:
            outcome = "ran out of time" if isinstance(error, TimeoutError) else "failed"
            console.print(f"error: {name} {outcome} in {stage}.")
            self.is_complete = False
            self.end([name], patience=0)
            return
        console.print(f"{time.monotonic() - self.start:5.1f} s  {stage} {name}")
        if results and self.is_stored and stage.startswith("time"):
            report.store("models", self.device, {"cases": self.cases}, PEERS)


def main(
    only: Annotated[str, typer.Option(help="Names, with commas.", show_default="all")] = "",
    compile_: Annotated[bool, typer.Option("--compile/--no-compile")] = True,
    seconds: Annotated[float, typer.Option(help="Whatever is not done by then is left out.")] = 900,
    tiny: Annotated[bool, typer.Option(help="Rehearse on any device, and store nothing.")] = False,
) -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    names = only.split(",") if only else CASES
    if not set(names) <= set(CASES):
        raise typer.BadParameter(f"Expected some of {', '.join(CASES)}, but got {only}.")
    if not (tiny or torch.cuda.is_available()):
        console.print("error: this benchmark needs a CUDA GPU, and torch sees none.")
        raise typer.Exit(1)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run = Run(names, device, tiny, Path(folder))
        try:
            run.together("build", seconds)
            for stage in "call_first", "tune", "time":
                run.in_turn(stage, seconds)
            if compile_:
                compiled = sum(case.get("compiles", False) for case in run.cases.values())
                run.together("compile", seconds - TIMING_SECONDS * compiled)
                run.in_turn("time_compiled", seconds)
        finally:
            run.end([*run.workers])
    print(page.tables(run.cases))
    if run.is_stored:
        report.write_pages()
        console.print(f"Wrote {report.RESULTS} and {report.PAGE}.")
    raise typer.Exit(0 if run.is_complete else 1)


if __name__ == "__main__":
    typer.run(main)
