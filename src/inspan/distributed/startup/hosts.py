"""Which ranks share a host, and by which interface Gloo reaches the others."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil
from torch.distributed import Store

from inspan.distributed.startup.handshake import gather_text

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def identity() -> str:
    """The same for processes that share a loopback interface. Clones of a host share its name."""
    marks = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        marks.append(str(Path("/proc/self/ns/net").readlink()))
    return " ".join(marks)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def choose_interface(store: Store, rank: int, size: int, first_host: str) -> None:
    """Gloo listens where this host's name points, which on Debian is the loopback interface.

    If other hosts could not reach that, this sets the interface that leads to them.
    """
    own = _source_towards(first_host)
    told = gather_text(store, "host", rank, size, f"{own or ''} {identity()}")
    pairs = (each.split(" ", 1) for each in told)
    here = told[rank].split(" ", 1)[1]
    others = [address for address, host in pairs if host != here]
    if not others or os.environ.get(INTERFACE_VARIABLE) or _has_a_reachable_name():
        return
    # On rank 0's own host, its name may lead to the loopback interface too.
    address = own or next(filter(None, map(_source_towards, filter(None, others))), None)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ[INTERFACE_VARIABLE] = name  # torch's groups take no other setting
            return


def _source_towards(host: str) -> str | None:
    """This host's address on the route there. Connecting a datagram socket sends nothing."""
    for family, address in _resolve(host):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            source: str = probe.getsockname()[0].partition("%")[0]
            return None if is_loopback(source) else source
    return None


def _has_a_reachable_name() -> bool:
    """Gloo takes the name's first address that is this host's, or else the loopback interface."""
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    for _, address in _resolve(socket.gethostname()):
        if is_loopback(address) or address in own:
            return not is_loopback(address)
    return False


def _resolve(host: str) -> list[tuple[int, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [(family, str(address[0])) for family, *_, address in found]
