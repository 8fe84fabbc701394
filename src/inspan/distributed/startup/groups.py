"""Joining and leaving a job, and making groups of its ranks."""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch.distributed import ProcessGroup, Store

from inspan.core.errors import InspanError
from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.distributed.errors import BackendError, CommunicationError
from inspan.distributed.runtime import binding, communicator
from inspan.distributed.runtime.communicator import DEFAULT_TIMEOUT, communicator_of
from inspan.distributed.startup import attachment, discovery, keepalive, rendezvous
from inspan.distributed.startup.hosts import INTERFACE_VARIABLE
from inspan.distributed.startup.launchers import Launch, read_launch
from inspan.distributed.team.world import World
from inspan.distributed.transports import mpi

Seconds = timedelta | float

_world: World | None = None


def init(
    backend: str | None = None, check: bool | None = None, timeout: Seconds = DEFAULT_TIMEOUT
) -> World:
    """Joins the job that a launcher started, or makes a job of this process alone.

    It creates torch's default group too, or adopts one that exists. Calling it again gives the same
    world.

    Args:
        backend: "nccl", "xccl", "gloo", "mpi" or "ccl". By default the best that is available.
            "inspan" takes that too, and sends torch's own calls through it as well.
        check: Whether ranks compare their calls. By default $INSPAN_CHECK, else yes on the host and
            no over NCCL or XCCL.
        timeout: How long a rank waits for the others, as a timedelta or in seconds. A group that
            exists keeps its own.

    Raises:
        BackendError: The back end is not available, or the ranks' settings differ.
        CommunicationError: Not all ranks joined within the timeout.

    Example:
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")  # with no launcher, this process is the whole job
        >>> world.rank, world.size, world.backend
        (0, 1, 'gloo')
        >>> dist.destroy_process_group()
    """
    global _world
    name, limit = None if backend is None else str(backend).lower(), _as_timedelta(timeout)
    if not isinstance(check, bool | None):
        raise TypeError(f"Expected check to be True, False or None, but got {check!r}.")
    if not torch_distributed.is_initialized():
        if name != "inspan":
            return _start(name, check, limit, {})
        torch_distributed.init_process_group(name, timeout=limit)
    if not (_world and _world._communicator is communicator_of(None)):
        _world = _adopt()
    is_ours_too = name == "inspan" == torch_distributed.get_backend()
    if name not in (None, _world.backend) and not is_ours_too:
        raise BackendError(
            f"This process already uses {_world.backend!r}, so it cannot start {name!r}. "
            "Call destroy_process_group() first."
        )
    if check is not None:
        _world._communicator.check = check
    return _world


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Store | None = None,
    *arguments: Any,
    **options: Any,
) -> None:
    """As torch's, but it also knows "mpi" and "ccl", and every launcher that `init` does.

    Args:
        backend: As for `init`. Torch's other names are passed on to it.
        init_method: The URL of a rendezvous. By default the launcher's variables are read.
        timeout: How long a rank waits for the others.
        world_size: The number of ranks. By default the launcher's.
        rank: This process's rank. By default the launcher's.
        store: A store for the rendezvous, in place of `init_method`.
        *arguments: Torch's `group_name`, `pg_options` and `device_id`.
        **options: The same by keyword, and any other of torch's.
    """
    if torch_distributed.is_initialized():
        raise ValueError("The default group exists already. Call destroy_process_group() first.")
    name = None if backend is None else str(backend).lower()
    options |= dict(zip(("group_name", "pg_options", "device_id"), arguments, strict=False))
    joining = {"init_method": init_method, "world_size": world_size, "rank": rank, "store": store}
    is_explicit = init_method not in (None, "env://") or store is not None or rank >= 0
    if name in ("mpi", "ccl") or (name in (None, *discovery.NAMES) and not is_explicit):
        options |= joining if is_explicit and name != "mpi" else {"world_size": world_size}
        _start(name, None, _as_timedelta(timeout or DEFAULT_TIMEOUT), options)
        return
    if name in discovery.NAMES:
        discovery.require(name)
    torch_distributed.init_process_group(backend, timeout=timeout, **joining, **options)  # type: ignore[arg-type]
    shut_down_at_exit()


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Waits for the calls in flight, and then destroys a process group.

    Args:
        group: The one to destroy. By default all, after which `init` may be called again.
    """
    global _world
    if group is None or group is torch_distributed.group.WORLD:
        _world = None
        binding.bind(None)
        communicator.close(None)
    elif isinstance(group, ProcessGroup):
        communicator.close(group)
    torch_distributed.destroy_process_group(group)


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    *arguments: Any,
    **options: Any,
) -> ProcessGroup:
    """Makes a process group of some ranks. As in torch, all ranks of the job call it.

    Args:
        ranks: The global ranks in the group. By default all.
        timeout: How long a rank waits for the others. By default that of the job.
        backend: By default that of the job. It can be "mpi" or "ccl" only if the job's is.
        *arguments: Torch's further arguments, from `pg_options` on.
        **options: The same by keyword.

    Returns:
        The group. A rank outside it gets torch's placeholder, on which calls only warn.
    """
    default = communicator_of(None)
    assert default is not None
    name = default.backend if backend is None else str(backend).lower()
    if name in ("mpi", "ccl"):
        if name != default.backend:
            raise BackendError(f"A group can use {name!r} only if the whole job does.")
        backend = None
    limit = _as_timedelta(timeout or default.timeout)
    group: ProcessGroup = torch_distributed.new_group(ranks, limit, backend, *arguments, **options)
    if type(group) is ProcessGroup:  # a group of the back end "inspan" is attached already
        attachment.attach(group, name, default.check, limit, default)
    return group


def _start(
    name: str | None, check: bool | None, timeout: timedelta, options: dict[str, Any]
) -> World:
    global _world
    launch = read_launch(os.environ)
    if name:
        discovery.require(name)
    device, device_id = None, options.get("device_id")
    try:
        if "rank" not in options:
            store, size = rendezvous.connect(launch, name == "mpi", timeout)
            if options.get("world_size", -1) not in (-1, size):
                raise BackendError(
                    f"world_size is {options['world_size']}, but the job has {size}. Give rank= "
                    "too, or set $RANK and $WORLD_SIZE."
                )
            options = options | {"store": store, "rank": launch.rank, "world_size": size}
            name, device = attachment.agree_on_backend(launch, store, size, name, check, device_id)
            binding.bind(device)
        assert name is not None
        torch_distributed.init_process_group(
            attachment.torch_backend(name), timeout=timeout, **options
        )
        if device is None:  # torch made the rendezvous, so only now is there a store
            binding.bind(device := _device_in_default_group(None))
    except InspanError:
        raise
    except (RuntimeError, TimeoutError) as error:
        raise_if_out_of_memory(error)
        raise CommunicationError(_timeout_message(launch, timeout, error)) from error
    group = torch_distributed.group.WORLD
    assert group is not None
    try:
        _world = World(attachment.attach(group, name, check, timeout, None), name, device)
    except BaseException:
        destroy_process_group()
        raise
    shut_down_at_exit()
    return _world


def _adopt() -> World:
    """A `World` for a default group that torch's own `init_process_group` made."""
    default = communicator_of(None)
    assert default is not None
    keepalive.watch(torch_distributed.distributed_c10d._get_default_store(), default.timeout)
    for kind, transport in default.gpu_transports.items():
        binding.bind(device := _device_in_default_group(kind))
        return World(default, default.backend or transport.name, device)
    return World(default, default.backend or "gloo", _device_in_default_group(None))


def _device_in_default_group(kind: str | None) -> torch.device:
    group: Any = torch_distributed.group.WORLD
    launch, rank = read_launch(os.environ), group.rank()
    local_rank = launch.local_rank if launch.launcher else rank  # as under torch's `spawn`
    store = rendezvous.unused_part(group.get_group_store(), rank, range(group.size()))
    return binding.choose_device(store, rank, group.size(), local_rank, kind, group.bound_device_id)


def shut_down_at_exit() -> None:
    atexit.unregister(_shut_down)
    atexit.register(_shut_down)


def _shut_down() -> None:
    """Completes what is in flight. Threads of Gloo that outlive the interpreter could abort it."""
    if mpi.is_crashing():
        communicator.await_futures()
    elif torch_distributed.is_initialized():
        destroy_process_group()


def _timeout_message(launch: Launch, timeout: timedelta, cause: Exception) -> str:
    return (
        f"Rank {launch.rank} of {launch.size} did not meet all the "
        f"others within {timeout.total_seconds():g} s. Check that they run, and agree on "
        f"$MASTER_ADDR and $MASTER_PORT. Between hosts, ${INTERFACE_VARIABLE} may have to name "
        f"the network interface. The cause: {cause}"
    )


def _as_timedelta(timeout: Seconds) -> timedelta:
    if isinstance(timeout, bool) or not isinstance(timeout, timedelta | int | float):
        raise TypeError(f"Expected timeout to be a timedelta or seconds, but got {timeout!r}.")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not 0.001 <= seconds <= 1e9:
        raise ValueError(f"Expected a timeout from 0.001 to 1e9 seconds, but got {timeout!r}.")
    return timedelta(seconds=seconds)
