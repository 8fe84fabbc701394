from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Encrypted functions

```sh
.venv/bin/python -m benchmarks.applications concrete/bin/python    # the environment made above
```

Inspan runs each function under `fhe.jit`, and Concrete compiles the same one. Both answers are
compared with NumPy's. They take turns three times, and times are the medians of the processor's
seconds, on one core. Keys are made beforehand. Concrete is set to a chance of 2⁻⁶⁴ that a
bootstrap fails, against Inspan's 2⁻¹²⁸. Its bootstraps work on several bits, so they are fewer and
slower. It has no `sort` or `argmax`, so `benchmarks/concrete_applications.py` builds those, and an
expert might do better.
"""


def section(record: dict[str, Any]) -> str:
    def row(each: dict[str, Any]) -> list[str]:
        ours, theirs = each["seconds"], each["peer_seconds"]
        counts = f"{each['bootstraps']:,}", f"{each['peer_bootstraps']:,}"
        return [each["name"], f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.2f}×", *counts]

    peer = f"Concrete {record['concrete']}"
    header = ["For one input", "Inspan", peer, "Speed-up", "Inspan's bootstraps", "Concrete's"]
    return "\n".join([METHOD, machine(record), table(header, map(row, record["rows"]))])
