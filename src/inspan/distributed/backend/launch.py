"""Letting torch's `init_process_group` start under every launcher that `init` knows."""

import os
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

from torch.distributed import Store

from inspan.distributed.errors import BackendError
from inspan.distributed.runtime.communicator import DEFAULT_TIMEOUT
from inspan.distributed.startup import rendezvous
from inspan.distributed.startup.launchers import Launch, read_launch

TRANSPORT_VARIABLE = "INSPAN_TRANSPORT"


@cache
def extend_rendezvous() -> None:
    """Torch's "env://" needs $RANK. Only where it would raise for lack of that, ours takes over."""
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    torchs = handlers["env"]

    def handler(
        url: str, timeout: timedelta = DEFAULT_TIMEOUT, **options: Any
    ) -> Iterator[tuple[Store, int, int]]:
        if os.environ.get("RANK") or url.rstrip("/") != "env:":
            yield from torchs(url, timeout=timeout, **options)
            return
        launch = read_launch(os.environ)
        store, size = rendezvous.connect(launch, named_transport() == "mpi", timeout)
        yield store, launch.rank, size

    handlers["env"] = handler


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
