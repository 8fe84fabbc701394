"""The Hopper provider: the tilings, TMA descriptors and launch of kernels/hopper_gemm.cu."""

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
from inspan.linear.backends.cuda.problem import Candidate, Plan, Problem, ceil_div
from inspan.linear.backends.cuda.sources import address_of, kernel_of, source_of
from inspan.linear.precisions import SCALE_PADDING, Quantized

ARCHITECTURE = 90

# These are explained in hopper_layout.cuh.
_THREADS = 384
_TILE_M = 128
_SWIZZLE_BYTES = 128
_SUBTILE_M, _SUBTILE_N = 16, 64
_RASTER_ROWS = 2048
_MAX_SHARED_BYTES = 227 << 10
_BARRIER_BYTES = 256
_TENSOR_MAP_BYTES = 128
_ARGUMENTS = struct.Struct(f"{4 * _TENSOR_MAP_BYTES}s6P3i4x")

_MAX_SIZE = 1 << 30  # TMA coordinates are 32-bit
_FP8_CHUNK_K_TILES = 8
_MAX_EPILOGUE_SLICES, _MAX_UNALIGNED_EPILOGUE_SLICES = 16, 8  # more are slower
_MAX_FP8_K = 1 << 15  # beyond this K, the sum of the chunks might overflow fp16
_TALL_ROWS, _CACHED_WEIGHT_BYTES = 8192, 8 << 20
_TILINGS_TRIED = 3
# A k-tile's fixed cost, in columns of `tile_n`: narrow tiles load more of x for the same work.
_K_TILE_OVERHEAD = 32
_MULTICAST_X_PENALTY = 1.02  # multicasting x saves less traffic than multicasting the weight
_FEW_STAGES_PENALTY = 1.1


class Tiling(NamedTuple):
    """Tiles of 128 × `tile_n`, in clusters of 2 × 1 if `multicasts_weight`, and else of 1 × 2.

    With three widths and two cluster shapes, one of the tilings nearly fills its last wave.
    """

    tile_n: int
    multicasts_weight: bool

    def cluster_tiles(self, problem: Problem) -> int:
        cluster_m, cluster_n = (2, 1) if self.multicasts_weight else (1, 2)
        rows, columns = cluster_m * _TILE_M, cluster_n * self.tile_n
        return ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)

    def cost(self, problem: Problem) -> float:
        waves = ceil_div(self.cluster_tiles(problem), problem.context.multiprocessors // 2)
        penalty = 1 if self.multicasts_weight else _MULTICAST_X_PENALTY
        if _shared_memory(problem, self).stages < 4:
            penalty *= _FEW_STAGES_PENALTY
        return waves * (self.tile_n + _K_TILE_OVERHEAD) * penalty


TILINGS = [Tiling(n, multicast) for n in (256, 192, 128) for multicast in (True, False)]


def candidates(problem: Problem) -> Iterator[Candidate]:
    """The tilings that the cost model rates best, in that order."""
    if not _is_supported(problem):
        return
    tilings = sorted(TILINGS, key=lambda tiling: tiling.cost(problem))
    for rank, tiling in enumerate(tilings[: _TILINGS_TRIED if problem.rows >= _TILE_M else 1]):
        yield Candidate("hopper", str(rank), partial(_plan, problem, tiling))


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
        TILE_N=tiling.tile_n,
        MULTICAST_WEIGHT=tiling.multicasts_weight,
        EPILOGUE_SLICES=_epilogue_slices(problem),
        SUBTILE_BUFFERS=memory.subtile_buffers,
        STAGES=memory.stages,
        SHARED_BYTES=memory.total_bytes,
        FP8_CHUNK_K_TILES=_FP8_CHUNK_K_TILES,
        SEVERAL_CHUNKS=problem.precision == "fp8" and _k_tiles(problem) > _FP8_CHUNK_K_TILES,
        MAX_FP8_K=_MAX_FP8_K,
        SCALE_PADDING=SCALE_PADDING,
        RASTER_ROWS=_raster_rows(problem),
    )


class _SharedMemory(NamedTuple):
    stages: int
    subtile_buffers: int
    total_bytes: int


def _shared_memory(problem: Problem, tiling: Tiling) -> _SharedMemory:
    subtile_buffers = tiling.tile_n // _SUBTILE_N if problem.mode == "backward" else 2
    fixed_bytes = subtile_buffers * _TILE_M * _SWIZZLE_BYTES + _BARRIER_BYTES
    stage_bytes = (_TILE_M + tiling.tile_n) * _SWIZZLE_BYTES
    stages = (_MAX_SHARED_BYTES - fixed_bytes) // stage_bytes
    return _SharedMemory(stages, subtile_buffers, fixed_bytes + stages * stage_bytes)


def _is_supported(problem: Problem) -> bool:
    return (
        problem.context.architecture == ARCHITECTURE
        and not problem.batch
        and not (problem.residual or problem.gated or problem.group or problem.weight_only)
        and max(problem.rows, problem.inner, problem.columns) <= _MAX_SIZE
        and (problem.precision != "fp8" or problem.inner <= _MAX_FP8_K)
        and (problem.mode != "backward" or (problem.operands_aligned and problem.output_aligned))
    )


def _itemsize(problem: Problem) -> int:
    return 1 if problem.precision == "fp8" else 2


def _k_tiles(problem: Problem) -> int:
    return ceil_div(problem.inner * _itemsize(problem), _SWIZZLE_BYTES)


def _raster_rows(problem: Problem) -> int:
    """The height of the tile scheduler's raster groups.

    A small weight stays in L2 whatever the order, so a tall output is then written row by row.
    """
    weight_bytes = problem.columns * problem.inner * _itemsize(problem)
    is_tall = problem.rows >= _TALL_ROWS and weight_bytes <= _CACHED_WEIGHT_BYTES
    return 2 * _TILE_M if is_tall else _RASTER_ROWS


def _epilogue_slices(problem: Problem) -> int:
    """The epilogue is cut into this many slices, which overlap one k-tile each.

    In the backward mode, some k-tiles must be left over to hide the load of the pre-activation.
    """
    if problem.mode == "backward":
        return 8 if _k_tiles(problem) >= 11 else 4
    most = _MAX_EPILOGUE_SLICES if problem.output_aligned else _MAX_UNALIGNED_EPILOGUE_SLICES
    return min(_k_tiles(problem), most, _FP8_CHUNK_K_TILES if problem.precision == "fp8" else most)


def _plan(problem: Problem, tiling: Tiling) -> Plan:
    if not problem.operands_aligned:
        padding = Padding(problem, pads_output=False)
        padded = _plan(padding.problem, tiling)
        return lambda *operands: padded(*padding(*operands))
    gemm = _Gemm(problem, tiling)
    if problem.mode == "backward":
        return gemm.backward
    return gemm.forward_in_fp8 if problem.precision == "fp8" else gemm.forward


class _TmaLayout(NamedTuple):
    """A matrix in global memory, which TMA copies in boxes of `box_rows` × 128 bytes."""

    rows: int
    columns: int
    pitch: int
    itemsize: int
    box_rows: int


class _Gemm:
    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self._problem, self._aligned = problem, problem.output_aligned
        self._shape = problem.output_shape
        self._kernel = kernel_of(source(problem, tiling), "hopper_gemm", problem.context.device)
        self._blocks = 2 * min(tiling.cluster_tiles(problem), problem.context.multiprocessors // 2)
        self._shared_bytes = _shared_memory(problem, tiling).total_bytes
        self._k_tiles = max(
            _k_tiles(problem), _epilogue_slices(problem) + (problem.mode == "backward")
        )

        rows, inner, columns = problem.rows, problem.inner, problem.columns
        itemsize, pitch = _itemsize(problem), problem.weight.pitch
        x_parts, weight_parts = (1, 2) if tiling.multicasts_weight else (2, 1)
        self._x = _TmaLayout(rows, inner, problem.x.pitch, itemsize, _TILE_M // x_parts)
        if problem.weight.transposed:
            tile_k = _SWIZZLE_BYTES // itemsize
            self._weight = _TmaLayout(inner, columns, pitch, itemsize, tile_k // weight_parts)
        else:
            self._weight = _TmaLayout(
                columns, inner, pitch, itemsize, tiling.tile_n // weight_parts
            )
        self._output = _TmaLayout(rows, columns, columns, problem.dtype.itemsize, _SUBTILE_M)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *scales: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        y = x.new_empty(self._shape, dtype=self._problem.dtype)
        preact = torch.empty_like(y) if self._problem.mode == "save_preact" else None
        self._launch(x, weight, y, preact, bias, *scales)
        return y, preact

    def forward_in_fp8(
        self, x: Quantized, weight: Quantized, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.forward(x.values, weight.values, bias, x.scales, weight.scales)

    def backward(self, grad_y: Tensor, weight: Tensor, preact: Tensor) -> tuple[Tensor, Tensor]:
        grad_preact = self._problem.new_output()
        subtiles_m = ceil_div(self._problem.rows, _SUBTILE_M)
        bias_partials = preact.new_empty((subtiles_m, self._problem.columns), dtype=torch.float32)
        self._launch(grad_y, weight, grad_preact, preact, bias_partials=bias_partials)
        return grad_preact, bias_partials.sum(0).to(preact.dtype)

    def _launch(
        self,
        x: Tensor,
        weight: Tensor,
        y: Tensor,
        preact: Tensor | None,
        bias: Tensor | None = None,
        row_scales: Tensor | None = None,
        column_scales: Tensor | None = None,
        bias_partials: Tensor | None = None,
    ) -> None:
        problem, context = self._problem, self._problem.context
        maps = _tensor_map(context, x.data_ptr(), self._x)
        maps += _tensor_map(context, weight.data_ptr(), self._weight)
        if self._aligned:
            maps += _tensor_map(context, y.data_ptr(), self._output)
            maps += b"" if preact is None else _tensor_map(context, preact.data_ptr(), self._output)
        addresses = map(address_of, (y, preact, bias, row_scales, column_scales, bias_partials))
        record = _ARGUMENTS.pack(maps, *addresses, problem.rows, problem.columns, self._k_tiles)
        self._kernel.launch(record, self._blocks, _THREADS, self._shared_bytes)


@lru_cache(maxsize=4096)
def _tensor_map(context: driver.Context, address: int, layout: _TmaLayout) -> bytes:
    """Encodes a TMA descriptor. Caching pays, since torch's allocator reuses its addresses."""
    cuda = driver.bindings()
    long, short, types = cuda.cuuint64_t, cuda.cuuint32_t, cuda.CUtensorMapDataType
    with context:
        (tensor_map,) = driver.call(
            "cuTensorMapEncodeTiled",
            getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.itemsize}"),
            2,
            address,
            [long(layout.columns), long(layout.rows)],
            [long(layout.pitch * layout.itemsize)],
            [short(_SWIZZLE_BYTES // layout.itemsize), short(layout.box_rows)],
            [short(1), short(1)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # fills with zeros
        )
    return ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP_BYTES)
