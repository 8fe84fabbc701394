"""The rendezvous: connecting all ranks to the store from which torch builds its default group."""

import itertools
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as torch_distributed
from torch.distributed import PrefixStore, Store

from inspan.distributed.errors import BackendError
from inspan.distributed.startup import discovery, handshake, hosts, keepalive
from inspan.distributed.startup.launchers import Launch, first_slurm_host
from inspan.distributed.transports import mpi, mpi_probe

_DEFAULT_PORT = 29500  # torch's
_SLURM_PORTS = range(20000, 30000)  # below Linux's ephemeral ports

_rendezvous_numbers = itertools.count()
# Stores are reused. Otherwise a rank could join an old one just before rank 0 replaces it.
_stores: dict[tuple[str, int], Store] = {}


def connect(launch: Launch, needs_mpi: bool, timeout: timedelta) -> tuple[Store, int]:
    """Returns the store and the world size."""
    host = os.environ.get("MASTER_ADDR")
    # This precedes any new socket, which could reuse the descriptor of a closed `$PMI_FD`.
    no_mpi = mpi_probe.why_unavailable() if launch.speaks_mpi else None
    if needs_mpi or (launch.speaks_mpi and not (host and launch.size) and not no_mpi):
        if not (no_mpi := discovery.mpi_mismatch(launch)):
            return _connect_over_mpi(timeout)
        if needs_mpi:
            raise BackendError(f"The back end 'mpi' cannot serve this job: {no_mpi}.")
    mpi_note = f" MPI cannot tell: {no_mpi}." if no_mpi else ""
    if launch.size is None:
        raise BackendError(f"{launch.launcher} gives no size. Set $WORLD_SIZE.{mpi_note}")
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if launch.size == 1 and not has_agent:
        return _single_process_store(timeout), 1
    if not (host := host or _default_host(launch)):
        raise BackendError(
            f"{launch.launcher} does not say where rank 0 is. "
            f"Set $MASTER_ADDR to its host.{mpi_note}"
        )
    if (address := (host, _port())) not in _stores:
        listener = _listen(*address) if launch.rank == 0 and not has_agent else None
        _stores[address] = _store(*address, listener, timeout)
    _stores[address].set_timeout(timeout)
    keepalive.watch(_stores[address], timeout)
    if has_agent:  # torchrun's agent assigns the ranks, so they need no check
        store = _namespaced(_stores[address], os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    else:
        store = _namespaced(_stores[address], "0")
        handshake.register_rank(store, launch.rank, launch.size)
    hosts.choose_interface(store, launch.rank, launch.size, host)
    return store, launch.size


def unused_part(store: Store, rank: int, members: Sequence[int]) -> Store:
    """A part of a store from torch that holds no keys of an earlier group. All members call it.

    Each counts its own visits. Those differ after a restart, or in a group of other members.
    """
    key = f"inspan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{hash(tuple(members))}"
    return PrefixStore(f"{key}/{store.add(f'{key}/visits/{rank}', 1)}", store)


def _single_process_store(timeout: timedelta) -> Store:
    if hasattr(torch_distributed, "HashStore"):  # which Windows lacks
        return torch_distributed.HashStore()
    listener = _listen(hosts.LOOPBACK, 0)
    return _store(hosts.LOOPBACK, listener.getsockname()[1], listener, timeout)


def _namespaced(store: Store, attempt: str) -> Store:
    """A store outlives its group, and the next group must not read the stale addresses in it."""
    return PrefixStore(f"inspan/{attempt}/{next(_rendezvous_numbers)}", store)


def _connect_over_mpi(timeout: timedelta) -> tuple[Store, int]:
    world = mpi.world(timeout)
    host = hosts.first_host(world.gather_text)
    listener = _listen(host, 0) if world.rank == 0 else None
    port = int(world.gather_text(str(listener.getsockname()[1]) if listener else "")[0])
    world.close()
    store = _store(host, port, listener, timeout)
    keepalive.watch(store, timeout)
    hosts.choose_interface(store, world.rank, world.size, host)
    return store, world.size


def _default_host(launch: Launch) -> str:
    if launch.local_size == launch.size or os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return hosts.LOOPBACK
    return first_slurm_host(os.environ.get("SLURM_STEP_NODELIST", ""))


def _port() -> int:
    if text := os.environ.get("MASTER_PORT", "").strip():
        if not (text.isdecimal() and 0 < int(text) < 1 << 16):
            raise BackendError(f"Expected $MASTER_PORT to be from 1 to 65535, but it is {text!r}.")
        return int(text)
    job, step = (os.environ.get(f"SLURM_{name}_ID", "") for name in ("JOB", "STEP"))
    if job.isdecimal() and step.isdecimal():  # jobs that share a host must not share a port
        return _SLURM_PORTS[(97 * int(job) + int(step)) % len(_SLURM_PORTS)]
    return _DEFAULT_PORT


def _listen(host: str, port: int) -> socket.socket:
    """A job on one host listens only on loopback, whereas torch's store would listen on all."""
    try:
        if hosts.is_loopback(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise BackendError(
            f"Rank 0 cannot listen on port {port} ({error.strerror}). Set $MASTER_PORT to another."
        ) from None


def _store(host: str, port: int, listener: socket.socket | None, timeout: timedelta) -> Store:
    """It gets no world size, or it would wait for all ranks before they could compare that size."""
    descriptor = listener.detach() if listener else None
    arguments = host, port, None, bool(listener), timeout
    open_store = partial(torch_distributed.TCPStore, *arguments, master_listen_fd=descriptor)
    try:
        return open_store(use_libuv=os.environ.get("USE_LIBUV") != "0")
    except RuntimeError as error:
        if "use_libuv" not in str(error):  # torch for Windows is built without it
            raise
        return open_store(use_libuv=False)
