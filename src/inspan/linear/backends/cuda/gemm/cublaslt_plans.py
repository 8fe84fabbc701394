"""Problems as cuBLASLt computes them, with as much as it can do in its epilogue.

In its column-major terms, yᵀ = weight xᵀ: A is the weight, B is x, and D is y.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from inspan.linear.activations import activate_fresh
from inspan.linear.backends.cuda import fp8
from inspan.linear.backends.cuda.gemm.cublaslt import MAX_SIZE, Algorithm, Epilogue, Matmul, Matrix
from inspan.linear.backends.cuda.padding import Padding
from inspan.linear.backends.cuda.problem import Layout, Option, Plan, Problem
from inspan.linear.precisions import Quantized, fp8_size

_ALGORITHMS_TRIED = 8
_MAX_BATCH = (1 << 16) - 1
# Datacentre cards add in fp32 at the full rate, so there fp16 would only lose accuracy.
FULL_RATE_ARCHITECTURES = (80, 90, 100, 103)


def options(problem: Problem) -> Iterator[Option]:
    sizes = problem.rows, problem.columns, problem.inner, problem.x.pitch, problem.weight.pitch
    if max(sizes) > MAX_SIZE or problem.matrices > _MAX_BATCH:
        return
    if problem.precision == "fp8":
        yield from _fp8_options(problem)
    elif problem.mode == "backward":
        yield from _backward_options(problem)
    else:
        for accumulator in _accumulators(problem):
            yield from _forward_options(problem, accumulator)


def _accumulators(problem: Problem) -> list[torch.dtype]:
    gains = problem.context.architecture not in FULL_RATE_ARCHITECTURES
    if problem.precision == "fp16" and problem.dtype == torch.float16 and gains:
        return [torch.float16, torch.float32]
    return [torch.float32]


def _forward_options(problem: Problem, accumulator: torch.dtype) -> Iterator[Option]:
    # Its kernels for unaligned sizes are slow, and in bf16 they miss the error bound.
    pad = not problem.aligned
    padding = Padding(problem, widen=True) if pad else None
    solved = padding.problem if padding else problem
    # It has a ReLU too, but that is reported to turn NaN into 0.
    activation = Epilogue.GELU if problem.activation == "gelu_tanh" else Epilogue.NONE
    if activation and problem.mode == "keep":
        activation |= Epilogue.AUXILIARY
    bias = Epilogue.BIAS if problem.bias else Epilogue.NONE
    path = "cublaslt" + " fp16" * (accumulator == torch.float16) + " padded" * pad

    def build(matmul: Matmul, algorithm: Algorithm, fused: bool) -> Plan:
        plan = partial(_fused if fused else _unfused, solved, matmul, algorithm)
        return partial(_padded, padding, plan, problem.columns) if padding else plan

    # Not every card has every epilogue for every type and layout.
    for epilogue in dict.fromkeys([bias | activation, bias]):
        matmul = _matmul(solved, accumulator, epilogue)
        if algorithms := matmul.algorithms(_ALGORITHMS_TRIED):
            for each in algorithms:
                yield Option(path, each.code.hex(), partial(build, matmul, each, epilogue != bias))
            return


def _backward_options(problem: Problem) -> Iterator[Option]:
    if problem.activation != "gelu_tanh" or not problem.aligned:
        return
    epilogue = Epilogue.GELU_DERIVATIVE | Epilogue.AUXILIARY | Epilogue.BIAS_GRADIENT
    yield from _options(problem, _matmul(problem, torch.float32, epilogue), _backward)


def _fp8_options(problem: Problem) -> Iterator[Option]:
    """Only some cards scale by rows in cuBLASLt, so the scales are left to `fp8.rescale`."""
    inner, columns = fp8_size(problem.inner), fp8_size(problem.columns)
    matrices = (
        Matrix(torch.float8_e4m3fn, inner, columns, inner, 0),
        Matrix(torch.float8_e4m3fn, inner, problem.rows, inner, 0),
        Matrix(torch.bfloat16, columns, problem.rows, columns, 0),
    )
    matmul = Matmul(problem.context, matrices, 1, True, torch.float32, Epilogue.NONE)
    yield from _options(problem, matmul, _in_fp8)


def _options(problem: Problem, matmul: Matmul, solve: Plan) -> Iterator[Option]:
    def build(algorithm: Algorithm) -> Plan:
        return partial(solve, problem, matmul, algorithm)

    for algorithm in matmul.algorithms(_ALGORITHMS_TRIED):
        yield Option("cublaslt", algorithm.code.hex(), partial(build, algorithm))


def _matmul(problem: Problem, accumulator: torch.dtype, epilogue: Epilogue) -> Matmul:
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
        problem.matrices,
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
    z = torch.empty_like(y) if problem.mode == "keep" else None
    matmul(algorithm, weight, x, y, bias, z)
    return y, z


def _unfused(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    z = x.new_empty(problem.output_shape)
    matmul(algorithm, weight, x, z, bias)
    return activate_fresh(z, problem.activation, problem.mode == "keep")


def _padded(
    padding: Padding, plan: Plan, columns: int, *operands: Tensor
) -> tuple[Tensor, Tensor | None]:
    def crop(output: Tensor) -> Tensor:
        if output.shape[-1] == columns:
            return output
        return output[..., :columns].clone(memory_format=torch.contiguous_format)

    y, z = plan(*padding(*operands))
    return crop(y), None if z is None else crop(z)


def _backward(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    gradient: Tensor,
    weight: Tensor,
    z: Tensor,
) -> tuple[Tensor, Tensor]:
    result, sums = problem.new_output(), z.new_empty(problem.columns)
    matmul(algorithm, weight, gradient, result, sums, z)
    return result, sums


def _in_fp8(
    problem: Problem,
    matmul: Matmul,
    algorithm: Algorithm,
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    product = x.values.new_empty((problem.rows, len(weight.values)), dtype=torch.bfloat16)
    matmul(algorithm, weight.values, x.values, product)
    return fp8.rescale(problem, product, x, weight, bias)
