"""The chart of the README: each workload's time on a GPU, between its peer's and its floor."""

import io
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

_INK, _PEER, _OURS = "#24292f", "#d97706", "#2563eb"
_STYLE = {"svg.hashsalt": "inspan", "svg.fonttype": "none", "font.size": 9, "text.color": _INK}


class Row(NamedTuple):
    name: str
    peer: float | None
    ours: float
    floor: float


def draw(quantum: dict[str, Any], linear: dict[str, Any], gates: dict[str, Any]) -> bytes:
    panels = {
        "Quantum gradients, beside lightning.gpu": [
            Row(row["name"], row["peer_seconds"], row["seconds"], row["floor_seconds"])
            for row in quantum["workloads"]
        ],
        "Linear + GELU, beside eager PyTorch": [
            Row(row["name"], *(row["seconds"][whose] for whose in ("eager", "inspan", "floor")))
            for row in linear["inference"]
        ],
        "Encrypted NANDs, by batch": [
            Row(f"{row['gates']:,}", None, row["seconds"], row["floor_seconds"])
            for row in gates["sets"][0]["batches"]
            if row["where"] == "the GPU"
        ],
    }
    with mpl.rc_context(_STYLE):
        figure = Figure((10, 3.1), layout="constrained")
        records = quantum, linear, gates
        for axes, panel, record in zip(figure.subplots(1, 3), panels.items(), records, strict=True):
            _panel(axes, *panel)
            axes.set_xlabel(record["device"].partition(" (")[0])
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower right", ncols=3, frameon=False)
        figure.text(0.01, 0.03, "Time for one call. Left is faster.")
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _panel(axes: Any, title: str, rows: list[Row]) -> None:
    names, peers, ours, floors = zip(*rows, strict=True)
    axes.hlines(names, floors, [row.peer or row.ours for row in rows], "#d0d7de", zorder=0)
    axes.plot(floors, names, "|", color=_INK, markersize=9, label="floor")
    if all(peers):
        axes.plot(peers, names, "s", color=_PEER, markersize=5, label="peer")
    axes.plot(ours, names, "o", color=_OURS, markersize=5, label="Inspan")
    axes.set_xscale("log")
    is_narrow = max(row.peer or row.ours for row in rows) < 100 * min(floors)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=6))
    axes.xaxis.set_major_formatter(FuncFormatter(_duration))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def _duration(seconds: float, position: int) -> str:
    units = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
    unit = next((unit for unit, size in units.items() if seconds >= 0.999 * size), "ns")
    return f"{seconds / units[unit]:g} {unit}"
