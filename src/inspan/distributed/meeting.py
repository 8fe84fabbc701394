"""How ranks find each other: the store from which torch builds its default group."""

import ipaddress
import itertools
import os
import socket
from datetime import timedelta
from functools import partial

import torch.distributed as torch_distributed
from torch.distributed import PrefixStore, Store

from inspan.distributed.errors import BackendError
from inspan.distributed.launchers import Launch, first_slurm_host
from inspan.distributed.transports import mpi

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500  # torch's
_SLURM_PORTS = range(20000, 30000)  # below those that Linux hands out

_meetings = itertools.count()
# Kept, since a rank could otherwise join the old one just before rank 0 replaces it.
_stores: dict[tuple[str, int], Store] = {}


def meet(launch: Launch, needs_mpi: bool, timeout: timedelta) -> tuple[Store, int]:
    """The store, and the number of ranks."""
    host = os.environ.get("MASTER_ADDR")
    if needs_mpi or (launch.speaks_mpi and not (host and launch.size) and not mpi.obstacle()):
        return _meet_over_mpi(launch, timeout)
    if launch.size is None:
        raise BackendError(f"{launch.launcher} gives no size. Set $WORLD_SIZE, or install mpi4py.")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = _store(host or _default_host(launch), _port(), launch.size, None, timeout)
        return _fresh(store, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")), launch.size
    if launch.size == 1:
        return _lone_store(timeout), 1
    address = host or _default_host(launch), _port()
    if address not in _stores:
        listener = _listen(*address) if launch.rank == 0 else None
        _stores[address] = _store(*address, launch.size, listener, timeout)
    _stores[address].set_timeout(timeout)
    return _fresh(_stores[address], "0"), launch.size


def _lone_store(timeout: timedelta) -> Store:
    if hasattr(torch_distributed, "HashStore"):  # which Windows lacks
        return torch_distributed.HashStore()
    listener = _listen(_LOOPBACK, 0)
    return _store(_LOOPBACK, listener.getsockname()[1], 1, listener, timeout)


def _fresh(store: Store, attempt: str) -> Store:
    """A store outlives a group, and the next must not read that one's addresses."""
    return PrefixStore(f"inspan/{attempt}/{next(_meetings)}", store)


def _meet_over_mpi(launch: Launch, timeout: timedelta) -> tuple[Store, int]:
    world = mpi.world(timeout)
    if world.rank != launch.rank or launch.size not in (None, world.size):
        raise BackendError(
            f"{launch.launcher or 'No launcher'} made this rank {launch.rank} of {launch.size}, "
            f"but to MPI it is {world.rank} of {world.size}. Start the job with the mpiexec of the "
            "MPI that mpi4py loads, or use the back end 'gloo' with $MASTER_ADDR."
        )
    hosts = world.gather_text(socket.gethostname())
    host = _LOOPBACK if len(set(hosts)) == 1 else hosts[0]
    listener = _listen(host, 0) if world.rank == 0 else None
    port = int(world.gather_text(str(listener.getsockname()[1]) if listener else "")[0])
    world.close()
    return _store(host, port, world.size, listener, timeout), world.size


def _default_host(launch: Launch) -> str:
    if launch.local_size == launch.size or os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return _LOOPBACK
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        return first_slurm_host(nodes)
    raise BackendError(
        f"{launch.launcher} does not say where rank 0 is. Set $MASTER_ADDR to its host"
        + ", or install mpi4py." * launch.speaks_mpi
    )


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
    """A job on one host is not opened to the network, as torch's own store would be."""
    try:
        if host == "localhost" or _is_loopback(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise BackendError(
            f"Rank 0 cannot listen on port {port} ({error.strerror}). Set $MASTER_PORT to another."
        ) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _store(
    host: str, port: int, size: int, listener: socket.socket | None, timeout: timedelta
) -> Store:
    descriptor = listener.detach() if listener else None
    arguments = host, port, size, bool(listener), timeout
    connect = partial(torch_distributed.TCPStore, *arguments, master_listen_fd=descriptor)
    try:
        return connect(use_libuv=os.environ.get("USE_LIBUV") != "0")
    except RuntimeError as error:
        if "use_libuv" not in str(error):  # torch for Windows is built without it
            raise
        return connect(use_libuv=False)
