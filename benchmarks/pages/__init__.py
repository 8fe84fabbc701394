"""Each engine's section of docs/benchmarks.md."""

from collections.abc import Iterable
from typing import Any


def machine(record: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {v}" for name, v in record["versions"].items() if v)
    host = f", on a host with an {record['host']}" if record["host"] else ""
    text = f"{record['device']}{host}. Measured on {record['date']}.\nVersions: {versions}.\n"
    if ceilings := record.get("ceilings"):
        text += f"Ceilings: {ceilings[0] / 1e9:,.0f} GB/s and {ceilings[1] / 1e9:,.0f} GFLOP/s.\n"
    return text


def table(header: list[str], rows: Iterable[list[Any]]) -> str:
    """The first column is text, and the others are figures."""
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join([*lines, ""])
