"""The decoding provider: the tilings and launch of kernels/decoding_gemm.cu, for few rows."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import ACTIVATIONS
from inspan.linear.backends.cuda.problem import VECTOR_SIZE, Candidate, Plan, Problem, ceil_div
from inspan.linear.backends.cuda.sources import kernel_of, source_of

FIRST_ARCHITECTURE = 80

_MAX_ROWS = 256
_MAX_SIZE = 1 << 30  # the kernel counts columns and K in 32 bits
_WARP = 32
# For each block. GeForce cards have the least.
_MAX_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}
_GEFORCE_SHARED_BYTES = 99 << 10
_MAX_LAYERS = 3
_SIZES = struct.Struct(f"2q{2 * _MAX_LAYERS + 5}i4x")
_ARGUMENTS = struct.Struct(f"{3 + 4 * _MAX_LAYERS}P{_SIZES.size}s")
_NO_LAYER = 0, 0, 0, 0
_NO_BIASES = (None,) * _MAX_LAYERS


class Tiling(NamedTuple):
    """The sizes that decoding_layout.cuh explains."""

    tile_m: int
    tile_n: int
    tile_k_bytes: int
    warps: int
    stages: int
    resident_blocks: int  # for each multiprocessor, which limits the registers

    def shared_bytes(self, problem: Problem) -> int:
        x_rows = min(problem.rows, self.tile_m) * (2 // _itemsize(problem))
        return self.warps * self.stages * (self.tile_n + x_rows) * self.tile_k_bytes


# For each `tile_m`, the first is the faster, and the last fits every card.
TILINGS = [
    Tiling(8, 16, 128, 8, 2, 3),
    Tiling(16, 32, 128, 8, 3, 1),
    Tiling(16, 32, 128, 4, 3, 2),
    Tiling(32, 32, 128, 8, 2, 1),
    Tiling(32, 32, 128, 4, 2, 2),
]


def candidates(problem: Problem) -> Iterator[Candidate]:
    if is_supported(problem):
        tiling = _tiling(problem)
        yield Candidate("decoding", "", partial(_plan, problem, tiling), (source(problem, tiling),))


def source(problem: Problem, tiling: Tiling) -> Source:
    return source_of(
        "decoding_gemm.cu",
        problem.dtype,
        FP8=problem.weight_only,
        ALL_ACTIVATIONS=",".join(str(activation).upper() for activation in ACTIVATIONS),
        **{name.upper(): size for name, size in tiling._asdict().items()},
    )


def is_supported(problem: Problem) -> bool:
    return (
        problem.rows <= _MAX_ROWS
        and problem.context.architecture >= FIRST_ARCHITECTURE
        and (problem.precision != "fp8" or problem.weight_only)
        and problem.mode != "backward"
        and not (problem.batch or problem.weight.transposed)
        and problem.operands_aligned
        and problem.inner % VECTOR_SIZE == 0
        and max(problem.inner, problem.columns) <= _MAX_SIZE
    )


def _itemsize(problem: Problem) -> int:
    return 1 if problem.weight_only else 2


def _tiling(problem: Problem) -> Tiling:
    limit = _MAX_SHARED_BYTES.get(problem.context.architecture, _GEFORCE_SHARED_BYTES)
    rows = min(problem.rows, TILINGS[-1].tile_m)
    return next(t for t in TILINGS if rows <= t.tile_m and t.shared_bytes(problem) <= limit)


def _plan(problem: Problem, tiling: Tiling) -> Plan:
    gemm = _Gemm(problem, tiling)
    return gemm.group if problem.group else gemm.gated if problem.gated else gemm.single


class _Gemm:
    """Decoding is often bound by the host, so a call does only what depends on its addresses."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        kernel = kernel_of(source(problem, tiling), "decoding_gemm", problem.context.device)
        rows, widths = problem.rows, problem.group or (problem.columns,)
        self._in_fp8 = problem.weight_only
        self._allocators = [problem.allocator(width) for width in widths]
        saves_preact = problem.mode == "save_preact"
        self._new_preact = problem.allocator(widths[0] << problem.gated) if saves_preact else None

        columns = [*widths, 0, 0][:_MAX_LAYERS]
        row_tiles = ceil_div(rows, tiling.tile_m)
        column_tiles = (ceil_div(width, tiling.tile_n >> problem.gated) for width in columns)
        *first_column_tiles, all_column_tiles = accumulate(column_tiles, initial=0)
        self._sizes = _SIZES.pack(
            problem.x.pitch,
            problem.weight.pitch,
            *columns,
            *first_column_tiles,
            rows,
            problem.inner,
            row_tiles,
            [*ACTIVATIONS].index(problem.activation),
            problem.gated,
        )
        self._launch = kernel.launch
        self._grid = (
            row_tiles * all_column_tiles,
            tiling.warps * _WARP,
            tiling.shared_bytes(problem),
        )

    def single(
        self, x: Tensor, weight: Any, bias: Tensor | None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        y = self._allocators[0]()
        preact = self._new_preact() if self._new_preact else None
        self._run(x, residual, preact, self._layer(weight, bias, y) + _NO_LAYER + _NO_LAYER)
        return y, preact

    def gated(
        self, x: Tensor, gate: Any, gate_bias: Tensor | None, up: Any, up_bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        y = self._allocators[0]()
        preact = self._new_preact() if self._new_preact else None
        layers = self._layer(gate, gate_bias, y) + self._layer(up, up_bias, y) + _NO_LAYER
        self._run(x, None, preact, layers)
        return y, preact

    def group(
        self, x: Tensor, weights: Sequence[Any], biases: Sequence[Tensor | None] | None
    ) -> list[Tensor]:
        ys = [allocate() for allocate in self._allocators]
        layers = sum(map(self._layer, weights, biases or _NO_BIASES, ys), ())
        self._run(x, None, None, layers if len(ys) == _MAX_LAYERS else layers + _NO_LAYER)
        return ys

    def _layer(self, weight: Any, bias: Tensor | None, y: Tensor) -> tuple[int, ...]:
        bias_address = 0 if bias is None else bias.data_ptr()
        if self._in_fp8:
            return weight.values.data_ptr(), weight.scales.data_ptr(), bias_address, y.data_ptr()
        return weight.data_ptr(), 0, bias_address, y.data_ptr()

    def _run(
        self, x: Tensor, residual: Tensor | None, preact: Tensor | None, layers: tuple[int, ...]
    ) -> None:
        record = _ARGUMENTS.pack(
            x.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            0 if preact is None else preact.data_ptr(),
            *layers,
            self._sizes,
        )
        self._launch(record, *self._grid)
