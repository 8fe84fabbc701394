"""The CPU back end: Numba kernels with explicit SIMD, on all of a member's cores."""

import threading
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inspan.core.cpu.simd import FLOAT_VECTOR_BYTES, aligned_empty
from inspan.quantum.backends.cpu import kernels
from inspan.quantum.backends.cpu.arithmetic import CpuArithmetic
from inspan.quantum.backends.cpu.axes import AXES_PER_STAGE
from inspan.quantum.backends.cpu.channels import CHANNELS_PER_STAGE
from inspan.quantum.backends.cpu.number_kernels import collect_overlaps
from inspan.quantum.backends.cpu.queue import MIN_THREADED_AMPLITUDES
from inspan.quantum.compiler.mixed.sweep import (
    ChannelSweep,
    ChannelTables,
    channel_tables,
)
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.compiler.tables import (
    KernelShape,
    PauliTables,
    SweepTables,
    pauli_tables,
    sweep_tables,
)
from inspan.quantum.compiler.tiling import TileShape
from inspan.quantum.ir.gf2 import bits_of

# The lanes' tiles of ψ and λ take up to 512 KiB at this size, and stay in the level-2 cache.
MAX_TILE_BITS = 11
# Medium-sized states get smaller tiles, down to this size, so that every core can have some.
_SHARED_TILE_BITS = 9
_MIN_TILE_BITS = 3
_MAX_CHUNK_BITS = 7
# Amplitudes × passes between two checks for Ctrl-C.
_MAX_CALL_AMPLITUDES = 1 << 22
# Reals between the buffers. Else a position has the same cache set in each, and its loads from one
# wait for its stores to another.
_BUFFER_GAP = 176


class CpuBackend(CpuArithmetic):
    footprint = 1

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._lane_bits = bits_of(FLOAT_VECTOR_BYTES // self._real.itemsize)
        self.min_bits = self._lane_bits + _MIN_TILE_BITS
        self._sweeps: WeakKeyDictionary[Sweep, SweepTables] = WeakKeyDictionary()
        self._sums: WeakKeyDictionary[PauliSum, PauliTables] = WeakKeyDictionary()
        self._channels: WeakKeyDictionary[ChannelSweep, ChannelTables] = WeakKeyDictionary()
        self._thread = threading.local()
        self._replay_vectors: dict[int, np.ndarray] = {}  # a recorder's scratch, by tile bits

    def apply(self, sweep: Sweep, parameters: torch.Tensor, state: torch.Tensor) -> None:
        tables = self._sweep_tables(sweep, state)
        shared = tables.stages, tables.masks, parameters.numpy(), self._reals(state)
        for passes in self._calls(tables.passes, state):
            self._launch(kernels.apply_passes, state, passes, *shared)

    def undo(
        self,
        sweep: Sweep,
        parameters: torch.Tensor,
        state: torch.Tensor,
        adjoints: torch.Tensor,
        overlaps: torch.Tensor,
    ) -> None:
        tables = self._sweep_tables(sweep, state)
        shared = tables.stages, tables.masks, parameters.numpy(), self._reals(state)
        (rows, batch_size), chunks = adjoints.shape[:2], self._chunks(state)
        calls = [(p, int(p["overlaps"].sum())) for p in self._calls(tables.passes, state)]
        buffer = self.numbers((batch_size * chunks * rows * max(n for _, n in calls),)).numpy()
        if len(tables.overlap_order) < len(overlaps):
            self.clear(overlaps)
        for passes, count in reversed(calls):
            sums = np.ndarray((batch_size * chunks, rows, count), float, buffer)
            self._call(sums.fill, 0)
            self._launch(kernels.undo_passes, state, passes, *shared, self._reals(adjoints), sums)
            places = tables.overlap_order[passes[0]["first_overlap"] :][:count]
            self._run(collect_overlaps, batch_size, sums.size // 16, sums, places, overlaps.numpy())

    def apply_channels(
        self, sweep: ChannelSweep, parameters: torch.Tensor, state: torch.Tensor
    ) -> None:
        if sweep not in self._channels:
            shape = KernelShape(self._shape(state), CHANNELS_PER_STAGE)
            self._channels[sweep] = channel_tables(sweep, shape)
        tables = self._channels[sweep]
        shared = tables.stages, tables.masks, parameters.numpy(), self._reals(state)
        for passes in self._calls(tables.passes, state):
            self._launch(kernels.channel_passes, state, passes, *shared)

    def observe(
        self,
        terms: PauliSum,
        coefficients: torch.Tensor,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool,
        value: torch.Tensor | None,
    ) -> None:
        tables = self._pauli_tables(terms, state)
        if adjoint is state and len(tables.passes) > 1:
            state = state.clone()
        shared = tables.groups, tables.masks, coefficients.numpy(), self._reals(state)
        adjoints = np.empty((0, 0), self._real) if adjoint is None else self._reals(adjoint)
        sums = self.numbers((len(state) * self._chunks(state),)).numpy()
        self._call(sums.fill, 0)
        for passes in self._calls(tables.passes, state):
            self._launch(kernels.observe_passes, state, passes, *shared, adjoints, adds, sums)
        if value is not None:
            self._add_up(sums.reshape(len(state), -1), 1, value.numpy())

    def observe_terms(
        self, terms: PauliSum, coefficients: torch.Tensor, state: torch.Tensor
    ) -> torch.Tensor:
        tables = self._pauli_tables(terms, state)
        shared = tables.groups, tables.masks, coefficients.numpy(), self._reals(state)
        sums = self.numbers((len(terms), len(state) * self._chunks(state))).numpy()
        self._call(sums.fill, 0)
        for passes in self._calls(tables.passes, state):
            self._launch(kernels.observe_term_passes, state, passes, *shared, sums)
        values = self.reals((len(terms), len(state)))
        self._add_up(sums.reshape(*values.shape, -1), 2, values.numpy())
        return values

    def _pauli_tables(self, terms: PauliSum, state: torch.Tensor) -> PauliTables:
        if terms not in self._sums:
            self._sums[terms] = pauli_tables(terms, self._shape(state))
        return self._sums[terms]

    def _sweep_tables(self, sweep: Sweep, state: torch.Tensor) -> SweepTables:
        if sweep not in self._sweeps:
            shape = KernelShape(self._shape(state), AXES_PER_STAGE, pads=False, couples=True)
            self._sweeps[sweep] = sweep_tables(sweep, shape)
        return self._sweeps[sweep]

    def _shape(self, state: torch.Tensor) -> TileShape:
        bits = bits_of(state.shape[-1])
        per_lane = bits - self._lane_bits
        shared = min(max(per_lane - 6, _SHARED_TILE_BITS), MAX_TILE_BITS)
        return TileShape(bits, min(per_lane, shared), contiguous_bits=0, lane_bits=self._lane_bits)

    def _chunks(self, state: torch.Tensor) -> int:
        shape = self._shape(state)
        return 1 << min(shape.state_bits - shape.bits - self._lane_bits, _MAX_CHUNK_BITS)

    def _calls(self, passes: np.ndarray, state: torch.Tensor) -> Iterator[np.ndarray]:
        """Chunks of a batch element must all finish a pass before any begins the next."""
        step = max(_MAX_CALL_AMPLITUDES // state.numel(), 1) if self._chunks(state) == 1 else 1
        return (passes[first : first + step] for first in range(0, len(passes), step))

    def _launch(self, kernel: Callable[..., None], state: torch.Tensor, *arguments: Any) -> None:
        chunks, bits = self._chunks(state), self._shape(state).bits
        units, amplitudes = len(state) * chunks, state.numel()
        if self._recorded is not None and (units == 1 or amplitudes < MIN_THREADED_AMPLITUDES):
            if bits not in self._replay_vectors:  # All recorders share the empty table.
                vectors = self._hold(self._new_vectors(bits)).numpy()
                self._replay_vectors = self._replay_vectors | {bits: vectors}
            scratch = self._scratch(bits, self._replay_vectors[bits])
            return self._run(kernel, units, amplitudes, *arguments, chunks, scratch)

        def work(first: int, end: int) -> None:
            kernel(*arguments, chunks, self._scratch(bits, self._own_vectors()), first, end)

        return self._run(work, units, amplitudes)

    def _own_vectors(self) -> np.ndarray:
        if not hasattr(self._thread, "vectors"):
            self._thread.vectors = self._new_vectors(MAX_TILE_BITS)
        return np.asarray(self._thread.vectors)

    def _new_vectors(self, bits: int) -> np.ndarray:
        return aligned_empty(((5 << bits + self._lane_bits) + 2 * _BUFFER_GAP,), self._real)

    def _scratch(self, bits: int, vectors: np.ndarray) -> kernels.Scratch:
        size = 1 << bits + self._lane_bits
        apart = 2 * size + _BUFFER_GAP
        buffers = vectors[: 2 * size], vectors[apart:][: 2 * size], vectors[2 * apart :][:size]
        return *buffers, np.empty(1 << bits, np.int64)

    def _reals(self, states: torch.Tensor) -> np.ndarray:
        return states.numpy().view(self._real)
