"""Choosing the network interface through which Gloo reaches the other hosts."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
from torch.distributed import Store

from inspan.distributed.startup.handshake import gather_text
from inspan.distributed.transports import host_identity

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def choose_interface(store: Store, rank: int, size: int, first_host: str) -> None:
    """Sets $GLOO_SOCKET_IFNAME if the other hosts could not reach Gloo's default address.

    Gloo listens where this host's name resolves to, which on Debian is the loopback interface.
    """
    own = _source_towards(first_host)
    records = gather_text(store, "host", rank, size, f"{own or ''} {host_identity()}")
    pairs = (each.split(" ", 1) for each in records)
    here = records[rank].split(" ", 1)[1]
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
    """This host's source address on the route to `host`. Connecting a UDP socket sends nothing."""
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
