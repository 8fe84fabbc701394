"""The Hopper kernel's tilings and their costs, and the constants that it is compiled with."""

from itertools import accumulate
from typing import NamedTuple

from inspan.core.cuda.nvrtc import Source
from inspan.linear.backends.cuda.problem import Problem, ceil_div
from inspan.linear.backends.cuda.sources import source_of
from inspan.linear.precisions import SCALE_PADDING

# These are explained in hopper_layout.cuh.
TILE_M = 128
SWIZZLE_BYTES = 128
SUBTILE_M, _SUBTILE_N = 16, 64
_SLOTS = 2
_MAX_SHARED_BYTES = 227 << 10
_BARRIER_BYTES = 256

MAX_FP8_K = 1 << 15  # beyond this K, the sum of the chunks might overflow fp16
_FP8_CHUNK_K_TILES = 8  # a sum of positive terms then loses 1.5%, and with 16 over 3%
_FP8_STAGGER_K_TILES = 2
_MAX_EPILOGUE_SLICES, _MAX_UNALIGNED_EPILOGUE_SLICES = 16, 8  # more are slower
_MAX_LIGHT_EPILOGUE_SLICES = 8
_RASTER_ROWS = 2048
_TALL_ROWS, _CACHED_WEIGHT_BYTES = 8192, 8 << 20
# A k-tile's fixed cost, in columns of `tile_n`: narrow tiles load more of x for the same work.
_K_TILE_OVERHEAD = 16
_MULTICAST_X_PENALTY = 1.02  # multicasting x saves less traffic than multicasting the weight
_FEW_STAGES_PENALTY = 1.1


class Operation(NamedTuple):
    """An epilogue of hopper_operations.cuh."""

    name: str
    weights: int = 1  # that share a tile
    outputs: int = 1


class SharedMemory(NamedTuple):
    stages: int
    total_bytes: int


class Tiling(NamedTuple):
    """Tiles of 128 × `tile_n`, in clusters of 2 × 1 if `multicasts_weight`, and else of 1 × 2.

    With three widths and two cluster shapes, one of the tilings nearly fills its last wave.
    """

    tile_n: int
    multicasts_weight: bool

    def output_n(self, problem: Problem) -> int:
        return self.tile_n // operation_of(problem).weights

    def fits(self, problem: Problem) -> bool:
        return self.output_n(problem) % _SUBTILE_N == 0

    def starts(self, problem: Problem) -> list[int]:
        """Where each weight of a group starts among the tiles' columns, and where the last ends."""
        unit = self.output_n(problem)
        return [0, *accumulate(ceil_div(width, unit) * unit for width in widths_of(problem))]

    def cluster_tiles(self, problem: Problem) -> int:
        cluster_m, cluster_n = (2, 1) if self.multicasts_weight else (1, 2)
        rows, columns = cluster_m * TILE_M, cluster_n * self.output_n(problem)
        return ceil_div(problem.rows, rows) * ceil_div(self.starts(problem)[-1], columns)

    def raster_height(self, problem: Problem) -> int:
        """The height of the tile scheduler's raster groups, in clusters.

        A small weight stays in L2 whatever the order, so a tall output is then written row by row.
        """
        columns = problem.columns * operation_of(problem).weights
        is_cached = columns * problem.inner * itemsize_of(problem) <= _CACHED_WEIGHT_BYTES
        rows = 2 * TILE_M if problem.rows >= _TALL_ROWS and is_cached else _RASTER_ROWS
        return rows // (2 * TILE_M if self.multicasts_weight else TILE_M)

    def shared_memory(self, problem: Problem) -> SharedMemory:
        buffers = _SLOTS * operation_of(problem).outputs
        fixed_bytes = buffers * TILE_M * SWIZZLE_BYTES + _BARRIER_BYTES
        stage_bytes = (TILE_M + self.tile_n) * SWIZZLE_BYTES
        stages = (_MAX_SHARED_BYTES - fixed_bytes) // stage_bytes
        return SharedMemory(stages, fixed_bytes + stages * stage_bytes)

    def cost(self, problem: Problem) -> float:
        waves = ceil_div(self.cluster_tiles(problem), problem.context.multiprocessors // 2)
        penalty = 1 if self.multicasts_weight else _MULTICAST_X_PENALTY
        if self.shared_memory(problem).stages < 4:
            penalty *= _FEW_STAGES_PENALTY
        return waves * (self.tile_n + _K_TILE_OVERHEAD) * penalty


TILINGS = [Tiling(n, multicast) for n in (256, 192, 128) for multicast in (True, False)]


def source(problem: Problem, tiling: Tiling) -> Source:
    memory, operation = tiling.shared_memory(problem), operation_of(problem)
    # A bare GEMM is a group of one, which saves compiling a kernel.
    is_bare = operation.name == "Activate" and problem.mode == "forward" and not problem.activation
    return source_of(
        "hopper_gemm.cu",
        problem.dtype,
        problem.activation,
        portable=False,
        OPERATION=operation.name,
        SAVES_PREACT=problem.mode == "save_preact",
        GROUPED=is_bare and problem.output_aligned,
        FP8=problem.precision == "fp8",
        TRANSPOSED_WEIGHT=problem.weight.transposed,
        ALIGNED_OUTPUT=problem.output_aligned,
        TILE_N=tiling.tile_n,
        MULTICAST_WEIGHT=tiling.multicasts_weight,
        EPILOGUE_SLICES=_epilogue_slices(problem),
        STAGES=memory.stages,
        SHARED_BYTES=memory.total_bytes,
        SEVERAL_CHUNKS=_has_several_chunks(problem),
        FP8_CHUNK_K_TILES=_FP8_CHUNK_K_TILES,
        FP8_STAGGER_K_TILES=_FP8_STAGGER_K_TILES,
        MAX_FP8_K=MAX_FP8_K,
        SCALE_PADDING=SCALE_PADDING,
    )


def operation_of(problem: Problem) -> Operation:
    if problem.mode == "backward":
        gated = Operation("GateBackward", outputs=2)
        return gated if problem.gated else Operation("ActivateBackward")
    if problem.gated:
        return Operation("Gate", weights=2)
    return Operation("AddResidual" if problem.residual else "Activate")


def widths_of(problem: Problem) -> tuple[int, ...]:
    return problem.group or (problem.columns,)


def itemsize_of(problem: Problem) -> int:
    return 1 if problem.precision == "fp8" else 2


def k_tiles_of(problem: Problem) -> int:
    return ceil_div(problem.inner * itemsize_of(problem), SWIZZLE_BYTES)


def _has_several_chunks(problem: Problem) -> bool:
    return problem.precision == "fp8" and k_tiles_of(problem) > _FP8_CHUNK_K_TILES


def _epilogue_slices(problem: Problem) -> int:
    """The epilogue is cut into this many slices, which overlap one k-tile each."""
    if _has_several_chunks(problem):  # the first promotion overwrites the stash
        return _FP8_CHUNK_K_TILES - _FP8_STAGGER_K_TILES
    most = _MAX_EPILOGUE_SLICES if problem.output_aligned else _MAX_UNALIGNED_EPILOGUE_SLICES
    # A gate halves the output, and a bare GEMM or a residual leaves little to do. Fewer slices
    # then run as fast, and compile in half the time.
    if problem.mode == "forward" and (problem.gated or not problem.activation):
        most = _MAX_LIGHT_EPILOGUE_SLICES
    return min(k_tiles_of(problem), most)
