"""A GEMM problem: everything about a call, apart from its data, that a kernel depends on."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda.allocation import allocator
from inspan.core.cuda.driver import Context
from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import Activation
from inspan.linear.backends.cuda import host_time
from inspan.linear.backends.work import is_below, work_of
from inspan.linear.precisions import Precision
from inspan.linear.projection import ALIGNMENT

VECTOR_SIZE = 8  # half-precision numbers in `ALIGNMENT` bytes

# Below both of these, the launch takes longer than the kernel.
_SMALL_MULTIPLY_ADDS = 1 << 27
_SMALL_ELEMENTS = 1 << 21

# A plan is a kernel that is ready to launch. The mode is its kind of epilogue:
#
# forward      (x, weight, bias) -> (y, None)
# save_preact  (x, weight, bias) -> (y, preact)
# backward     (grad_y, weight.T, preact) -> (grad_preact, grad_bias)
#
# A problem may have one of these variations:
#
# residual  (x, weight, bias, residual) -> (y, None), with no activation. The residual is dense,
#           [M, N]. The GEMM's result may be rounded before it is added, as it is in torch.
# gated     (x, gate, gate_bias, up, up_bias) -> (y, preact). Both weights have the same shape and
#           layout, and both have a bias or neither. `preact` is [M, 2N], the gate's half first.
#           In the backward mode so is grad_preact, and grad_bias is None.
# group     (x, weights, biases) -> one dense y for each weight, with no activation. All weights
#           have the same layout, and all have a bias or none.
#
# In fp8 each weight has the `values` and `scales` of a `Quantized`. So has x, unless the problem is
# `weight_only`.
#
# In the forward mode, `leading` dimensions may stand for M in x, the residual and every y. They
# take the same memory as a matrix does, and spare the host a view of each tensor.
Mode = Literal["forward", "save_preact", "backward"]
Plan = Callable[..., Any]


class Candidate(NamedTuple):
    """A kernel that can compute a problem. Its two names identify it in the autotuner's cache.

    `sources` are all that `build` and the plan would compile. Listing a candidate compiles nothing.
    """

    provider: str
    variant: str
    build: Callable[[], Plan]
    sources: tuple[Source, ...] = ()


class Layout(NamedTuple):
    """Row-major matrices, or column-major ones if `transposed`. Strides are in elements."""

    pitch: int  # the leading dimension
    transposed: bool = False
    batch_stride: int = 0
    aligned: bool = True


class Problem(NamedTuple):
    context: Context
    dtype: torch.dtype
    batch: tuple[int, ...]  # empty, or one size
    rows: int  # M
    inner: int  # K
    columns: int  # N
    x: Layout
    weight: Layout
    bias: Literal["shared", "batched"] | None
    activation: Activation
    precision: Precision
    mode: Mode
    residual: bool = False
    gated: bool = False  # `columns` is then that of one weight
    group: tuple[int, ...] = ()  # the columns of two or three weights; `columns` is their sum
    weight_only: bool = False  # in fp8: x stays in 16 bits
    leading: tuple[int, ...] | None = None  # x's shape without K, if x is not a matrix or a batch

    @property
    def batch_count(self) -> int:
        return self.batch[0] if self.batch else 1

    @property
    def sizes(self) -> str:
        return f"{self.rows} × {self.inner} × {self.columns}"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape_of(self.columns)

    def shape_of(self, columns: int) -> tuple[int, ...]:
        """The shape of a result with that many columns."""
        return *((*self.batch, self.rows) if self.leading is None else self.leading), columns

    @property
    def operands_aligned(self) -> bool:
        return self.x.aligned and self.weight.aligned

    @property
    def output_aligned(self) -> bool:
        return self.columns % VECTOR_SIZE == 0

    @property
    def aligned(self) -> bool:
        return self.operands_aligned and self.output_aligned and self.inner % VECTOR_SIZE == 0

    @property
    def is_small(self) -> bool:
        elements = (self.rows + self.columns) * self.inner + self.rows * self.columns
        multiply_adds = self.rows * self.inner * self.columns
        return (
            self.batch_count * multiply_adds < _SMALL_MULTIPLY_ADDS
            and self.batch_count * elements < _SMALL_ELEMENTS
        )

    @property
    def is_host_bound(self) -> bool:
        """Whether the GPU would finish before the host has queued the call."""
        columns = self.batch_count * self.columns * (2 if self.gated else 1)
        limit = host_time.work_in(self.context, host_time.CALL_SECONDS)
        return is_below(work_of(self.rows, self.inner, columns), limit)

    def allocator(self, columns: int | None = None) -> Callable[[], Tensor]:
        """A function that allocates a result, for a plan to keep."""
        shape = self.shape_of(self.columns if columns is None else columns)
        return allocator(self.context.device, shape, self.dtype)


def layout_of(matrices: Tensor) -> Layout | None:
    """None if the matrices are neither row-major nor column-major, or overlap themselves."""
    rows, columns = matrices.shape[-2:]
    row_stride, column_stride = matrices.stride()[-2:]
    if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
        pitch, transposed = row_stride if rows > 1 else columns, False
    elif (row_stride == 1 or rows == 1) and column_stride >= rows:
        pitch, transposed = column_stride, True
    else:
        return None
    batch_stride = matrices.stride(0) if matrices.dim() == 3 and len(matrices) > 1 else 0
    offsets = matrices.data_ptr() | (pitch | batch_stride) * matrices.itemsize
    return Layout(pitch, transposed, batch_stride, offsets % ALIGNMENT == 0)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
