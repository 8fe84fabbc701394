"""The members' memory budgets, and the refusal of jobs that exceed them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from inspan.core.devices import HOST
from inspan.core.errors import OutOfMemoryError
from inspan.core.faults import Fault, inspect_each, warn_of
from inspan.core.memory import format_bytes, format_exactly, memory_name, memory_of
from inspan.core.out_of_memory import SMALL_BYTES, check_fits_host, require_host_memory
from inspan.core.team import Team
from inspan.quantum.backends import Backend
from inspan.quantum.ir.circuit import Job

# For tables, partial sums and the chunks of indexing.py; at most an eighth of what is free.
_RESERVE_BYTES = 512 << 20
_MAX_WIRES = 61  # indices and masks are 64-bit integers
_HALVING = "Each qubit less halves the need, as complex64 does against complex128."
_QUARTERING = (
    "A density matrix has 4^n entries, so each qubit less quarters the need. complex64 halves it. "
    "With shots, inspan.qubit samples the noise in the room of a few state vectors."
)
_FEWER_RESULTS = "Measure fewer wires, or take a smaller batch or fewer shots at a time."


class MemberMemory(NamedTuple):
    device: str
    memory: str  # the same for members that share it
    free: int
    footprint: int
    free_on_host: int | None  # if the results are large enough to ask

    @property
    def state_bytes(self) -> int:
        return (self.free - min(_RESERVE_BYTES, self.free // 8)) // self.footprint


class MemoryProbe:
    """The free memory of every member. All ranks see the same figures, so they choose alike."""

    def __init__(
        self,
        team: Team,
        backend_for: Callable[[torch.device], Backend],
        reusable: Counter[torch.device],
        result_bytes: int,
        asks_cpus: bool,
        enough: float = math.inf,
    ) -> None:
        """`reusable` is memory that is in use, but will serve the job or be freed for it.

        A pool asks its members in turn, and stops at the first that has `enough` bytes for states.
        """
        found: list[MemberMemory] = []

        def probe(device: torch.device) -> MemberMemory | None:
            if (device == HOST and not asks_cpus) or (found and found[-1].state_bytes >= enough):
                return None
            free, footprint = (
                memory_of(device).free + reusable[device],
                backend_for(device).footprint,
            )
            on_host = memory_of(HOST).free if result_bytes > SMALL_BYTES else None
            found.append(
                own := MemberMemory(str(device), memory_name(device), free, footprint, on_host)
            )
            return own

        answers = inspect_each(team, probe)
        self._members = {
            rank: each for rank, each in enumerate(answers) if isinstance(each, MemberMemory)
        }
        self._unasked = [rank for rank, each in enumerate(answers) if each is None]
        self.faults = [each for each in answers if isinstance(each, Fault)]

    def has_room(self, needed: int) -> bool:
        return any(member.state_bytes >= needed for member in self._members.values())

    def budgets(self, needed: int, description: str, advice: str) -> dict[int, int]:
        """The budget in bytes of each rank that can hold `needed` while the others do too."""
        if not self.has_room(needed):
            best = max(self._members.values(), key=lambda member: member.state_bytes)
            raise OutOfMemoryError(
                f"{description} needs {format_exactly(needed * best.footprint)} and up to "
                f"{format_bytes(_RESERVE_BYTES)} of workspace on one device, but the most free is "
                f"{format_exactly(best.free)}, on {best.device}. {advice}"
            )
        for fault in self.faults:
            warn_of(fault, "The members that still work take its share.")
        sharers: Counter[str] = Counter()
        chosen = {}
        for rank, member in self._members.items():
            if member.state_bytes >= needed * (sharers[member.memory] + 1):
                sharers[member.memory] += 1
                chosen[rank] = member
        shares = {
            rank: member.state_bytes // sharers[member.memory] for rank, member in chosen.items()
        }
        # Members that were not probed check each chunk when they get it.
        return shares | dict.fromkeys(self._unasked, needed)

    def budget_of_shards(self, needed: int, description: str, advice: str) -> int:
        """The bytes of states that every member may hold."""
        members: Sequence[MemberMemory] = list(self._members.values())
        sharers = Counter(member.memory for member in members)
        worst = min(members, key=lambda member: member.state_bytes // sharers[member.memory])
        if (each := worst.state_bytes // sharers[worst.memory]) < needed:
            shared = f", which {sharers[worst.memory]} of them share" * (sharers[worst.memory] > 1)
            raise OutOfMemoryError(
                f"{description} needs {format_exactly(needed * worst.footprint)} and up to "
                f"{format_bytes(_RESERVE_BYTES)} of workspace for each of {len(members)} shards, "
                f"but {format_exactly(worst.free)} are free on {worst.device}{shared}. {advice}"
            )
        return each

    def check_results(self, result_bytes: int) -> None:
        members = self._members.values()
        if known := [each.free_on_host for each in members if each.free_on_host is not None]:
            check_fits_host(result_bytes, min(known), "The results", _FEWER_RESULTS)


def saving(job: Job) -> str:
    """How to make a job need less memory."""
    return _QUARTERING if job.circuit.mixed else _HALVING


def check_wire_count(wires: int) -> None:
    if wires > _MAX_WIRES:
        raise OutOfMemoryError(
            f"A state of {wires} qubits needs at least 2^{wires + 3} bytes, which no device has. "
            f"The host has {format_exactly(memory_of(HOST).free)} free."
        )


def check_results(result_bytes: int) -> None:
    require_host_memory(result_bytes, "The results", _FEWER_RESULTS)
