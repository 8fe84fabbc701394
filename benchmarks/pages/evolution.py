from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Time evolution

```sh
.venv/bin/python -m benchmarks.evolution
```

Each workload [evolves](evolution.md) a chain for a time of 2, in complex128, at the default
tolerances. Times are in milliseconds, as the median of three calls after the first. The peers run
on the CPU.

- *chain* is `qml.evolve` of a Heisenberg chain in a plain QNode, with a gradient by every coupling.
  Its peer is SciPy's `expm_multiply`, on a sparse matrix that is built beforehand. The error is the
  distance between their states.
- *smooth* and *bins* are pulses on an Ising chain, under `jax.jit`. Each wire has a drive of its
  own: a sine, or ten constant bins. Their peer is `default.qubit`, which builds dense matrices
  first, and so is left out beyond 12 qubits. The error is the distance from the state of SciPy's
  DOP853 at a tolerance of 1e-13.
"""
HEADER = [
    "Workload",
    "Qubits",
    "State",
    "Speed-up",
    "Gradient",
    "Speed-up",
    "Error",
    "Peer's error",
]


def section(records: list[dict[str, Any]]) -> str:
    unmeasured = [] if any(each["host"] for each in records) else ["No GPU has been timed.\n"]
    parts = (part for r in records for part in (machine(r), table(HEADER, map(_row, r["cases"]))))
    return "\n".join([METHOD, *parts, *unmeasured])


def _row(case: dict[str, Any]) -> list[Any]:
    cells = [case["workload"], case["qubits"]]
    for key in "seconds", "gradient_seconds":
        peer = case.get(f"peer_{key}")
        cells += [f"{1000 * case[key]:,.0f}", f"{peer / case[key]:.2f}×" if peer else "–"]
    return [
        *cells,
        *(f"{case[key]:.0e}" if key in case else "–" for key in ("error", "peer_error")),
    ]
