from typing import Any

from benchmarks.pages import machine, table

HEADING = "## Measurements\n"

METHOD = """
```sh
.venv/bin/python -m benchmarks.scaling    # every GPU of this host; or --devices cpu,cpu
.venv/bin/torchrun --nproc-per-node 8 -m benchmarks.scaling --ranks
```

Either rewrites this page from here on. The workloads are those of the [benchmarks](benchmarks.md).
The `MLP` has four times its width in hidden features, and twice that width in rows. It runs forward
and backward, in bf16 on a GPU and float32 on the CPU.

A team and its first member alone are timed alternately, after their results have been compared.
Medians are shown. Each CPU member has one core, in a team or alone, whatever number of threads the
heading gives. *Memory* is the peak of one member, as a multiple of its share of two states. With
`--only large_sharded`, GPUs take 31 qubits, and a trace adds the share of the exchanges' time in
which passes ran too. Each table describes the code of its date.

A shared virtual machine can flatter a team, even to over twice the speed of one. Its cores' speed
drifts by a third and more, and fresh memory can take as long to fault in as to compute on. The
member alone suffers most from that in `jacobian`, where it holds all the rows at once.
"""

# Assumed, in bytes a second, each way. The links' nominal rates are 450, 64 and 25 GB/s.
LINKS = {"NVLink 4": 300e9, "PCIe 5": 45e9, "200 Gb/s Ethernet": 20e9}
COPY_RATE = 1.5e12  # of an H100, within its own memory; an H200 is faster
CALL_SECONDS = 300e-6

_RATES = ", ".join(f"{rate / 1e9:g} GB/s for {link}" for link, rate in LINKS.items())
PROJECTION = f"""\
## A projection

**These figures are a model's. Inspan has not run on several GPUs.**

```sh
.venv/bin/python -m benchmarks.scaling --project --aes aes_128.txt    # --aes is optional
.venv/bin/python -m benchmarks.scaling --project --tiny               # a rehearsal, on any device
```

One GPU simulates each member in turn, with collectives that only count bytes. *Work* is what that
measures: the caller's own time, and that of the slowest member. To it the model adds, in sequence:

- the bytes that a member sends, over {_RATES};
- one more copy of those bytes within the GPU, at {COPY_RATE / 1e12:g} TB/s;
- {CALL_SECONDS * 1e6:g} µs for each collective, and for each call that wakes several members.

Overlap counts only as far as a trace shows it. For each link, one more run holds every exchange up
for its time on that link, and records for how long passes ran meanwhile. The least of any member is
taken off the first item, and is shown as *hidden*.

Those rates are assumed. The model leaves out what threads lose to each other in a pool, and what
ranks spend on sharing their results: 3.2 kB for each encrypted bit. Speed-ups are over one member.
AES is timed once, with the check of its results, and only on one member and on eight. The
rows of `jacobian` without `jit` are from a run of their own.

The caller's own time does not divide, so a slow host lowers the speed-up of a short call. It is
most of `jacobian` without `jit`, which gains next to nothing from more members. Under `jit`, a row
is never divided, and some member must take two of the longest, which bounds that speed-up near 6×.
A sharded gradient of `layers` makes five exchanges: one forward, two for the observable, and two
backward. The observable's have the least work to overlap with.
"""


def section(teams: list[dict[str, Any]], projections: list[dict[str, Any]]) -> str:
    parts = HEADING + METHOD, *map(_team, teams), PROJECTION, *map(_projection, projections)
    return "\n".join(parts)


def projected_seconds(row: dict[str, Any], link_rate: float, hidden: float = 0) -> float:
    """Only the time on the link can be hidden."""
    moving = max(row["bytes"] / link_rate - hidden, 0) + row["bytes"] / COPY_RATE
    return row["seconds"] + moving + row["calls"] * CALL_SECONDS


def team_table(rows: list[dict[str, Any]]) -> str:
    is_traced = any(row.get("hidden") for row in rows)
    lines = [
        [
            row["work"],
            *(f"{1000 * row[whose]:,.1f} ms" for whose in ("one", "team")),
            f"{row['one'] / row['team']:.2f}×",
            f"{row['peak']:.2f}×" if "peak" in row else "",
            *[f"{row['hidden']:.0%}" if "hidden" in row else ""] * is_traced,
        ]
        for row in rows
    ]
    header = ["Workload", "One member", "The team", "Speed-up", "Memory"]
    return table(header + ["Exchanges beside passes"] * is_traced, lines)


def projection_table(rows: list[dict[str, Any]]) -> str:
    alone = {row["work"]: row["seconds"] for row in rows if row["members"] == 1}

    def speed_up(row: dict[str, Any], link: str) -> str:
        rate, hidden = LINKS[link], row.get("hidden", {}).get(link, 0)
        share = f" ({hidden * rate / row['bytes']:.0%} hidden)" if hidden else ""
        return f"{alone[row['work']] / projected_seconds(row, rate, hidden):.1f}×{share}"

    lines = [
        [
            row["work"],
            row["members"],
            f"{1000 * row['seconds']:,.1f} ms",
            f"{row['bytes'] / 1e6:,.0f} MB",
            *(speed_up(row, link) for link in LINKS),
        ]
        for row in rows
    ]
    return table(["Workload", "GPUs", "Work", "Sent", *LINKS], lines)


def _team(record: dict[str, Any]) -> str:
    return "\n".join([f"### {record['team']}\n", machine(record), team_table(record["rows"])])


def _projection(record: dict[str, Any]) -> str:
    return "\n".join([machine(record), projection_table(record["rows"])])
