"""Launches activation_backward.cu, which gives the bias gradient too."""

import struct
from functools import cache

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda.problem import ALIGNMENT, VECTOR_SIZE, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

_THREADS = 256  # which is also the number of columns in a block's tile
_ROWS_PER_ITERATION = 32
_BLOCKS_PER_MULTIPROCESSOR = 24  # several waves, so that a partly filled last one costs little
_ARGUMENTS = struct.Struct("4P3q")


def launch(
    context: Context, grad_y: Tensor, preact: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the pre-activation and the bias. Both inputs are contiguous."""
    rows, columns = preact.shape
    tiles_n = ceil_div(columns, _THREADS)
    wanted_tiles_m = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * context.multiprocessors, tiles_n)
    tile_m = ceil_div(rows, wanted_tiles_m * _ROWS_PER_ITERATION) * _ROWS_PER_ITERATION
    tiles_m = ceil_div(rows, tile_m)
    grad_preact = preact.new_empty(preact.shape)
    bias_partials = preact.new_empty((tiles_m, columns), dtype=torch.float32)
    inputs = grad_y.data_ptr(), preact.data_ptr()
    outputs = grad_preact.data_ptr(), bias_partials.data_ptr()
    vectorized = columns % VECTOR_SIZE == 0 and (inputs[0] | inputs[1]) % ALIGNMENT == 0
    record = _ARGUMENTS.pack(*inputs, *outputs, rows, columns, tile_m)
    kernel = _kernel(context, preact.dtype, activation, vectorized)
    kernel.launch(record, tiles_m * tiles_n, _THREADS)
    return grad_preact, bias_partials.sum(0).to(preact.dtype)


def source(dtype: torch.dtype, activation: Activation, vectorized: bool) -> Source:
    file = "activation_backward.cu"
    return source_of(file, dtype, activation, THREADS=_THREADS, VECTORIZED=vectorized)


@cache
def _kernel(
    context: Context, dtype: torch.dtype, activation: Activation, vectorized: bool
) -> Kernel:
    return kernel_of(source(dtype, activation, vectorized), "activation_backward", context.device)
