"""The Hopper provider, whose kernel is kernels/hopper_gemm.cu."""

from collections.abc import Iterator
from functools import partial

from inspan.linear.backends.cuda import column_sums, padding
from inspan.linear.backends.cuda.gemm.hopper.configuration import (
    MAX_FP8_K,
    TILE_M,
    TILINGS,
    Tiling,
    operation_of,
    source,
    widths_of,
)
from inspan.linear.backends.cuda.gemm.hopper.launch import Gemm
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Candidate, Plan, Problem

ARCHITECTURE = 90

_MAX_SIZE = 1 << 30  # TMA coordinates are 32-bit
_TILINGS_TRIED = 3


def candidates(problem: Problem) -> Iterator[Candidate]:
    """The tilings that the cost model rates best, in that order."""
    if not _is_supported(problem):
        return
    tilings = sorted((t for t in TILINGS if t.fits(problem)), key=lambda t: t.cost(problem))
    for rank, tiling in enumerate(tilings[: _TILINGS_TRIED if problem.rows >= TILE_M else 1]):
        if problem.operands_aligned:
            build, sources = partial(_plan, problem, tiling), [source(problem, tiling)]
        else:
            pad = padding.Padding(problem, pads_output=False)
            build = partial(_padded_plan, pad, tiling)
            sources = [source(pad.problem, tiling), padding.SOURCE]
        if problem.mode == "backward" and not problem.gated:
            sources.append(column_sums.source(problem.dtype))
        yield Candidate("hopper", str(rank), build, tuple(sources))


def _is_supported(problem: Problem) -> bool:
    is_plain = operation_of(problem).name == "Activate" and not problem.group
    aligned = problem.operands_aligned and all(n % VECTOR_SIZE == 0 for n in widths_of(problem))
    return (
        problem.context.architecture == ARCHITECTURE
        and not (problem.batch or problem.weight_only)
        and max(problem.rows, problem.inner, problem.columns) <= _MAX_SIZE
        and (problem.precision != "fp8" or problem.inner <= MAX_FP8_K)
        and (is_plain or aligned)
    )


def _plan(problem: Problem, tiling: Tiling) -> Plan:
    gemm = Gemm(problem, tiling)
    if problem.mode == "backward":
        return gemm.gated_backward if problem.gated else gemm.backward
    if problem.group:
        return gemm.group
    return gemm.gated if problem.gated else gemm.residual if problem.residual else gemm.forward


def _padded_plan(pad: padding.Padding, tiling: Tiling) -> Plan:
    plan = _plan(pad.problem, tiling)
    return lambda *operands: plan(*pad(*operands))
