"""Choosing among a problem's options: by the clock, once for each bucket of sizes."""

import os
import statistics
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from typing import Any

import torch

import inspan
from inspan.core import disk_cache as cache
from inspan.core.forks import refuse_inherited_cuda
from inspan.core.progress import working
from inspan.linear.backends.cuda.gemm import cublaslt, cublaslt_plans, hopper, torch_matmul
from inspan.linear.backends.cuda.problem import Option, Plan, Problem, ceil_div

TUNING_VARIABLE = "INSPAN_AUTOTUNE"
_OFF = ("0", "false", "no", "off")

_BUCKET_BITS = 3  # row counts share a choice if they round up to the same leading bits
_SHORT_INNER = 1024  # up to here, an epilogue that is not hidden takes much of the time
_TINY_INNER = 256  # and up to here, one tile takes no longer than a launch
_MANY_ROWS = 1024
_ROWS_WORTH_PADDING = 256  # with fewer, copying the weight costs more than it saves

_ROUNDS = 9
_ROUND_MILLISECONDS = 1.0  # for each option
_MAX_CALLS = 16
_HOST_MILLISECONDS = 0.08  # enough to queue any plan
_CYCLES_PER_MILLISECOND = 2e6
_CONTENDING = 1.3  # options this much slower than the best in a first round are dropped
_WORTHWHILE = 0.985  # a likelier option stands unless another takes less of its time than this
# Long products run into the power limit, which takes some milliseconds to show who is frugal.
_LONG_MILLISECONDS = 0.25
_FINAL_ROUNDS, _FINAL_TURN_MILLISECONDS = 4, 10.0

_timing = threading.Lock()
_chosen: dict[str, str] = {}  # so that a cache that cannot be written costs time only once


def options(problem: Problem) -> Iterator[Option]:
    """The default comes first."""
    ours, cublas = hopper.options(problem), cublaslt_plans.options(problem)
    torchs = [torch_matmul.option(problem)]
    others = (cublas, torchs) if _suits_cublaslt(problem) else (torchs, cublas)
    return chain(ours, *others) if _suits_hopper(problem) else chain(*others, ours)


def choose(problem: Problem, operands: Sequence[Any]) -> tuple[Plan, bool]:
    """A plan, and whether it is final. Nothing can be timed while a graph is being captured."""
    refuse_inherited_cuda()
    if problem.is_small or not _may_tune():
        return next(options(problem)).build(), True
    key = _bucket(problem)
    with _timing:
        name = _chosen.get(key) or (cache.load(key) or b"").decode()
        if not name and not problem.context.is_capturing():
            with working(f"Timing kernels for {problem.sizes}"):
                best = _fastest(problem, operands)
            _chosen[key] = f"{best.path}:{best.variant}"
            cache.store(key, _chosen[key].encode())
            return best.build(), True
    return _recall(problem, name).build(), bool(name)


def _may_tune() -> bool:
    """Options round differently, and timings differ from run to run."""
    switched_off = os.environ.get(TUNING_VARIABLE, "").strip().lower() in _OFF
    return not switched_off and not torch.are_deterministic_algorithms_enabled()


def _suits_cublaslt(problem: Problem) -> bool:
    if (
        problem.mode == "backward"
    ):  # on an H100, its fused derivative takes four bare products' time
        return False
    worth_padding = problem.rows >= _ROWS_WORTH_PADDING and not problem.is_small
    return problem.aligned or worth_padding or problem.precision == "fp8"


def _suits_hopper(problem: Problem) -> bool:
    in_fp8 = problem.precision == "fp8"
    if problem.is_small:  # one launch of our own takes the least host time
        has_epilogue = problem.activation is not None or in_fp8
        return has_epilogue and problem.operands_aligned and problem.inner <= _TINY_INNER
    saves_a_launch = problem.activation not in (None, "gelu_tanh") or in_fp8
    hides_more = problem.activation is not None and problem.inner <= _SHORT_INNER
    is_plain = problem.mode == "infer" and problem.output_aligned
    return problem.rows >= _MANY_ROWS and (saves_a_launch or hides_more or not is_plain)


def _bucket(problem: Problem) -> str:
    unit = 1 << max(problem.rows.bit_length() - _BUCKET_BITS, 0)
    x, weight = (
        (layout.transposed, layout.aligned, layout.batch_stride > 0)
        for layout in (problem.x, problem.weight)
    )
    rounded = problem._replace(rows=ceil_div(problem.rows, unit) * unit)
    card = problem.context.name, problem.context.multiprocessors
    description = rounded._asdict() | {"context": card, "x": x, "weight": weight}
    return repr((inspan.__version__, cublaslt.version(), description))


def _recall(problem: Problem, name: str) -> Option:
    """For another size in the bucket, cuBLASLt may not offer the algorithm that won."""
    path, _, variant = name.partition(":")
    on_path = []
    for option in options(problem):
        if option.path == path and option.variant == variant:
            return option
        if option.path == path:
            on_path.append(option)
    return on_path[0] if on_path else next(options(problem))


def _fastest(problem: Problem, operands: Sequence[Any]) -> Option:
    plans: dict[Option, Plan] = {}
    for option in options(problem):
        with suppress(cublaslt.RefusedError, torch.OutOfMemoryError):
            plan = option.build()
            plan(*operands)
            plans[option] = plan
    if not plans:  # then the caller meets the error, as it would without tuning
        return next(options(problem))

    with torch.cuda.device(problem.context.device):
        first = dict(zip(plans, _milliseconds([*plans.values()], operands), strict=True))
        quickest = min(first.values())
        plans = {o: plan for o, plan in plans.items() if first[o] <= _CONTENDING * quickest}
        calls = max(min(int(_ROUND_MILLISECONDS / quickest), _MAX_CALLS), 1)
        times = _in_turns(plans, operands, _ROUNDS, calls, quickest < _HOST_MILLISECONDS)
        calls = int(_FINAL_TURN_MILLISECONDS / quickest)
        if quickest >= _LONG_MILLISECONDS and calls > 1:
            finalists = {o: plans[o] for o in _finalists(times)}
            times = _in_turns(finalists, operands, _FINAL_ROUNDS, calls, head_start=False)
    return reduce(lambda best, o: o if times[o] < _WORTHWHILE * times[best] else best, times)


def _finalists(times: dict[Option, float]) -> list[Option]:
    """The likeliest option, and the fastest on each path."""
    winners = {o.path: o for o in sorted(times, key=times.__getitem__, reverse=True)}
    return [o for place, o in enumerate(times) if place == 0 or winners[o.path] is o]


def _in_turns(
    plans: dict[Option, Plan], operands: Sequence[Any], rounds: int, calls: int, head_start: bool
) -> dict[Option, float]:
    """Median times. Taking turns lets heat and the power limit treat all alike."""
    spans = _milliseconds([*plans.values()] * rounds, operands, calls, head_start)
    return {o: statistics.median(spans[place :: len(plans)]) for place, o in enumerate(plans)}


def _milliseconds(
    plans: list[Plan], operands: Sequence[Any], calls: int = 1, head_start: bool = True
) -> list[float]:
    """The GPU's time for each plan. With a head start, it first idles while the host queues."""
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in plans]
    for plan, (start, end) in zip(plans, spans, strict=True):
        if head_start:
            torch.cuda._sleep(int(_HOST_MILLISECONDS * (calls + 1) * _CYCLES_PER_MILLISECOND))
        start.record()
        for _ in range(calls):
            plan(*operands)
        end.record()
    spans[-1][1].synchronize()
    return [start.elapsed_time(end) for start, end in spans]
