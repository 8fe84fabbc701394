"""The storage of LWE ciphertexts: a flat list, in shards on the devices that computed them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from inspan.core import memory, transfer
from inspan.core.devices import HOST
from inspan.core.out_of_memory import SMALL_BYTES
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme.capacity import require_host_capacity, size_in_bytes
from inspan.fhe.scheme.identity import Identity

CHUNK_SIZE = 1 << 14  # ciphertexts at a time, which bounds the temporaries on the host

_Places: TypeAlias = slice | np.ndarray


class LweList:
    """LWE ciphertexts, in int32 shards of shape [count, n + 1]. Views of an array share one.

    After encryption, `seed` regenerates the masks, so a file needs only the bodies. Any write
    discards the seed.
    """

    def __init__(
        self, identity: Identity, shards: Sequence[Tensor], seed: bytes | None = None
    ) -> None:
        self.identity = identity
        self._hold(shards, seed)

    def _hold(self, shards: Sequence[Tensor], seed: bytes | None) -> None:
        filled = [shard for shard in shards if len(shard)]
        starts = [0, *accumulate(map(len, filled))]
        self.shards, self._starts, self._seed = filled, starts, seed

    def take_over(self, other: "LweList") -> None:
        """Takes the shards of `other` without copying them. `other` must not be used again."""
        self.identity = self.identity.merged(other.identity, "the array")
        self._hold(other.shards, other._seed)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, indices: np.ndarray, device: torch.device) -> Tensor:
        """Returns these ciphertexts on `device`. The result may share memory with a shard."""
        parts = [
            (places, _moved(_take(shard, local), device))
            for shard, places, local in self._locate(indices)
        ]
        if len(parts) == 1:
            return parts[0][1]
        result = _empty(self.identity.parameters, len(indices), device)
        for places, part in parts:
            put(result, places, part)
        return result

    def write(self, indices: np.ndarray, source: "LweList", source_indices: np.ndarray) -> None:
        self._seed = None
        for chunk in chunks(len(indices)):
            for shard, places, local in self._locate(indices[chunk]):
                put(shard, local, source.read(source_indices[chunk][places], shard.device))
                synchronize(shard.device)

    def gather(self, indices: np.ndarray, device: torch.device | None = None) -> "LweList":
        """Copies these ciphertexts into a new list, by default on the device of the first one."""
        shards = []
        if len(indices):
            device = device or self.device_of(indices)
            shards.append(allocate(self.identity.parameters, len(indices), device))
            for chunk in chunks(len(indices)):
                put(shards[0], chunk, self.read(indices[chunk], shards[0].device))
            synchronize(shards[0].device)
        return LweList(self.identity, shards, self.seed_of(indices))

    def is_gathered_elsewhere(self, indices: np.ndarray, device: torch.device) -> bool:
        """Whether reading these on `device` may take a kernel on another GPU, not only a copy."""
        if not any(_is_remote(shard, device) for shard in self.shards):
            return False
        if not len(indices) or isinstance(_simplest(indices), slice):
            return False
        first, last = np.searchsorted(self._starts, [indices.min(), indices.max()], "right")
        return any(_is_remote(shard, device) for shard in self.shards[first - 1 : last])

    def prefetched(self, indices: np.ndarray, device: torch.device) -> "LweList":
        """Returns a list to read from, which has copies on `device` of those on other GPUs."""
        are_remote = np.array([_is_remote(shard, device) for shard in self.shards])
        owners = np.searchsorted(self._starts, indices, "right") - 1
        remote = np.unique(indices[are_remote[owners]])
        return _Prefetched(self, remote, self.gather(remote, device)) if len(remote) else self

    def is_all(self, indices: np.ndarray) -> bool:
        """Whether `indices` is the whole list, in order."""
        return np.array_equal(indices, np.arange(len(self)))

    def seed_of(self, indices: np.ndarray) -> bytes | None:
        """Returns the seed of these ciphertexts' masks, if they are a prefix of the list."""
        are_first = self._seed and np.array_equal(indices, np.arange(len(indices)))
        return self._seed if are_first else None

    def device_of(self, indices: np.ndarray) -> torch.device:
        """Returns the device of the first of these ciphertexts."""
        return self.shards[int(np.searchsorted(self._starts, indices[0], "right")) - 1].device

    def _locate(self, indices: np.ndarray) -> Iterator[tuple[Tensor, _Places, np.ndarray]]:
        """Yields each shard involved, with the positions in `indices` and in that shard."""
        if len(self.shards) == 1:
            yield self.shards[0], slice(None), indices
            return
        owners = np.searchsorted(self._starts, indices, "right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            yield self.shards[owner], places, indices[places] - self._starts[owner]


class _Prefetched(LweList):
    """A list followed by copies of some of its ciphertexts, which are read in their place."""

    def __init__(self, original: LweList, copied: np.ndarray, copies: LweList) -> None:
        super().__init__(original.identity, [*original.shards, *copies.shards])
        self._copied, self._first_copy = copied, len(original)  # `copied` is sorted

    def _locate(self, indices: np.ndarray) -> Iterator[tuple[Tensor, _Places, np.ndarray]]:
        places = np.searchsorted(self._copied[:-1], indices)
        have_copies = self._copied[places] == indices
        return super()._locate(np.where(have_copies, self._first_copy + places, indices))


def _is_remote(shard: Tensor, device: torch.device) -> bool:
    return not shard.is_cpu and shard.device != device


def _empty(parameters: Parameters, count: int, device: torch.device) -> Tensor:
    # A tensor made in inference mode could not be written to afterwards.
    with torch.inference_mode(False):
        return torch.empty((count, parameters.lwe_size), dtype=torch.int32, device=device)


def allocate(parameters: Parameters, count: int, device: torch.device, later: int = 0) -> Tensor:
    """Allocates a shard on `device` if that leaves half its free memory, or else on the host.

    `later` counts further ciphertexts that would follow the shard to `device`.
    """
    size = size_in_bytes(parameters, count + later)
    if device != HOST and (size < SMALL_BYTES or 2 * size <= memory.memory_of(device).free):
        try:
            return _empty(parameters, count, device)
        except torch.OutOfMemoryError:  # torch may have been given a lower limit
            pass
    require_host_capacity(parameters, count)
    return _empty(parameters, count, HOST)


def chunks(count: int, size: int = CHUNK_SIZE) -> Iterator[slice]:
    return (slice(begin, min(begin + size, count)) for begin in range(0, count, size))


def synchronize(device: torch.device) -> None:
    """Waits for the device, so that any thread or stream may use the ciphertexts next."""
    transfer.finish(device)


def put(destination: Tensor, indices: _Places, words: Tensor) -> None:
    if destination.is_cpu:
        destination.numpy()[_simplest(indices)] = words.numpy()
    else:
        destination[_subscript(indices, destination.device)] = words


def _take(source: Tensor, indices: _Places) -> Tensor:
    """Gathers on the host with NumPy, since torch's threads would hang in a forked child."""
    if source.is_cpu:
        return torch.from_numpy(source.numpy()[_simplest(indices)])
    return source[_subscript(indices, source.device)]


def _moved(words: Tensor, device: torch.device) -> Tensor:
    return words if words.device == device else transfer.copy_to(device, words)


def _simplest(indices: _Places) -> _Places:
    """Turns consecutive indices into a slice, which neither copies nor waits for a device."""
    if isinstance(indices, slice) or not (count := len(indices)):
        return indices
    start, stop = int(indices[0]), int(indices[-1]) + 1
    is_run = stop - start == count and (count <= 2 or (indices[1:] > indices[:-1]).all())
    return slice(start, stop) if is_run else indices


def _subscript(indices: _Places, device: torch.device) -> slice | Tensor:
    indices = _simplest(indices)
    return indices if isinstance(indices, slice) else torch.from_numpy(indices.copy()).to(device)
