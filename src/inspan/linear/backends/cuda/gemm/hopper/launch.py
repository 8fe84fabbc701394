"""Launches the Hopper kernel, with the TMA descriptors of its operands and results."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda import driver
from inspan.core.cuda.allocation import allocator
from inspan.linear.backends.cuda import column_sums
from inspan.linear.backends.cuda.gemm.hopper.configuration import (
    SUBTILE_M,
    SWIZZLE_BYTES,
    TILE_M,
    Tiling,
    itemsize_of,
    k_tiles_of,
    operation_of,
    source,
    widths_of,
)
from inspan.linear.backends.cuda.problem import Problem, ceil_div
from inspan.linear.backends.cuda.sources import address_of, kernel_of

_THREADS = 384
_TENSOR_MAP_BYTES = 128
# `Arguments` in hopper_layout.cuh. Each array is packed first, and zeros fill its unused places.
_MAX_WEIGHTS, _MAX_INPUTS = 3, 2
_MAPS = "".join(f"{n * _TENSOR_MAP_BYTES}s" for n in (1, _MAX_WEIGHTS, _MAX_WEIGHTS, _MAX_INPUTS))
_ARGUMENTS = struct.Struct(f"{_MAPS} 24s 32s 16s P 48s")
_NO_START = (1 << 31) - 1

_Addresses = tuple[int, ...]


class _TmaLayout(NamedTuple):
    """A matrix in global memory, which TMA copies in boxes of `box_rows` × 128 bytes."""

    rows: int
    columns: int
    pitch: int
    itemsize: int
    box_rows: int


class Gemm:
    """A kernel for one problem. Its public methods are the plans that problem.py describes.

    x and the weights are tensors, or `Quantized` in fp8.
    """

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self._context = problem.context
        self._in_fp8, self._saves_preact = problem.precision == "fp8", problem.mode == "save_preact"
        self._new, self._new_gated = problem.allocator(), problem.allocator(2 * problem.columns)
        self._new_in_group = [problem.allocator(width) for width in problem.group]
        sums_shape = ceil_div(problem.rows, SUBTILE_M), problem.columns
        self._new_sums = allocator(problem.context.device, sums_shape, torch.float32)
        self._kernel = kernel_of(source(problem, tiling), "hopper_gemm", problem.context.device)
        self._blocks = 2 * min(tiling.cluster_tiles(problem), problem.context.multiprocessors // 2)
        self._shared_bytes = tiling.shared_memory(problem).total_bytes
        self._arguments = _Arguments(problem, tiling)

    def forward(self, x: Any, weight: Any, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        y = self._new()
        preact = self._new() if self._saves_preact else None
        outputs = (y.data_ptr(),) if preact is None else (y.data_ptr(), preact.data_ptr())
        self._launch((x, weight), (address_of(bias),), outputs)
        return y, preact

    def residual(
        self, x: Any, weight: Any, bias: Tensor | None, residual: Tensor
    ) -> tuple[Tensor, None]:
        y = self._new()
        self._launch((x, weight), (address_of(bias),), (y.data_ptr(),), (residual.data_ptr(),))
        return y, None

    def gated(
        self, x: Any, gate: Any, gate_bias: Tensor | None, up: Any, up_bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        y = self._new()
        preact = self._new_gated() if self._saves_preact else None
        outputs = (y.data_ptr(),) if preact is None else (y.data_ptr(), *_halves(preact))
        self._launch((x, gate, up), (address_of(gate_bias), address_of(up_bias)), outputs)
        return y, preact

    def group(
        self, x: Any, weights: Sequence[Any], biases: Sequence[Tensor | None] | None
    ) -> list[Tensor]:
        ys = [new() for new in self._new_in_group]
        outputs = tuple(map(Tensor.data_ptr, ys))
        self._launch((x, *weights), tuple(map(address_of, biases or ())), outputs)
        return ys

    def backward(self, grad_y: Tensor, weight: Tensor, preact: Tensor) -> tuple[Tensor, Tensor]:
        grad_preact, sums = self._new(), self._new_sums()
        outputs, inputs = (grad_preact.data_ptr(),), (preact.data_ptr(),)
        self._launch((grad_y, weight), (), outputs, inputs, sums.data_ptr())
        return grad_preact, column_sums.launch(self._context, [sums], preact.dtype)[0]

    def gated_backward(self, grad_y: Tensor, weight: Tensor, preact: Tensor) -> tuple[Tensor, None]:
        grad_preact = self._new_gated()
        self._launch((grad_y, weight), (), _halves(grad_preact), _halves(preact))
        return grad_preact, None

    def _launch(
        self,
        operands: Sequence[Any],
        biases: _Addresses,
        outputs: _Addresses,
        inputs: _Addresses = (),
        partial_sums: int = 0,
    ) -> None:
        scales: _Addresses = ()
        if self._in_fp8:
            scales = tuple([operand.scales.data_ptr() for operand in operands])
            operands = [operand.values for operand in operands]
        matrices = tuple(map(Tensor.data_ptr, operands))
        record = _record(self._arguments, matrices, outputs, inputs, biases, scales, partial_sums)
        self._kernel.launch(record, self._blocks, _THREADS, self._shared_bytes)


class _Arguments:
    """The kernel's arguments, apart from their addresses."""

    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self._context, self._aligned = problem.context, problem.output_aligned
        rows, columns, itemsize = problem.rows, problem.columns, problem.dtype.itemsize
        widths = widths_of(problem) * operation_of(problem).weights

        box_rows = TILE_M if tiling.multicasts_weight else TILE_M // 2
        self._x = [_TmaLayout(rows, problem.inner, problem.x.pitch, itemsize_of(problem), box_rows)]
        self._weights = [_weight_layout(problem, tiling, width) for width in widths]
        # Each half of a gated pre-activation has its own map, so no tile reaches into the other.
        preact = _TmaLayout(rows, columns, columns << problem.gated, itemsize, SUBTILE_M)
        ys = [_TmaLayout(rows, width, width, itemsize, SUBTILE_M) for width in widths_of(problem)]
        self._inputs = [preact, preact]  # a residual is laid out as a plain pre-activation is
        self._outputs = self._inputs if problem.mode == "backward" else ys + self._inputs

        *starts, width = tiling.starts(problem)
        arrays = (*widths, 0, 0)[:_MAX_WEIGHTS] + (*starts, _NO_START, _NO_START)[:_MAX_WEIGHTS]
        sizes = rows, k_tiles_of(problem), *arrays, width, tiling.raster_height(problem)
        self._sizes = struct.pack(f"{len(sizes)}i", *sizes)

    def pack(
        self,
        operands: _Addresses,
        outputs: _Addresses,
        inputs: _Addresses,
        biases: _Addresses,
        scales: _Addresses,
        partial_sums: int,
    ) -> bytes:
        aligned, unaligned = (outputs, ()) if self._aligned else ((), outputs)
        return _ARGUMENTS.pack(
            self._maps(operands[:1], self._x),
            self._maps(operands[1:], self._weights),
            self._maps(aligned, self._outputs),
            self._maps(inputs, self._inputs),
            *[struct.pack(f"{len(array)}P", *array) for array in (biases, scales, unaligned)],
            partial_sums,
            self._sizes,
        )

    def _maps(self, addresses: _Addresses, layouts: Sequence[_TmaLayout]) -> bytes:
        pairs = zip(addresses, layouts, strict=False)
        return b"".join([_tensor_map(self._context, *pair) for pair in pairs])


# Caching pays, here and for single maps, since torch's allocator reuses its addresses.
_record = lru_cache(maxsize=4096)(_Arguments.pack)


def _weight_layout(problem: Problem, tiling: Tiling, columns: int) -> _TmaLayout:
    inner, pitch, itemsize = problem.inner, problem.weight.pitch, itemsize_of(problem)
    parts = 2 if tiling.multicasts_weight else 1
    if problem.weight.transposed:
        return _TmaLayout(inner, columns, pitch, itemsize, SWIZZLE_BYTES // itemsize // parts)
    return _TmaLayout(columns, inner, pitch, itemsize, tiling.output_n(problem) // parts)


def _halves(matrix: Tensor) -> tuple[int, int]:
    address = matrix.data_ptr()
    return address, address + matrix.shape[-1] // 2 * matrix.itemsize


@lru_cache(maxsize=4096)
def _tensor_map(context: driver.Context, address: int, layout: _TmaLayout) -> bytes:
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
            [short(SWIZZLE_BYTES // layout.itemsize), short(layout.box_rows)],
            [short(1), short(1)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # fills with zeros
        )
    return ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP_BYTES)
