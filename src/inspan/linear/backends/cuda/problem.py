"""One matrix product, described by all that a way to compute it depends on."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.linear.activations import Activation
from inspan.linear.precisions import Precision

ALIGNMENT = 16  # bytes, for the fast copies of every architecture
OCTET = 8  # half-precision numbers in that many

# Below both of these, launching takes longer than the work.
_SMALL_PRODUCTS = 1 << 27
_SMALL_ELEMENTS = 1 << 21

# Forward, a plan takes (x, weight, bias) and gives y, and z if the mode keeps it. In fp8, x and
# weight are `Quantized`. Backward, it takes (gradient, weightᵀ, z) and gives what `derive` does.
Mode = Literal["infer", "keep", "backward"]
Plan = Callable[..., tuple[Tensor, Tensor | None]]


class Option(NamedTuple):
    """One way to solve a problem. Both names mean the same for problems of like size."""

    path: str
    variant: str
    build: Callable[[], Plan]


class Layout(NamedTuple):
    """Matrices whose rows are dense; or if `transposed`, whose columns are. Counts are elements."""

    pitch: int
    transposed: bool = False
    batch_stride: int = 0
    aligned: bool = True


class Problem(NamedTuple):
    context: Context
    dtype: torch.dtype
    batch: tuple[int, ...]  # empty, or one size
    rows: int
    inner: int
    columns: int
    x: Layout
    weight: Layout
    bias: Literal["shared", "batched"] | None
    activation: Activation
    precision: Precision
    mode: Mode

    @property
    def matrices(self) -> int:
        return self.batch[0] if self.batch else 1

    @property
    def sizes(self) -> str:
        return f"{self.rows} × {self.inner} × {self.columns}"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.batch, self.rows, self.columns

    @property
    def operands_aligned(self) -> bool:
        return self.x.aligned and self.weight.aligned

    @property
    def output_aligned(self) -> bool:
        return self.columns % OCTET == 0

    @property
    def aligned(self) -> bool:
        return self.operands_aligned and self.output_aligned and self.inner % OCTET == 0

    @property
    def is_small(self) -> bool:
        elements = (self.rows + self.columns) * self.inner + self.rows * self.columns
        products = self.rows * self.inner * self.columns
        return (
            self.matrices * products < _SMALL_PRODUCTS
            and self.matrices * elements < _SMALL_ELEMENTS
        )

    def new_output(self) -> Tensor:
        return torch.empty(self.output_shape, dtype=self.dtype, device=self.context.device)


def layout_of(matrices: Tensor) -> Layout | None:
    """None if neither rows nor columns are dense, or if they overlap."""
    rows, columns = matrices.shape[-2:]
    down, across = matrices.stride()[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        pitch, transposed = down if rows > 1 else columns, False
    elif (down == 1 or rows == 1) and across >= rows:
        pitch, transposed = across, True
    else:
        return None
    batch_stride = matrices.stride(0) if matrices.dim() == 3 and len(matrices) > 1 else 0
    offsets = matrices.data_ptr() | (pitch | batch_stride) * matrices.itemsize
    return Layout(pitch, transposed, batch_stride, offsets % ALIGNMENT == 0)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
