"""Where samples live: numbered rows, in shards that stay on the devices that made them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from inspan.core import transfer
from inspan.core.devices import HOST, gpus
from inspan.core.errors import OutOfMemoryError
from inspan.core.memory import format_bytes, memory_of
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme.identity import Identity

MAX_BITS = 1 << 31
PIECE_ROWS = 1 << 14  # bounds the temporaries of work on the host
SMALL_BYTES = 64 << 20  # asking for free memory would cost more time than it saves grief

_Places: TypeAlias = slice | np.ndarray


class Rows:
    """Views of one array share this. `seed` gives the masks for as long as nothing is written."""

    def __init__(
        self, identity: Identity, shards: Sequence[Tensor], seed: bytes | None = None
    ) -> None:
        self.identity = identity
        self._hold(shards, seed)

    def _hold(self, shards: Sequence[Tensor], seed: bytes | None) -> None:
        filled = [shard for shard in shards if len(shard)]
        starts = [0, *accumulate(map(len, filled))]
        self.shards, self._starts, self._seed = filled, starts, seed

    def take_over(self, other: "Rows") -> None:
        """Becomes `other`, wherever that lives. Nothing else may use it afterwards."""
        self.identity = self.identity.joined(other.identity, "the array")
        self._hold(other.shards, other._seed)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, numbers: np.ndarray, device: torch.device) -> Tensor:
        """These rows, on `device`. The result may share memory with a shard."""
        parts = [
            (places, _moved(_take(shard, local), device))
            for shard, places, local in self._locate(numbers)
        ]
        if len(parts) == 1:
            return parts[0][1]
        result = new_rows(self.identity.parameters, len(numbers), device)
        for places, part in parts:
            put(result, places, part)
        return result

    def write(self, numbers: np.ndarray, source: "Rows", its_numbers: np.ndarray) -> None:
        self._seed = None
        for piece in pieces(len(numbers)):
            for shard, places, local in self._locate(numbers[piece]):
                put(shard, local, source.read(its_numbers[piece][places], shard.device))
                settle(shard.device)

    def gathered(self, numbers: np.ndarray) -> "Rows":
        """A copy of these rows, on the device of the first."""
        shards = []
        if len(numbers):
            shards.append(room_for(self.identity.parameters, len(numbers), self.home_of(numbers)))
            for piece in pieces(len(numbers)):
                put(shards[0], piece, self.read(numbers[piece], shards[0].device))
            settle(shards[0].device)
        return Rows(self.identity, shards, self.seed_of(numbers))

    def is_all(self, numbers: np.ndarray) -> bool:
        return np.array_equal(numbers, np.arange(len(self)))

    def seed_of(self, numbers: np.ndarray) -> bytes | None:
        """The seed of these rows' masks, if they are its first ones, in order."""
        are_first = self._seed and np.array_equal(numbers, np.arange(len(numbers)))
        return self._seed if are_first else None

    def home_of(self, numbers: np.ndarray) -> torch.device:
        """The device of the first of these rows."""
        return self.shards[int(np.searchsorted(self._starts, numbers[0], "right")) - 1].device

    def _locate(self, numbers: np.ndarray) -> Iterator[tuple[Tensor, _Places, np.ndarray]]:
        """For each shard with some of the rows: their places in `numbers`, and in the shard."""
        if len(self.shards) == 1:
            yield self.shards[0], slice(None), numbers
            return
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            yield self.shards[owner], places, numbers[places] - self._starts[owner]


def new_rows(parameters: Parameters, count: int, device: torch.device) -> Tensor:
    # A tensor made in inference mode could not be written to afterwards.
    with torch.inference_mode(False):
        return torch.empty((count, parameters.sample_words), dtype=torch.int32, device=device)


def room_for(parameters: Parameters, count: int, device: torch.device) -> Tensor:
    """Rows on `device` if they leave half of its free memory for work, or else on the host."""
    size = size_in_bytes(parameters, count)
    if device != HOST and (size < SMALL_BYTES or 2 * size <= memory_of(device).free):
        try:
            return new_rows(parameters, count, device)
        except torch.OutOfMemoryError:  # torch may have been given a lower limit
            pass
    require_host_memory(size, f"{count:,} encrypted bits")
    return new_rows(parameters, count, HOST)


def size_in_bytes(parameters: Parameters, count: int) -> int:
    return 4 * parameters.sample_words * count


def check_count(count: int) -> None:
    if count > MAX_BITS:
        raise OutOfMemoryError(
            f"An encrypted array holds at most {MAX_BITS:,} bits, but this would have {count:,}."
        )


def require_room(parameters: Parameters, count: int) -> None:
    """Refuses bits that could fit nowhere, before their indices or plain operands are expanded."""
    check_count(count)
    size = size_in_bytes(parameters, count)
    try:
        require_host_memory(size, f"{count:,} encrypted bits")
    except OutOfMemoryError:  # results may also stay on the GPUs that make them
        cards = (torch.get_device_module(each).get_device_properties(each) for each in gpus())
        if size > memory_of(HOST).free + sum(card.total_memory for card in cards):
            raise


def require_host_memory(size: int, what: str, unchecked: int = 0) -> None:
    """Sizes under `unchecked`, which by default is `SMALL_BYTES`, pass without a look."""
    if size >= (unchecked or SMALL_BYTES) and size > (free := memory_of(HOST).free):
        raise OutOfMemoryError(
            f"{what} need {format_bytes(size)}, but the host has {format_bytes(free)} free. "
            "Work on fewer at a time."
        )


def pieces(count: int, size: int = PIECE_ROWS) -> Iterator[slice]:
    return (slice(begin, min(begin + size, count)) for begin in range(0, count, size))


def settle(device: torch.device) -> None:
    """Rows are at rest between calls, so that any thread or stream may use them next."""
    transfer.finish(device)


def put(destination: Tensor, numbers: _Places, samples: Tensor) -> None:
    if destination.is_cpu:
        destination.numpy()[_simplest(numbers)] = samples.numpy()
    else:
        destination[_subscript(numbers, destination.device)] = samples


def _take(source: Tensor, numbers: _Places) -> Tensor:
    """NumPy moves rows on the host, since torch's threads would hang in a forked child."""
    if source.is_cpu:
        return torch.from_numpy(source.numpy()[_simplest(numbers)])
    return source[_subscript(numbers, source.device)]


def _moved(samples: Tensor, device: torch.device) -> Tensor:
    return samples if samples.device == device else transfer.copy_to(device, samples)


def _simplest(numbers: _Places) -> _Places:
    """A slice where that will do, since it neither copies rows nor waits for a device."""
    if isinstance(numbers, slice) or not (count := len(numbers)):
        return numbers
    start, stop = int(numbers[0]), int(numbers[-1]) + 1
    is_run = stop - start == count and (count <= 2 or (numbers[1:] > numbers[:-1]).all())
    return slice(start, stop) if is_run else numbers


def _subscript(numbers: _Places, device: torch.device) -> slice | Tensor:
    numbers = _simplest(numbers)
    return numbers if isinstance(numbers, slice) else torch.from_numpy(numbers.copy()).to(device)
