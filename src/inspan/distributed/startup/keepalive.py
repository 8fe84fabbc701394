"""Making calls to a store fail when its host has vanished.

Torch's client waits for an answer with no time limit, even to cancel a wait that has timed out. A
host that loses its power or its link closes no connection, so only TCP itself can end that wait.
"""

import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from torch.distributed import Store

from inspan.distributed.startup import hosts

_MAX_PROBE_SECONDS = 60
_MAX_MILLISECONDS = (1 << 31) - 1


def watch(store: Store, timeout: timedelta) -> None:
    """Has Linux drop this process's connections to `store` once its host is silent for `timeout`.

    The host's kernel answers the probes, so a rank 0 that is merely busy is not given up.
    """
    server = hosts.tcp_store_of(store)
    if sys.platform != "linux" or not server or hosts.is_loopback(server.host):
        return
    seconds = math.ceil(timeout.total_seconds())
    between_probes = min(math.ceil(seconds / 4), _MAX_PROBE_SECONDS)
    for connection in _connections_to(server.host, server.port):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, between_probes),
            (socket.TCP_KEEPINTVL, between_probes),
            (socket.TCP_USER_TIMEOUT, min(1000 * seconds, _MAX_MILLISECONDS)),
        ):
            with suppress(OSError):  # sandboxes that emulate Linux lack some
                connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _connections_to(host: str, port: int) -> Iterator[socket.socket]:
    """Torch does not give out its socket, so it is looked for among this process's files."""
    peers = {(address, port) for _, address in hosts.resolve(host)}
    # With this type, Python leaves the blocking mode alone, which a duplicate shares with torch's.
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    for path in filter(Path.is_socket, Path("/proc/self/fd").glob("*")):
        with (
            suppress(OSError),  # it may be unconnected, or have been closed since
            socket.socket(type=kind, fileno=os.dup(int(path.name))) as connection,
        ):
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                address, its_port = connection.getpeername()[:2]
                if (address.removeprefix("::ffff:"), its_port) in peers:
                    yield connection
