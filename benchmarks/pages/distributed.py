from typing import Any

from benchmarks.pages import machine, table
from inspan.core.memory import format_bytes

METHOD = """\
## All-reduce

```sh
.venv/bin/mpiexec.gforker -n 2 .venv/bin/python -m benchmarks.distributed
```

Two ranks on one host sum a contiguous tensor: complex64 for Inspan, and float32 of the same bytes
for torch, over Gloo. Contenders take turns in 41 rounds. Times are medians in microseconds, with
the speed-up over torch. Ranks compare their calls, except where a column says otherwise.
"""
COLUMNS = {"gloo, unchecked": "Gloo, unchecked", "gloo": "Gloo", "mpi": "MPICH"}


def section(record: dict[str, Any]) -> str:
    def row(size: int, seconds: dict[str, float]) -> list[str]:
        ours = (f"{1e6 * seconds[n]:,.0f} ({seconds['torch'] / seconds[n]:.2f}×)" for n in COLUMNS)
        return [format_bytes(size), f"{1e6 * seconds['torch']:,.0f}", *ours]

    rows = (row(each["bytes"], each["seconds"]) for each in record["sizes"])
    return "\n".join([METHOD, machine(record), table(["Size", "torch", *COLUMNS.values()], rows)])
