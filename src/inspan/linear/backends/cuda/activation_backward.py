"""Launches activation_backward.cu."""

import struct
from functools import cache

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda.problem import ALIGNMENT, OCTET, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

_THREADS = 256  # and the columns of a block's strip
_ROWS_PER_TURN = 32
_BLOCKS_PER_MULTIPROCESSOR = 24  # several waves, so that the last one's gaps count for little
_ARGUMENTS = struct.Struct("4P3q")


def derive(
    context: Context, gradient: Tensor, z: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    """Both tensors are contiguous."""
    rows, columns = z.shape
    strips = ceil_div(columns, _THREADS)
    wanted_bands = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * context.multiprocessors, strips)
    band_rows = ceil_div(rows, wanted_bands * _ROWS_PER_TURN) * _ROWS_PER_TURN
    bands = ceil_div(rows, band_rows)
    result, sums = z.new_empty(z.shape), z.new_empty((bands, columns), dtype=torch.float32)
    inputs = gradient.data_ptr(), z.data_ptr()
    whole = columns % OCTET == 0 and (inputs[0] | inputs[1]) % ALIGNMENT == 0
    record = _ARGUMENTS.pack(*inputs, result.data_ptr(), sums.data_ptr(), rows, columns, band_rows)
    _kernel(context, z.dtype, activation, whole).launch(record, bands * strips, _THREADS)
    return result, sums.sum(0).to(z.dtype)


def source(dtype: torch.dtype, activation: Activation, whole: bool) -> Source:
    return source_of(
        "activation_backward.cu", dtype, activation, THREADS=_THREADS, WHOLE_OCTETS=whole
    )


@cache
def _kernel(context: Context, dtype: torch.dtype, activation: Activation, whole: bool) -> Kernel:
    return kernel_of(source(dtype, activation, whole), "derive_and_sum", context.device)
