"""The providers' candidates for a problem, in the order in which they are likely to be fastest."""

from collections.abc import Iterator
from itertools import chain

from inspan.linear.backends.cuda.gemm import adapters, cublaslt_plans, hopper, torch_matmul
from inspan.linear.backends.cuda.problem import Candidate, Problem

_SHORT_K = 1024  # up to this K, an epilogue that is not overlapped takes much of the time
_TINY_K = 256  # up to this K, one tile takes no longer than a launch
_LARGE_M = 1024
_M_WORTH_PADDING = 256  # below this M, copying the weight costs more than it saves


def candidates(problem: Problem) -> Iterator[Candidate]:
    """All kernels that can compute the problem. The first is the favourite."""
    if problem.weight_only:
        return adapters.dequantizing(problem, candidates)
    ours, cublas = hopper.candidates(problem), cublaslt_plans.candidates(problem)
    fallback = torch_matmul.candidates(problem)
    others = (cublas, fallback) if _prefers_cublaslt(problem) else (fallback, cublas)
    return chain(ours, *others) if _prefers_hopper(problem) else chain(*others, ours)


def _prefers_cublaslt(problem: Problem) -> bool:
    """Whether cuBLASLt is likely to beat the torch fallback."""
    # On an H100, cuBLASLt's dGELU epilogue takes four times as long as a plain GEMM.
    if problem.mode == "backward":
        return False
    if problem.is_host_bound and problem.precision != "fp8":  # torch takes less host time
        return False
    worth_padding = problem.rows >= _M_WORTH_PADDING and not problem.is_small
    return problem.aligned or worth_padding or problem.precision == "fp8"


def _prefers_hopper(problem: Problem) -> bool:
    """Whether our Hopper kernel is likely to beat both other providers."""
    in_fp8 = problem.precision == "fp8"
    if problem.is_small:  # one launch of our own kernel takes the least host time
        has_epilogue = problem.activation is not None or in_fp8
        return has_epilogue and problem.operands_aligned and problem.inner <= _TINY_K
    saves_a_launch = problem.activation not in (None, "gelu_tanh") or in_fp8 or problem.gated
    overlaps_more = problem.activation is not None and problem.inner <= _SHORT_K
    is_plain = problem.mode == "forward" and problem.output_aligned
    return problem.rows >= _LARGE_M and (saves_a_launch or overlaps_more or not is_plain)
