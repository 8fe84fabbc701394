"""Letting torch's `init_process_group` start under every launcher that `init` knows."""

import os
from collections.abc import Iterator
from datetime import timedelta
from importlib import import_module
from typing import Any

from torch.distributed import Store

from inspan.distributed.errors import BackendError
from inspan.distributed.runtime.communicator import DEFAULT_TIMEOUT
from inspan.distributed.startup import rendezvous
from inspan.distributed.startup.launchers import Launch, read_launch

TRANSPORT_VARIABLE = "INSPAN_TRANSPORT"

_handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers


class _Rendezvous:
    """Torch's "env://" needs $RANK. Only where it would raise for lack of that, ours takes over."""

    def __init__(self, torchs: Any) -> None:
        self.torchs = torchs

    def __call__(
        self, url: str, timeout: timedelta = DEFAULT_TIMEOUT, **options: Any
    ) -> Iterator[tuple[Store, int, int]]:
        restore_rendezvous()
        is_torchs = os.environ.get("RANK") or url.rstrip("/") != "env:"
        launch = None if is_torchs else read_launch(os.environ)
        # With a size and no rank, running alone would hide a mistake.
        if launch is None or (not launch.launcher and os.environ.get("WORLD_SIZE", "1") != "1"):
            yield from self.torchs(url, timeout=timeout, **options)
        else:
            store, size = rendezvous.connect(launch, named_transport() == "mpi", timeout)
            yield store, launch.rank, size


def extend_rendezvous() -> None:
    """It lasts for one start, since torch does not tell a rendezvous its back end."""
    restore_rendezvous()
    _handlers["env"] = _Rendezvous(_handlers["env"])


def restore_rendezvous() -> None:
    if isinstance(_handlers["env"], _Rendezvous):
        _handlers["env"] = _handlers["env"].torchs


def named_transport() -> str | None:
    return os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or None


def launch_of(rank: int, size: int) -> Launch:
    """The launcher's account of this rank, unless the program has given torch another."""
    try:
        launch = read_launch(os.environ)
    except BackendError:
        return Launch(None, rank, size, rank, None)
    is_same_job = launch.rank == rank and launch.size in (None, size)
    return launch._replace(size=size) if is_same_job else Launch(None, rank, size, rank, None)
