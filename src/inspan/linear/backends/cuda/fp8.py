"""Launches fp8.cu."""

import struct
from functools import cache

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.core.errors import DeviceError
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda.problem import OCTET, Problem, ceil_div, layout_of
from inspan.linear.backends.cuda.sources import address_of, kernel_of, source_of
from inspan.linear.precisions import SPARE_SCALES, Quantized, fp8_size

FIRST_ARCHITECTURE = 89

_THREADS = 256
_HELD_OCTETS = 4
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
    scales = matrix.new_empty(shape[0] + SPARE_SCALES, dtype=torch.float32)
    addresses = matrix.data_ptr(), values.data_ptr(), scales.data_ptr()
    team_bits = (min(ceil_div(shape[1], _HELD_OCTETS * OCTET), _THREADS) - 1).bit_length()
    record = _QUANTIZE.pack(*addresses, rows, columns, layout.pitch, *shape, team_bits)
    whole = layout.aligned and columns % OCTET == 0
    blocks = ceil_div(shape[0], _THREADS >> team_bits)
    _kernel("quantize", context, matrix.dtype, None, whole).launch(record, blocks, _THREADS)
    return Quantized(values, scales)


def rescale(
    problem: Problem, product: Tensor, x: Quantized, weight: Quantized, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Finishes `problem`, given the bf16 product of its values."""
    y, z = problem.new_output(), problem.new_output() if problem.mode == "keep" else None
    addresses = map(address_of, (product, x.scales, weight.scales, bias, y, z))
    record = _RESCALE.pack(*addresses, problem.rows, problem.columns, product.shape[1])
    kernel = _kernel(
        "rescale", problem.context, problem.dtype, problem.activation, problem.output_aligned
    )
    kernel.launch(record, ceil_div(product.numel(), OCTET * _THREADS), _THREADS)
    return y, z


def source(dtype: torch.dtype, activation: Activation, whole: bool) -> Source:
    sizes = {"THREADS": _THREADS, "HELD_OCTETS": _HELD_OCTETS, "SPARE_SCALES": SPARE_SCALES}
    return source_of("fp8.cu", dtype, activation, portable=True, WHOLE_OCTETS=whole, **sizes)


@cache
def _kernel(
    name: str, context: Context, dtype: torch.dtype, activation: Activation, whole: bool
) -> Kernel:
    return kernel_of(source(dtype, activation, whole), name, context.device)
