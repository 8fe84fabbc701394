"""The providers' candidates for a problem, in the order in which they are likely to be fastest."""

from collections.abc import Iterator
from itertools import chain

from inspan.linear.backends.cuda.gemm import (
    adapters,
    cublaslt_plans,
    decoding,
    hopper,
    torch_matmul,
)
from inspan.linear.backends.cuda.problem import Candidate, Problem, ceil_div

_SHORT_K = 1024  # up to this K, the epilogue takes much of the time
_TINY_K = 256  # up to this K, one tile takes no longer than a launch
_TILE = 128  # the side of the Hopper kernel's smallest tile
_FULL_ENOUGH = 0.9
_DECODING_M = 16
_M_WORTH_DEQUANTIZING = 64
_BRIEF_MULTIPLY_ADDS = 1 << 29  # the decoding kernel does these in the time of a launch
_LARGE_M = 1024
_M_WORTH_PADDING = 256  # below this M, copying the weight costs more than it saves


def candidates(problem: Problem) -> Iterator[Candidate]:
    """All kernels that can compute the problem. The first is the favourite."""
    few, many = decoding.candidates(problem), _for_any_rows(problem)
    if problem.weight_only and problem.rows <= _DECODING_M and decoding.is_supported(problem):
        return few  # dequantising moves five times the bytes, so it is not worth compiling
    return chain(few, many) if _prefers_decoding(problem) else chain(many, few)


def _for_any_rows(problem: Problem) -> Iterator[Candidate]:
    if problem.weight_only:
        return adapters.dequantizing(problem, _for_any_rows)
    ours, cublas = hopper.candidates(problem), cublaslt_plans.candidates(problem)
    fallback = torch_matmul.candidates(problem)
    others = (cublas, fallback) if _prefers_cublaslt(problem) else (fallback, cublas)
    return chain(ours, *others) if _prefers_hopper(problem) else chain(*others, ours)


def _prefers_decoding(problem: Problem) -> bool:
    """Whether our kernel for few rows is likely to beat all other providers."""
    if problem.weight_only:  # the others must dequantise the weights first
        return problem.rows <= _M_WORTH_DEQUANTIZING or problem.is_host_bound
    multiply_adds = problem.rows * problem.inner * problem.columns << problem.gated
    is_brief = multiply_adds <= _BRIEF_MULTIPLY_ADDS and problem.is_host_bound
    return problem.rows <= _DECODING_M or (is_brief and not _is_bare(problem))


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
    if _is_bare(problem) and not in_fp8 and problem.output_aligned:
        return False  # cuBLASLt is as fast, and compiled
    if problem.rows < _LARGE_M and not problem.aligned:
        return False
    # It has no split-K, so with few tiles and a long K it leaves most of the card idle.
    tiles = ceil_div(problem.rows, _TILE) * ceil_div(problem.columns << problem.gated, _TILE)
    fills_the_card = tiles >= _FULL_ENOUGH * problem.context.multiprocessors
    return (in_fp8 or problem.rows >= _TILE) and (fills_the_card or problem.inner <= _SHORT_K)


def _is_bare(problem: Problem) -> bool:
    """Whether a kernel of ours would save no launch."""
    return not (problem.activation or problem.gated or problem.residual or problem.group)
