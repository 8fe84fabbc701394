"""The cuBLASLt provider: plans that fuse as much of the epilogue as cuBLASLt can.

In its column-major terms, yᵀ = weight xᵀ: A is the weight, B is x, and D is y.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from inspan.linear.activations import activate_gemm_output
from inspan.linear.backends.cuda import fp8
from inspan.linear.backends.cuda.gemm.cublaslt import (
    MAX_SIZE,
    Algorithm,
    EpilogueFlags,
    Matmul,
    Matrix,
)
from inspan.linear.backends.cuda.padding import Padding
from inspan.linear.backends.cuda.problem import Candidate, Layout, Plan, Problem
from inspan.linear.precisions import Quantized, fp8_size

_ALGORITHMS_TRIED = 8
_MAX_BATCH = (1 << 16) - 1
# Datacentre cards accumulate in fp32 at the full rate, so fp16 would only lose accuracy there.
FULL_RATE_ARCHITECTURES = (80, 90, 100, 103)


def candidates(problem: Problem) -> Iterator[Candidate]:
    sizes = problem.rows, problem.columns, problem.inner, problem.x.pitch, problem.weight.pitch
    if max(sizes) > MAX_SIZE or problem.batch_count > _MAX_BATCH:
        return
    if problem.residual or problem.gated or problem.group or problem.weight_only:
        return
    if problem.precision == "fp8":
        yield from _fp8_candidates(problem)
    elif problem.mode == "backward":
        yield from _backward_candidates(problem)
    else:
        for accumulator in _accumulators(problem):
            yield from _forward_candidates(problem, accumulator)


def _accumulators(problem: Problem) -> list[torch.dtype]:
    fp16_is_faster = problem.context.architecture not in FULL_RATE_ARCHITECTURES
    if problem.precision == "fp16" and problem.dtype == torch.float16 and fp16_is_faster:
        return [torch.float16, torch.float32]
    return [torch.float32]


def _forward_candidates(problem: Problem, accumulator: torch.dtype) -> Iterator[Candidate]:
    # cuBLASLt's kernels for unaligned sizes are slow, and in bf16 they miss the error bound.
    pad = not problem.aligned
    padding = Padding(problem, pads_output=True) if pad else None
    padded = padding.problem if padding else problem
    # cuBLASLt has a ReLU epilogue too, but that is reported to turn NaN into 0.
    activation = EpilogueFlags.GELU if problem.activation == "gelu_tanh" else EpilogueFlags.NONE
    if activation and problem.mode == "save_preact":
        activation |= EpilogueFlags.AUXILIARY
    bias = EpilogueFlags.BIAS if problem.bias else EpilogueFlags.NONE
    provider = "cublaslt" + " fp16" * (accumulator == torch.float16) + " padded" * pad

    def build(matmul: Matmul, algorithm: Algorithm, fused: bool) -> Plan:
        plan = partial(_fused if fused else _unfused, padded, matmul, algorithm)
        return partial(_padded, padding, plan, problem.columns) if padding else plan

    # Not every card has every epilogue for every type and layout.
    for epilogue in dict.fromkeys([bias | activation, bias]):
        matmul = _matmul(padded, accumulator, epilogue)
        if algorithms := matmul.algorithms(_ALGORITHMS_TRIED):
            for each in algorithms:
                build_plan = partial(build, matmul, each, fused=epilogue != bias)
                yield Candidate(provider, each.code.hex(), build_plan)
            return


def _backward_candidates(problem: Problem) -> Iterator[Candidate]:
    if problem.activation != "gelu_tanh" or not problem.aligned:
        return
    epilogue = EpilogueFlags.DGELU | EpilogueFlags.AUXILIARY | EpilogueFlags.BIAS_GRADIENT
    yield from _candidates(problem, _matmul(problem, torch.float32, epilogue), _backward)


def _fp8_candidates(problem: Problem) -> Iterator[Candidate]:
    """Only some cards scale by rows in cuBLASLt, so the scales are left to `fp8.rescale`."""
    inner, columns = fp8_size(problem.inner), fp8_size(problem.columns)
    matrices = (
        Matrix(torch.float8_e4m3fn, inner, columns, inner, 0),
        Matrix(torch.float8_e4m3fn, inner, problem.rows, inner, 0),
        Matrix(torch.bfloat16, columns, problem.rows, columns, 0),
    )
    matmul = Matmul(problem.context, matrices, 1, True, torch.float32, EpilogueFlags.NONE)
    yield from _candidates(problem, matmul, _forward_in_fp8)


def _candidates(problem: Problem, matmul: Matmul, run: Plan) -> Iterator[Candidate]:
    def build(algorithm: Algorithm) -> Plan:
        return partial(run, problem, matmul, algorithm)

    for algorithm in matmul.algorithms(_ALGORITHMS_TRIED):
        yield Candidate("cublaslt", algorithm.code.hex(), partial(build, algorithm))


def _matmul(problem: Problem, accumulator: torch.dtype, epilogue: EpilogueFlags) -> Matmul:
    def matrix(layout: Layout, rows: int, columns: int) -> Matrix:
        size = (rows, columns) if layout.transposed else (columns, rows)
        return Matrix(problem.dtype, *size, layout.pitch, layout.batch_stride)

    rows, inner, columns = problem.rows, problem.inner, problem.columns
    output = Layout(columns, batch_stride=rows * columns)
    return Matmul(
        problem.context,
        (
            matrix(problem.weight, columns, inner),
            matrix(problem.x, rows, inner),
            matrix(output, rows, columns),
        ),
        problem.batch_count,
        not problem.weight.transposed,
        accumulator,
        epilogue,
        bias_stride=columns if problem.bias == "batched" else 0,
    )


def _fused(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    y = x.new_empty(problem.output_shape)
    preact = torch.empty_like(y) if problem.mode == "save_preact" else None
    matmul(algorithm, weight, x, y, bias, preact)
    return y, preact


def _unfused(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    preact = x.new_empty(problem.output_shape)
    matmul(algorithm, weight, x, preact, bias)
    return activate_gemm_output(preact, problem.activation, problem.mode == "save_preact")


def _padded(
    padding: Padding, plan: Plan, columns: int, *operands: Tensor
) -> tuple[Tensor, Tensor | None]:
    def crop(output: Tensor) -> Tensor:
        if output.shape[-1] == columns:
            return output
        return output[..., :columns].clone(memory_format=torch.contiguous_format)

    y, preact = plan(*padding(*operands))
    return crop(y), None if preact is None else crop(preact)


def _backward(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    grad_y: Tensor,
    weight: Tensor,
    preact: Tensor,
) -> tuple[Tensor, Tensor]:
    grad_preact, grad_bias = problem.new_output(), preact.new_empty(problem.columns)
    matmul(algorithm, weight, grad_y, grad_preact, grad_bias, preact)
    return grad_preact, grad_bias


def _forward_in_fp8(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    unscaled = x.values.new_empty((problem.rows, len(weight.values)), dtype=torch.bfloat16)
    matmul(algorithm, weight.values, x.values, unscaled)
    return fp8.rescale(problem, unscaled, x, weight, bias)
