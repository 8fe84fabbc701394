"""How much memory a device has, and how much of it new work may take."""

import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class Memory(NamedTuple):
    free: int
    total: int


def memory_of(device: torch.device) -> Memory:
    if device.type not in ("cuda", "xpu"):
        return _host_memory()
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    # torch hands its wholly unused blocks back before it lets an allocation fail.
    stats = module.memory_stats_as_nested_dict(device)
    reserved, allocated, fragments = (
        stats[f"{kind}_bytes"]["all"]["current"] if f"{kind}_bytes" in stats else 0
        for kind in ("reserved", "allocated", "inactive_split")
    )
    return Memory(free + reserved - allocated - fragments, total)


def memory_name(device: torch.device) -> str:
    """The same for all who draw on one memory. To each rank of a job, another GPU may be cuda:0."""
    if device.type not in ("cuda", "xpu"):
        return socket.gethostname()
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def format_bytes(count: int) -> str:
    """For example "1.5 GiB"."""
    for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")):
        if count < 1024 ** (power + 1):
            return f"{count / 1024**power:.4g} {unit}"
    return f"about 2^{count.bit_length() - 1} bytes"


def _host_memory() -> Memory:
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    # A container or a batch job is killed at its own limit, however much the host has left.
    for group in _control_groups():
        with suppress(OSError, ValueError, KeyError):
            limit = int((group / "memory.max").read_text())
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            used = int(stat["anon"]) + int(stat["shmem"])
            free, total = min(free, max(limit - used, 0)), min(total, limit)
    return Memory(free, total)


def _control_groups() -> list[Path]:
    """This process's group under cgroup v2, and those above it."""
    with suppress(OSError):
        if found := re.search(r"^0::/(.*)", _MEMBERSHIP.read_text(), re.MULTILINE):
            return [_CGROUP / group for group in (Path(found[1]), *Path(found[1]).parents)]
    return []
