"""Checking that ranks make the same call, in one exchange of 16 bytes."""

import hashlib
import struct
from collections.abc import Iterable
from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from inspan.core.views import describe
from inspan.distributed.errors import MismatchError
from inspan.distributed.transports import HostTransport

_RECORD = struct.Struct("<2Q")
_MODULUS = 1 << 64
_MAX_KINDS_SHOWN = 16


class Claim(NamedTuple):
    """What one rank says that it is about to do."""

    common: str  # which must be the same on all
    own: str = ""  # which is only shown
    balance: int = 0  # which must add up to 0


def claimed(tensor: Tensor) -> str:
    """As in torch, a scalar goes with an array of one element."""
    return describe(tensor if tensor.dim() else tensor.detach()[None])


def balance(rank: int, sent: Iterable[object], expected: Iterable[object]) -> int:
    """Each part counts for its sender and against its receiver, so parts that match cancel."""
    credit = sum(_digest(f"{rank} {peer} {part}") for peer, part in enumerate(sent))
    debit = sum(_digest(f"{peer} {rank} {part}") for peer, part in enumerate(expected))
    return (credit - debit) % _MODULUS


def agree(transport: HostTransport, claim: Claim, timeout: timedelta | None = None) -> None:
    record = _RECORD.pack(_digest(claim.common), claim.balance)
    records = transport.gather_bytes(record, timeout)
    if not claim.balance and records == record * transport.size:
        return
    digests, balances = zip(*_RECORD.iter_unpack(records), strict=True)
    if len(set(digests)) > 1 or sum(balances) % _MODULUS:
        raise MismatchError(report(transport.gather_text(claim.common + claim.own)))


def report(calls: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, call in enumerate(calls):
        ranks.setdefault(call, []).append(rank)
    lines = [f"\n  {_named(those)}: {call}" for call, those in ranks.items()]
    rest = f"\n  and {len(lines) - _MAX_KINDS_SHOWN} more" * (len(lines) > _MAX_KINDS_SHOWN)
    return (
        f"The group's ranks made calls that do not match:{''.join(lines[:_MAX_KINDS_SHOWN])}{rest}"
    )


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


@lru_cache(maxsize=1024)
def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())
