"""Copying the bits of arrays: ciphertexts, or in a trace the signals that stand for them."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NoReturn, Protocol

import numpy as np

from inspan.core.out_of_memory import require_host_memory
from inspan.fhe.circuits.netlist import FALSE
from inspan.fhe.circuits.operands import Encrypted
from inspan.fhe.scheme import capacity
from inspan.fhe.scheme.encryption import with_false
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList

PADDING = -1  # in place of an index, it asks `padded` for a false bit

_SIGNAL_BYTES = 64  # a signal, with the indices and the copies that tracing makes of it


class Recorder(Protocol):
    """What storage needs of a `Trace`, which is built on the arrays."""

    def signals(self, lwe_list: LweList, indices: np.ndarray) -> np.ndarray: ...


class _Active(threading.local):
    """Not a context variable, whose copies would reach other threads and outlive the call."""

    trace: Any = None  # the one that this thread is recording


active = _Active()


class SignalList(LweList):
    """Stands for ciphertexts that a trace has yet to compute, so arrays work on it unchanged."""

    def __init__(self, identity: Identity, signals: np.ndarray) -> None:
        self.identity, self._signals, self._trace = identity, signals, _recorder()

    def __getattr__(self, name: str) -> NoReturn:
        _refuse_reading()  # all that it lacks of an `LweList` is the ciphertexts

    def __len__(self) -> int:
        return len(self._signals)

    def signals(self, indices: np.ndarray) -> np.ndarray:
        if _recorder() is not self._trace:
            _refuse_reading()
        return np.asarray(self._signals[indices])

    def take_over(self, other: LweList) -> None:
        self.write(np.arange(len(self)), other, np.arange(len(other)))

    def write(self, indices: np.ndarray, source: LweList, source_indices: np.ndarray) -> None:
        if _recorder() is not self._trace:
            _refuse_reading()
        self._signals[indices] = self._trace.signals(source, source_indices)


def is_tracing() -> bool:
    return active.trace is not None


def require_capacity(identity: Identity, count: int) -> None:
    """Refuses an array of so many bits if it cannot fit. In a trace it has no ciphertexts."""
    if not is_tracing():
        return capacity.require_capacity(identity.parameters, count)
    capacity.check_count(count)
    return require_host_memory(count * _SIGNAL_BYTES, f"{count:,} traced bits", capacity.USE_FEWER)


def check_writable(lwe_list: LweList) -> None:
    """A trace reads its inputs only when it runs, so they must not change before then."""
    if is_tracing() and not isinstance(lwe_list, SignalList):
        raise TypeError(
            "A function under fhe.jit cannot write to an encrypted array that it did not make, "
            "such as an argument. Write to x.copy(), or use x = x + y in place of x += y."
        )


def gathered(identity: Identity, lists: Sequence[LweList], indices: np.ndarray) -> LweList:
    """Copies these bits of lists that are laid end to end."""
    if not is_tracing():
        return (joined(identity, lists) if lists[1:] else lists[0]).gather(indices)
    starts = np.array([0, *accumulate(map(len, lists))])
    signals = np.empty(len(indices), np.int64)
    for owner, places in grouped(np.searchsorted(starts, indices, "right") - 1):
        signals[places] = _recorder().signals(lists[owner], indices[places] - starts[owner])
    return SignalList(identity, signals)


def padded(lwe_list: LweList, indices: np.ndarray) -> LweList:
    """Copies these bits, with false wherever the index is `PADDING`."""
    indices = indices.ravel()
    are_bits = indices != PADDING
    if not is_tracing():
        lwe_list, false = with_false(lwe_list)
        return lwe_list.gather(np.where(are_bits, indices, false))
    signals = np.full(len(indices), FALSE, np.int64)
    signals[are_bits] = _recorder().signals(lwe_list, indices[are_bits])
    return SignalList(lwe_list.identity, signals)


def resized(integers: Encrypted, width: int, signed: bool) -> LweList:
    """Copies each integer, truncated or extended to `width` bits. This takes no gate."""
    indices = integers.array[..., :width]
    fill = indices[..., -1:] if signed else np.full_like(indices[..., -1:], PADDING)
    extension = fill.repeat(width - indices.shape[-1], -1)
    return padded(integers.lwe_list, np.concatenate([indices, extension], -1))


def joined(identity: Identity, lists: Sequence[LweList]) -> LweList:
    """Lays lists of ciphertexts end to end, with no copy."""
    return LweList(identity, [shard for each in lists for shard in each.shards])


def grouped(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Returns each distinct one of these flat keys, with its positions."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def _recorder() -> Recorder:
    recorder: Recorder | None = active.trace
    return _refuse_reading() if recorder is None else recorder


def _refuse_reading() -> NoReturn:
    raise TypeError(
        "This array was made under fhe.jit, and has no ciphertexts. Only that call and thread can "
        "compute with it. To keep, decrypt or save it, return it: alone, or in a tuple, list or "
        "dict."
    )
