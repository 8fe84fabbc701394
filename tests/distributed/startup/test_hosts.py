"""Finding rank 0's host, and watching the way to it. `hosts/` has real jobs on two."""

import os
import socket
import sys
from datetime import timedelta

import pytest
from torch.distributed import PrefixStore

from inspan.distributed import BackendError
from inspan.distributed.startup import hosts, keepalive, rendezvous

DOCKER = "127.0.0.1/8 172.17.0.1/16"


def first_host(identities, places=(), given="", interfaces=()):
    """As the ranks' answers decide it, which MPI would gather in this order."""
    rounds = iter([identities, ["a"], places, [given], interfaces])
    return hosts.first_host(lambda own: next(rounds))


def test_one_host_needs_only_loopback():
    assert first_host("aa") == "127.0.0.1"


@pytest.mark.parametrize("own", ["here", "elsewhere"])
def test_a_name_serves_if_it_leads_away_from_the_other_hosts(own):
    assert first_host("aab", [own, own, "elsewhere"], "192.0.2.9") == "a"


@pytest.mark.parametrize("places", [["here", "here"], ["here", ""], ["", "elsewhere"]])
def test_other_names_give_way_to_the_users_address_or_to_a_shared_subnet(places):
    shared = [f"{DOCKER} 198.51.100.1/24 192.0.2.1/24", f"{DOCKER} 192.0.2.2/24"]
    assert first_host("ab", places, "192.0.2.9", shared) == "192.0.2.9"
    assert first_host("ab", places, "", shared) == "192.0.2.1"
    assert first_host("ab", places, "localhost", shared) == "192.0.2.1"
    with pytest.raises(BackendError, match=r"'a', does not lead there.*Set \$MASTER_ADDR"):
        first_host("ab", places, "", [shared[0], f"{DOCKER} 203.0.113.2/24"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these options")
@pytest.mark.parametrize(("seconds", "limit"), [(0.5, 1000), (600, 600_000), (1e9, 2**31 - 1)])
def test_only_the_stores_connection_is_watched(seconds, limit, monkeypatch):
    def limit_of(connection):
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)

    listener = socket.create_server((hosts.LOOPBACK, 0))
    address = listener.getsockname()
    store = rendezvous._store(*address, listener, timedelta(seconds=30))
    monkeypatch.setattr(hosts, "is_loopback", lambda host: False)
    with (
        socket.create_server((hosts.LOOPBACK, 0)) as server,
        socket.create_connection(server.getsockname()) as other,
    ):
        socket.setdefaulttimeout(1)  # with which Python makes the sockets that it sees non-blocking
        try:
            keepalive.watch(PrefixStore("job", store), timedelta(seconds=seconds))
        finally:
            socket.setdefaulttimeout(None)
        found = keepalive._connections_to(*address)
        assert [(limit_of(it), os.get_blocking(it.fileno())) for it in found] == [(limit, True)]
        assert (limit_of(other), os.get_blocking(other.fileno())) == (0, True)
    assert store.add("key", 2) == 2
