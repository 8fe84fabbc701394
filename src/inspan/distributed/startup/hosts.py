"""How hosts reach each other: the address of the first, and the network interface for Gloo."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Interface, ip_address
from itertools import chain, compress

import psutil
from torch.distributed import PrefixStore, Store, TCPStore

from inspan.distributed.errors import BackendError
from inspan.distributed.startup.handshake import gather_text
from inspan.distributed.transports import host_identity

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def tcp_store_of(store: Store) -> TCPStore | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def first_host(gather: Callable[[str], list[str]]) -> str:
    """Where all ranks can reach rank 0. They call it together, and `gather` all-gathers a text.

    A launcher needs no host names to start a job, so they may be unknown elsewhere, or all alike.
    """
    identities = gather(host_identity())
    is_far = [each != identities[0] for each in identities]
    if not any(is_far):
        return LOOPBACK
    name = gather(socket.gethostname())[0]
    places = gather(_place_of(name))
    if all(places) and "here" not in compress(places, is_far):
        return name
    if (given := gather(os.environ.get("MASTER_ADDR", ""))[0]) and not is_loopback(given):
        return given
    records = gather(" ".join(map(str, _interfaces())))
    interfaces = [[*map(IPv4Interface, each.split())] for each in records]
    if address := _shared_address(interfaces[0], [*compress(interfaces, is_far)]):
        return address
    raise BackendError(
        f"The name of rank 0's host, {name!r}, does not lead there from all others, and they share "
        "no subnet with it. Set $MASTER_ADDR to its address."
    )


def choose_interface(store: Store, rank: int, size: int, store_host: str) -> None:
    """Sets $GLOO_SOCKET_IFNAME if the other hosts could not reach Gloo's default address.

    Gloo listens where this host's name resolves to, which on Debian is the loopback interface.
    """
    server = tcp_store_of(store)
    own = _source_towards(server.host if server else store_host)
    record = f"{own or socket.gethostname()} {host_identity()}"
    records = gather_text(store, "host", rank, size, record)
    pairs = (each.split(" ", 1) for each in records)
    here = records[rank].split(" ", 1)[1]
    others = [address for address, host in pairs if host != here]
    if not others or os.environ.get(INTERFACE_VARIABLE) or _has_a_reachable_name():
        return
    # On rank 0's own host, its name may lead to the loopback interface too. A file has no host.
    address = own or next(filter(None, map(_source_towards, others)), None)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ[INTERFACE_VARIABLE] = name  # torch's groups take no other setting
            return


def _place_of(name: str) -> str:
    """Whether a name leads "here" or "elsewhere". For an unknown one, the text is empty."""
    found, own = [each for _, each in resolve(name)], {str(each.ip) for each in _interfaces()}
    if any(is_loopback(each) or each in own for each in found):
        return "here"
    return "elsewhere" if found else ""


def _interfaces() -> list[IPv4Interface]:
    entries = chain.from_iterable(psutil.net_if_addrs().values())
    return [
        IPv4Interface(f"{each.address}/{each.netmask or 32}")
        for each in entries
        if each.family == socket.AF_INET
    ]


def _shared_address(first: list[IPv4Interface], others: list[list[IPv4Interface]]) -> str | None:
    """An address of `first` in a subnet of each other host.

    One that another host has too belongs to a network inside each, such as Docker's bridge.
    """
    taken = {each.ip for host in others for each in host}
    for address in (each.ip for each in first if each.ip not in taken and not each.is_loopback):
        if all(any(address in each.network for each in host) for host in others):
            return str(address)
    return None


def _source_towards(host: str) -> str | None:
    """This host's source address on the route to `host`. Connecting a UDP socket sends nothing."""
    for family, address in resolve(host):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            source: str = probe.getsockname()[0].partition("%")[0]
            return None if is_loopback(source) else source
    return None


def _has_a_reachable_name() -> bool:
    """Gloo takes the name's first address that is this host's, or else the loopback interface."""
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    for _, address in resolve(socket.gethostname()):
        if is_loopback(address) or address in own:
            return not is_loopback(address)
    return False


def resolve(host: str) -> list[tuple[int, str]]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [(family, str(address[0])) for family, *_, address in found]
