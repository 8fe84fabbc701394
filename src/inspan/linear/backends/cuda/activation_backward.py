"""Launches activation_backward.cu, which gives the bias gradient too, and gated_backward.cu."""

import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda import column_sums
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

_THREADS = 256  # which is also the number of columns in a block's tile
_ROWS_PER_ITERATION = 32
_BLOCKS_PER_MULTIPROCESSOR = 24  # several waves, so that a partly filled last one costs little
_ARGUMENTS = struct.Struct("4P3q")
_GATED_ARGUMENTS = struct.Struct("3P2q")


def launch(
    context: Context, grad_y: Tensor, preact: Tensor, activation: Activation
) -> tuple[Tensor, Any]:
    """Returns the gradients of the pre-activation and the bias. Both inputs are dense.

    A gated layer's pre-activation is twice as wide as `grad_y`. Its bias gradient is None.
    """
    if preact.shape != grad_y.shape:
        return _launch_gated(context, grad_y, preact, activation), None
    rows, columns = preact.shape
    tiles_n = ceil_div(columns, _THREADS)
    wanted_tiles_m = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * context.multiprocessors, tiles_n)
    tile_m = ceil_div(rows, wanted_tiles_m * _ROWS_PER_ITERATION) * _ROWS_PER_ITERATION
    tiles_m = ceil_div(rows, tile_m)
    grad_preact = preact.new_empty(preact.shape)
    bias_partials = preact.new_empty((tiles_m, columns), dtype=torch.float32)
    inputs = grad_y.data_ptr(), preact.data_ptr()
    outputs = grad_preact.data_ptr(), bias_partials.data_ptr()
    vectorized = columns % VECTOR_SIZE == 0
    record = _ARGUMENTS.pack(*inputs, *outputs, rows, columns, tile_m)
    kernel = _kernel(context, preact.dtype, activation, vectorized)
    kernel.launch(record, tiles_m * tiles_n, _THREADS)
    return grad_preact, column_sums.launch(context, [bias_partials], preact.dtype)[0]


def _launch_gated(
    context: Context, grad_y: Tensor, preact: Tensor, activation: Activation
) -> Tensor:
    rows, columns = grad_y.shape
    grad_preact = preact.new_empty(preact.shape)
    inputs = grad_y.data_ptr(), preact.data_ptr()
    vectorized = columns % VECTOR_SIZE == 0
    record = _GATED_ARGUMENTS.pack(*inputs, grad_preact.data_ptr(), rows, columns)
    kernel = _kernel(context, preact.dtype, activation, vectorized, gated=True)
    kernel.launch(record, ceil_div(rows * ceil_div(columns, VECTOR_SIZE), _THREADS), _THREADS)
    return grad_preact


def source(
    dtype: torch.dtype, activation: Activation, vectorized: bool, gated: bool = False
) -> Source:
    file = "gated_backward.cu" if gated else "activation_backward.cu"
    return source_of(file, dtype, activation, THREADS=_THREADS, VECTORIZED=vectorized)


@cache
def sources(
    dtype: torch.dtype, activation: Activation, vectorized: bool, gated: bool
) -> tuple[Source, ...]:
    """All that `launch` compiles."""
    own = source(dtype, activation, vectorized, gated)
    return (own,) if gated else (own, column_sums.source(dtype))


@cache
def _kernel(
    context: Context,
    dtype: torch.dtype,
    activation: Activation,
    vectorized: bool,
    gated: bool = False,
) -> Kernel:
    code = source(dtype, activation, vectorized, gated)
    return kernel_of(code, code.path.stem, context.device)
