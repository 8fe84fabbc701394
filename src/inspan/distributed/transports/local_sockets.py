"""A barrier between the ranks of one Linux host, over a Unix socket for each pair.

A flag in shared memory would be quicker by some microseconds. But sockets order memory on every
processor, let a waiting rank sleep, and tell it at once when a peer has died.
"""

import os
import secrets
import select
import socket
import time
from contextlib import suppress
from datetime import timedelta

from inspan.distributed.transports import HostTransport

_SPIN_SECONDS = 200e-6  # a few times what it costs to sleep and wake
_LONGEST_POLL_SECONDS = 3600.0  # `poll` counts milliseconds in a C int
_NAME_BYTES = _SECRET_BYTES = 16
_RANK_BYTES = 4


class SocketMesh:
    def __init__(self, bootstrap: HostTransport, timeout: timedelta) -> None:
        self.rank, self.size, self._timeout = bootstrap.rank, bootstrap.size, timeout
        self._links = _connect(bootstrap, timeout.total_seconds())
        self.peers = sorted(self._links)
        self._pollers = {peer: select.poll() for peer in self.peers}
        for peer, poller in self._pollers.items():
            poller.register(self._links[peer], select.POLLIN)

    def barrier(self, flag: bool = False, timeout: timedelta | None = None) -> bool:
        """Waits for all ranks, and returns whether any raised its flag."""
        token = b"\1" if flag else b"\0"
        try:
            for peer in self.peers:
                self._links[peer].send(token, socket.MSG_NOSIGNAL)
            for peer in self.peers:
                if not self._pollers[peer].poll(0):
                    self._await(peer, (timeout or self._timeout).total_seconds())
                if not (answer := self._links[peer].recv(1)):
                    raise ConnectionResetError
                flag |= answer == b"\1"
        except ConnectionError:
            raise ConnectionError(f"rank {peer} has failed or ended") from None
        return flag

    def broadcast_descriptor(self, own: int | None) -> int:
        """Gives every rank the file that rank 0 has open."""
        if own is not None:
            for link in self._links.values():
                socket.send_fds(link, [b"\0"], [own])
            return own
        self._await(0, self._timeout.total_seconds())
        _, descriptors, *_ = socket.recv_fds(self._links[0], 1, 1)
        if not descriptors:
            raise ConnectionError("rank 0 has failed or ended")
        return descriptors[0]

    def abort(self) -> None:
        """Unlike `close`, this reaches the peers even if a forked child holds the sockets too."""
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _await(self, peer: int, seconds: float) -> None:
        poll, start = self._pollers[peer].poll, time.monotonic()
        while (waited := time.monotonic() - start) < _SPIN_SECONDS:
            os.sched_yield()
            if poll(0):
                return
        while not poll(1000 * max(min(seconds - waited, _LONGEST_POLL_SECONDS), 0)):
            if (waited := time.monotonic() - start) >= seconds:
                raise TimeoutError(f"rank {peer} did not come within {seconds:g} s")


def _connect(bootstrap: HostTransport, seconds: float) -> dict[int, socket.socket]:
    """Each rank calls those before it. Anyone can find a listener, so callers show a secret."""
    rank, size, links = bootstrap.rank, bootstrap.size, {}
    name, secret = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_SECRET_BYTES)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(name))
        listener.listen(size)
        listener.settimeout(seconds)
        cards = memoryview(bootstrap.gather_bytes(name + secret))
        for peer in range(rank):
            card = cards[peer * (_NAME_BYTES + _SECRET_BYTES) :][: _NAME_BYTES + _SECRET_BYTES]
            links[peer] = socket.socket(socket.AF_UNIX)
            links[peer].connect(_address(bytes(card[:_NAME_BYTES])))
            links[peer].sendall(bytes(card[_NAME_BYTES:]) + rank.to_bytes(_RANK_BYTES))
        while len(links) < size - 1:
            link, _ = listener.accept()
            link.settimeout(seconds)
            greeting = link.recv(_SECRET_BYTES + _RANK_BYTES)
            if secrets.compare_digest(greeting[:_SECRET_BYTES], secret):
                links[int.from_bytes(greeting[_SECRET_BYTES:])] = link
            else:
                link.close()
    for link in links.values():
        link.settimeout(None)
    return links


def _address(name: bytes) -> str:
    """An abstract address, which leaves no file."""
    return f"\0inspan-{name.hex()}"
