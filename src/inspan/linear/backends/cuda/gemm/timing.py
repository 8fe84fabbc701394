"""Times candidate GEMM kernels on the GPU, for the autotuner."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

from inspan.linear.backends.cuda.gemm.cublaslt import RefusedError
from inspan.linear.backends.cuda.problem import Candidate, Plan, Problem

_ROUNDS = 9
_ROUND_MILLISECONDS = 1.0  # for each candidate
_MAX_CALLS = 16
_HOST_MILLISECONDS = 0.08  # enough for the host to queue any plan
_CYCLES_PER_MILLISECOND = 2e6
_PRUNING_RATIO = 1.3  # candidates this much slower than the best in a first call are dropped
_WINNING_RATIO = 0.985  # a later candidate must take less than this share of an earlier one's time
# Long GEMMs hit the power limit, which takes some milliseconds to slow the less efficient kernels.
_LONG_MILLISECONDS = 0.25
_FINAL_ROUNDS, _FINAL_ROUND_MILLISECONDS = 4, 10.0


def fastest(
    problem: Problem, candidates: Sequence[Candidate], operands: Sequence[Any]
) -> Candidate:
    """The candidates come in order of preference, which decides between near ties."""
    plans: dict[Candidate, Plan] = {}
    for candidate in candidates:
        with suppress(RefusedError, torch.OutOfMemoryError):
            plan = candidate.build()
            plan(*operands)
            plans[candidate] = plan
    if not plans:  # the caller then gets the default's error, as it would without tuning
        return candidates[0]

    with torch.cuda.device(problem.context.device):
        first = dict(zip(plans, _milliseconds([*plans.values()], operands), strict=True))
        quickest = min(first.values())
        plans = {c: plan for c, plan in plans.items() if first[c] <= _PRUNING_RATIO * quickest}
        calls = max(min(int(_ROUND_MILLISECONDS / quickest), _MAX_CALLS), 1)
        times = _interleaved(plans, operands, _ROUNDS, calls, quickest < _HOST_MILLISECONDS)
        calls = int(_FINAL_ROUND_MILLISECONDS / quickest)
        if quickest >= _LONG_MILLISECONDS and calls > 1:
            finalists = {c: plans[c] for c in _finalists(times)}
            times = _interleaved(finalists, operands, _FINAL_ROUNDS, calls, hides_launches=False)
    return reduce(lambda best, c: c if times[c] < _WINNING_RATIO * times[best] else best, times)


def _finalists(times: dict[Candidate, float]) -> list[Candidate]:
    """The preferred candidate, and each provider's fastest."""
    winners = {c.provider: c for c in sorted(times, key=times.__getitem__, reverse=True)}
    return [c for index, c in enumerate(times) if index == 0 or winners[c.provider] is c]


def _interleaved(
    plans: dict[Candidate, Plan],
    operands: Sequence[Any],
    rounds: int,
    calls: int,
    hides_launches: bool,
) -> dict[Candidate, float]:
    """Median times. The plans alternate, so that heat and the power limit affect all alike."""
    spans = _milliseconds([*plans.values()] * rounds, operands, calls, hides_launches)
    return {c: statistics.median(spans[index :: len(plans)]) for index, c in enumerate(plans)}


def _milliseconds(
    plans: list[Plan], operands: Sequence[Any], calls: int = 1, hides_launches: bool = True
) -> list[float]:
    """Each plan's GPU time. With `hides_launches`, the GPU sleeps until the calls are queued."""
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in plans]
    for plan, (start, end) in zip(plans, spans, strict=True):
        if hides_launches:
            torch.cuda._sleep(int(_HOST_MILLISECONDS * (calls + 1) * _CYCLES_PER_MILLISECOND))
        start.record()
        for _ in range(calls):
            plan(*operands)
        end.record()
    spans[-1][1].synchronize()
    return [start.elapsed_time(end) for start, end in spans]
