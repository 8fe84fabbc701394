"""The choice of a GEMM kernel.

Three providers list candidates: `hopper`, `cublaslt_plans` and `torch_matmul`. Heuristics put the
default first. Autotuning then times them all, once for each bucket of sizes, and stores the winner
in the disk cache.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch

import inspan
from inspan.core import disk_cache
from inspan.core.forks import refuse_inherited_cuda
from inspan.core.progress import working
from inspan.linear.backends.cuda.gemm import cublaslt, cublaslt_plans, hopper, timing, torch_matmul
from inspan.linear.backends.cuda.problem import Candidate, Plan, Problem, ceil_div

TUNING_VARIABLE = "INSPAN_AUTOTUNE"
_OFF = ("0", "false", "no", "off")

_BUCKET_BITS = 3  # values of M share a choice if they round up to the same leading bits
_SHORT_K = 1024  # up to this K, an epilogue that is not overlapped takes much of the time
_TINY_K = 256  # up to this K, one tile takes no longer than a launch
_LARGE_M = 1024
_M_WORTH_PADDING = 256  # below this M, copying the weight costs more than it saves

_tuning = threading.Lock()
_winners: dict[str, str] = {}  # so that a read-only disk cache does not cause repeated tuning


def choose(problem: Problem, operands: Sequence[Any]) -> tuple[Plan, bool]:
    """Returns a plan, and whether it is final.

    Nothing can be timed while a CUDA graph is being captured. An untuned problem then gets the
    default, which is not final.
    """
    refuse_inherited_cuda()
    if problem.is_small or not _may_tune():
        return next(candidates(problem)).build(), True
    key = _bucket(problem)
    with _tuning:
        name = _winners.get(key) or (disk_cache.load(key) or b"").decode()
        if not name and not problem.context.is_capturing():
            with working(f"Timing kernels for {problem.sizes}"):
                best = timing.fastest(problem, [*candidates(problem)], operands)
            _winners[key] = f"{best.provider}:{best.variant}"
            disk_cache.store(key, _winners[key].encode())
            return best.build(), True
    return _find_candidate(problem, name).build(), bool(name)


def candidates(problem: Problem) -> Iterator[Candidate]:
    """All kernels that can compute the problem, in the heuristics' order of preference."""
    ours, cublas = hopper.candidates(problem), cublaslt_plans.candidates(problem)
    fallback = [torch_matmul.candidate(problem)]
    others = (cublas, fallback) if _prefers_cublaslt(problem) else (fallback, cublas)
    return chain(ours, *others) if _prefers_hopper(problem) else chain(*others, ours)


def _prefers_cublaslt(problem: Problem) -> bool:
    """Whether cuBLASLt is likely to beat the torch fallback."""
    # On an H100, cuBLASLt's dGELU epilogue takes four times as long as a plain GEMM.
    if problem.mode == "backward":
        return False
    worth_padding = problem.rows >= _M_WORTH_PADDING and not problem.is_small
    return problem.aligned or worth_padding or problem.precision == "fp8"


def _prefers_hopper(problem: Problem) -> bool:
    """Whether our Hopper kernel is likely to beat both other providers."""
    in_fp8 = problem.precision == "fp8"
    if problem.is_small:  # one launch of our own kernel takes the least host time
        has_epilogue = problem.activation is not None or in_fp8
        return has_epilogue and problem.operands_aligned and problem.inner <= _TINY_K
    saves_a_launch = problem.activation not in (None, "gelu_tanh") or in_fp8
    overlaps_more = problem.activation is not None and problem.inner <= _SHORT_K
    is_plain = problem.mode == "forward" and problem.output_aligned
    return problem.rows >= _LARGE_M and (saves_a_launch or overlaps_more or not is_plain)


def _may_tune() -> bool:
    """Tuning is not reproducible: timings vary between runs, and kernels round differently."""
    switched_off = os.environ.get(TUNING_VARIABLE, "").strip().lower() in _OFF
    return not switched_off and not torch.are_deterministic_algorithms_enabled()


def _bucket(problem: Problem) -> str:
    """The key under which a winner is stored. Problems with nearly the same M share it."""
    unit = 1 << max(problem.rows.bit_length() - _BUCKET_BITS, 0)
    x, weight = (
        (layout.transposed, layout.aligned, layout.batch_stride > 0)
        for layout in (problem.x, problem.weight)
    )
    rounded = problem._replace(rows=ceil_div(problem.rows, unit) * unit)
    card = problem.context.name, problem.context.multiprocessors
    description = rounded._asdict() | {"context": card, "x": x, "weight": weight}
    return repr(("gemm", inspan.__version__, cublaslt.version(), description))


def _find_candidate(problem: Problem, name: str) -> Candidate:
    """The candidate of that name, or else its provider's first, or else the default.

    For another M in the bucket, cuBLASLt may not offer the algorithm that won.
    """
    provider, _, variant = name.partition(":")
    from_provider = []
    for candidate in candidates(problem):
        if candidate.provider == provider and candidate.variant == variant:
            return candidate
        if candidate.provider == provider:
            from_provider.append(candidate)
    return from_provider[0] if from_provider else next(candidates(problem))
