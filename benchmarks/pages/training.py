import statistics
from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Quantum training steps

```sh
.venv/bin/pip install tensorcircuit-ng==1.11.0 omeco  # On Python 3.11, cotengra in place of omeco
.venv/bin/python -m benchmarks.training
```

TensorCircuit-NG under `jax.jit` is the fastest peer that we know on these sizes. A step takes new
NumPy angles and ends with a NumPy gradient, in complex128. The workloads are those of the
[gradients](#quantum-gradients). Inspan runs them in three ways: under torch with [`jit`](jit.md),
under torch as a plain QNode, and as a plain QNode inside `jax.jit`. All four take turns in one
process, and the median step is shown, with its speed-up over the peer.

A *first call* includes tracing and compiling the circuit. One small gradient has loaded Inspan's
main kernels before, and their own compilation, once on a machine, is left out. `jit` comes first,
so it also pays for planning. *Difference* is the largest from the peer's gradient.
"""

NOISY_METHOD = """\
## Noisy training steps

```sh
.venv/bin/python -m benchmarks.training --noise
```

The method is that of the [training steps](#quantum-training-steps), on [`inspan.mixed`](noise.md).
The circuit has two strongly entangling layers, written gate by gate, and a depolarizing channel of
strength 0.01 on each wire of each gate. That makes 6n channels on n qubits. `default.mixed` runs
the plain QNode under torch, with its tensors on the same device. Its time is also shown as a
multiple of the plain QNode's.
"""

_OURS = {"jit": "`jit`", "qnode": "Plain QNode", "jax": "`jax.jit`"}


def section(records: list[dict[str, Any]]) -> str:
    parts = []
    for method, is_noisy in (METHOD, False), (NOISY_METHOD, True):
        own = [record for record in records if _is_noisy(record) == is_noisy]
        unmeasured = [] if any(record["host"] for record in own) else ["Not measured on a GPU.\n"]
        parts += [method, *unmeasured, *map(_against_peer, own)] if own else []
    return "\n".join(parts)


def _is_noisy(record: dict[str, Any]) -> bool:
    return any("default" in step["seconds"] for step in record["steps"])


def _against_peer(record: dict[str, Any]) -> str:
    steps = record["steps"]
    rows = [
        [
            step["name"],
            step["qubits"],
            f"{1000 * step['seconds']['peer']:,.2f} ms",
            *(
                f"{1000 * step['seconds'][who]:,.2f} ms ({_speedup(step, who):.1f}×)"
                for who in _OURS
            ),
            *(f"{step['first_seconds'][who]:.2f} s" for who in ("peer", "jit")),
            f"{step['largest_difference']:.0e}",
        ]
        for step in steps
    ]
    means = (statistics.geometric_mean(_speedup(step, who) for step in steps) for who in _OURS)
    rows.append(["geometric mean", "", "", *(f"**{mean:.1f}×**" for mean in means), "", "", ""])
    header = ["Workload", "Qubits", "TensorCircuit-NG", *_OURS.values()]
    header += ["Peer's first call", "`jit`'s first call", "Difference"]
    if is_noisy := _is_noisy(record):
        for row, cell in zip(
            [header, *rows], ["`default.mixed`", *map(_default, steps), ""], strict=True
        ):
            row.insert(3 + len(_OURS), cell)
    where = "a GPU" if record["host"] else "the CPU"
    title = f"### {'Noisy steps' if is_noisy else 'Steps'} on {where}\n"
    return "\n".join([title, machine(record), table(header, rows)])


def _default(step: dict[str, Any]) -> str:
    if (seconds := step["seconds"].get("default")) is None:
        return "-"
    return f"{1000 * seconds:,.0f} ms ({seconds / step['seconds']['qnode']:.0f}×)"


def _speedup(step: dict[str, Any], who: str) -> float:
    return float(step["seconds"]["peer"] / step["seconds"][who])
