"""Stores results, and writes the docs' figures from them: python -m benchmarks.report"""

import datetime
import json
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.pages import (
    applications,
    circuits,
    distributed,
    evolution,
    fhe,
    linear,
    models,
    packing,
    quantum,
    sampling,
    scaling,
    training,
)
from inspan.cli import inventory
from inspan.core.disk_cache import write_atomically

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SCALING_PAGE = PAGE.with_name("scaling.md")
CHART = PAGE.with_name("speed.svg")
_CHARTED = "quantum-gpu", "linear", "fhe-cuda"

INTRODUCTION = """\
# Benchmarks

This page is generated from `benchmarks/results/`. Each section's command, run from the repository's
root, measures your own machine and rewrites both. A speed-up below 1 is a loss. The figures for
several devices are in [scaling](scaling.md#measurements).

![Times on a GPU](speed.svg)

A *floor* is a workload's bytes over the rate of a large copy, or its operations over the rate of a
large matrix product in its precision, whichever takes longer. Those two *ceilings* are measured in
the same run. On a shared CPU they drift as its times do, so a time can come out below its floor.
"""


def save(
    name: str, device: torch.device, results: dict[str, Any], peers: dict[str, str] | None = None
) -> Path:
    """`peers` maps a name to the distribution whose version it gets."""
    path = store(name, device, results, peers)
    write_pages()
    return path


def store(
    name: str, device: torch.device, results: dict[str, Any], peers: dict[str, str] | None = None
) -> Path:
    host, hardware = inventory.describe(torch.device("cpu")), inventory.describe(device)
    versions = {peer: metadata.version(package) for peer, package in (peers or {}).items()}
    record = dict(  # unlike a literal, this refuses a result with one of these names
        date=datetime.date.today().isoformat(),
        device=f"{hardware['model']} ({hardware['detail']})",
        host=None if device.type == "cpu" else host["model"],
        versions=inventory.versions() | versions,
        **results,
    )
    path = RESULTS / f"{name}.json"
    write_atomically(path, (json.dumps(record, indent=2) + "\n").encode())
    return path


def write_pages() -> None:
    from benchmarks import chart  # the tests of the pages need no Matplotlib

    write_atomically(PAGE, render().encode())
    write_atomically(SCALING_PAGE, render_scaling().encode())
    write_atomically(CHART, chart.draw(*(_records(name)[0] for name in _CHARTED)))


def render_scaling() -> str:
    """The page's text is kept as far as its figures."""
    text = SCALING_PAGE.read_text(encoding="utf-8").partition(scaling.HEADING)[0]
    return text + scaling.section(_records("scaling-*")[::-1], _records("projection*"))


def render() -> str:
    sections = [
        training.section(_records("training-*")),
        quantum.section(quantum.GRADIENTS, _records("quantum-*")),
        quantum.section(quantum.PROGRAMS, _records("programs-*")),
        sampling.section(_records("sampling-*")),
        evolution.section(_records("evolution-*")),
        *map(models.section, _records("models")),
        *map(linear.section, _records("linear")),
        fhe.section(_records("fhe-*")),
        packing.section(_records("packing-*")),
        circuits.section(_records("circuits-*")),
        *map(applications.section, _records("applications")),
        *map(distributed.section, _records("distributed")),
        distributed.ddp_section(_records("ddp-*")),
    ]
    return "\n".join([INTRODUCTION, *sections])


def _records(pattern: str) -> list[dict[str, Any]]:
    paths = sorted(RESULTS.glob(f"{pattern}.json"), reverse=True)
    return [json.loads(path.read_text(encoding="utf-8")) for path in paths]


if __name__ == "__main__":
    write_pages()
