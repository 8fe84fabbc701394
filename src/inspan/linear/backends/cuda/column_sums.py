"""Launches column_sums.cu, which gives the gradients of biases."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from inspan.core.cuda.allocation import allocator
from inspan.core.cuda.driver import Context
from inspan.core.cuda.nvrtc import Source
from inspan.linear.backends.cuda.operands import is_dense
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

_THREADS = 1024
_STRIP_VECTORS = 8, 4, 2  # Wider strips read memory faster, if they still fill the card.
# A tall matrix with fewer columns gives too few blocks. Torch's kernel divides the rows too.
_MIN_COLUMNS, _SHORT_ROWS = 256, 2048
_MAX_MATRICES, _MAX_INT = 3, (1 << 31) - 1
_ARGUMENTS = struct.Struct("2P2i" * _MAX_MATRICES + "q2i")

_Plan = Callable[[Sequence[Tensor]], list[Tensor]]


def launch(context: Context, matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The matrices share their rows and dtype. The kernel reads `dtype` and float32."""
    first = matrices[0]
    plan = _plan(context, dtype, first.dtype, *[matrix.shape for matrix in matrices])
    if plan and all(map(is_dense, matrices)):
        return plan(matrices)
    return [matrix.sum(0, dtype=first.dtype).to(dtype) for matrix in matrices]


def source(dtype: torch.dtype) -> Source:
    return source_of("column_sums.cu", dtype, THREADS=_THREADS, MAX_VECTORS=_STRIP_VECTORS[0])


@lru_cache(maxsize=1024)
def _plan(
    context: Context, dtype: torch.dtype, given: torch.dtype, *shapes: torch.Size
) -> _Plan | None:
    if given not in (dtype, torch.float32):
        return None
    rows, widths = shapes[0][0], [columns for _, columns in shapes]
    if any(not 0 < width <= _MAX_INT // 2 or width % VECTOR_SIZE for width in widths):
        return None
    if sum(widths) < _MIN_COLUMNS and rows > _SHORT_ROWS:
        return None
    for vectors in _STRIP_VECTORS:
        strips = (ceil_div(width, vectors * VECTOR_SIZE) for width in widths)
        *starts, blocks = accumulate(strips, initial=0)
        if 4 * blocks >= 3 * context.multiprocessors:
            break
    kernel = kernel_of(source(dtype), "column_sums", context.device)
    allocators = [allocator(context.device, (width,), dtype) for width in widths]
    last = (0, 0, 0, _MAX_INT) * (_MAX_MATRICES - len(widths)) + (rows, vectors, given != dtype)

    def plan(matrices: Sequence[Tensor]) -> list[Tensor]:
        fields, results = list[int](), list[Tensor]()
        for matrix, new, width, start in zip(matrices, allocators, widths, starts, strict=True):
            results.append(sums := new())
            fields += matrix.data_ptr(), sums.data_ptr(), width, start
        kernel.launch(_ARGUMENTS.pack(*fields, *last), blocks, _THREADS)
        return results

    return plan
