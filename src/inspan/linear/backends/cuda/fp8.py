"""Launches fp8.cu: row-wise quantisation."""

import struct
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from inspan.core.cuda.allocation import allocator
from inspan.core.cuda.driver import Context
from inspan.core.cuda.nvrtc import Source
from inspan.core.errors import DeviceError
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Layout, ceil_div, layout_of
from inspan.linear.backends.cuda.sources import kernel_of, source_of
from inspan.linear.precisions import SCALE_PADDING, Quantized, fp8_size

FIRST_ARCHITECTURE = 89  # with fp8 tensor cores
FIRST_QUANTIZING_ARCHITECTURE = 80

_MIN_THREADS, _MAX_THREADS = 256, 512
_THREAD_VECTORS = 4
_SIZES = struct.Struct("5qi4x")
_ARGUMENTS = struct.Struct(f"3P{_SIZES.size}s")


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
    return quantizer(context, matrix.dtype, rows, columns, layout)(matrix)


@lru_cache(maxsize=1024)
def quantizer(
    context: Context, dtype: torch.dtype, rows: int, columns: int, layout: Layout
) -> Callable[[Tensor], Quantized]:
    """A plan for row-major matrices of one size. It takes any tensor that lies in memory as one."""
    if context.architecture < FIRST_QUANTIZING_ARCHITECTURE:
        raise DeviceError(
            f"fp8 weights need compute capability 8.0 (Ampere) or later, but {context.device} "
            f"({context.name}) has {context.architecture / 10}. Keep the weights in fp16."
        )
    shape = fp8_size(rows), fp8_size(columns)
    row_threads = min(ceil_div(shape[1], _THREAD_VECTORS * VECTOR_SIZE), _MAX_THREADS)
    log2_row_threads = (row_threads - 1).bit_length()
    threads = max(1 << log2_row_threads, _MIN_THREADS)
    blocks = ceil_div(shape[0], threads >> log2_row_threads)
    sizes = _SIZES.pack(rows, columns, layout.pitch, *shape, log2_row_threads)
    vectorized = layout.aligned and columns % VECTOR_SIZE == 0
    launch = kernel_of(source(dtype, vectorized), "quantize", context.device).launch
    new_values = allocator(context.device, shape, torch.uint8)
    new_scales = allocator(context.device, (shape[0] + SCALE_PADDING,), torch.float32)

    def plan(matrix: Tensor) -> Quantized:
        values, scales = new_values(), new_scales()
        record = _ARGUMENTS.pack(matrix.data_ptr(), values.data_ptr(), scales.data_ptr(), sizes)
        launch(record, blocks, threads)
        return Quantized(values, scales)

    return plan


def source(dtype: torch.dtype, vectorized: bool) -> Source:
    return source_of(
        "fp8.cu",
        dtype,
        VECTORIZED=vectorized,
        MAX_THREADS=_MAX_THREADS,
        THREAD_VECTORS=_THREAD_VECTORS,
        SCALE_PADDING=SCALE_PADDING,
    )
