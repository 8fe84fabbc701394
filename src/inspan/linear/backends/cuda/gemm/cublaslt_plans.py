"""The cuBLASLt provider: plans that fuse as much of the epilogue as cuBLASLt can.

In its column-major terms, yᵀ = weight xᵀ: A is the weight, B is x, C is the residual, and D is y.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inspan.linear.backends.cuda import padding
from inspan.linear.backends.cuda.gemm import adapters, unfused
from inspan.linear.backends.cuda.gemm.cublaslt import (
    MAX_SIZE,
    Algorithm,
    EpilogueFlags,
    Matmul,
    Matrix,
    scales_rows,
)
from inspan.linear.backends.cuda.padding import Padding
from inspan.linear.backends.cuda.problem import Candidate, Layout, Plan, Problem
from inspan.linear.precisions import Quantized, fp8_size

_ALGORITHMS_TRIED = 8
_MAX_BATCH = (1 << 16) - 1
# Datacentre cards accumulate in fp32 at the full rate, so fp16 would only lose accuracy there.
FULL_RATE_ARCHITECTURES = (80, 90, 100, 103)


def candidates(problem: Problem) -> Iterator[Candidate]:
    """A weight-only problem must first be made one in 16 bits, by `adapters.dequantizing`."""
    pitches = problem.x.pitch, problem.weight.pitch, unfused.pitch_of(problem)
    if max(problem.rows, problem.inner, *pitches) > MAX_SIZE or problem.batch_count > _MAX_BATCH:
        return
    if problem.group:
        yield from adapters.one_by_one(problem, candidates)
    elif problem.precision == "fp8":
        yield from _fp8_candidates(problem)
    elif problem.mode == "backward":
        yield from _backward_candidates(problem)
    else:
        for accumulator in _accumulators(problem):
            provide = _forward_candidates if problem.aligned else _padded_candidates
            yield from provide(problem, accumulator)


def _accumulators(problem: Problem) -> list[torch.dtype]:
    fp16_is_faster = problem.context.architecture not in FULL_RATE_ARCHITECTURES
    if problem.precision == "fp16" and problem.dtype == torch.float16 and fp16_is_faster:
        return [torch.float16, torch.float32]
    return [torch.float32]


def _forward_candidates(problem: Problem, accumulator: torch.dtype) -> Iterator[Candidate]:
    provider = "cublaslt" + " fp16" * (accumulator == torch.float16)
    bias = EpilogueFlags.BIAS if problem.bias else EpilogueFlags.NONE

    def build(matmul: Matmul, algorithm: Algorithm, is_fused: bool) -> Plan:
        gemm = _Gemm(problem, matmul, algorithm)
        return gemm.whole_layer if is_fused else unfused.plan(problem, gemm.product)

    # Not every card has every epilogue for every type and layout.
    for epilogue in dict.fromkeys([bias | _fused_activation(problem), bias]):
        matmul = _matmul(problem, accumulator, epilogue)
        is_fused = epilogue != bias or problem.residual
        if algorithms := matmul.algorithms(_ALGORITHMS_TRIED):
            for each in algorithms:
                build_plan = partial(build, matmul, each, is_fused)
                yield Candidate(provider, each.code.hex(), build_plan, unfused.sources(problem))
            return


def _fused_activation(problem: Problem) -> EpilogueFlags:
    # cuBLASLt has a ReLU epilogue too, but that is reported to turn NaN into 0.
    if problem.activation != "gelu_tanh" or problem.gated:
        return EpilogueFlags.NONE
    if problem.mode == "forward":
        return EpilogueFlags.GELU
    if problem.precision == "fp8":  # where the auxiliary output has rules of its own
        return EpilogueFlags.NONE
    return EpilogueFlags.GELU | EpilogueFlags.AUXILIARY


def _padded_candidates(problem: Problem, accumulator: torch.dtype) -> Iterator[Candidate]:
    """cuBLASLt's kernels for unaligned sizes are slow, and in bf16 they miss the error bound."""
    if problem.gated or problem.residual:
        return
    padder = Padding(problem, pads_output=True)

    def build(candidate: Candidate) -> Plan:
        return partial(_padded, padder, candidate.build(), problem.columns)

    for each in _forward_candidates(padder.problem, accumulator):
        sources = padding.SOURCE, *each.sources
        yield Candidate(f"{each.provider} padded", each.variant, partial(build, each), sources)


def _backward_candidates(problem: Problem) -> Iterator[Candidate]:
    if problem.activation != "gelu_tanh" or problem.gated or not problem.aligned:
        return

    def build(algorithm: Algorithm) -> Plan:
        return _Gemm(problem, matmul, algorithm).backward

    epilogue = EpilogueFlags.DGELU | EpilogueFlags.AUXILIARY | EpilogueFlags.BIAS_GRADIENT
    matmul = _matmul(problem, torch.float32, epilogue)
    for each in matmul.algorithms(_ALGORITHMS_TRIED):
        yield Candidate("cublaslt", each.code.hex(), partial(build, each))


def _fp8_candidates(problem: Problem) -> Iterator[Candidate]:
    """Only some cards scale by rows in cuBLASLt. On the others, a separate pass does it."""
    can_scale = problem.output_aligned and scales_rows(problem.context)
    if can_scale and (scaling := [*_forward_candidates(problem, torch.float32)]):
        yield from scaling
        return

    def build(algorithm: Algorithm) -> Plan:
        return unfused.scaling_plan(problem, _Gemm(problem, matmul, algorithm).unscaled)

    columns = fp8_size(problem.columns)
    output = Matrix(torch.bfloat16, columns, problem.rows, columns, 0)
    matrices = *_fp8_operands(problem, columns), output
    matmul = Matmul(problem.context, matrices, 1, True, torch.float32, EpilogueFlags.NONE)
    for each in matmul.algorithms(_ALGORITHMS_TRIED):
        sources = unfused.sources(problem, scaled=True)
        yield Candidate("cublaslt", each.code.hex(), partial(build, each), sources)


def _fp8_operands(problem: Problem, columns: int) -> tuple[Matrix, Matrix]:
    inner = fp8_size(problem.inner)
    weight = Matrix(torch.float8_e4m3fn, inner, columns, inner, 0)
    return weight, weight._replace(columns=problem.rows)


def _matmul(problem: Problem, accumulator: torch.dtype, epilogue: EpilogueFlags) -> Matmul:
    def matrix(layout: Layout, rows: int, columns: int) -> Matrix:
        size = (rows, columns) if layout.transposed else (columns, rows)
        return Matrix(problem.dtype, *size, layout.pitch, layout.batch_stride)

    rows, inner, columns = problem.rows, problem.inner, problem.columns
    in_fp8, pitch = problem.precision == "fp8", unfused.pitch_of(problem)
    operands = matrix(problem.weight, columns, inner), matrix(problem.x, rows, inner)
    output = matrix(Layout(pitch, batch_stride=rows * pitch), rows, columns)
    return Matmul(
        problem.context,
        (*(_fp8_operands(problem, columns) if in_fp8 else operands), output),
        problem.batch_count,
        not problem.weight.transposed,
        accumulator,
        epilogue,
        bias_stride=columns if problem.bias == "batched" else 0,
        scaled=in_fp8,
    )


class _Gemm:
    """One algorithm of a `Matmul`, in the forms that plans need."""

    def __init__(self, problem: Problem, matmul: Matmul, algorithm: Algorithm) -> None:
        self._problem, self._run = problem, partial(matmul, algorithm)
        self._new_output, self._saves_preact = problem.allocator(), problem.mode == "save_preact"

    def product(
        self, x: Any, weight: Any, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        out = self._new_output() if out is None else out
        self._run(weight, x, out, bias)
        return out

    def whole_layer(
        self, x: Any, weight: Any, bias: Tensor | None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        y = self._new_output()
        preact = self._new_output() if self._saves_preact else None
        self._run(weight, x, y, bias, preact, residual)
        return y, preact

    def unscaled(self, x: Quantized, weight: Quantized) -> Tensor:
        shape = self._problem.rows, fp8_size(self._problem.columns)
        sums = x.values.new_empty(shape, dtype=torch.bfloat16)
        self._run(weight.values, x.values, sums)
        return sums

    def backward(self, grad_y: Tensor, weight: Tensor, preact: Tensor) -> tuple[Tensor, Tensor]:
        grad_preact, grad_bias = self._new_output(), preact.new_empty(self._problem.columns)
        self._run(weight, grad_y, grad_preact, grad_bias, preact)
        return grad_preact, grad_bias


def _padded(
    padder: Padding, plan: Plan, columns: int, *operands: Tensor
) -> tuple[Tensor, Tensor | None]:
    def crop(output: Tensor) -> Tensor:
        if output.shape[-1] == columns:
            return output
        return output[..., :columns].clone(memory_format=torch.contiguous_format)

    y, preact = plan(*padder(*operands))
    return crop(y), None if preact is None else crop(preact)
