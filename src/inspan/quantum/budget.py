"""What the members of a team have room for, and the refusal of what none can hold."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from inspan.core.errors import OutOfMemoryError
from inspan.core.memory import format_bytes, memory_of
from inspan.core.team import Group, Team
from inspan.quantum.backends import Backend

# Jobs below this size start without asking the devices, which would take longer than they do.
SMALL_BYTES = 128 << 20
# For tables, partial sums and the chunks of indexing.py; at most an eighth of what is free.
_RESERVE_BYTES = 512 << 20
_MAX_WIRES = 61  # indices and masks are 64-bit integers


class Budget(NamedTuple):
    state_bytes: int  # how much of states a member may hold
    lone_rank: int | None = None  # set if the job fits only this member, and only on its own


class _Room(NamedTuple):
    device: str
    free: int
    footprint: int

    @property
    def state_bytes(self) -> int:
        return (self.free - min(_RESERVE_BYTES, self.free // 8)) // self.footprint


def survey(
    team: Team,
    backend_for: Callable[[torch.device], Backend],
    reusable: dict[torch.device, int],
    needed: int,
    description: str,
) -> Budget:
    """`reusable` is memory that is in use, but will serve the job or be freed for it."""

    def room(group: Group) -> _Room:
        free = memory_of(group.device).free + reusable.get(group.device, 0)
        return _Room(str(group.device), free, backend_for(group.device).footprint)

    rooms = team.run(room)
    sharers = Counter(room.device for room in rooms)
    each = min(room.state_bytes // sharers[room.device] for room in rooms)
    if each >= needed:
        return Budget(each)
    fitting = [rank for rank, room in enumerate(rooms) if room.state_bytes >= needed]
    if fitting:
        rank = min(fitting, key=lambda rank: rooms[rank].device == "cpu")
        return Budget(rooms[rank].state_bytes, rank)
    best = max(rooms, key=lambda room: room.state_bytes)
    raise OutOfMemoryError(
        f"{description} needs {_exactly(needed * best.footprint)} and up to "
        f"{format_bytes(_RESERVE_BYTES)} of workspace on one device, but the most free is "
        f"{_exactly(best.free)}, on {best.device}. Each qubit less halves the need, as complex64 "
        "does against complex128."
    )


def check_wire_count(wires: int) -> None:
    if wires > _MAX_WIRES:
        raise OutOfMemoryError(
            f"A state of {wires} qubits needs at least 2^{wires + 3} bytes, which no device has. "
            f"The host has {_exactly(memory_of(torch.device('cpu')).free)} free."
        )


def check_host_room(result_bytes: int) -> None:
    if result_bytes > SMALL_BYTES and result_bytes > (free := memory_of(torch.device("cpu")).free):
        raise OutOfMemoryError(
            f"The results need {_exactly(result_bytes)} on the host, which has {_exactly(free)} "
            "free. Measure fewer wires, or take fewer samples or shots at a time."
        )


def _exactly(count: int) -> str:
    return f"{format_bytes(count)} ({count:,} bytes)"
