"""The CPU's primitives other than the passes over tiles."""

from itertools import accumulate
from operator import xor
from typing import Any

import numpy as np
import torch

from inspan.quantum.backends.cpu import grid_kernels, number_kernels, product_kernels
from inspan.quantum.backends.cpu.queue import CpuQueue
from inspan.quantum.backends.protocol import Halves
from inspan.quantum.backends.shard_grid import Grid
from inspan.quantum.backends.traces import Traces
from inspan.quantum.compiler.rotations import Rotations
from inspan.quantum.compiler.sparse import SparseMap

_UNIT_BITS = 12  # of the positions of a grid that a thread takes at a time
_CONTRACTED_LINES = 64
# This many products cost as much as an amplitude does in a pass.
_PRODUCTS_PER_AMPLITUDE = 16


class CpuArithmetic(CpuQueue):
    def combine(self, sparse: SparseMap, source: torch.Tensor, target: torch.Tensor) -> None:
        work = len(sparse.entries) * target.shape[1] // _PRODUCTS_PER_AMPLITUDE
        arrays = sparse.outputs, sparse.entries, source.numpy(), target.numpy()
        self._run(number_kernels.combine, len(sparse), work, *arrays)

    def bind(self, rotations: Rotations, angles: torch.Tensor, elements: int) -> torch.Tensor:
        parameters = self.reals((elements, rotations.parameter_count))
        arrays = *_tables(rotations), angles.numpy(), parameters.numpy()
        self._run(number_kernels.bind, elements, elements * len(rotations.axes), *arrays)
        return parameters

    def differentiate(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        overlaps: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        derivatives = self.numbers((len(rotations.axes), *overlaps.shape[1:]))
        factors = np.empty(0, self._real) if weights is None else weights.numpy()
        arrays = *_tables(rotations), angles.numpy(), overlaps.numpy(), factors, derivatives.numpy()
        work = derivatives.numel() // 4
        self._run(number_kernels.differentiate, len(rotations.runs), work, *arrays)
        return derivatives

    def weigh(
        self, coefficients: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        weighted = self.reals((weights.shape[1], len(rows)))
        arrays = coefficients.numpy(), rows.numpy(), weights.numpy(), weighted.numpy()
        work = weighted.numel() // _PRODUCTS_PER_AMPLITUDE
        self._run(number_kernels.weigh, len(weighted), work, *arrays)
        return weighted

    def halves(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        elements: int,
        head: torch.Tensor | None,
        split: int,
    ) -> Halves:
        first = np.ones((1, 1), self._complex) if head is None else head.numpy()
        upper, lower = (
            self._hold(np.empty((elements, size), self._complex))
            for size in (first.shape[1] << split, 1 << len(rotations.runs) - split)
        )
        arguments = *_tables(rotations), angles.numpy(), first, split, upper.numpy(), lower.numpy()
        work = elements * len(rotations.axes)
        self._run(product_kernels.build_halves, elements, work, *arguments)
        return upper, lower

    def expand(self, halves: Halves, state: torch.Tensor) -> None:
        upper, lower = (half.numpy() for half in halves)
        lines, work = len(state) * upper.shape[1], state.numel() // 4
        self._run(product_kernels.expand_product, lines, work, upper, lower, state.numpy())

    def contract(self, halves: Halves, adjoints: torch.Tensor) -> Halves:
        upper, lower = (half.numpy() for half in halves)
        batch, chunks = adjoints.shape[:2], max(upper.shape[1] // _CONTRACTED_LINES, 1)
        of_upper = self._hold(np.empty((*batch, upper.shape[1]), complex))
        parts = self._hold(np.empty((*batch, chunks, lower.shape[1]), complex))
        arrays = upper, lower, adjoints.numpy(), of_upper.numpy(), parts.numpy()
        units, work = batch.numel() * chunks, adjoints.numel() // 4
        self._run(product_kernels.contract_product, units, work, *arrays)
        if chunks == 1:
            return of_upper, parts.squeeze(2)
        of_lower = self._hold(np.empty((*batch, lower.shape[1]), complex))
        self._add_up(parts.numpy(), 2, of_lower.numpy())
        return of_upper, of_lower

    def factor_overlaps(
        self, halves: Halves, contracted: Halves, split: int, overlaps: torch.Tensor
    ) -> None:
        arguments = *(each.numpy() for each in (*halves, *contracted)), split, overlaps.numpy()
        units = overlaps.shape[1:].numel()
        self._run(product_kernels.factor_overlaps, units, overlaps.numel() // 4, *arguments)

    def probabilities(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        if len(grid.rest) <= _UNIT_BITS:
            return self._walk(grid_kernels.probabilities, grid, state, result)
        parts = self.numbers((len(state), result.shape[1] << len(grid.rest) - _UNIT_BITS))
        self._walk(grid_kernels.probabilities, grid, state, parts)
        return self._add_up(parts.numpy().reshape(*result.shape, -1), 2, result.numpy())

    def add_probabilities_adjoint(
        self, grid: Grid, state: torch.Tensor, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        self._walk(grid_kernels.add_probabilities_adjoint, grid, state, cotangent, adjoint)

    def amplitudes(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        self._walk(grid_kernels.amplitudes, grid, state, result)

    def add_amplitudes_adjoint(
        self, grid: Grid, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        self._walk(grid_kernels.add_amplitudes_adjoint, grid, cotangent, adjoint)

    def traces(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        state: torch.Tensor,
        result: torch.Tensor,
    ) -> None:
        tables = self._trace_tables(traces, grid, coefficients, len(state))
        work = result.numel() << len(grid.rest)
        arrays = state.numpy(), result.numpy().reshape(-1)
        self._run(grid_kernels.traces, result.numel(), work // 4, *tables, *arrays)

    def add_traces_adjoint(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        cotangent: torch.Tensor | None,
        adjoint: torch.Tensor,
    ) -> None:
        tables = self._trace_tables(traces, grid, coefficients, len(adjoint))
        flat = np.empty(0, self._real) if cotangent is None else cotangent.numpy().reshape(-1)
        outcomes = len(adjoint) << len(grid.own)
        units, work = outcomes * (len(traces.bounds) - 1), outcomes * len(traces) << len(grid.rest)
        arrays = traces.bounds, flat, adjoint.numpy()
        self._run(grid_kernels.add_traces_adjoint, units, work // 4, *tables, *arrays)

    def _trace_tables(
        self, traces: Traces, grid: Grid, coefficients: torch.Tensor | None, batch_size: int
    ) -> tuple[object, ...]:
        """A unit of this walk is one outcome."""
        walk = grid.origin, _steps(grid), len(grid.rest), len(grid.rest)
        ones = np.ones((1, len(traces)), self._real)
        scales = ones if coefficients is None else coefficients.numpy()
        return walk, traces.terms, scales, traces.strides(batch_size, 1 << len(grid.own))

    def _walk(self, kernel: Any, grid: Grid, *tensors: torch.Tensor) -> None:
        bits, batch_size = len(grid.rest) + len(grid.own), len(tensors[0])
        unit_bits, arrays = min(bits, _UNIT_BITS), [tensor.numpy() for tensor in tensors]
        walk = grid.origin, _steps(grid), len(grid.rest), unit_bits
        self._run(kernel, batch_size << bits - unit_bits, (batch_size << bits) // 4, walk, *arrays)


def _steps(grid: Grid) -> np.ndarray:
    return np.array([*accumulate(grid.rest + grid.own, xor), 0], np.int64)


def _tables(rotations: Rotations) -> tuple[np.ndarray, ...]:
    return rotations.runs, rotations.axes, rotations.thetas.outputs, rotations.thetas.entries
