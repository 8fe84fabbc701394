"""Times candidate GEMM kernels on the GPU, for the autotuner."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

from inspan.linear.backends.cuda import host_time
from inspan.linear.backends.cuda.gemm.cublaslt import RefusedError
from inspan.linear.backends.cuda.problem import Candidate, Plan, Problem

_ROUNDS, _MIN_ROUNDS = 7, 3
_ROUND_MILLISECONDS = 1.0  # for each candidate
_MAX_CALLS = 16
_HOST_MILLISECONDS = 0.08  # enough for the host to queue any plan
_CYCLES_PER_MILLISECOND = 2e6
_PRUNING_RATIO = 1.3  # candidates this much slower than the best in a first call are dropped
_MAX_CONTENDERS = 5  # besides the favourite
_WINNING_RATIO = 0.985  # a later candidate must take less than this share of an earlier one's time
_STREAMING_ROWS = 64  # up to this M, the time is that of reading the weights from memory
# Long GEMMs hit the power limit, which takes some milliseconds to slow the less efficient kernels.
_LONG_MILLISECONDS = 0.25
_FINAL_ROUNDS, _FINAL_ROUND_MILLISECONDS = 3, 10.0
_FINALIST_RATIO = 1.08


def fastest(
    problem: Problem, candidates: Sequence[Candidate], operands: Sequence[Any]
) -> Candidate | None:
    """The candidates come in order of preference, which decides between near ties.

    The result is None if there is too little memory to time them.
    """
    context = problem.context
    # Waiting for events would otherwise break a graph that another thread is capturing.
    with suppress(torch.OutOfMemoryError), torch.cuda.device(context.device), context.loading():
        plans: dict[Candidate, Plan] = {}
        for candidate in candidates:
            with suppress(RefusedError, torch.OutOfMemoryError):
                plan = candidate.build()
                plan(*operands)
                plans[candidate] = plan
        if plans:
            return _winner(_compare(problem, plans, operands))
    return None


def _winner(times: dict[Candidate, float]) -> Candidate:
    """A kernel gains nothing by ending before the host has queued the next one."""
    costs = {c: max(time, 1e3 * host_time.CALL_SECONDS) for c, time in times.items()}
    return reduce(lambda best, c: c if costs[c] < _WINNING_RATIO * costs[best] else best, costs)


def _compare(
    problem: Problem, plans: dict[Candidate, Plan], operands: Sequence[Any]
) -> dict[Candidate, float]:
    """The times of those plans that have a chance."""
    first = _interleaved(plans, operands, 1, 1, _sleeping(1))
    quickest = min(first.values())
    limit = min(_PRUNING_RATIO * quickest, sorted(first.values())[:_MAX_CONTENDERS][-1])
    favourite = next(iter(plans))
    plans = {c: plan for c, plan in plans.items() if first[c] <= limit or c is favourite}
    if problem.rows <= _STREAMING_ROWS:
        return _interleaved(plans, operands, _ROUNDS, 1, _evicting(problem))
    calls = max(min(int(_ROUND_MILLISECONDS / quickest), _MAX_CALLS), 1)
    rounds = max(min(int(_ROUNDS * _ROUND_MILLISECONDS / quickest), _ROUNDS), _MIN_ROUNDS)
    before = _sleeping(calls) if quickest < _HOST_MILLISECONDS else None
    times = _interleaved(plans, operands, rounds, calls, before)
    calls = int(_FINAL_ROUND_MILLISECONDS / quickest)
    finalists = {c: plans[c] for c in _finalists(times)}
    if quickest >= _LONG_MILLISECONDS and calls > 1 and len(finalists) > 1:
        return _interleaved(finalists, operands, _FINAL_ROUNDS, calls, None)
    return times


def _finalists(times: dict[Candidate, float]) -> list[Candidate]:
    """The preferred candidate, and each provider's fastest unless it is far behind."""
    winners = {c.provider: c for c in sorted(times, key=times.__getitem__, reverse=True)}
    limit = _FINALIST_RATIO * min(times.values())
    return [
        c
        for index, c in enumerate(times)
        if index == 0 or (winners[c.provider] is c and times[c] <= limit)
    ]


def _interleaved(
    plans: dict[Candidate, Plan],
    operands: Sequence[Any],
    rounds: int,
    calls: int,
    before: Callable[[], object] | None,
) -> dict[Candidate, float]:
    """Median GPU times. The plans alternate, so that heat and the power limit affect all alike."""
    spans = []
    for plan in [*plans.values()] * rounds:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if before:
            before()
        start.record()
        for _ in range(calls):
            plan(*operands)
        end.record()
        spans.append((start, end))
    end.synchronize()
    times = [start.elapsed_time(end) / calls for start, end in spans]
    return {c: statistics.median(times[index :: len(plans)]) for index, c in enumerate(plans)}


def _sleeping(calls: int) -> Callable[[], None]:
    """Makes the GPU sleep until the host has queued the calls."""
    cycles = int(_HOST_MILLISECONDS * (calls + 1) * _CYCLES_PER_MILLISECOND)
    return lambda: torch.cuda._sleep(cycles)


def _evicting(problem: Problem) -> Callable[[], object]:
    """Also fills the L2 cache with other data, as a model's other layers would."""
    device = problem.context.device
    size = torch.cuda.get_device_properties(device).L2_cache_size
    filler, sleep = torch.zeros(size // 2, dtype=torch.float32, device=device), _sleeping(1)
    return lambda: (filler.sum(), sleep())
