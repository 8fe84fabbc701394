"""`inspan doctor`."""

import json
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from inspan import DeviceError, Pool
from inspan.cli import inventory, ranks
from inspan.cli.checks import CHECKS, Finding, check_jax, run_check
from inspan.core.devices import DEVICES_VARIABLE, gpus
from inspan.core.memory import format_bytes
from inspan.core.progress import working

_STYLES = {"ok": "green", "skipped": "yellow", "failed": "bold red"}


def doctor(
    devices: Annotated[
        str | None, typer.Option(help="The pool to check, such as cuda:0,cuda:1.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """List this machine's devices, and check each engine on them. Exits with 1 if a check fails."""
    across_ranks, rank = ranks.check_job()
    if rank:  # one report is enough, unless this rank knows of a fault that rank 0 may not
        for finding in across_ranks:
            if finding.status == "failed":
                typer.echo(f"Rank {rank}: {finding.detail}", err=True)
                raise typer.Exit(1)
        return
    report = _examine(devices, across_ranks)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    raise typer.Exit(0 if report["ok"] else 1)


def _examine(names: str | None, across_ranks: list[Finding]) -> dict[str, Any]:
    findings = list(across_ranks)
    members: tuple[torch.device, ...] = ()
    try:
        members = Pool(names).devices
    except DeviceError as error:
        advice = f"Correct --devices or ${DEVICES_VARIABLE}, or leave both out to use every GPU."
        findings.append(Finding("devices", [], "failed", str(error), advice))
    present = list(dict.fromkeys([torch.device("cpu"), *gpus(), *members]))
    descriptions = [inventory.describe(device) for device in present]

    alone = present if names is None else dict.fromkeys(members)
    pools = [Pool(device) for device in alone] + ([Pool(members)] if len(members) > 1 else [])
    for name in CHECKS:
        for pool in pools:
            with working(f"Checking {name} on {', '.join(map(str, pool.devices))}"):
                findings.append(run_check(name, pool))
    findings += check_jax()
    return {
        "ok": all(finding.status != "failed" for finding in findings),
        "versions": inventory.versions(),
        "devices": descriptions,
        "peer_access": inventory.peer_access(present),
        "pool": [str(device) for device in members],
        **ranks.backends_found(),
        "checks": [finding._asdict() for finding in findings],
    }


def _show(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(", ".join(f"{name} {v or 'none'}" for name, v in report["versions"].items()))

    devices = _table("Device", "Model", "Free", "Total", "Detail")
    for device in report["devices"]:
        sizes = [format_bytes(device[key] or 0) for key in ("free_bytes", "total_bytes")]
        devices.add_row(device["name"], device["model"], *sizes, device["detail"])
    console.print("", devices, "")
    staged = [
        f"{link['from']} to {link['to']}" for link in report["peer_access"] if not link["direct"]
    ]
    if staged:
        console.print(f"Peer access: direct, except through the host from {', '.join(staged)}")
    else:
        console.print(
            f"Peer access: {'all direct' if report['peer_access'] else 'no pair of GPUs'}"
        )
    console.print(f"Pool: {', '.join(report['pool']) or 'none'}")

    backends = _table("Back end", "Found", "Why not")
    for name, reason in report["backends"].items():
        backends.add_row(name, "no" if reason else "yes", reason or "")
    console.print("", backends)
    if report["leftovers"]:
        names = " ".join(report["leftovers"])
        console.print(f"Left over from torch 2.8, and no longer needed. Run: pip uninstall {names}")

    checks = _table("Check", "Devices", "Status", "Detail")
    for check in report["checks"]:
        status = Text(check["status"], _STYLES[check["status"]])
        checks.add_row(check["check"], ", ".join(check["devices"]), status, check["detail"])
    console.print("", checks)
    for advice in dict.fromkeys(check["advice"] for check in report["checks"] if check["advice"]):
        console.print(f"\nTo mend: {advice}", soft_wrap=True)  # a command must stay on one line


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table
