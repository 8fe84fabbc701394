from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Whole models

```sh
.venv/bin/python -m benchmarks.models
```

The models are in bf16, with random weights, and are called as users call them, so the host's time
counts. A training step includes the backward pass and a fused AdamW. Contenders take turns in 13
rounds of changing order, after Inspan has chosen its kernels, and medians are shown. Two copies of
one model differ by up to 2%. All cases are on the card at once; `--only` runs fewer.
"""
SPEED = """\
### Speed-ups over eager

`torch.compile` is in its default mode, and *both* compiles the fused model. Those two take their
turns with eager later. *Differences* are 2-norms, relative to eager's output or loss. With random
weights they show only gross faults. A dash was not measured. For bert_1, both compile to the
same code. The host limits it, and two compiled copies of one model have differed by 6%.
"""
FIRST = """\
### First calls

In seconds, in a new process with empty caches. Eager comes first, and so also loads torch's
libraries. The time of `fuse` or `quantize` itself is in brackets. `torch.compile` has one core.
"""
GATED = """\
### The gated product

`silu(x @ gate.T) * (x @ up.T)` in bf16, in microseconds, from CUDA graphs of 24 calls over three
sets of random inputs. *Matmul* is torch's GEMM alone with both weights, concatenated beforehand.
Errors are 2-norms, relative to float64.
"""
_WAYS = "fuse", "quantize"
_MISSING = "-"


def section(record: dict[str, Any]) -> str:
    return "\n".join([METHOD, machine(record), tables(record["cases"])])


def tables(cases: dict[str, dict[str, Any]]) -> str:
    parts = []
    if timed := {name: case for name, case in cases.items() if "seconds" in case}:
        parts += [SPEED, _speed(timed), FIRST, _first_calls(timed)]
    if shapes := cases.get("gated", {}).get("shapes"):
        parts += [GATED, _gated(shapes)]
    return "\n".join(parts)


def _speed(cases: dict[str, dict[str, Any]]) -> str:
    rows = (
        [
            f"{name}: {case['description']}",
            f"{1e3 * case['seconds']['eager']:.2f} ms",
            *(_speedup(case["seconds"], way) for way in _WAYS),
            *(_speedup(case.get("compiled_seconds", {}), way) for way in ("compile", "both")),
            ", ".join(f"{difference:.0e}" for difference in case["differences"].values()),
        ]
        for name, case in cases.items()
    )
    ways = "`fuse`", "`quantize`", "`torch.compile`", "Both"
    return table(["Case", "Eager", *ways, "Differences"], rows)


def _first_calls(cases: dict[str, dict[str, Any]]) -> str:
    def row(case: dict[str, Any]) -> list[str]:
        first, converting = case["first_seconds"], case["converting_seconds"]
        ours = (f"{first[w]:.2f} ({converting[w]:.2f})" if w in first else _MISSING for w in _WAYS)
        compiling = case.get("compiling_seconds")
        return [
            f"{first['eager']:.2f}",
            *ours,
            f"{compiling['compile']:.0f}" if compiling else _MISSING,
        ]

    header = ["Case", "Eager", "`fuse`", "`quantize`", "`torch.compile`"]
    return table(header, ([name, *row(case)] for name, case in cases.items()))


def _gated(shapes: list[dict[str, Any]]) -> str:
    rows = (
        [
            " × ".join(map(str, each["shape"])),
            *(f"{1e6 * each['seconds'][name]:,.1f}" for name in ("eager", "matmul", "inspan")),
            *(_speedup(each["seconds"], "inspan", peer) for peer in ("eager", "matmul")),
            *(f"{each['errors'][name]:.1e}" for name in ("inspan", "eager")),
        ]
        for each in shapes
    )
    times = "Eager", "Matmul", "Inspan", "Over eager", "Over matmul"
    return table(["Rows × in × hidden", *times, "Error", "Eager's error"], rows)


def _speedup(seconds: dict[str, float], way: str, peer: str = "eager") -> str:
    return f"{seconds[peer] / seconds[way]:.2f}×" if way in seconds else _MISSING
