import statistics
from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Linear layers

```sh
.venv/bin/python -m benchmarks.linear
```

Contenders take turns in 13 rounds of changing order, so that the card's power limit treats all
alike. Times are medians in microseconds, after Inspan has chosen its kernels. That limit moves the
times of long GEMMs by about 3% from run to run.
"""
INFERENCE = """\
### Linear + bias + tanh GELU

In fp16, from CUDA graphs of 24 calls over three sets of random inputs. *Eager* is `F.linear` and
`F.gelu`. *Fused* is torch's own use of cuBLASLt's epilogue, `torch._addmm_activation`. *Matmul* is
torch's GEMM alone, with no bias and no activation, on operands that were padded beforehand to
multiples of 8. On Hopper, each of Inspan's kernels starts while the one before it ends. Errors are
2-norms, relative to float64. Torch is very slow on the unaligned sizes of *odd*, which few models
have, so the mean is given without it too.
"""
FP8 = """\
### The same in fp8

After `Linear.quantize()`. Quantising the input is included.
"""
TRAINING = """\
### Training

A bf16 `MLP` of 768 → 3072 → 768 on 16,384 rows, forward and backward. The peer is two `nn.Linear`
and an `nn.GELU`. A CUDA graph shows the GPU's time. With no graph, a step takes at least as long as
the host needs to queue it. *One thread* spares the host autograd's change of threads, by
`torch.autograd.set_multithreading_enabled(False)`.
"""
HOST = """\
### Host time

One forward call on an 8 × 64 input with a 64 × 64 weight, with no CUDA graph.
"""


def section(record: dict[str, Any]) -> str:
    parts = [METHOD, machine(record), INFERENCE, _inference(record["inference"])]
    if "fp8" in record["inference"][0]["seconds"]:
        parts += [FP8, _fp8(record["inference"])]
    return "\n".join(
        [
            *parts,
            TRAINING,
            _versus_eager(record["training"]),
            HOST,
            _versus_eager(record["host_time"]),
        ]
    )


def _inference(shapes: list[dict[str, Any]]) -> str:
    peers = "eager", "fused"
    rows = [
        [
            each["name"],
            " × ".join(map(str, each["shape"])),
            *(
                _microseconds(each["seconds"][name])
                for name in (*peers, "matmul", "inspan", "floor")
            ),
            *(f"{_speedup(each['seconds'], peer):.2f}×" for peer in peers),
            *(f"{each['errors'][name]:.1e}" for name in ("inspan", "eager")),
        ]
        for each in shapes
    ]
    aligned = [each for each in shapes if each["name"] != "odd"]
    for label, chosen in ("geometric mean", shapes), ("the same without odd", aligned):
        ratios = ([_speedup(each["seconds"], peer) for each in chosen] for peer in peers)
        means = (f"**{statistics.geometric_mean(each):.2f}×**" for each in ratios)
        rows.append([label, *[""] * 6, *means, "", ""])
    times = "Eager", "Fused", "Matmul", "Inspan", "Floor", "Over eager", "Over fused"
    return table(["Shape", "Rows × in × out", *times, "Error", "Eager's error"], rows)


def _fp8(shapes: list[dict[str, Any]]) -> str:
    rows = (
        [
            each["name"],
            _microseconds(each["seconds"]["fp8"]),
            f"{_speedup(each['seconds'], 'eager', 'fp8'):.2f}×",
            f"{each['errors']['fp8']:.1e}",
        ]
        for each in shapes
    )
    return table(["Shape", "Inspan", "Over eager fp16", "Error"], rows)


def _versus_eager(cases: dict[str, dict[str, float]]) -> str:
    rows = (
        [name, *(_microseconds(s[n]) for n in ("eager", "inspan")), f"{_speedup(s, 'eager'):.2f}×"]
        for name, s in cases.items()
    )
    return table(["Activation", "Eager", "Inspan", "Speed-up"], rows)


def _speedup(seconds: dict[str, float], peer: str, ours: str = "inspan") -> float:
    return seconds[peer] / seconds[ours]


def _microseconds(seconds: float) -> str:
    return f"{1e6 * seconds:,.1f}"
