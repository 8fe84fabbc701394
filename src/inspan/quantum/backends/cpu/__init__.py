"""The CPU back end: Numba kernels with explicit SIMD, on all of a member's cores."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inspan.core.cpu.simd import VECTOR_BYTES, aligned_empty
from inspan.core.cpu.threads import spread
from inspan.core.member import checkpoint
from inspan.quantum.backends.cpu import kernels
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

# The lanes' tiles of ψ and λ take 512 KiB at this size, and stay in the level-2 cache.
MAX_TILE_BITS = 11
# Medium-sized states get smaller tiles, down to this size, so that every core can have some.
_SHARED_TILE_BITS = 9
_MIN_TILE_BITS = 3
_MAX_CHUNK_BITS = 7
# Fewer amplitudes than this are done before a second thread wakes.
_MIN_THREADED_AMPLITUDES = 1 << 14
# Amplitudes × passes between two checks for Ctrl-C.
_MAX_CALL_AMPLITUDES = 1 << 22


class CpuBackend:
    device = torch.device("cpu")
    footprint = 1

    def __init__(self, dtype: torch.dtype) -> None:
        self._complex = np.dtype(np.complex128 if dtype == torch.complex128 else np.complex64)
        self._real = np.dtype(f"f{dtype.itemsize // 2}")
        self._lane_bits = bits_of(VECTOR_BYTES // self._real.itemsize)
        self.min_bits = self._lane_bits + _MIN_TILE_BITS
        self._sweeps: WeakKeyDictionary[Sweep, SweepTables] = WeakKeyDictionary()
        self._sums: WeakKeyDictionary[PauliSum, PauliTables] = WeakKeyDictionary()
        self._thread = threading.local()

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        # Unlike torch, NumPy asks for huge pages, which fault in far sooner.
        return torch.from_numpy(aligned_empty(shape, self._complex))

    def expand(self, upper: np.ndarray, lower: np.ndarray, state: torch.Tensor) -> None:
        states = state.numpy()
        states[:, upper.shape[1] * lower.shape[1] :] = 0
        work = partial(kernels.expand_product, *self._halves(upper, lower), states)
        _run(work, len(states) * upper.shape[1], states.size // 4)

    def contract(
        self, upper: np.ndarray, lower: np.ndarray, adjoints: torch.Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        batch = adjoints.shape[:2]
        chunks = max(upper.shape[1] >> 6, 1)
        of_upper = np.empty((*batch, upper.shape[1]), complex)
        of_lower = np.zeros((*batch, chunks, lower.shape[1]), complex)
        arguments = *self._halves(upper, lower), adjoints.numpy(), of_upper, of_lower
        _run(
            partial(kernels.contract_product, *arguments), batch.numel() * chunks, adjoints.numel()
        )
        return of_upper, of_lower.sum(axis=2)

    def apply(self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor) -> None:
        tables = self._sweep_tables(sweep, state)
        shared = tables.stages, tables.masks, parameters.astype(self._real), self._reals(state)
        for passes in self._calls(tables.passes, state):
            self._launch(kernels.apply_passes, state, passes, *shared)

    def undo(
        self, sweep: Sweep, parameters: np.ndarray, state: torch.Tensor, adjoints: torch.Tensor
    ) -> torch.Tensor:
        tables = self._sweep_tables(sweep, state)
        shared = tables.stages, tables.masks, parameters.astype(self._real), self._reals(state)
        (rows, batch_size), chunks = adjoints.shape[:2], self._chunks(state)
        overlaps = np.zeros((rows, batch_size, sweep.overlap_count))
        for passes in reversed(list(self._calls(tables.passes, state))):
            first, count = passes[0]["first_overlap"], passes["overlaps"].sum()
            sums = np.zeros((batch_size * chunks, rows, count))
            self._launch(kernels.undo_passes, state, passes, *shared, self._reals(adjoints), sums)
            totals = sums.reshape(batch_size, chunks, rows, count).sum(axis=1).swapaxes(0, 1)
            overlaps[..., tables.overlap_order[first : first + count]] = totals
        return torch.from_numpy(overlaps)

    def observe(
        self,
        terms: PauliSum,
        coefficients: np.ndarray,
        state: torch.Tensor,
        adjoint: torch.Tensor | None,
        adds: bool = False,
    ) -> torch.Tensor:
        if terms not in self._sums:
            self._sums[terms] = pauli_tables(terms, self._shape(state))
        tables = self._sums[terms]
        shared = tables.groups, tables.masks, coefficients.astype(self._real), self._reals(state)
        adjoints = np.empty((0, 0), self._real) if adjoint is None else self._reals(adjoint)
        values = np.zeros(len(state) * self._chunks(state))
        for passes in self._calls(tables.passes, state):
            self._launch(kernels.observe_passes, state, passes, *shared, adjoints, adds, values)
        return torch.from_numpy(values.reshape(len(state), -1).sum(axis=1).astype(self._real))

    def _sweep_tables(self, sweep: Sweep, state: torch.Tensor) -> SweepTables:
        if sweep not in self._sweeps:
            self._sweeps[sweep] = sweep_tables(sweep, KernelShape(self._shape(state)))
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

        def work(first: int, end: int) -> None:
            kernel(*arguments, chunks, self._scratch(bits), first, end)

        _run(work, len(state) * chunks, state.numel())

    def _scratch(self, bits: int) -> kernels.Scratch:
        if not hasattr(self._thread, "vectors"):
            self._thread.vectors = aligned_empty(
                (5 << MAX_TILE_BITS + self._lane_bits,), self._real
            )
        vectors, size = self._thread.vectors, 1 << bits + self._lane_bits
        buffers = vectors[: 2 * size], vectors[2 * size : 4 * size], vectors[4 * size : 5 * size]
        return *buffers, np.empty(1 << bits, np.int64)

    def _halves(self, upper: np.ndarray, lower: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(upper, self._complex, "C"), np.asarray(lower, self._complex, "C")

    def _reals(self, states: torch.Tensor) -> np.ndarray:
        return states.numpy().view(self._real)


def _run(work: Callable[[int, int], None], units: int, amplitudes: int) -> None:
    checkpoint()
    if amplitudes < _MIN_THREADED_AMPLITUDES:
        work(0, units)
    else:
        spread(work, units)
