"""Failover: when a member of a team fails, the others redo its share of independent work."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_any_only

from inspan.core import transfer
from inspan.core.errors import DeviceError
from inspan.core.member import checkpoint, current_task
from inspan.core.pool import Pool, is_member_of, map_inline, run_on
from inspan.core.streams import LOST_GPU_ADVICE, is_lost
from inspan.core.team import Group, Item, Result, Team

# Torch, drivers and allocators raise these. The engines raise other types for bad input.
_FAULTS = RuntimeError, MemoryError


class Fault(NamedTuple):
    """A member's error as text, which can be sent between ranks and keeps no tensor alive."""

    rank: int | None
    device: str
    cause: str
    is_fatal: bool = False  # the GPU is lost to its process

    def __str__(self) -> str:
        who = "A member" if self.rank is None else f"Member {self.rank}"
        text = f"{who} on {self.device} failed with {self.cause}"
        return f"{text}\n{LOST_GPU_ADVICE}" if self.is_fatal else text


def map_with_failover(
    team: Team,
    fn: Callable[[Item, torch.device], Result],
    items: Sequence[Item],
    owners: Sequence[int] | None = None,
    failover: Sequence[Sequence[int]] | None = None,
    on_failure: Callable[[int], None] = lambda rank: None,
) -> list[Result]:
    """As `team.map`, with failover: others redo a failed member's items, with a warning.

    `owners` gives each item's rank, in place of whichever member is free. `failover` gives the
    ranks that may take over, in tiers with the best first. If all fail, the error is raised.
    `on_failure` is called with each rank that is known to have failed.

    A pool's GPUs are usually lost together. Then only its other members can take over, and they
    also redo the results that lie on those GPUs.
    """
    if team.size == 1 or is_member_of(team):
        return map_inline(team, fn, items)

    def guarded(item: Item, device: torch.device) -> Result | Fault:
        return _attempt(partial(fn, item, device), device)

    results: dict[int, Any] = {}
    failed: set[int] = set()

    def give_up(ranks: Iterable[int]) -> None:
        for rank in set(ranks) - failed:
            failed.add(rank)
            on_failure(rank)

    def assign(ranks: dict[int, int], work: Callable[[Item, torch.device], Any]) -> None:
        outcomes = _on_ranks(team, work, items, ranks)
        results.update(outcomes)
        give_up(ranks[index] for index in outcomes if isinstance(outcomes[index], Fault))

    if owners is None:  # `map` does not say which rank ran an item, so none is marked as failed
        results.update(enumerate(map_inline(team, guarded, items)))
    else:
        assign(dict(enumerate(owners)), guarded)
    faults: dict[Fault, None] = {}
    while any(_is_pending(results, index) for index in range(len(items))):
        faults |= dict.fromkeys(each for each in results.values() if isinstance(each, Fault))
        fatal = next((fault for fault in faults if fault.is_fatal), None)
        if fatal and isinstance(team, Pool):
            give_up(_drop_lost_results(team, results))
        pending = [index for index in range(len(items)) if _is_pending(results, index)]
        tiers = failover or [range(team.size)]
        healthy = next((left for tier in tiers if (left := sorted(set(tier) - failed))), None)
        if fatal and not healthy:
            raise DeviceError(f"{fatal}\nNo member is left that can take over.")
        # If no healthy member is left, one retries unguarded, which raises the original error.
        assign(dict(zip(pending, cycle(healthy or tiers[0][:1]))), guarded if healthy else fn)
    for fault in faults:
        warn_of(fault, "Its work was done again by the members that still work.")
    return [results[index] for index in range(len(items))]


def try_on_each(team: Team, fn: Callable[[torch.device], Result]) -> list[Result | Fault]:
    """Calls `fn(device)` on each member, for its result or its fault. If all fail, it raises."""

    def task(group: Group) -> Result | Fault:
        return _attempt(partial(fn, group.device), group.device)

    answers = team.run(task) if team.size > 1 else []
    if not all(isinstance(each, Fault) for each in answers):
        return answers
    return team.run(lambda group: fn(group.device))


def inspect_each(team: Team, fn: Callable[[torch.device], Result]) -> list[Result | Fault]:
    """As `try_on_each`, for queries that queue no work. For a pool they run in this thread."""
    if not isinstance(team, Pool):
        return try_on_each(team, fn)
    answers: list[Result | Fault] = []
    for rank, device in enumerate(team.devices):
        try:
            answers.append(fn(device))
        except _FAULTS as error:
            answers.append(_fault_of(error, rank, device))
            if sum(isinstance(each, Fault) for each in answers) == team.size:
                raise
    return answers


def warn_of(fault: Fault, consequence: str) -> None:
    warnings.warn(f"{fault}\n{consequence}", RuntimeWarning, stacklevel=2)


def _attempt(work: Callable[[], Result], device: torch.device) -> Result | Fault:
    """Runs on a member, and returns the result of `work` or the fault of its device."""
    try:
        result = work()
        transfer.finish(device)  # a GPU reports a failure only when it is synchronized
    except _FAULTS as error:
        if context := current_task():
            context.fault_is_known = True
            return _fault_of(error, context.member.rank, device)
        in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
        return _fault_of(error, torch.distributed.get_rank() if in_a_job else None, device)
    return result


def _fault_of(error: BaseException, rank: int | None, device: torch.device) -> Fault:
    first_line = str(error).strip().partition("\n")[0]
    return Fault(rank, str(device), f"{type(error).__name__}: {first_line}", is_lost(device))


def _drop_lost_results(pool: Pool, results: dict[int, Any]) -> list[int]:
    """Asks each GPU whether it still works, and returns the ranks of those that do not."""
    lost = set(filter(is_lost, pool.devices))
    for index, result in list(results.items()):
        if tree_any_only(torch.Tensor, lambda tensor: tensor.device in lost, result):
            del results[index]
    return [rank for rank, device in enumerate(pool.devices) if device in lost]


def _is_pending(results: dict[int, Any], index: int) -> bool:
    return index not in results or isinstance(results[index], Fault)


def _on_ranks(
    team: Team,
    fn: Callable[[Item, torch.device], Any],
    items: Sequence[Item],
    owners: dict[int, int],
) -> dict[int, Any]:
    """The results by index. A member stops at its first fault."""

    def task(rank: int, device: torch.device) -> dict[int, Any]:
        results = {}
        for index in (index for index, owner in owners.items() if owner == rank):
            checkpoint()
            results[index] = fn(items[index], device)
            if isinstance(results[index], Fault):
                break
        return results

    shares = run_on(team, sorted(set(owners.values())), task)
    return {index: result for own in shares for index, result in own.items()}
