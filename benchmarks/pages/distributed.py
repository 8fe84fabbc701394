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
the speed-up over torch. Inspan's ranks compare their calls.

The middle columns are Inspan's own `all_reduce`. On one host its `"gloo"` moves the data through
shared memory. The TCP column turns that off, to show the path between hosts. The last column is
torch's `all_reduce` on the back end `"inspan"`, which under `mpiexec` takes MPICH.
"""
COLUMNS = {"gloo": '`"gloo"`', "tcp": '`"gloo"`, by TCP', "mpi": "MPICH", "inspan": '`"inspan"`'}
DDP_METHOD = """\
## A DDP step

```sh
.venv/bin/torchrun --standalone --nproc-per-node 2 -m benchmarks.ddp    # or under mpiexec
```

Three copies of a transformer encoder train under torch's DDP: on torch's own back end, on
`"inspan"`, and on that with [its check off](torch-backend.md#ddp-on-gpus). Their weights are
compared, and they then take turns of five steps. Times are medians, with the speed-up over torch.
One rank shows only the host's cost of each bucket. Several would also wait for each other in the
check, which has not been timed on GPUs.
"""


def section(record: dict[str, Any]) -> str:
    def row(size: int, seconds: dict[str, float]) -> list[str]:
        ours = (f"{1e6 * seconds[n]:,.0f} ({seconds['torch'] / seconds[n]:.2f}×)" for n in COLUMNS)
        return [format_bytes(size), f"{1e6 * seconds['torch']:,.0f}", *ours]

    rows = (row(each["bytes"], each["seconds"]) for each in record["sizes"])
    times = table(["Size", "torch", *COLUMNS.values()], rows)
    loading = f"Being installed adds {1e3 * record['import_seconds']:.1f} ms to `import torch`.\n"
    return "\n".join([METHOD, machine(record), times, loading])


def ddp_section(records: list[dict[str, Any]]) -> str:
    def row(record: dict[str, Any], step: dict[str, Any]) -> list[str]:
        torchs, *ours = (step["seconds"][name] for name in ("torch", "inspan", "unchecked"))
        return [
            record["ranks"],
            f"{step['parameters'] / 1e6:.1f} M",
            f"{step['tokens']:,}",
            record["rounds"],
            f"{1e3 * torchs:.1f} ms over {record['peer']}",
            record["transport"],
            *(f"{1e3 * each:.1f} ms ({torchs / each:.3f}×)" for each in ours),
        ]

    header = ["Ranks", "Parameters", "Tokens a rank", "Turns", "torch", "Inspan's transport"]
    header += '`"inspan"`', "With the check off"
    parts = [DDP_METHOD]
    for text in dict.fromkeys(map(machine, records)):
        own = (record for record in records if machine(record) == text)
        parts += text, table(header, (row(each, step) for each in own for step in each["rows"]))
    return "\n".join(parts)
