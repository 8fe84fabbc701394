"""Inspan's own kernel for Hopper: choosing its tiles, compiling it and launching it."""

import ctypes
import struct
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda import driver
from inspan.core.cuda.nvrtc import Source
from inspan.linear.backends.cuda.padding import Padding
from inspan.linear.backends.cuda.problem import Option, Plan, Problem, ceil_div
from inspan.linear.backends.cuda.sources import address_of, kernel_of, source_of
from inspan.linear.precisions import SPARE_SCALES, Quantized

ARCHITECTURE = 90

# These are explained in hopper_layout.cuh.
_THREADS = 384
_TILE_ROWS = 128
_LINE_BYTES = 128
_SLAB_ROWS, _SLAB_COLUMNS = 16, 64
_BAND_ROWS = 2048
_MAX_SHARED_BYTES = 227 << 10
_BARRIER_BYTES = 256
_MAP_BYTES = 128
_ARGUMENTS = struct.Struct(f"{4 * _MAP_BYTES}s6P3i4x")

_MAX_SIZE = 1 << 30  # coordinates are 32-bit
_FP8_RUN_STEPS = 8
_MAX_DRAIN_STEPS, _MAX_UNALIGNED_DRAIN_STEPS = 16, 8  # more are slower
_MAX_FP8_INNER = 1 << 15  # beyond this, the sum of the runs might not fit where it is carried
_TALL_ROWS, _CACHED_WEIGHT_BYTES = 8192, 8 << 20
_TILINGS_TRIED = 3
# A step's time, in columns of width. Narrow tiles load more of x for the same work.
_STEP_OVERHEAD = 32
_SIDE_BY_SIDE_PENALTY = 1.02  # sharing x saves less traffic than sharing the weight
_FEW_STAGES_PENALTY = 1.1


class Tiling(NamedTuple):
    width: int
    shares_weight: bool

    def pairs(self, problem: Problem) -> int:
        down, across = (2, 1) if self.shares_weight else (1, 2)
        rows, columns = down * _TILE_ROWS, across * self.width
        return ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)

    def cost(self, problem: Problem) -> float:
        waves = ceil_div(self.pairs(problem), problem.context.multiprocessors // 2)
        penalty = 1 if self.shares_weight else _SIDE_BY_SIDE_PENALTY
        if _shared_memory(problem, self).stages < 4:
            penalty *= _FEW_STAGES_PENALTY
        return waves * (self.width + _STEP_OVERHEAD) * penalty


TILINGS = [Tiling(width, shares) for width in (256, 192, 128) for shares in (True, False)]


def options(problem: Problem) -> Iterator[Option]:
    """The likeliest tiling comes first."""
    if not _is_supported(problem):
        return
    tilings = sorted(TILINGS, key=lambda tiling: tiling.cost(problem))
    for rank, tiling in enumerate(tilings[: _TILINGS_TRIED if problem.rows >= _TILE_ROWS else 1]):
        yield Option("hopper", str(rank), partial(_plan, problem, tiling))


def source(problem: Problem, tiling: Tiling) -> Source:
    memory = _shared_memory(problem, tiling)
    return source_of(
        "hopper_gemm.cu",
        problem.dtype,
        problem.activation,
        portable=False,
        MODE=problem.mode.upper(),
        FP8=problem.precision == "fp8",
        TRANSPOSED_WEIGHT=problem.weight.transposed,
        ALIGNED_OUTPUT=problem.output_aligned,
        WIDTH=tiling.width,
        SHARES_WEIGHT=tiling.shares_weight,
        DRAIN_STEPS=_drain_steps(problem),
        SLABS=memory.slabs,
        STAGES=memory.stages,
        SHARED_BYTES=memory.total_bytes,
        FP8_RUN_STEPS=_FP8_RUN_STEPS,
        SEVERAL_RUNS=problem.precision == "fp8" and _steps(problem) > _FP8_RUN_STEPS,
        MAX_FP8_INNER=_MAX_FP8_INNER,
        SPARE_SCALES=SPARE_SCALES,
        BAND_ROWS=_band_rows(problem),
    )


class _SharedMemory(NamedTuple):
    stages: int
    slabs: int
    total_bytes: int


def _shared_memory(problem: Problem, tiling: Tiling) -> _SharedMemory:
    slabs = tiling.width // _SLAB_COLUMNS if problem.mode == "backward" else 2
    fixed_bytes = slabs * _TILE_ROWS * _LINE_BYTES + _BARRIER_BYTES
    stage_bytes = (_TILE_ROWS + tiling.width) * _LINE_BYTES
    stages = (_MAX_SHARED_BYTES - fixed_bytes) // stage_bytes
    return _SharedMemory(stages, slabs, fixed_bytes + stages * stage_bytes)


def _is_supported(problem: Problem) -> bool:
    return (
        problem.context.architecture == ARCHITECTURE
        and not problem.batch
        and max(problem.rows, problem.inner, problem.columns) <= _MAX_SIZE
        and (problem.precision != "fp8" or problem.inner <= _MAX_FP8_INNER)
        and (problem.mode != "backward" or (problem.operands_aligned and problem.output_aligned))
    )


def _itemsize(problem: Problem) -> int:
    return 1 if problem.precision == "fp8" else 2


def _steps(problem: Problem) -> int:
    return ceil_div(problem.inner * _itemsize(problem), _LINE_BYTES)


def _band_rows(problem: Problem) -> int:
    """A small weight stays in the cache, so a tall output can be written in order."""
    weight_bytes = problem.columns * problem.inner * _itemsize(problem)
    is_tall = problem.rows >= _TALL_ROWS and weight_bytes <= _CACHED_WEIGHT_BYTES
    return 2 * _TILE_ROWS if is_tall else _BAND_ROWS


def _drain_steps(problem: Problem) -> int:
    """The epilogue is spread over this many steps.

    Going backward, some steps must be left over for z to arrive in.
    """
    if problem.mode == "backward":
        return 8 if _steps(problem) >= 11 else 4
    most = _MAX_DRAIN_STEPS if problem.output_aligned else _MAX_UNALIGNED_DRAIN_STEPS
    return min(_steps(problem), most, _FP8_RUN_STEPS if problem.precision == "fp8" else most)


def _plan(problem: Problem, tiling: Tiling) -> Plan:
    if not problem.operands_aligned:
        padding = Padding(problem, widen=False)
        padded = _plan(padding.problem, tiling)
        return lambda *operands: padded(*padding(*operands))
    product = _Product(problem, tiling)
    if problem.mode == "backward":
        return product.backward
    return product.forward_in_fp8 if problem.precision == "fp8" else product.forward


class _Boxes(NamedTuple):
    """A matrix in global memory, cut into boxes of one line by `box_rows`."""

    rows: int
    columns: int
    pitch: int
    itemsize: int
    box_rows: int


class _Product:
    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self._problem, self._aligned = problem, problem.output_aligned
        self._shape = problem.output_shape
        self._kernel = kernel_of(source(problem, tiling), "product", problem.context.device)
        self._blocks = 2 * min(tiling.pairs(problem), problem.context.multiprocessors // 2)
        self._shared_bytes = _shared_memory(problem, tiling).total_bytes
        self._steps = max(_steps(problem), _drain_steps(problem) + (problem.mode == "backward"))

        rows, inner, columns = problem.rows, problem.inner, problem.columns
        itemsize, pitch = _itemsize(problem), problem.weight.pitch
        x_parts, weight_parts = (1, 2) if tiling.shares_weight else (2, 1)
        self._x = _Boxes(rows, inner, problem.x.pitch, itemsize, _TILE_ROWS // x_parts)
        if problem.weight.transposed:
            depth = _LINE_BYTES // itemsize
            self._weight = _Boxes(inner, columns, pitch, itemsize, depth // weight_parts)
        else:
            self._weight = _Boxes(columns, inner, pitch, itemsize, tiling.width // weight_parts)
        self._output = _Boxes(rows, columns, columns, problem.dtype.itemsize, _SLAB_ROWS)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *scales: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        y = x.new_empty(self._shape, dtype=self._problem.dtype)
        z = torch.empty_like(y) if self._problem.mode == "keep" else None
        self._launch(x, weight, y, z, bias, *scales)
        return y, z

    def forward_in_fp8(
        self, x: Quantized, weight: Quantized, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.forward(x.values, weight.values, bias, x.scales, weight.scales)

    def backward(self, gradient: Tensor, weight: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        result = self._problem.new_output()
        bands = ceil_div(self._problem.rows, _SLAB_ROWS)
        sums = z.new_empty((bands, self._problem.columns), dtype=torch.float32)
        self._launch(gradient, weight, result, z, sums=sums)
        return result, sums.sum(0).to(z.dtype)

    def _launch(
        self,
        x: Tensor,
        weight: Tensor,
        y: Tensor,
        z: Tensor | None,
        bias: Tensor | None = None,
        row_scales: Tensor | None = None,
        column_scales: Tensor | None = None,
        sums: Tensor | None = None,
    ) -> None:
        problem, context = self._problem, self._problem.context
        maps = _tensor_map(context, x.data_ptr(), self._x)
        maps += _tensor_map(context, weight.data_ptr(), self._weight)
        if self._aligned:
            maps += _tensor_map(context, y.data_ptr(), self._output)
            maps += b"" if z is None else _tensor_map(context, z.data_ptr(), self._output)
        addresses = map(address_of, (y, z, bias, row_scales, column_scales, sums))
        record = _ARGUMENTS.pack(maps, *addresses, problem.rows, problem.columns, self._steps)
        self._kernel.launch(record, self._blocks, _THREADS, self._shared_bytes)


@lru_cache(maxsize=4096)
def _tensor_map(context: driver.Context, address: int, boxes: _Boxes) -> bytes:
    """A map holds no data, only this description. Torch's allocator repeats its addresses."""
    cuda = driver.bindings()
    long, short, types = cuda.cuuint64_t, cuda.cuuint32_t, cuda.CUtensorMapDataType
    with context:
        (tensor_map,) = driver.call(
            "cuTensorMapEncodeTiled",
            getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.itemsize}"),
            2,
            address,
            [long(boxes.columns), long(boxes.rows)],
            [long(boxes.pitch * boxes.itemsize)],
            [short(_LINE_BYTES // boxes.itemsize), short(boxes.box_rows)],
            [short(1), short(1)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which means zeros
        )
    return ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES)
