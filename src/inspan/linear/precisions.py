"""The precisions, and the fp8 form of a matrix."""

from typing import Literal, NamedTuple

from torch import Tensor

Precision = Literal["full", "fp16", "fp8"]
PRECISIONS: tuple[Precision, ...] = ("full", "fp16", "fp8")

FP8_MAX = 448
SCALE_PADDING = 512  # zeros after the last scale, so that kernels need no bounds checks
_DECODING_ROWS = 32
# Within these, the GEMM takes less time than the host needs to launch a quantiser.
_SMALL_ROWS, _SMALL_MULTIPLY_ADDS = 256, 1 << 29


class Quantized(NamedTuple):
    """A matrix as e4m3 values, with one scale per row. Zeros pad both sizes to `fp8_size`."""

    values: Tensor  # viewed as uint8, so that a module's `.to(dtype)` never converts it
    scales: Tensor  # float32


class Fp8Weight(NamedTuple):
    """A weight that is held only in fp8. `values` and `scales` are those of a `Quantized`."""

    values: Tensor
    scales: Tensor
    out_features: int
    in_features: int


def is_weight_only(rows: int, inner: int, columns: int) -> bool:
    """Whether a GEMM with an `Fp8Weight` leaves x in 16 bits, since rounding it gains no time."""
    is_small = rows <= _SMALL_ROWS and rows * inner * columns <= _SMALL_MULTIPLY_ADDS
    return rows <= _DECODING_ROWS or is_small


def fp8_size(size: int) -> int:
    """Rounds up to a multiple of 16 bytes, which fp8 GEMMs need."""
    return (size + 15) // 16 * 16
