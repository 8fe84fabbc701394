"""Times a team beside its first member alone: python -m benchmarks.scaling"""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from rich.console import Console

import inspan.distributed as dist
from benchmarks import report
from benchmarks.overlap_trace import tracing
from benchmarks.pages import scaling
from benchmarks.scaling_workloads import WORKLOADS, Call, Workload, aes_workload
from benchmarks.simulated_team import Link, SimulatedPool, SimulatedTeam
from inspan import Pool, Team
from inspan.core.pool import device_types
from inspan.quantum.compiler import routing

PROJECTED_SIZES = 2, 4, 8
_TINY_BITS_FOR_SLABS = 18  # so that a rehearsal's larger shards overlap their exchanges

console = Console(stderr=True)


def seconds_of(call: Call, cores: int | None = None) -> float:
    with torch_threads(cores):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


@contextmanager
def torch_threads(cores: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(cores or before)
    yield
    torch.set_num_threads(before)


def peak_bytes(call: Call, device: torch.device) -> int:
    """The peak of what the call adds to this process's memory on `device`."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    gc.collect()  # or earlier workloads' buffers, freed during the call, would hide some of it
    if device.type == "cpu":
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = status("VmRSS")
        call()
        return status("VmHWM") - before
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    call()
    return int(module.max_memory_allocated(device) - before)


def compare(
    workload: Workload, size: int, team: Team, first: torch.device, repeats: int
) -> dict[str, Any]:
    """Times the team and one member alternately. In a job, rank 0 is that member."""
    on_cpu, is_pool = set(device_types(team)) == {"cpu"}, isinstance(team, Pool)
    description = workload.description.format(size)
    one_core, all_cores = (1, team.size if is_pool else 1) if on_cpu else (None, None)
    with torch_threads(all_cores):
        together = workload.build(team, size)
        results = together()
    alone: Call = lambda: results  # noqa: E731
    if not getattr(team, "rank", 0):
        alone = workload.build(Pool([first]), size)
        if not np.abs(alone() - results).max() <= workload.tolerance:
            raise SystemExit(f"The team's results for {description} are not those of one member.")
    rounds = []
    for _ in range(workload.repeats(repeats)):
        one = seconds_of(alone, one_core)
        if not is_pool:
            dist.barrier()
        rounds.append((one, seconds_of(together, all_cores)))
    one, all_members = np.median(rounds, axis=0).tolist()
    row = {"work": description, "one": one, "team": all_members}
    if workload.kind == "sharded":
        sharers = team.devices.count(first) if isinstance(team, Pool) else 1
        row["peak"] = peak_bytes(together, first) / sharers / (2 * 16 * 2**size / team.size)
        with torch_threads(all_cores), tracing(first) as trace:
            together()
        row["hidden"] = trace.hidden_share()
    return row


def simulate(
    workload: Workload, size: int, device: torch.device, repeats: int
) -> Iterator[dict[str, Any]]:
    kind = SimulatedPool if workload.kind in ("quantum", "sharded") else SimulatedTeam
    is_long = workload.kind == "long"  # It is warm when it is built, and takes a minute each time.
    for members in 1, *PROJECTED_SIZES[-1 if is_long else 0 :]:
        call, rounds = workload.build(team := kind(device, members), size), []
        if not is_long:
            call()
        for _ in range(workload.repeats(repeats)):
            team.reset()
            rounds.append(seconds_of(call) - team.overlapped_seconds)
        row = {
            "work": workload.description.format(size),
            "members": members,
            "seconds": statistics.median(rounds),
            "bytes": team.sent_bytes,
            "calls": team.calls,
            "hidden": {},
        }
        for link, rate in scaling.LINKS.items() if team.sent_bytes else ():
            with tracing(device, exchanges=False) as trace:
                team.reset(Link(rate, trace))
                call()
            row["hidden"][link] = trace.hidden_seconds()
        yield row


def chosen(only: list[str] | None, aes: Path | None, scale: str) -> dict[str, Workload]:
    known = WORKLOADS | ({"aes": aes_workload(aes)} if aes else {})
    known = {name: workload for name, workload in known.items() if scale in workload.sizes}
    if unknown := set(only or ()) - set(known):
        raise typer.BadParameter(f"Expected some of {', '.join(known)}, but got {unknown}.")
    return {name: known[name] for name in only or known}


def main(
    devices: Annotated[str | None, typer.Option(help="By default every GPU.")] = None,
    ranks: Annotated[bool, typer.Option(help="Use the ranks of a launcher instead.")] = False,
    project: Annotated[bool, typer.Option(help="Project from the first device instead.")] = False,
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(WORKLOADS)}, aes.")] = None,
    repeats: Annotated[int, typer.Option(min=1)] = 7,
    aes: Annotated[
        Path | None, typer.Option(exists=True, help="aes_128.txt of SCALE-MAMBA.")
    ] = None,
    tiny: Annotated[bool, typer.Option(help="Rehearse on any device, and store nothing.")] = False,
) -> None:
    """Measure, then rewrite benchmarks/results/ and the figures of docs/scaling.md."""
    team = dist.init() if ranks else Pool(devices)
    first = team.devices[0] if isinstance(team, Pool) else team.device
    scale = "tiny" if tiny else "cpu" if set(device_types(team)) == {"cpu"} else "gpu"
    workloads = chosen(only, aes, scale)
    if tiny:
        routing.MIN_BITS_FOR_SLABS = _TINY_BITS_FOR_SLABS
    if project:
        if first.type == "cpu" and not tiny:
            raise typer.BadParameter("A projection needs a GPU. To rehearse one, add --tiny.")
        workloads.pop("mlp", None)  # It moves bytes outside collectives too.
        with console.status("Simulating"):
            records: dict[str, list[dict[str, Any]]] = {}
            for name, each in workloads.items():
                # A long workload is stored apart, so that the others can be measured without it.
                record = f"projection-{name}" if each.kind == "long" else "projection"
                records.setdefault(record, []).extend(
                    simulate(each, each.sizes[scale], first, repeats)
                )
        for record, rows in records.items():
            if tiny:
                print(scaling.projection_table(rows))
            else:
                report.save(record, first, {"rows": rows})
        return
    if team.size == 1:
        raise typer.BadParameter("There is one member. Give --devices cpu,cpu, say, or --project.")
    members = ", ".join(team.run(lambda group: str(group.device)))
    title = (
        f"A pool of {members}"
        if isinstance(team, Pool)
        else f"Ranks on {members}, over {team.backend}"
    )
    rows, is_rank_0 = [], not getattr(team, "rank", 0)
    for name, workload in workloads.items():
        # One member must hold the large state too, so it is measured only if it is asked for.
        is_left_out = name == "large_sharded" or (
            workload.kind == "sharded" and team.size.bit_count() > 1
        )
        if is_left_out and not only:
            continue
        rows.append(row := compare(workload, workload.sizes[scale], team, first, repeats))
        if is_rank_0:
            console.print(f"{row['work']}: {row['one']:.4f} s alone, {row['team']:.4f} s together")
    if is_rank_0 and tiny:
        print(scaling.team_table(rows))
    elif is_rank_0:
        name = "-".join(re.findall(r"\w+", title.lower().replace(":", "")))
        report.save(f"scaling-{name}", first, {"team": title, "rows": rows})


if __name__ == "__main__":
    typer.run(main)
