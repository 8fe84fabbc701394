"""Times encrypted integers and circuits on one device: python -m benchmarks.circuits"""

import operator
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

from benchmarks import report
from benchmarks.fhe import median_seconds
from inspan import Pool, fhe

# The batches on a GPU, and on the CPU.
OPERATIONS = {
    "64-bit addition": (operator.add, (1, 4096), (1, 16)),
    "64-bit comparison": (operator.lt, (1, 4096), (1, 16)),
    "64-bit multiplication": (operator.mul, (1, 64), (1,)),
}
AES_BATCHES = (1, 64), (1,)
LONG_SECONDS = 5

Row = dict[str, Any]


def timed(name: str, batch: int, call: Callable[[], Any], is_right: Callable[[Any], bool]) -> Row:
    """Times a call. The first one compiles the circuit, so it is only checked."""
    start = time.perf_counter()
    result = call()
    repeats = 1 if time.perf_counter() - start > LONG_SECONDS else 3
    if not is_right(result):
        raise SystemExit(f"{name} gave a wrong result in a batch of {batch}.")
    return {"name": name, "batch": batch, "seconds": median_seconds(call, repeats)}


def integers(secret: fhe.SecretKey, on_cpu: bool) -> Iterator[Row]:
    for name, (operation, *batches) in OPERATIONS.items():
        for batch in batches[on_cpu]:
            plain = np.random.default_rng(0).integers(0, 2**64, (2, batch), np.uint64)
            yield timed(
                name,
                batch,
                partial(operation, *map(secret.encrypt, plain)),
                partial(decrypts_to, secret, operation(*plain)),
            )


def aes(path: Path, vm: fhe.Evaluator, secret: fhe.SecretKey, on_cpu: bool) -> Iterator[Row]:
    circuit = fhe.Circuit.load(path)
    for batch in AES_BATCHES[on_cpu]:
        plain = np.random.default_rng(0).random((2, batch, 128)) < 0.5
        call = partial(lambda *values: vm.run(circuit, *values)[0], *map(secret.encrypt, plain))
        yield timed("AES-128", batch, call, partial(decrypts_to, secret, *circuit.evaluate(*plain)))


def decrypts_to(secret: fhe.SecretKey, expected: np.ndarray, result: Any) -> bool:
    return np.array_equal(secret.decrypt(result), expected)


def planning(path: Path) -> Iterator[Row]:
    for rounds in (1, 10):
        text = chained(path.read_text(encoding="utf-8"), rounds)
        start = time.perf_counter()
        cost = fhe.Circuit.load(text.encode()).cost()
        yield {
            "gates": int(text.split()[0]),
            "seconds": time.perf_counter() - start,
            **cost._asdict(),
        }


def chained(text: str, rounds: int) -> str:
    """AES applied `rounds` times, each time with the last result as its key."""
    header, *widths = text.splitlines()[:3]
    gates = [line.split() for line in text.splitlines()[3:] if line.strip()]
    inner = int(header.split()[1]) - 256

    def moved(wire: int, step: int) -> int:
        if wire >= 256:
            return wire + step * inner
        return wire + 128 + step * inner if step and wire < 128 else wire

    lines = [f"{rounds * len(gates)} {256 + rounds * inner}", *widths]
    for step in range(rounds):
        for first, second, *wires, name in gates:
            lines.append(
                " ".join([first, second, *(str(moved(int(w), step)) for w in wires), name])
            )
    return "\n".join(lines)


def main(
    aes_file: Annotated[Path, typer.Argument(exists=True, help="aes_128.txt of SCALE-MAMBA.")],
) -> None:
    """Measure the first default device, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    console, device = Console(stderr=True), Pool().devices[0]
    results = {"planning": list(planning(aes_file)), "rows": []}
    secret, cloud = fhe.keygen()
    with fhe.Evaluator(cloud, [device]) as vm:
        on_cpu = device.type == "cpu"
        for row in chain(integers(secret, on_cpu), aes(aes_file, vm, secret, on_cpu)):
            console.print(f"{row['name']}, {row['batch']:,} at once: {row['seconds']:.3f} s")
            results["rows"].append(row)
    report.save(f"circuits-{device.type}", device, results)


if __name__ == "__main__":
    typer.run(main)
