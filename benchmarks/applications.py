"""Times encrypted functions beside Concrete, on one core: python -m benchmarks.applications"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer
from rich.console import Console

from benchmarks import report
from examples import private_digits
from inspan import fhe
from inspan.fhe.arrays.routines.sorting import _merge_exchange

REPEATS = 3
SORTED = 8


class Work(NamedTuple):
    title: str
    function: Callable[[Any], Any]
    inputs: np.ndarray  # the first axis is the batch
    peer: str  # a function of concrete_applications.py, which takes `data`
    data: dict[str, Any]  # Concrete learns the ranges of its values from the `examples` here


def works() -> Iterator[Work]:
    rng = np.random.default_rng(0)
    seen, unseen, labels, _ = private_digits.load()
    network = private_digits.train(seen, labels)
    data = network._asdict() | {"shift": private_digits.SHIFT}
    data |= {
        "most": private_digits.MAX_ACTIVATION,
        "examples": np.concatenate([seen, unseen])[:, None],
    }
    classify = partial(private_digits.classify, network=network)
    yield Work("The digits network", classify, unseen[:1], "digits", data)

    pairs = np.concatenate([np.stack(each, 1) for each in _merge_exchange(SORTED)])
    extremes = 255 * (np.arange(1 << SORTED)[:, None, None] >> np.arange(SORTED) & 1)
    values = rng.integers(256, size=(1, SORTED), dtype=np.uint8)
    data = {"pairs": pairs, "examples": extremes}
    yield Work(f"A sort of {SORTED} `uint8`", np.sort, values, "sort", data)

    table, index = (rng.integers(256, size=count, dtype=np.uint8) for count in (256, 4))
    data = {"table": table, "examples": np.arange(256)[:, None].repeat(len(index), 1)}
    yield Work("A table of 256 bytes", lambda x: fhe.lookup(table, x), index, "lookup", data)


def measure(work: Work, python: Path) -> dict[str, Any]:
    """Times the libraries in turns, since a shared machine's speed drifts."""
    (secret, cloud), function = fhe.keygen(), fhe.jit(work.function)
    vm, question, expected = (
        fhe.Evaluator(cloud, "cpu"),
        secret.encrypt(work.inputs),
        function(work.inputs),
    )

    def seconds() -> float:
        start = time.process_time()
        with vm:
            answer = function(question)
        elapsed = time.process_time() - start
        if not np.array_equal(secret.decrypt(answer), expected):
            raise SystemExit(f"{work.title} gave a wrong answer.")
        return elapsed

    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder, "work.npz"), inputs=work.inputs, expected=expected, **work.data
        )
        script = Path(__file__).with_name("concrete_applications.py").resolve()
        command = [python.absolute(), "-W", "ignore", script, work.peer, path]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=folder) as peer:

            def answer() -> float:
                if not (line := peer.stdout.readline()):
                    raise SystemExit(f"Concrete failed on: {work.title}")
                return float(line)

            def peer_seconds() -> float:
                print(file=peer.stdin, flush=True)
                return answer()

            peer_bootstraps = int(answer())
            ours, theirs = zip(*((seconds(), peer_seconds()) for _ in range(REPEATS)), strict=True)
    count = len(work.inputs)
    return {
        "name": work.title,
        "bootstraps": function.cost(question).bootstraps // count,
        "seconds": statistics.median(ours) / count,
        "peer_bootstraps": peer_bootstraps // count,
        "peer_seconds": statistics.median(theirs) / count,
    }


def main(
    concrete_python: Annotated[
        Path, typer.Argument(exists=True, help="The Python of an environment with concrete-python.")
    ],
) -> None:
    """Measure one core, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    console, rows = Console(stderr=True), []
    torch.set_num_threads(1)
    for work in works():
        console.print(f"Timing: {work.title}")
        rows.append(measure(work, concrete_python))
    code = "from importlib.metadata import version; print(version('concrete-python'))"
    version = subprocess.check_output([concrete_python, "-c", code], text=True).strip()
    path = report.save("applications", torch.device("cpu"), {"concrete": version, "rows": rows})
    console.print(f"Wrote {path} and {report.PAGE}.")


if __name__ == "__main__":
    typer.run(main)
