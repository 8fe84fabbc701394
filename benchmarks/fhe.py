"""Times encrypted NANDs on one device: python -m benchmarks.fhe"""

import io
import statistics
import subprocess
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from rich.console import Console

from benchmarks import report
from benchmarks.floors import Ceilings, ceilings_of, of_gates
from inspan import Pool, fhe

REPEATS = 5
GPU_BATCHES = 1, 32, 128, 1024, 8192, 65536
CPU_BATCHES = 1, 8, 256
PEER_BATCH = 64

Call = Callable[[], object]
Case = tuple[str, int, float]


def median_seconds(call: Call, repeats: int = REPEATS) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=repeats))


def nand(vm: fhe.Evaluator, secret: fhe.SecretKey, count: int, resident: bool = True) -> Call:
    """Returns a call to time, after making it once and checking its result."""
    plain = np.random.default_rng(0).random((2, count)) < 0.5
    a, b = (vm.copy(bits) if resident else bits for bits in map(secret.encrypt, plain))
    if not np.array_equal(secret.decrypt(vm.nand(a, b)), ~plain.all(0)):
        raise SystemExit(f"A batch of {count} gave a wrong bit.")
    return partial(vm.nand, a, b)


def on_gpu(vm: fhe.Evaluator, secret: fhe.SecretKey) -> Iterator[Case]:
    for where, counts in ("the GPU", GPU_BATCHES), ("the host", GPU_BATCHES[-2:]):
        for count in counts:
            call = nand(vm, secret, count, resident=where == "the GPU")
            yield where, count, median_seconds(call, REPEATS if count > 128 else 5 * REPEATS)


def on_cpu(vm: fhe.Evaluator, secret: fhe.SecretKey) -> Iterator[Case]:
    calls = {count: nand(vm, secret, count) for count in CPU_BATCHES}
    cases = list(product(dict.fromkeys([1, torch.get_num_threads()]), CPU_BATCHES))
    rounds = [[seconds_on(cores, calls[count]) for cores, count in cases] for _ in range(REPEATS)]
    for (cores, count), seconds in zip(cases, np.median(rounds, 0).tolist(), strict=True):
        yield str(cores), count, seconds


def seconds_on(cores: int, call: Call) -> float:
    before = torch.get_num_threads()
    torch.set_num_threads(cores)
    seconds = timeit.timeit(call, number=1)
    torch.set_num_threads(before)
    return seconds


def measure(parameters: fhe.Parameters, device: torch.device, ceilings: Ceilings) -> dict[str, Any]:
    secret, cloud = fhe.keygen(parameters)
    cloud.save(file := io.BytesIO())
    cases = (on_cpu if device.type == "cpu" else on_gpu)(fhe.Evaluator(cloud, [device]), secret)

    def floor(where: str, count: int) -> float:
        share_of_cores = int(where) / torch.get_num_threads() if device.type == "cpu" else 1
        return of_gates(count, parameters, ceilings._replace(flops=ceilings.flops * share_of_cores))

    return {
        "parameters": parameters.name,
        "batches": [
            {"where": where, "gates": n, "seconds": seconds, "floor_seconds": floor(where, n)}
            for where, n, seconds in cases
        ],
        "keygen_seconds": median_seconds(partial(fhe.keygen, parameters), 3),
        "cloud_key_bytes": file.tell(),
    }


def beside_concrete(python: Path) -> dict[str, Any]:
    """Times a gate of each library on one core, in turns, since a shared machine's speed drifts."""

    def output(*arguments: str | Path) -> str:
        return subprocess.check_output([python, "-W", "ignore", *arguments], text=True).split()[-1]

    secret, cloud = fhe.keygen()
    call, ours, theirs = nand(fhe.Evaluator(cloud, "cpu"), secret, PEER_BATCH), [], []
    for _ in range(REPEATS):
        theirs.append(float(output(Path(__file__).with_name("concrete_nand.py"))) / 1000)
        ours += [seconds_on(1, call) / PEER_BATCH for _ in range(REPEATS)]
    version = "from importlib.metadata import version; print(version('concrete-python'))"
    return {
        "version": output("-c", version),
        "peer_seconds": statistics.median(theirs),
        "seconds": statistics.median(ours),
    }


def main(
    concrete_python: Annotated[
        Path | None, typer.Option(help="The Python of an environment with concrete-python.")
    ] = None,
) -> None:
    """Measure the first default device, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    console, device = Console(stderr=True), Pool().devices[0]
    ceilings = ceilings_of(device, torch.float64)
    results: dict[str, Any] = {"ceilings": ceilings, "sets": []}
    for parameters in fhe.DEFAULT, fhe.LOW_FAILURE:
        console.print(f"Timing the {parameters.name} parameters on {device}")
        results["sets"].append(measure(parameters, device, ceilings))
    if concrete_python and device.type == "cpu":
        with console.status("Timing Concrete"):
            results["concrete"] = beside_concrete(concrete_python)
    console.print(f"Wrote {report.save(f'fhe-{device.type}', device, results)} and {report.PAGE}.")


if __name__ == "__main__":
    typer.run(main)
