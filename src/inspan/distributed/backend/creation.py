"""Making a group of the back end: choosing its transport, and the torch group that carries it."""

import os
from typing import Any

import torch.distributed as torch_distributed
from torch.distributed import ProcessGroup, Store, distributed_c10d

from inspan.distributed.backend import functional, reducer
from inspan.distributed.backend.launch import launch_of, named_transport, restore_rendezvous
from inspan.distributed.backend.process_group import InspanGroup
from inspan.distributed.errors import BackendError
from inspan.distributed.runtime.communicator import check_setting, communicator_of
from inspan.distributed.startup import attachment, discovery, groups, hosts, rendezvous
from inspan.distributed.startup.launchers import Launch


def create_group(name: str | None, options: Any, torchs_options: Any) -> InspanGroup:
    """Torch calls this on each rank of a new group. `name` is the transport, if it is fixed."""
    rank, size, ranks = options.group_rank, options.group_size, options.global_ranks_in_group
    restore_rendezvous()
    store = rendezvous.unused_part(options.store, rank, ranks or range(size))
    default = communicator_of(None) if ranks else None
    check = check_setting(default.check if default else None) is not False
    name = name or (default.backend if default else None) or named_transport()
    if default is None:
        name = _choose_transport(launch_of(rank, size), store, name, check)
    elif name in ("mpi", "ccl") and name != default.backend:
        raise BackendError(f"A group can use {name!r} only if the whole job does.")
    elif not (name and name == default.backend):
        part = Launch(None, rank, size, launch_of(default.rank, default.size).local_rank, None)
        name = _choose_transport(part, store, name, check)
    backend = attachment.torch_backend(name, takes_host_tensors=True)
    carrier = _new_carrier(backend, store, options, torchs_options)
    try:
        group = InspanGroup(carrier)
        attachment.attach(carrier, name, check, options.timeout, default, front=group)
    except BaseException:
        torch_distributed.destroy_process_group(carrier)
        raise
    functional.reroute()
    reducer.install()
    groups.shut_down_at_exit()
    return group


def _choose_transport(launch: Launch, store: Store, name: str | None, check: bool) -> str:
    assert launch.size is not None
    if name:
        discovery.require(name)
    name, _ = attachment.agree_on_backend(launch, store, launch.size, name, check, None)
    if name == "mpi" and (reason := discovery.mpi_mismatch(launch)):
        raise BackendError(f"The back end 'mpi' cannot serve this job: {reason}.")
    # A job that has used only NCCL so far has had no reason to name Gloo's interface.
    hosts.choose_interface(store, launch.rank, launch.size, os.environ.get("MASTER_ADDR", ""))
    return name


def _new_carrier(backend: str, store: Store, options: Any, torchs_options: Any) -> ProcessGroup:
    """A plain group of the same ranks, for the calls that Inspan itself makes through torch.

    It has a tag of its own, so no search by ranks finds it. Its name sorts before any of torch's,
    so torch shuts it down last.
    """
    name, ranks = f"#{options.group_id}", options.global_ranks_in_group
    make: Any = distributed_c10d._new_process_group_helper
    carrier: ProcessGroup = make(
        *(options.group_size, options.group_rank, ranks, backend, store, name),
        backend_options=torchs_options,
        timeout=options.timeout,
        pg_tag=name,
    )[0]
    members = ranks or range(options.group_size)
    distributed_c10d._world.pg_group_ranks[carrier] = {each: i for i, each in enumerate(members)}
    # Its back ends are about to take the name of the group in front, and it with them.
    distributed_c10d._unregister_process_group(name)  # type: ignore[attr-defined, arg-type]
    return carrier
