"""What `inspan doctor` says of the back ends, and of the job that it runs in."""

import os
import time
from typing import Any

import torch

from inspan import Group, InspanError
from inspan.cli.checks import Finding

_TIMEOUT_SECONDS = 60
_ADVICE = "Check that the ranks can reach each other. $GLOO_SOCKET_IFNAME chooses the interface."


def backends_found() -> dict[str, Any]:
    from inspan.distributed.startup import discovery as backends

    return {"backends": backends.survey(), "leftovers": backends.leftovers()}


def check_job() -> tuple[list[Finding], int]:
    """The findings, which are none unless a launcher started this process, and its rank."""
    from inspan import distributed
    from inspan.distributed.startup.launchers import read_launch

    rank, start = 0, time.perf_counter()
    try:
        launch = read_launch(os.environ)
        if launch.launcher is None:
            return [], 0
        rank, world = launch.rank, distributed.init(check=True, timeout=_TIMEOUT_SECONDS)
        devices, verdicts = zip(*world.run(_attend), strict=True)
        distributed.destroy_process_group()
    except (InspanError, RuntimeError) as error:
        return [Finding("ranks", [], "failed", f"{type(error).__name__}: {error}", _ADVICE)], rank
    job = f"{world.size} over {world.backend}"
    if wrong := [each for each, is_right in enumerate(verdicts) if not is_right]:
        advice = f"Do not trust results over {world.backend}. Try another back end."
        return [Finding("ranks", [*devices], "failed", f"{job}: wrong on {wrong}", advice)], rank
    return [Finding("ranks", [*devices], "ok", f"{job}, {time.perf_counter() - start:.1f} s")], rank


def _attend(group: Group) -> tuple[str, bool]:
    """Between them, these take every call of a transport but the scattered sum."""
    ranks = torch.arange(group.size, device=group.device)
    z = (ranks + 1j * group.rank).repeat(2)
    group.all_reduce(z.conj()[::2])
    group.all_reduce(largest := ranks * group.rank, "max")
    group.broadcast(last := ranks + group.rank, group.size - 1)
    expected = (group.size * ranks + 1j * ranks.sum()).repeat(2)[::2]
    pairs = (z[::2], expected), (largest, ranks * ranks[-1]), (last, ranks + ranks[-1])
    return str(group.device), all(torch.equal(*pair) for pair in pairs)
