"""The checks of `inspan doctor` for the collectives' back ends, and for the job that it runs in."""

import os
import time
from typing import Any

import torch

from inspan import Group, InspanError
from inspan.cli.checks import Finding

_TIMEOUT_SECONDS = 60
_ADVICE = "Check that the ranks can reach each other. $GLOO_SOCKET_IFNAME chooses the interface."


def backends_found() -> dict[str, Any]:
    from inspan.distributed.startup import discovery

    return {"backends": discovery.availability(), "leftovers": discovery.obsolete_packages()}


def check_job() -> tuple[list[Finding], int]:
    """Returns the findings and this process's rank. Without a launcher there are no findings."""
    from inspan import distributed
    from inspan.distributed.startup.launchers import read_launch

    rank, start = 0, time.perf_counter()
    try:
        launch = read_launch(os.environ)
        if launch.launcher is None:
            return [], 0
        rank, world = launch.rank, distributed.init(check=True, timeout=_TIMEOUT_SECONDS)
        devices, verdicts = zip(*world.run(_check_collectives), strict=True)
        distributed.destroy_process_group()
    except (InspanError, RuntimeError) as error:
        return [Finding("ranks", [], "failed", f"{type(error).__name__}: {error}", _ADVICE)], rank
    job = f"{world.size} over {world.backend}"
    if wrong := [each for each, is_right in enumerate(verdicts) if not is_right]:
        advice = f"Do not trust results over {world.backend}. Try another back end."
        return [Finding("ranks", [*devices], "failed", f"{job}: wrong on {wrong}", advice)], rank
    return [Finding("ranks", [*devices], "ok", f"{job}, {time.perf_counter() - start:.1f} s")], rank


def _check_collectives(group: Group) -> tuple[str, bool]:
    """These calls use every primitive of a transport except `sum_scatter`."""
    ranks = torch.arange(group.size, device=group.device)
    z = (ranks + 1j * group.rank).repeat(2)
    group.all_reduce(z.conj()[::2])
    group.all_reduce(largest := ranks * group.rank, "max")
    group.broadcast(last := ranks + group.rank, group.size - 1)
    expected = (group.size * ranks + 1j * ranks.sum()).repeat(2)[::2]
    pairs = (z[::2], expected), (largest, ranks * ranks[-1]), (last, ranks + ranks[-1])
    return str(group.device), all(torch.equal(*pair) for pair in pairs)
