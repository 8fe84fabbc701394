import statistics
from typing import Any

from benchmarks.pages import machine, table
from inspan.core.memory import format_bytes

GRADIENTS = """\
## Quantum gradients

```sh
.venv/bin/python -m benchmarks.quantum --suite gradients
```

With a GPU, install `pennylane-lightning-gpu` first.

Times are for a whole call as a user makes it, PennyLane's own work included, in complex128. Each
call has new angles. The first call is left out, and the median of the others is shown. Inspan and
its peer run in one process, on one device, with their default settings, and *difference* is the
largest between their gradients. *Outside* is the part of Inspan's time that goes to PennyLane and
to reading its tapes. The floor is for the rest: each sweep and observable touches its states once,
and does the arithmetic of its fused blocks.

*First gradient* is `layers` on 14 qubits in a new process with a warm disk cache. It counts from
after importing torch and PennyLane, so it includes importing Inspan and starting the device.
"""

PROGRAMS = """\
## Quantum programs

```sh
.venv/bin/python -m benchmarks.quantum --suite programs
```

The method is that of the gradients. Where a program has shots, *difference* is between means of
samples, so it shows their noise. *Growth* is a gradient through random gates on 8 qubits, with a
new structure in each call, so that planning counts too.

On the CPU, `feedback` is bound by memory: each measurement reads, copies and projects every branch
in passes of their own. So it wins or loses by the processor, and has lost on an AMD EPYC.
"""


def section(method: str, records: list[dict[str, Any]]) -> str:
    if not any(record["host"] for record in records):
        method += "\nNot measured on a GPU.\n"
    descriptions = {row["name"]: row["description"] for r in records for row in r["workloads"]}
    workloads = [f"| {name} | {description} |" for name, description in descriptions.items()]
    return "\n".join(
        [
            method,
            "| Workload | What one call computes |",
            "|---|---|",
            *workloads,
            "",
            *map(_against_peer, records),
        ]
    )


def _against_peer(record: dict[str, Any]) -> str:
    speedups = [row["peer_seconds"] / row["seconds"] for row in record["workloads"]]
    rows = [
        [
            row["name"],
            row["qubits"],
            *(f"{1000 * row[whose]:,.1f} ms" for whose in ("peer_seconds", "seconds")),
            *(f"{1000 * row[part]:,.2f} ms" for part in ("outside_seconds", "floor_seconds")),
            f"{speedup:.1f}×",
            f"{row['largest_difference']:.0e}",
        ]
        for row, speedup in zip(record["workloads"], speedups, strict=True)
    ]
    rows.append(
        ["geometric mean", *[""] * 5, f"**{statistics.geometric_mean(speedups):.1f}×**", ""]
    )
    lines = [
        f"### Against {record['peer']}\n",
        machine(record),
        table(
            [
                "Workload",
                "Qubits",
                record["peer"],
                "Inspan",
                "Outside",
                "Floor",
                "Speed-up",
                "Difference",
            ],
            rows,
        ),
        f"- Timed calls of each workload: {record['repeats']}.",
    ]
    if first := record.get("first_gradient_seconds"):
        lines.append(f"- First gradient: {first:.2f} s.")
    if growth := record.get("growth"):
        steps = (
            f"{1e6 * row['seconds'] / row['gates']:.0f} µs at {row['gates']:,}" for row in growth
        )
        lines.append(f"- Growth, as the time for each gate: {', '.join(steps)} gates.")
    if largest := record.get("largest_gradient"):
        lines.append(
            f"- Largest gradient that fits: `layers` on {largest['qubits']} qubits, in "
            f"{largest['seconds']:.2f} s and {format_bytes(largest['peak_bytes'])}."
        )
    return "\n".join([*lines, ""])
