from typing import Any

from benchmarks.pages import machine, table

METHOD = """\
## Encrypted integers and circuits

```sh
.venv/bin/python -m benchmarks.circuits aes_128.txt
```

The circuit is the Bristol Fashion one in SCALE-MAMBA, by Archer, Arribas Abril, Lu, Maene, Mertens,
Sijacic and Smart. Times are for a whole call at the default parameters, with all operands encrypted
and on the host. The first call is checked and left out. The median of three more is shown, or one
more if it took over 5 s. *Planning* reads the file and works out its cost; the larger is ten
AES in a chain.

A batch of 4,096 has 1.7 GB of operands to copy to the GPU. So those rows depend on the host's
speed, and have differed by up to 60% between hosts.
"""


def section(records: list[dict[str, Any]]) -> str:
    missing = [] if any(record["host"] for record in records) else ["Not measured on a GPU.\n"]
    return "\n".join([METHOD, *missing, *map(_device, records)])


def _device(record: dict[str, Any]) -> str:
    rows = [
        [
            row["name"],
            f"{row['batch']:,}",
            f"{row['seconds']:,.3f}",
            f"{row['batch'] / row['seconds']:,.2f}",
        ]
        for row in record["rows"]
    ]
    notes = [
        f"- Planning {row['gates']:,} gates takes {row['seconds']:.2f} s, and leaves "
        f"{row['bootstraps']:,} bootstraps at a depth of {row['depth']:,}."
        for row in record["planning"]
    ]
    title = f"### On {'a GPU' if record['host'] else 'the CPU'}\n"
    header = ["Work", "Batch", "Seconds", "Each second"]
    return "\n".join([title, machine(record), table(header, rows), *notes, ""])
