"""The CUDA back end: a few kernels that interpret the tables of tables.py."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inspan.core.cuda.launch import Argument, Kernel
from inspan.quantum.backends.cuda.arithmetic import (
    CudaArithmetic,
    batch_stride,
    overlap_sources,
    resident_blocks,
)
from inspan.quantum.backends.cuda.passes import kernel_passes
from inspan.quantum.backends.cuda.sources import WARP, layout_of
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.compiler.tables import MAX_AXES, KernelShape, pauli_tables, sweep_tables
from inspan.quantum.compiler.tiling import TileShape
from inspan.quantum.ir.gf2 import bits_of

# Passes share one launch to add up their overlaps, while their partial sums are this few.
_MAX_PARTIAL_SUMS = 1 << 20
# A pass over this many amplitudes is long enough to wait for, which lets Ctrl-C stop the next one.
_AWAITED_AMPLITUDES = 1 << 27


class _Plan(NamedTuple):
    passes: np.ndarray
    records: torch.Tensor  # the stages, or the groups
    masks: torch.Tensor
    overlap_sources: torch.Tensor | None = None


class _Grid(NamedTuple):
    batch_size: int
    chunks: int  # blocks for each batch element
    threads: int
    shared_bytes: int

    @property
    def warps(self) -> int:
        """The warps that work on one batch element."""
        return self.chunks * self.threads // WARP


class CudaBackend(CudaArithmetic):
    footprint = 1
    min_bits = MAX_AXES + 5  # one warp's amplitudes

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._layout = layout_of(dtype)
        self._plans: WeakKeyDictionary[Sweep | PauliSum, _Plan] = WeakKeyDictionary()
        self._apply = self._kernel("sweep.cu", "apply_pass")
        self._undo = self._kernel("sweep.cu", "undo_pass")
        self._observe = self._kernel("observe.cu", "observe_pass")
        self._tile_bits = self._layout.max_tile_bits
        while 2 * dtype.itemsize << self._tile_bits > self._undo.max_shared_bytes:
            self._tile_bits -= 1

    def apply(self, sweep: Sweep, parameters: torch.Tensor, state: torch.Tensor) -> None:
        plan, grid = self._plan(sweep, state), self._grid(self._apply, state, tiles=1)
        for tile in plan.passes:
            self._launch(self._apply, grid, tile, plan, parameters, state)

    def undo(
        self,
        sweep: Sweep,
        parameters: torch.Tensor,
        state: torch.Tensor,
        adjoints: torch.Tensor,
        overlaps: torch.Tensor,
    ) -> None:
        plan, grid = self._plan(sweep, state), self._grid(self._undo, state, tiles=2)
        assert plan.overlap_sources is not None
        rows, counts = len(adjoints), plan.passes["overlaps"].tolist()
        each = grid.batch_size * grid.warps * rows  # the partial sums of one overlap
        starts = list(accumulate(counts, initial=0))
        groups = list(_groups_of(counts, _MAX_PARTIAL_SUMS // each))
        sums = self.numbers((each * max(starts[g.stop] - starts[g.start] for g in groups),))
        for group in reversed(groups):
            first = starts[group.start]
            for at in reversed(group):
                outputs = adjoints, rows, sums[each * (starts[at] - first) :]
                self._launch(self._undo, grid, plan.passes[at], plan, parameters, state, *outputs)
            # The last group also clears the overlaps that are not measured.
            end = starts[group.stop] if group.stop < len(counts) else len(overlaps)
            self._collect(plan.overlap_sources, range(first, end), sums, grid.warps, overlaps)

    def observe(
        self,
        terms: PauliSum,
        coefficients: torch.Tensor,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool,
        value: torch.Tensor | None,
    ) -> None:
        plan, grid = self._plan(terms, state), self._grid(self._observe, state, tiles=2)
        sums = self.numbers((len(state), grid.warps))
        for tile in plan.passes:
            outputs = adjoint, int(adds), sums
            self._launch(self._observe, grid, tile, plan, coefficients, state, *outputs)
        if value is not None:
            self._add_up(sums, grid.warps, 1, value)

    def _plan(self, work: Sweep | PauliSum, state: torch.Tensor) -> _Plan:
        if work not in self._plans:
            shape = self._shape(state)
            if isinstance(work, Sweep):
                kernel_shape = KernelShape(shape, MAX_AXES, self._layout.bank_bits, state.itemsize)
                passes, records, masks, places = sweep_tables(work, kernel_shape)
                tables = [records, masks, overlap_sources(passes, places, work.overlap_count)]
            else:
                passes, *tables = pauli_tables(work, shape)
            passes = kernel_passes(passes, shape.bits, self._layout)
            plan = _Plan(passes, *self._upload(*tables))
            self._plans.setdefault(work, plan)  # Another thread's may be in use already.
        return self._plans[work]

    def _shape(self, state: torch.Tensor) -> TileShape:
        bits = bits_of(state.shape[-1])
        return TileShape(bits, min(bits, self._tile_bits), self._layout.contiguous_bits)

    def _grid(self, kernel: Kernel, state: torch.Tensor, tiles: int) -> _Grid:
        """One wave of thread blocks, or one for each batch element if that is more."""
        shape = self._shape(state)
        threads, shared_bytes = 1 << shape.bits - MAX_AXES, tiles * state.itemsize << shape.bits
        resident = resident_blocks(kernel, threads, shared_bytes)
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
        inputs = tile, plan.records, plan.masks, table, batch_stride(table)
        self._queue(
            kernel,
            *(*inputs, state, state.shape[1], grid.chunks, *outputs),
            blocks=grid.batch_size * grid.chunks,
            threads=grid.threads,
            shared_bytes=grid.shared_bytes,
        )
        if self._may_wait and state.numel() >= _AWAITED_AMPLITUDES:
            torch.cuda.current_stream(self.device).synchronize()


def _groups_of(counts: list[int], limit: int) -> Iterator[range]:
    """Ranges of passes. Each has at most `limit` overlaps, or else is a single pass."""
    first = total = 0
    for at, count in enumerate(counts):
        if at > first and total + count > limit:
            yield range(first, at)
            first, total = at, 0
        total += count
    yield range(first, len(counts))
