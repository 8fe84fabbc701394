"""Comparing the ranks' calls before any data moves.

Each rank describes its call by a signature, and all exchange 16 bytes of digests. The texts are
exchanged only after a mismatch, for the error message. Where a round is slow, the terms of a small
sum travel with the digests.
"""

import hashlib
import struct
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.core.out_of_memory import is_out_of_memory
from inspan.core.views import describe
from inspan.distributed.errors import MismatchError
from inspan.distributed.transports import HostTransport, Transport, add_in_order

_RECORD = struct.Struct("<2Q")
_MODULUS = 1 << 64
_MAX_KINDS_SHOWN = 16


class CallSignature(NamedTuple):
    """One rank's description of the collective that it is about to run."""

    common: str  # must be equal on all ranks
    detail: str = ""  # only appears in the error message
    checksum: int = 0  # must add up to 0 over the ranks, modulo 2⁶⁴

    def over(self, transport: str) -> "CallSignature":
        return self._replace(common=f"{self.common} over {transport}")


class CheckingTransport:
    """A `Transport` that runs a check just before its first transfer.

    By then a call has copied its views and allocated most of its buffers. So a rank that fails at
    those can still tell the others, and the group stays usable.
    """

    def __init__(self, transport: Transport, check: Callable[[bytes], bytes]) -> None:
        self.rank, self.size = transport.rank, transport.size
        self.on_host, self.summable = transport.on_host, transport.summable
        self.has_begun = False
        self._transport, self._check = transport, check

    def begin(self, rider: bytes = b"") -> bytes:
        """Returns all ranks' records, unless the check has run before."""
        has_begun, self.has_begun = self.has_begun, True
        return b"" if has_begun else self._check(rider)

    def sum(self, tensor: Tensor) -> None:
        if self.has_begun or tensor.nbytes > self._transport.rider_bytes:
            self.begin()
            self._transport.sum(tensor)
            return
        records = bytearray(self.begin(tensor.numpy().tobytes()))
        rows = torch.frombuffer(records, dtype=tensor.dtype).view(self.size, -1)
        add_in_order(rows.narrow(1, _RECORD.size // tensor.itemsize, len(tensor)), tensor)

    def __getattr__(self, transfer: str) -> Any:
        self.begin()
        return getattr(self._transport, transfer)


def refusal(name: str, error: Exception) -> CallSignature:
    """The signature of a call that this rank cannot make.

    An allocator's message is not sent, since the others would take it for a sign that they had run
    out of memory themselves.
    """
    reason = "it ran out of memory" if is_out_of_memory(error) else error
    return CallSignature(f"{name}, refused", f": {reason}")


def tensor_signature(tensor: Tensor) -> str:
    """Its dtype and shape. As in torch, a scalar matches a tensor of shape [1]."""
    return describe(tensor if tensor.dim() else tensor.detach()[None])


def pairwise_checksum(rank: int, sent: Iterable[object], expected: Iterable[object]) -> int:
    """For an all-to-all, in which no rank knows the sizes between the others.

    Each part's digest is added by its sender and subtracted by its receiver. So the ranks'
    checksums add up to 0 if every part is sent as it is expected.
    """
    credit = sum(_digest(f"{rank} {peer} {part}") for peer, part in enumerate(sent))
    debit = sum(_digest(f"{peer} {rank} {part}") for peer, part in enumerate(expected))
    return (credit - debit) % _MODULUS


def compare_signatures(
    transport: HostTransport,
    signature: CallSignature,
    timeout: timedelta | None = None,
    rider: bytes = b"",
) -> bytes:
    """Waits for all ranks, and raises `MismatchError` on each unless their signatures match.

    It returns their records. Each has one length, whatever the call, and ends with its `rider`.
    """
    head = _RECORD.pack(_digest(signature.common), signature.checksum)
    record = head + rider.ljust(transport.rider_bytes)
    records = transport.gather_bytes(record, timeout)
    if signature.checksum or records != record * transport.size:
        starts = range(0, len(records), len(record))
        digests, checksums = zip(*(_RECORD.unpack_from(records, at) for at in starts), strict=True)
        if len(set(digests)) > 1 or sum(checksums) % _MODULUS:
            calls = transport.gather_text(signature.common + signature.detail)
            raise MismatchError(_mismatch_message(calls))
    return records


def _mismatch_message(calls: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, call in enumerate(calls):
        ranks.setdefault(call, []).append(rank)
    lines = [f"\n  {_rank_list(those)}: {call}" for call, those in ranks.items()]
    rest = f"\n  and {len(lines) - _MAX_KINDS_SHOWN} more" * (len(lines) > _MAX_KINDS_SHOWN)
    return (
        f"The group's ranks made calls that do not match:{''.join(lines[:_MAX_KINDS_SHOWN])}{rest}"
    )


def _rank_list(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


@lru_cache(maxsize=1024)
def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
