"""Aligned copies of a problem's operands, all made by one launch of pad.cu."""

import math
import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Layout, Problem, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

_MAX_COPIES = 3
_THREADS = 256
_CACHE_LINE = 64  # elements in a cache line
_COPY = struct.Struct("2P7q")

SOURCE = source_of("pad.cu", torch.float16, MAX_COPIES=_MAX_COPIES)


class _Copy(NamedTuple):
    source: Layout
    rows: int  # in storage order, so swapped if transposed
    columns: int
    shape: tuple[int, int, int]  # of the target

    @property
    def target(self) -> Layout:
        matrices, rows, pitch = self.shape
        return Layout(pitch, self.source.transposed, rows * pitch if matrices > 1 else 0)

    @property
    def vectors(self) -> int:
        return math.prod(self.shape) // VECTOR_SIZE

    def record(self, source: Tensor, target: Tensor) -> bytes:
        _, rows, pitch = self.shape
        sizes = self.rows, self.columns, self.source.batch_stride, self.source.pitch
        addresses = source.data_ptr(), target.data_ptr()
        return _COPY.pack(*addresses, *sizes, rows, pitch // VECTOR_SIZE, self.vectors)


class Padding:
    """Pads a problem's operands. The attribute `problem` describes the padded GEMM.

    K is always padded, and N only with `pads_output`.
    """

    def __init__(self, problem: Problem, pads_output: bool) -> None:
        inner, columns = _padded(problem.inner), _padded(problem.columns)
        pads_k, pads_n = inner != problem.inner, pads_output and columns != problem.columns
        x = weight = bias = None
        if pads_k or not problem.x.aligned:
            x = _copy(problem, problem.x, (problem.rows, problem.inner), (problem.rows, inner))
        if pads_k or pads_n or not problem.weight.aligned:
            weight = _copy(
                problem, problem.weight, (problem.columns, problem.inner), (columns, inner)
            )
        if pads_n and problem.bias:
            stride = problem.columns if problem.bias == "batched" else 0
            layout = Layout(problem.columns, batch_stride=stride)
            bias = _copy(problem, layout, (1, problem.columns), (1, columns))
        self._copies = x, weight, bias
        self._blocks = ceil_div(sum(copy.vectors for copy in self._copies if copy), _THREADS)
        self.problem = problem._replace(
            inner=inner,
            columns=columns if pads_output else problem.columns,
            x=x.target if x else problem.x,
            weight=weight.target if weight else problem.weight,
        )

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        """Returns x, weight and bias for a plan of `problem`, which ignores their shapes."""
        results, record = list(operands), b""
        for index, copy in enumerate(self._copies):
            if copy:
                results[index] = operands[index].new_empty(copy.shape)
                record += copy.record(operands[index], results[index])
        record = record.ljust(_MAX_COPIES * _COPY.size, b"\0")
        _kernel(self.problem.context).launch(record, self._blocks, _THREADS)
        return results


def _padded(size: int) -> int:
    """Long rows are padded to whole cache lines, since they have to be copied anyway."""
    unit = _CACHE_LINE if size % VECTOR_SIZE and size > 4 * _CACHE_LINE else VECTOR_SIZE
    return ceil_div(size, unit) * unit


def _copy(
    problem: Problem, layout: Layout, size: tuple[int, int], padded: tuple[int, int]
) -> _Copy:
    if layout.transposed:
        size, padded = size[::-1], padded[::-1]
    return _Copy(layout, *size, (problem.batch_count if layout.batch_stride else 1, *padded))


@cache
def _kernel(context: Context) -> Kernel:
    return kernel_of(SOURCE, "pad", context.device)
