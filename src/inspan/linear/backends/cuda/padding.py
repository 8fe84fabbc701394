"""Aligned copies of a problem's operands, all made by one launch of pad.cu."""

import math
import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.core.cuda.launch import Kernel
from inspan.linear.backends.cuda.problem import OCTET, Layout, Problem, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

_MAX_COPIES = 3
_THREADS = 256
_LINE = 64  # elements in a cache line
_COPY = struct.Struct("2P7q")

SOURCE = source_of("pad.cu", torch.float16, MAX_COPIES=_MAX_COPIES)


class _Copy(NamedTuple):
    source: Layout
    rows: int  # as they lie in memory
    columns: int
    shape: tuple[int, int, int]  # of the target

    @property
    def target(self) -> Layout:
        matrices, rows, pitch = self.shape
        return Layout(pitch, self.source.transposed, rows * pitch if matrices > 1 else 0)

    @property
    def octets(self) -> int:
        return math.prod(self.shape) // OCTET

    def record(self, source: Tensor, target: Tensor) -> bytes:
        _, rows, pitch = self.shape
        sizes = self.rows, self.columns, self.source.batch_stride, self.source.pitch
        addresses = source.data_ptr(), target.data_ptr()
        return _COPY.pack(*addresses, *sizes, rows, pitch // OCTET, self.octets)


class Padding:
    """`problem` is the padded one. It has more columns only if asked to `widen` the output."""

    def __init__(self, problem: Problem, widen: bool) -> None:
        inner, columns = _padded(problem.inner), _padded(problem.columns)
        deeper, wider = inner != problem.inner, widen and columns != problem.columns
        x = weight = bias = None
        if deeper or not problem.x.aligned:
            x = _copy(problem, problem.x, (problem.rows, problem.inner), (problem.rows, inner))
        if deeper or wider or not problem.weight.aligned:
            weight = _copy(
                problem, problem.weight, (problem.columns, problem.inner), (columns, inner)
            )
        if wider and problem.bias:
            stride = problem.columns if problem.bias == "batched" else 0
            layout = Layout(problem.columns, batch_stride=stride)
            bias = _copy(problem, layout, (1, problem.columns), (1, columns))
        self._copies = x, weight, bias
        self._blocks = ceil_div(sum(copy.octets for copy in self._copies if copy), _THREADS)
        self.problem = problem._replace(
            inner=inner,
            columns=columns if widen else problem.columns,
            x=x.target if x else problem.x,
            weight=weight.target if weight else problem.weight,
        )

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        """x, weight and bias, as memory for a plan of `problem`. Their shapes mean nothing."""
        results, record = list(operands), b""
        for place, copy in enumerate(self._copies):
            if copy:
                results[place] = operands[place].new_empty(copy.shape)
                record += copy.record(operands[place], results[place])
        record = record.ljust(_MAX_COPIES * _COPY.size, b"\0")
        _kernel(self.problem.context).launch(record, self._blocks, _THREADS)
        return results


def _padded(size: int) -> int:
    """Long rows are made whole cache lines, since they have to be copied anyway."""
    unit = _LINE if size % OCTET and size > 4 * _LINE else OCTET
    return ceil_div(size, unit) * unit


def _copy(
    problem: Problem, layout: Layout, size: tuple[int, int], padded: tuple[int, int]
) -> _Copy:
    if layout.transposed:
        size, padded = size[::-1], padded[::-1]
    return _Copy(layout, *size, (problem.matrices if layout.batch_stride else 1, *padded))


@cache
def _kernel(context: Context) -> Kernel:
    return kernel_of(SOURCE, "pad", context.device)
