"""The CUDA back end: a few kernels that interpret the tables of tables.py."""

from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inspan.core.cuda.launch import Argument, Kernel
from inspan.core.member import checkpoint
from inspan.quantum.backends.cuda.passes import kernel_passes
from inspan.quantum.backends.cuda.sources import PATCH_WIDTH, WARP, layout_of, source_of
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.compiler.tables import MAX_AXES, KernelShape, pauli_tables, sweep_tables
from inspan.quantum.compiler.tiling import TileShape
from inspan.quantum.ir.gf2 import bits_of

_HALVES = np.dtype(
    [(name, "i8") for name in ("upper", "lower", "upper_stride", "lower_stride", "height", "bits")]
)
_PRODUCT_THREADS = 128
_MAX_BANDS = 256
_MIN_BAND_LINES = 32
# A pass over this many amplitudes is long enough to wait for, which lets Ctrl-C stop the next one.
_AWAITED_AMPLITUDES = 1 << 27


class _Plan(NamedTuple):
    passes: np.ndarray
    records: torch.Tensor  # the stages, or the groups
    masks: torch.Tensor
    overlap_order: torch.Tensor | None = None


class _Grid(NamedTuple):
    batch_size: int
    chunks: int  # blocks for each batch element
    threads: int
    shared_bytes: int

    @property
    def warps(self) -> int:
        """The warps that work on one batch element."""
        return self.chunks * self.threads // WARP


class CudaBackend:
    footprint = 1
    min_bits = MAX_AXES + 5  # one warp's amplitudes

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self._layout = layout_of(dtype)
        self._plans: WeakKeyDictionary[Sweep | PauliSum, _Plan] = WeakKeyDictionary()
        self._apply, self._undo, self._observe, self._expand, self._contract = (
            Kernel(source_of(file, dtype), name, device)
            for file, name in (
                ("sweep.cu", "apply_pass"),
                ("sweep.cu", "undo_pass"),
                ("observe.cu", "observe_pass"),
                ("product.cu", "expand_product"),
                ("product.cu", "contract_product"),
            )
        )
        self._tile_bits = self._layout.max_tile_bits
        while 2 * dtype.itemsize << self._tile_bits > self._undo.max_shared_bytes:
            self._tile_bits -= 1

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self.device)

    def expand(self, upper: np.ndarray, lower: np.ndarray, state: torch.Tensor) -> None:
        halves, _owner = _halves(upper, lower, state)
        filling = _resident_blocks(self._expand, _PRODUCT_THREADS, 0)
        blocks = min(state.numel() // _PRODUCT_THREADS, filling)
        arguments = halves, state, bits_of(state.shape[-1]), len(state)
        self._expand(*arguments, blocks=blocks, threads=_PRODUCT_THREADS)

    def contract(
        self, upper: np.ndarray, lower: np.ndarray, adjoints: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        halves, _owner = _halves(upper, lower, adjoints)
        (rows, batch_size), height, width = adjoints.shape[:2], upper.shape[1], lower.shape[1]
        lines = min(max(height // _MAX_BANDS, _MIN_BAND_LINES), height)
        strips, bands = -(-width // PATCH_WIDTH), height // lines
        of_upper = self.empty((rows, batch_size, strips, height))
        of_lower = self.empty((rows, batch_size, bands, width))
        blocks = -(-rows * batch_size * strips * bands * WARP // _PRODUCT_THREADS)
        arguments = (
            halves,
            adjoints,
            bits_of(adjoints.shape[-1]),
            batch_size,
            rows,
            lines,
            of_upper,
            of_lower,
        )
        self._contract(*arguments, blocks=blocks, threads=_PRODUCT_THREADS)
        return to_host(of_upper.sum(2)), to_host(of_lower.sum(2))

    def apply(self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor) -> None:
        plan, table = self._plan(sweep, state), tensor_like(state, parameters)
        grid = self._grid(self._apply, state, tiles=1)
        for tile in plan.passes:
            self._launch(self._apply, grid, tile, plan, table, state)

    def undo(
        self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor, adjoints: torch.Tensor
    ) -> torch.Tensor:
        plan, table = self._plan(sweep, state), tensor_like(state, parameters)
        grid = self._grid(self._undo, state, tiles=2)
        rows, batch_size = adjoints.shape[:2]
        totals = []
        for tile in plan.passes[::-1]:
            shape = batch_size, grid.warps, rows, int(tile["overlaps"])
            sums = torch.empty(shape, dtype=torch.float64, device=self.device)
            self._launch(self._undo, grid, tile, plan, table, state, adjoints, rows, sums)
            totals.append(sums.sum(1))
        assert plan.overlap_order is not None
        overlaps = totals[0].new_zeros((batch_size, rows, sweep.overlap_count))
        return overlaps.index_copy_(2, plan.overlap_order, torch.cat(totals[::-1], -1)).swapaxes(
            0, 1
        )

    def observe(
        self,
        terms: PauliSum,
        coefficients: np.ndarray,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool = False,
    ) -> torch.Tensor:
        plan, table = self._plan(terms, state), tensor_like(state, coefficients)
        grid = self._grid(self._observe, state, tiles=2)
        values = torch.empty((len(state), grid.warps), dtype=torch.float64, device=self.device)
        for tile in plan.passes:
            self._launch(self._observe, grid, tile, plan, table, state, adjoint, int(adds), values)
        return values.sum(1).to(table.dtype)

    def _plan(self, work: Sweep | PauliSum, state: torch.Tensor) -> _Plan:
        if work not in self._plans:
            shape = self._shape(state)
            if isinstance(work, Sweep):
                kernel_shape = KernelShape(shape, MAX_AXES, self._layout.bank_bits, state.itemsize)
                passes, records, masks, places = sweep_tables(work, kernel_shape)
                order = torch.from_numpy(places).to(self.device)
            else:
                (passes, records, masks), order = pauli_tables(work, shape), None
            passes = kernel_passes(passes, shape.bits, self._layout)
            plan = _Plan(passes, self._upload(records), self._upload(masks), order)
            self._plans.setdefault(work, plan)  # Another thread's may be in use already.
        return self._plans[work]

    def _upload(self, records: np.ndarray) -> torch.Tensor:
        """A blocking copy, so that members on other streams may use the result."""
        return torch.from_numpy(records.view(np.uint8)).to(self.device)

    def _shape(self, state: torch.Tensor) -> TileShape:
        bits = bits_of(state.shape[-1])
        return TileShape(bits, min(bits, self._tile_bits), self._layout.contiguous_bits)

    def _grid(self, kernel: Kernel, state: torch.Tensor, tiles: int) -> _Grid:
        """One wave of thread blocks, or one for each batch element if that is more."""
        shape = self._shape(state)
        threads, shared_bytes = 1 << shape.bits - MAX_AXES, tiles * state.itemsize << shape.bits
        resident = _resident_blocks(kernel, threads, shared_bytes)
        chunks = min(max(resident // len(state), 1), 1 << shape.state_bits - shape.bits)
        return _Grid(len(state), chunks, threads, shared_bytes)

    def _launch(
        self,
        kernel: Kernel,
        grid: _Grid,
        tile: np.void,
        plan: _Plan,
        table: torch.Tensor,
        state: torch.Tensor,
        *outputs: Argument,
    ) -> None:
        checkpoint()
        inputs = tile, plan.records, plan.masks, table, _batch_stride(table)
        kernel(
            *(*inputs, state, state.shape[1], grid.chunks, *outputs),
            blocks=grid.batch_size * grid.chunks,
            threads=grid.threads,
            shared_bytes=grid.shared_bytes,
        )
        if state.numel() >= _AWAITED_AMPLITUDES:
            torch.cuda.current_stream(self.device).synchronize()


_resident_blocks = cache(Kernel.resident_blocks)


def _halves(
    upper: np.ndarray, lower: np.ndarray, state: torch.Tensor
) -> tuple[np.void, list[torch.Tensor]]:
    """The kernels' `Halves`, and the tensors that it points into."""
    tensors = [tensor_like(state, half.astype(complex, copy=False)) for half in (upper, lower)]
    addresses, strides = [t.data_ptr() for t in tensors], map(_batch_stride, tensors)
    record = np.array(
        [(*addresses, *strides, upper.shape[1], bits_of(tensors[1].shape[-1]))], _HALVES
    )
    return record[0], tensors


def _batch_stride(table: torch.Tensor) -> int:
    return table.shape[1] if len(table) > 1 else 0
