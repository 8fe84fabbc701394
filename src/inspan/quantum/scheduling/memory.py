"""What the members of a team have room for, and the refusal of what they cannot hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from inspan.core.devices import HOST
from inspan.core.errors import OutOfMemoryError
from inspan.core.faults import Fault, inspect_each, warn_of
from inspan.core.memory import format_bytes, memory_name, memory_of
from inspan.core.team import Team
from inspan.quantum.backends import Backend

# Jobs below this size start without asking the devices, which would take longer than they do.
SMALL_BYTES = 128 << 20
# For tables, partial sums and the chunks of indexing.py; at most an eighth of what is free.
_RESERVE_BYTES = 512 << 20
_MAX_WIRES = 61  # indices and masks are 64-bit integers


class Room(NamedTuple):
    device: str
    memory: str  # the same for members that share it
    free: int
    footprint: int
    free_on_host: int | None  # if the results are large enough to ask

    @property
    def state_bytes(self) -> int:
        return (self.free - min(_RESERVE_BYTES, self.free // 8)) // self.footprint


class Survey:
    """Every process of a team gets the same one, so that all make the same choices."""

    def __init__(
        self,
        team: Team,
        backend_for: Callable[[torch.device], Backend],
        reusable: Counter[torch.device],
        result_bytes: int,
        asks_cpus: bool,
    ) -> None:
        """`reusable` is memory that is in use, but will serve the job or be freed for it."""

        def room(device: torch.device) -> Room | None:
            if device == HOST and not asks_cpus:
                return None
            free, footprint = (
                memory_of(device).free + reusable[device],
                backend_for(device).footprint,
            )
            on_host = memory_of(HOST).free if result_bytes > SMALL_BYTES else None
            return Room(str(device), memory_name(device), free, footprint, on_host)

        answers = inspect_each(team, room)
        self._rooms = {rank: each for rank, each in enumerate(answers) if isinstance(each, Room)}
        self._unasked = [rank for rank, each in enumerate(answers) if each is None]
        self.faults = [each for each in answers if isinstance(each, Fault)]

    def has_room(self, needed: int) -> bool:
        return any(room.state_bytes >= needed for room in self._rooms.values())

    def budgets(self, needed: int, description: str, advice: str) -> dict[int, int]:
        """The ranks that can each hold `needed` at one time, and the bytes of states they may."""
        if not self.has_room(needed):
            best = max(self._rooms.values(), key=lambda room: room.state_bytes)
            raise OutOfMemoryError(
                f"{description} needs {_exactly(needed * best.footprint)} and up to "
                f"{format_bytes(_RESERVE_BYTES)} of workspace on one device, but the most free is "
                f"{_exactly(best.free)}, on {best.device}. {advice}{_HALVING}"
            )
        for fault in self.faults:
            warn_of(fault, "The members that still work take its share.")
        sharers: Counter[str] = Counter()
        chosen = {}
        for rank, room in self._rooms.items():
            if room.state_bytes >= needed * (sharers[room.memory] + 1):
                sharers[room.memory] += 1
                chosen[rank] = room
        shares = {rank: room.state_bytes // sharers[room.memory] for rank, room in chosen.items()}
        return shares | dict.fromkeys(self._unasked, needed)  # who check each piece as it comes

    def budget_of_shards(self, needed: int, description: str) -> int:
        """The bytes of states that every member may hold."""
        rooms: Sequence[Room] = list(self._rooms.values())
        sharers = Counter(room.memory for room in rooms)
        worst = min(rooms, key=lambda room: room.state_bytes // sharers[room.memory])
        if (each := worst.state_bytes // sharers[worst.memory]) < needed:
            shared = f", which {sharers[worst.memory]} of them share" * (sharers[worst.memory] > 1)
            raise OutOfMemoryError(
                f"{description} needs {_exactly(needed * worst.footprint)} and up to "
                f"{format_bytes(_RESERVE_BYTES)} of workspace for each of {len(rooms)} shards, but "
                f"{_exactly(worst.free)} are free on {worst.device}{shared}. {_HALVING}"
            )
        return each

    def check_host_room(self, result_bytes: int) -> None:
        rooms = self._rooms.values()
        known = [room.free_on_host for room in rooms if room.free_on_host is not None]
        check_host_room(result_bytes, min(known, default=result_bytes))


_HALVING = "Each qubit less halves the need, as complex64 does against complex128."


def check_wire_count(wires: int) -> None:
    if wires > _MAX_WIRES:
        raise OutOfMemoryError(
            f"A state of {wires} qubits needs at least 2^{wires + 3} bytes, which no device has. "
            f"The host has {_exactly(memory_of(HOST).free)} free."
        )


def check_host_room(result_bytes: int, free: int | None = None) -> None:
    if result_bytes <= SMALL_BYTES:
        return
    if result_bytes > (free := memory_of(HOST).free if free is None else free):
        raise OutOfMemoryError(
            f"The results need {_exactly(result_bytes)} on the host, which has {_exactly(free)} "
            "free. Measure fewer wires, or take fewer samples or shots at a time."
        )


def check_room_for(subject: str, needed: int, advice: str) -> None:
    """For what is built on the host before a job can run."""
    if needed > SMALL_BYTES and needed > (free := memory_of(HOST).free):
        raise OutOfMemoryError(
            f"{subject} needs {_exactly(needed)} on the host, which has {_exactly(free)} free. "
            f"{advice}"
        )


def check_piece_room(needed: int, device: torch.device) -> None:
    """A GPU says when it is full, but a host lets memory be promised, and then kills."""
    if device == HOST and needed > SMALL_BYTES and needed > (free := memory_of(HOST).free):
        raise OutOfMemoryError(
            f"A piece of work needs {_exactly(needed)}, but the host has {_exactly(free)} free."
        )


def _exactly(count: int) -> str:
    return f"{format_bytes(count)} ({count:,} bytes)"
