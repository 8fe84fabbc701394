"""A team of one GPU that works in its caller's thread."""

from collections.abc import Callable, Iterable

import torch

from inspan.core.devices import DeviceNames
from inspan.core.group import Meeting, ThreadGroup
from inspan.core.pool import Pool
from inspan.core.team import Group, Item, Result, Team


class Solo:
    """Handing one gate to a pool's thread takes half as long again as a GPU needs for it."""

    size = 1

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __repr__(self) -> str:
        return str(self._device)

    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        return [fn(item, self._device) for item in items]

    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        return [fn(ThreadGroup(Meeting(1), 0, self._device))]


def quickest_team(devices: Team | DeviceNames | None) -> Team:
    if isinstance(devices, Team):
        return devices
    pool = Pool(devices)
    # The CPU keeps its thread: in a forked child, torch would hang in the caller's.
    is_one_gpu = pool.size == 1 and pool.devices[0].type != "cpu"
    return Solo(pool.devices[0]) if is_one_gpu else pool
