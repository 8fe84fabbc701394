"""Comparing the ranks' calls before any data moves.

Each rank describes its call by a signature, and all exchange 16 bytes of digests. The texts are
exchanged only after a mismatch, for the error message.
"""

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


class CallSignature(NamedTuple):
    """One rank's description of the collective that it is about to run."""

    common: str  # must be equal on all ranks
    detail: str = ""  # only appears in the error message
    checksum: int = 0  # must add up to 0 over the ranks, modulo 2⁶⁴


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
    transport: HostTransport, signature: CallSignature, timeout: timedelta | None = None
) -> None:
    """Waits for all ranks, and raises `MismatchError` on each unless their signatures match."""
    record = _RECORD.pack(_digest(signature.common), signature.checksum)
    records = transport.gather_bytes(record, timeout)
    if not signature.checksum and records == record * transport.size:
        return
    digests, checksums = zip(*_RECORD.iter_unpack(records), strict=True)
    if len(set(digests)) > 1 or sum(checksums) % _MODULUS:
        raise MismatchError(
            _mismatch_message(transport.gather_text(signature.common + signature.detail))
        )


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
