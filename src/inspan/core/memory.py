"""How much memory a device has, and how much of it new work may take."""

import os
import re
import socket
from collections.abc import Iterator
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
    """Identifies the physical memory behind `device`, so that members who share one can tell.

    A device's index would not do, since each rank of a job may see a different GPU as cuda:0.
    """
    if device.type not in ("cuda", "xpu"):
        own = _process_limits()
        is_own = bool(own) and min(own).free < _shared_host_memory().free
        return socket.gethostname() + f":{os.getpid()}" * is_own
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def format_bytes(count: int) -> str:
    """For example "1.5 GiB"."""
    for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")):
        if count < 1024 ** (power + 1):
            return f"{count / 1024**power:.4g} {unit}"
    return f"about 2^{count.bit_length() - 1} bytes"


def format_exactly(count: int) -> str:
    """For example "1.5 KiB (1,536 bytes)"."""
    return f"{format_bytes(count)} ({count:,} bytes)"


def _host_memory() -> Memory:
    return _tightest([_shared_host_memory(), *_process_limits()])


def _shared_host_memory() -> Memory:
    """A container or a batch job is killed at its own limit, however much the host has left."""
    host = psutil.virtual_memory()
    return _tightest([Memory(host.available, host.total), *_cgroup_limits()])


def _tightest(limits: list[Memory]) -> Memory:
    return Memory(max(min(each.free for each in limits), 0), min(each.total for each in limits))


def _process_limits() -> list[Memory]:
    """The limits of `ulimit -v` and `ulimit -d`, where the system enforces them."""
    if not psutil.LINUX:
        return []
    process, limits = psutil.Process(), []
    for kind, usage in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            limits.append(Memory(limit - getattr(process.memory_info(), usage), limit))
    return limits


def _cgroup_limits() -> Iterator[Memory]:
    """Cached files do not count as used, since the kernel drops them before it kills."""
    for group in _control_groups("0:", _CGROUP):
        with suppress(OSError, ValueError, KeyError):
            limit, stat = int((group / "memory.max").read_text()), _statistics(group)
            yield Memory(limit - stat["anon"] - stat["shmem"], limit)
    for group in _control_groups(r"\d+:(?:\w+,)*memory(?:,\w+)*", _CGROUP / "memory"):
        with suppress(OSError, ValueError, KeyError):
            limit, stat = int((group / "memory.limit_in_bytes").read_text()), _statistics(group)
            # This also has the limits of groups above those that a container can see.
            limit = min(limit, stat.get("hierarchical_memory_limit", limit))
            yield Memory(limit - stat["total_rss"] - stat.get("total_shmem", 0), limit)


def _statistics(group: Path) -> dict[str, int]:
    pairs = map(str.split, (group / "memory.stat").read_text().splitlines())
    return {name: int(value) for name, value in pairs}


def _control_groups(hierarchy: str, mount: Path) -> list[Path]:
    """This process's group in the hierarchy of cgroup v2 or of v1, and those above it."""
    with suppress(OSError):
        if found := re.search(f"^{hierarchy}:/(.*)", _MEMBERSHIP.read_text(), re.MULTILINE):
            return [mount / group for group in (Path(found[1]), *Path(found[1]).parents)]
    return []
