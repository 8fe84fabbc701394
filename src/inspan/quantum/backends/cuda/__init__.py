"""The CUDA back end: a few kernels that interpret the tables of tables.py."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inspan.core import transfer
from inspan.core.cuda.launch import Argument, Kernel
from inspan.core.devices import HOST
from inspan.quantum.backends.cuda.arithmetic import (
    CudaArithmetic,
    batch_stride,
    overlap_sources,
    resident_blocks,
)
from inspan.quantum.backends.cuda.layouts import (
    FEW_AXES,
    FILLING_AMPLITUDES,
    MANY_AXES,
    MIN_STATE_BITS,
    WARP,
    Layout,
    layout_of,
)
from inspan.quantum.backends.cuda.passes import pack_grid, pack_passes, pack_sweep
from inspan.quantum.backends.cuda.sources import (
    APPLY,
    CHANNELS,
    OBSERVE,
    UNDO,
    PassKernel,
    pass_source,
)
from inspan.quantum.compiler.mixed.sweep import (
    ChannelSweep,
    channel_tables,
)
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.compiler.tables import pauli_tables, sweep_tables
from inspan.quantum.compiler.tiling import Tiled, tile_blocks, tile_flips
from inspan.quantum.ir.gf2 import bits_of

# Passes share one launch to add up their overlaps, while their partial sums are this few, or are
# few beside the amplitudes.
_MAX_PARTIAL_SUMS = 1 << 20
_AMPLITUDES_PER_PARTIAL_SUM = 16
# Blocks that run for long drift apart, and then their reads no longer share the DRAM's pages. So a
# large state takes several waves of blocks, each with enough tiles to pay for its table and sums.
_MAX_WAVES = 8
_MIN_TILES_PER_BLOCK = 8
# From this many amplitudes, the host stays only one pass ahead, so that Ctrl-C can stop the next.
_AWAITED_AMPLITUDES = 1 << 27


_Work = Sweep | ChannelSweep | PauliSum


class _Plan(NamedTuple):
    passes: np.ndarray
    records: list[torch.Tensor]  # the stages, shifts and terms; or the groups and terms
    overlap_sources: torch.Tensor | None = None


class _Setup(NamedTuple):
    """How one kernel goes through some work on a batch."""

    kernel: Kernel
    layout: Layout
    plan: _Plan
    chunks: int  # blocks for each batch element
    shared_bytes: int

    @property
    def warps(self) -> int:
        """The warps that work on one batch element."""
        return self.chunks * self.layout.threads // WARP


class CudaBackend(CudaArithmetic):
    footprint = 1
    min_bits = MIN_STATE_BITS

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._plans: WeakKeyDictionary[_Work, dict[Layout, _Plan]] = WeakKeyDictionary()
        self._forms: dict[str, dict[int, Kernel]] = {}
        self._forms_of(APPLY)  # A GPU that cannot run the kernels fails here.

    def apply(self, sweep: Sweep, parameters: torch.Tensor, state: torch.Tensor) -> None:
        # Rounding depends on the layout. A seed must give the same samples however a batch is
        # partitioned, so this layout ignores the batch's size.
        setup = self._set_up(APPLY, sweep, state, FILLING_AMPLITUDES, _MAX_WAVES)
        for at in range(len(setup.plan.passes)):
            self._launch(setup, at, parameters, state, int(at > 0))

    def undo(
        self,
        sweep: Sweep,
        parameters: torch.Tensor,
        state: torch.Tensor,
        adjoints: torch.Tensor,
        overlaps: torch.Tensor,
    ) -> None:
        setup = self._set_up(UNDO, sweep, state, state.numel(), _MAX_WAVES)
        sources, counts = setup.plan.overlap_sources, setup.plan.passes["overlaps"].tolist()
        assert sources is not None
        each = len(state) * setup.warps * len(adjoints)  # the partial sums of one overlap
        limit = max(_MAX_PARTIAL_SUMS, adjoints.numel() // _AMPLITUDES_PER_PARTIAL_SUM)
        starts = list(accumulate(counts, initial=0))
        groups = list(_groups_of(counts, limit // each))
        sums = self.numbers((each * max(starts[g.stop] - starts[g.start] for g in groups),))
        for group in reversed(groups):
            first = starts[group.start]
            for at in reversed(group):
                own = sums[each * (starts[at] - first) :]
                outputs = adjoints, state.numel(), len(adjoints), own
                self._launch(setup, at, parameters, state, int(at < len(counts) - 1), *outputs)
            # The last group also clears the overlaps that are not measured.
            end = starts[group.stop] if group.stop < len(counts) else len(overlaps)
            self._collect(sources, range(first, end), sums, setup.warps, overlaps)

    def apply_channels(
        self, sweep: ChannelSweep, parameters: torch.Tensor, state: torch.Tensor
    ) -> None:
        setup = self._set_up(CHANNELS, sweep, state, FILLING_AMPLITUDES, _MAX_WAVES)  # as `apply`
        for at in range(len(setup.plan.passes)):
            self._launch(setup, at, parameters, state)

    def observe(
        self,
        terms: PauliSum,
        coefficients: torch.Tensor,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool,
        value: torch.Tensor | None,
    ) -> None:
        setup = self._set_up(OBSERVE, terms, state, state.numel(), max_waves=1)
        if adjoint is state and len(setup.plan.passes) > 1:
            state = state.clone()
        sums = self.numbers((len(state), setup.warps))
        for at in range(len(setup.plan.passes)):
            self._launch(setup, at, coefficients, state, int(at > 0), adjoint, int(adds), sums)
        if value is not None:
            self._add_up(sums, setup.warps, 1, value)

    def _set_up(
        self,
        kind: PassKernel,
        work: _Work,
        state: torch.Tensor,
        amplitudes: int,
        max_waves: int,
    ) -> _Setup:
        forms, bits = self._forms_of(kind), bits_of(state.shape[1])
        room = forms[MANY_AXES].max_shared_bytes
        layout = layout_of(bits, amplitudes, state.itemsize, kind.planned_tiles, room)
        plans = self._plans.setdefault(work, {})
        if layout not in plans:  # Another thread's may be in use already.
            plans.setdefault(layout, self._plan(work, layout))

        kernel, shared_bytes = forms[layout.axes], kind.tiles * state.itemsize << layout.tile_bits
        wave = resident_blocks(kernel, layout.threads, shared_bytes)
        tiles = state.numel() >> layout.tile_bits
        blocks = min(max(tiles // _MIN_TILES_PER_BLOCK, wave), max_waves * wave)
        if tiles <= 2 * wave:
            blocks = tiles  # The GPU then gives those of a second wave to whichever is free first.
        chunks = min(max(blocks // len(state), 1), tiles // len(state))
        return _Setup(kernel, layout, plans[layout], chunks, shared_bytes)

    def _forms_of(self, kind: PassKernel) -> dict[int, Kernel]:
        """A kernel for each number of axes. Both load at once, so that no new shape compiles."""
        if kind.name not in self._forms:
            sources = {axes: pass_source(kind, self._dtype, axes) for axes in (FEW_AXES, MANY_AXES)}
            self._forms[kind.name] = {
                axes: Kernel(source, kind.name, self.device, starts_early=True)
                for axes, source in sources.items()
            }
        return self._forms[kind.name]

    def _plan(self, work: _Work, layout: Layout) -> _Plan:
        if isinstance(work, PauliSum):
            flips = np.unique(work.flips)
            shape = layout.shape(lambda tile: len(list(tile_flips(flips, tile))))
            passes, *records = pauli_tables(work, shape.tile)
            return _Plan(pack_passes(passes, shape), self._upload(*records))
        blocks: Sequence[Tiled] = work.blocks
        shape = layout.shape(lambda tile: len(list(tile_blocks(blocks, tile))))
        if isinstance(work, ChannelSweep):
            passes, *records = channel_tables(work, shape)
            return _Plan(pack_passes(passes, shape), self._upload(*records))
        tables = sweep_tables(work, shape)
        passes, stages, terms = pack_sweep(tables, shape)
        sources = overlap_sources(passes, tables.overlap_order, work.overlap_count)
        *uploaded, of_overlaps = self._upload(stages, tables.masks, terms, sources)
        return _Plan(passes, uploaded, of_overlaps)

    def _launch(
        self, setup: _Setup, at: int, table: torch.Tensor, state: torch.Tensor, *others: Argument
    ) -> None:
        tile = setup.plan.passes[at]
        grid = pack_grid(tile, setup.layout.state_bits, setup.chunks)
        awaits = self._may_wait and state.numel() >= _AWAITED_AMPLITUDES
        before = transfer.mark(self.device) if awaits else None
        self._queue(
            setup.kernel,
            *(tile, grid, *setup.plan.records, table, batch_stride(table), state, *others),
            blocks=len(state) * setup.chunks,
            threads=setup.layout.threads,
            shared_bytes=setup.shared_bytes,
        )
        transfer.wait(before, HOST)


def _groups_of(counts: list[int], limit: int) -> Iterator[range]:
    """Ranges of passes. Each has at most `limit` overlaps, or else is a single pass."""
    first = total = 0
    for at, count in enumerate(counts):
        if at > first and total + count > limit:
            yield range(first, at)
            first, total = at, 0
        total += count
    yield range(first, len(counts))
