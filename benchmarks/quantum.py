"""Times `inspan.qubit` beside Lightning: python -m benchmarks.quantum"""

import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch
import typer
from rich.console import Console

from benchmarks import report
from benchmarks.floors import Ceilings, ceilings_of, of_simulation
from benchmarks.quantum_programs import PROGRAMS, long_circuit
from benchmarks.quantum_workloads import WORKLOADS, Call, layers
from inspan.core.memory import memory_of
from inspan.quantum.scheduling.dispatch import Dispatcher

OURS = "inspan.qubit"
PEERS = {"gpu": "lightning.gpu", "cpu": "lightning.qubit"}

# Prints the seconds from after the imports to the first gradient.
FIRST_GRADIENT = """
import time, numpy
from benchmarks.quantum_workloads import layers
start = time.perf_counter()
call = layers("inspan.qubit", 14)
call.run(numpy.ones(call.shape))
print(time.perf_counter() - start)
"""


class Target(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


class Suite(StrEnum):
    gradients = "gradients"
    programs = "programs"


def time_calls(call: Call, repeats: int) -> tuple[float, np.ndarray]:
    """The median seconds, and all results. Each call has new angles, and the first is not timed."""
    angles = np.random.default_rng(0).uniform(-1, 1, (1 + repeats, *call.shape))
    seconds, results = [], []
    for each in angles:
        start = time.perf_counter()
        result = call.run(each)
        seconds.append(time.perf_counter() - start)
        results.append(call.summarise(result))
    return statistics.median(seconds[1:]), np.stack(results)


def seconds_outside_the_engine(call: Call, repeats: int) -> float:
    """Those of PennyLane, and of the plugin that reads its tapes."""
    inside, run = [], Dispatcher.run

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        outcomes = run(*arguments)
        inside.append(time.perf_counter() - start)
        return outcomes

    def outside(angles: np.ndarray) -> float:
        inside.clear()
        return timeit.timeit(partial(call.run, angles), "gc.enable()", number=1) - sum(inside)

    with mock.patch.object(Dispatcher, "run", timed):
        return statistics.median(map(outside, np.full((repeats, *call.shape), 0.5)))


def compare(build: Any, device: torch.device, ceilings: Ceilings, repeats: int) -> dict[str, Any]:
    target = "cpu" if device.type == "cpu" else "gpu"
    qubits = (WORKLOADS | PROGRAMS)[build][target]
    peer_seconds, expected = time_calls(build(PEERS[target], qubits), repeats)
    seconds, results = time_calls(ours := build(OURS, qubits), repeats)
    return {
        "name": build.__name__,
        "description": build.__doc__,
        "qubits": qubits,
        "seconds": seconds,
        "peer_seconds": peer_seconds,
        "outside_seconds": seconds_outside_the_engine(ours, repeats),
        "floor_seconds": of_simulation(
            partial(ours.run, np.full(ours.shape, 0.5)), device, ceilings
        ),
        "largest_difference": float(np.abs(results - expected).max()),
    }


def first_gradient_seconds() -> float:
    command = [sys.executable, "-c", FIRST_GRADIENT]
    root = Path(__file__).parents[1]
    return statistics.median(float(subprocess.check_output(command, cwd=root)) for _ in range(3))


def growth() -> list[dict[str, Any]]:
    return [
        {"gates": gates, "seconds": time_calls(long_circuit(OURS, gates), repeats=1)[0]}
        for gates in (10_000, 30_000, 100_000)
    ]


def largest_gradient(device: torch.device) -> dict[str, Any]:
    """`layers` at the most qubits that fit."""
    torch.cuda.empty_cache()
    qubits = (memory_of(device).free * 9 // 10 // 32).bit_length() - 1
    call = layers(OURS, qubits)
    torch.cuda.reset_peak_memory_stats(device)
    seconds, _ = time_calls(call, repeats=1)
    return {
        "qubits": qubits,
        "seconds": seconds,
        "peak_bytes": torch.cuda.max_memory_allocated(device),
    }


def main(
    target: Annotated[
        Target | None, typer.Option(help="By default the GPU, if there is one.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1)] = 5,
    suite: Annotated[Suite | None, typer.Option(help="By default both.")] = None,
) -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    target = target or (Target.gpu if torch.cuda.is_available() else Target.cpu)
    device = torch.device("cuda:0" if target is Target.gpu else "cpu")
    os.environ["INSPAN_DEVICES"] = str(device)
    console, versions = Console(stderr=True), {"lightning": "pennylane-lightning"}
    ceilings = ceilings_of(device, torch.float64)

    def duel(builders: Iterable[Any]) -> dict[str, Any]:
        rows = []
        for build in builders:
            with console.status(f"Timing {build.__name__}"):
                rows.append(row := compare(build, device, ceilings, repeats))
            console.print(f"{row['name']}: {row['peer_seconds'] / row['seconds']:.1f}× the peer")
        return {"peer": PEERS[target], "repeats": repeats, "ceilings": ceilings, "workloads": rows}

    if suite is not Suite.programs:
        results = duel(WORKLOADS)
        with console.status("Timing the first gradient of a process"):
            results["first_gradient_seconds"] = first_gradient_seconds()
        if target is Target.gpu:
            with console.status("Timing the largest gradient"):
                results["largest_gradient"] = largest_gradient(device)
        report.save(f"quantum-{target}", device, results, versions)
    if suite is not Suite.gradients:
        results = duel(PROGRAMS)
        if target is Target.cpu:  # the host's time is all that counts here
            with console.status("Timing long circuits"):
                results["growth"] = growth()
        report.save(f"programs-{target}", device, results, versions)


if __name__ == "__main__":
    typer.run(main)
