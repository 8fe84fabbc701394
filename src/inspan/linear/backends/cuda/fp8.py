"""Launches fp8.cu: row-wise quantisation, and the separate epilogue of an fp8 GEMM."""

import struct
from functools import cache

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.core.errors import DeviceError
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Problem, ceil_div, layout_of
from inspan.linear.backends.cuda.sources import address_of, kernel_of, source_of
from inspan.linear.precisions import SCALE_PADDING, Quantized, fp8_size

FIRST_ARCHITECTURE = 89

_THREADS = 256
_THREAD_VECTORS = 4
_QUANTIZE = struct.Struct("3P5qi4x")
_RESCALE = struct.Struct("6P3q")


def require_support(context: Context) -> None:
    if context.architecture < FIRST_ARCHITECTURE:
        raise DeviceError(
            f"fp8 needs compute capability 8.9 (Ada) or later, but {context.device} "
            f"({context.name}) has {context.architecture / 10}. Use precision 'full' or 'fp16'."
        )


def quantize(context: Context, matrix: Tensor) -> Quantized:
    layout = layout_of(matrix)
    if layout is None or layout.transposed:
        return quantize(context, matrix.contiguous())
    rows, columns = matrix.shape
    shape = fp8_size(rows), fp8_size(columns)
    values = matrix.new_empty(shape, dtype=torch.uint8)
    scales = matrix.new_empty(shape[0] + SCALE_PADDING, dtype=torch.float32)
    addresses = matrix.data_ptr(), values.data_ptr(), scales.data_ptr()
    row_threads = min(ceil_div(shape[1], _THREAD_VECTORS * VECTOR_SIZE), _THREADS)
    log2_row_threads = (row_threads - 1).bit_length()
    record = _QUANTIZE.pack(*addresses, rows, columns, layout.pitch, *shape, log2_row_threads)
    vectorized = layout.aligned and columns % VECTOR_SIZE == 0
    blocks = ceil_div(shape[0], _THREADS >> log2_row_threads)
    _kernel("quantize", context, matrix.dtype, None, vectorized).launch(record, blocks, _THREADS)
    return Quantized(values, scales)


def rescale(
    problem: Problem, unscaled: Tensor, x: Quantized, weight: Quantized, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Applies the scales, the bias and the activation to the bf16 result of an fp8 GEMM."""
    y = problem.new_output()
    preact = problem.new_output() if problem.mode == "save_preact" else None
    addresses = map(address_of, (unscaled, x.scales, weight.scales, bias, y, preact))
    record = _RESCALE.pack(*addresses, problem.rows, problem.columns, unscaled.shape[1])
    kernel = _kernel(
        "rescale", problem.context, problem.dtype, problem.activation, problem.output_aligned
    )
    kernel.launch(record, ceil_div(unscaled.numel(), VECTOR_SIZE * _THREADS), _THREADS)
    return y, preact


def source(dtype: torch.dtype, activation: Activation, vectorized: bool) -> Source:
    sizes = {"THREADS": _THREADS, "THREAD_VECTORS": _THREAD_VECTORS, "SCALE_PADDING": SCALE_PADDING}
    return source_of("fp8.cu", dtype, activation, portable=True, VECTORIZED=vectorized, **sizes)


@cache
def _kernel(
    name: str, context: Context, dtype: torch.dtype, activation: Activation, vectorized: bool
) -> Kernel:
    return kernel_of(source(dtype, activation, vectorized), name, context.device)
