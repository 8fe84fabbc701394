"""Independent work that outlives the failure of a member."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch

from inspan.core import transfer
from inspan.core.member import checkpoint, current_duty
from inspan.core.pool import Pool, is_member_of, map_briefly, run_on
from inspan.core.team import Group, Item, Result, Team

# As torch, the drivers and the allocators report them. The engines refuse bad input otherwise.
_FAULTS = RuntimeError, MemoryError


class Fault(NamedTuple):
    """An error as text: that passes between ranks, and keeps no tensor alive."""

    rank: int | None
    device: str
    cause: str

    def __str__(self) -> str:
        who = "A member" if self.rank is None else f"Member {self.rank}"
        return f"{who} on {self.device} failed with {self.cause}"


def share_out(
    team: Team,
    fn: Callable[[Item, torch.device], Result],
    items: Sequence[Item],
    owners: Sequence[int] | None = None,
    stand_ins: Sequence[Sequence[int]] | None = None,
    on_failure: Callable[[int], None] = lambda rank: None,
) -> list[Result]:
    """As `team.map`, but what a failing member leaves undone is done by others, with a warning.

    `owners` gives each item's rank, in place of whichever member is free. `stand_ins` gives the
    ranks that may take over, in tiers with the best first. If all fail, the error is raised.
    `on_failure` hears of ranks that are known to have failed.
    """
    if team.size == 1 or is_member_of(team):
        return map_briefly(team, fn, items)

    def guarded(item: Item, device: torch.device) -> Result | Fault:
        return _attempt(partial(fn, item, device), device)

    results: dict[int, Any] = {}
    failed: set[int] = set()

    def deal(ranks: dict[int, int], work: Callable[[Item, torch.device], Any]) -> None:
        outcomes = _on_ranks(team, work, items, ranks)
        results.update(outcomes)
        for rank in (ranks[index] for index in outcomes if isinstance(outcomes[index], Fault)):
            failed.add(rank)
            on_failure(rank)

    if owners is None:  # so a member's first failure does not yet tell its rank
        results.update(enumerate(map_briefly(team, guarded, items)))
    else:
        deal(dict(enumerate(owners)), guarded)
    faults: dict[Fault, None] = {}
    while undone := [index for index in range(len(items)) if _is_undone(results, index)]:
        faults |= dict.fromkeys(each for each in results.values() if isinstance(each, Fault))
        tiers = stand_ins or [range(team.size)]
        able = next((left for tier in tiers if (left := sorted(set(tier) - failed))), None)
        # With nobody left, one tries again unguarded, which raises its error as it is.
        deal(dict(zip(undone, cycle(able or tiers[0][:1]))), guarded if able else fn)
    for fault in faults:
        warn_of(fault, "Its work was done again by the members that still work.")
    return [results[index] for index in range(len(items))]


def try_on_each(team: Team, question: Callable[[torch.device], Result]) -> list[Result | Fault]:
    """Each rank's answer, or its fault. If all fail, the error is raised."""

    def attend(group: Group) -> Result | Fault:
        return _attempt(partial(question, group.device), group.device)

    answers = team.run(attend) if team.size > 1 else []
    if not all(isinstance(each, Fault) for each in answers):
        return answers
    return team.run(lambda group: question(group.device))


def inspect_each(team: Team, look: Callable[[torch.device], Result]) -> list[Result | Fault]:
    """As `try_on_each`, for what queues no work. In one process it is quicker to look oneself."""
    if not isinstance(team, Pool):
        return try_on_each(team, look)
    answers: list[Result | Fault] = []
    for rank, device in enumerate(team.devices):
        try:
            answers.append(look(device))
        except _FAULTS as error:
            answers.append(_fault_of(error, rank, device))
            if sum(isinstance(each, Fault) for each in answers) == team.size:
                raise
    return answers


def warn_of(fault: Fault, consequence: str) -> None:
    warnings.warn(f"{fault}\n{consequence}", RuntimeWarning, stacklevel=2)


def _attempt(work: Callable[[], Result], device: torch.device) -> Result | Fault:
    """For a member: the result of `work`, or what went wrong on its device."""
    try:
        result = work()
        transfer.finish(device)  # a GPU tells of a failure only when asked
    except _FAULTS as error:
        if duty := current_duty():
            duty.is_excused = True
            return _fault_of(error, duty.member.rank, device)
        in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
        return _fault_of(error, torch.distributed.get_rank() if in_a_job else None, device)
    return result


def _fault_of(error: BaseException, rank: int | None, device: torch.device) -> Fault:
    first_line = str(error).strip().partition("\n")[0]
    return Fault(rank, str(device), f"{type(error).__name__}: {first_line}")


def _is_undone(results: dict[int, Any], index: int) -> bool:
    return index not in results or isinstance(results[index], Fault)


def _on_ranks(
    team: Team,
    fn: Callable[[Item, torch.device], Any],
    items: Sequence[Item],
    owners: dict[int, int],
) -> dict[int, Any]:
    """The results by index. A member stops at its first fault."""

    def attend(rank: int, device: torch.device) -> dict[int, Any]:
        results = {}
        for index in (index for index, owner in owners.items() if owner == rank):
            checkpoint()
            results[index] = fn(items[index], device)
            if isinstance(results[index], Fault):
                break
        return results

    shares = run_on(team, sorted(set(owners.values())), attend)
    return {index: result for own in shares for index, result in own.items()}
