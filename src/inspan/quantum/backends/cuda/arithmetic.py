"""The GPU's primitives other than the passes over tiles."""

from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from inspan.core.cuda.launch import Argument, Kernel
from inspan.quantum.backends.cuda.layouts import WARP
from inspan.quantum.backends.cuda.queue import CudaQueue
from inspan.quantum.backends.cuda.sources import PATCH_WIDTH
from inspan.quantum.backends.protocol import Halves
from inspan.quantum.backends.shard_grid import Grid
from inspan.quantum.backends.traces import Traces
from inspan.quantum.compiler.paulis import PauliSum
from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN, Rotations
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.ir.gf2 import bits_of


def _words(*names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names]


_HALVES = np.dtype(_words("upper", "lower", "upper_stride", "lower_stride", "height", "bits"))
_ROTATIONS = np.dtype(_words("runs", "axes", "thetas", "entries", "run_count"))
_TRACES = np.dtype(
    _words("terms", "count", "coefficients", "coefficient_stride", "batch_stride", "term_stride")
)
_MAX_GRID_BITS = 62
_GRID = np.dtype(
    [
        *_words("origin", "bits", "rest_bits", "state_bits", "batch_size"),
        ("vectors", "i8", (_MAX_GRID_BITS,)),
    ]
)
_TERM_GROUP = np.dtype(
    [("flip", "i8"), *((name, "i4") for name in ("imaginary", "first", "end", "padding"))]
)
_OVERLAP_SOURCE = np.dtype([(n, "i4") for n in ("place", "pass_first", "pass_overlaps", "within")])

_THREADS = 128
_MAX_BANDS = 128
_BAND_LINES = 32
_MIN_BAND_LINES = 4
_CONTRACTING_WARPS = 1 << 11
_LINE_BITS = 8  # of the amplitudes that a warp of `observe_terms` transforms
_FILLING_WARPS = 1 << 13  # enough for any GPU
_MIN_PART_BITS = 9  # of the amplitudes that a warp adds to a probability
_MAX_PARTS_BITS = 12


class _Tables(NamedTuple):
    tensors: list[torch.Tensor]
    summary: Any


class CudaArithmetic(CudaQueue):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._tables: WeakKeyDictionary[object, _Tables] = WeakKeyDictionary()

    def clear(self, states: torch.Tensor) -> None:
        self._each("numbers.cu", "clear_states", states.numel(), states, states.numel())

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._each("numbers.cu", "copy_states", source.numel(), source, target, source.numel())

    def combine(self, sparse: SparseMap, source: torch.Tensor, target: torch.Tensor) -> None:
        if sparse not in self._tables:
            lanes = _lanes(int(sparse.lengths.max(initial=0)))
            tables = _Tables(self._upload(sparse.outputs, sparse.entries), lanes)
            self._tables.setdefault(sparse, tables)  # Another thread's may be in use already.
        (tensors, lanes), columns = self._tables[sparse], target.shape[1]
        lanes = 1 if columns >= WARP else lanes
        name = "combine_numbers" if source.dtype == torch.float64 else "combine_reals"
        arguments = *tensors, len(sparse), source, target, columns, lanes
        self._each("numbers.cu", name, len(sparse) * columns * lanes, *arguments)

    def bind(self, rotations: Rotations, angles: torch.Tensor, elements: int) -> torch.Tensor:
        parameters = self.reals((elements, rotations.parameter_count))
        tensors, record = self._rotation_tables(rotations)
        arguments = record, angles, angles.shape[1], parameters, parameters.shape[1], elements
        threads = len(rotations.runs) * elements
        self._each("numbers.cu", "bind_rotations", threads, *arguments, reads=tensors)
        return parameters

    def differentiate(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        overlaps: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        _, rows, batch_size = overlaps.shape
        derivatives = self.numbers((len(rotations.axes), rows, batch_size))
        tensors, record = self._rotation_tables(rotations)
        arguments = record, angles, batch_size, overlaps, rows, weights, derivatives
        threads = len(rotations.runs) * rows * batch_size
        self._each("numbers.cu", "differentiate", threads, *arguments, reads=tensors)
        return derivatives

    def weigh(
        self, coefficients: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        weighted = self.reals((weights.shape[1], len(rows)))
        arguments = coefficients, rows, len(rows), weights, len(weighted), weighted
        self._each("numbers.cu", "weigh_terms", weighted.numel(), *arguments)
        return weighted

    def halves(
        self,
        rotations: Rotations,
        angles: torch.Tensor,
        elements: int,
        head: torch.Tensor | None,
        split: int,
    ) -> Halves:
        size, stride = (1, 0) if head is None else (head.shape[1], batch_stride(head))
        height, width = size << split, 1 << len(rotations.runs) - split
        upper, lower = (self._allocate((elements, n), self._dtype) for n in (height, width))
        tensors, record = self._rotation_tables(rotations)
        chunks = -(-(height + width) // _THREADS)
        inputs = record, angles, angles.shape[1], head, stride, split
        arguments = *inputs, upper, height, lower, chunks
        threads = elements * chunks * _THREADS
        self._each("product.cu", "build_halves", threads, *arguments, reads=tensors)
        return upper, lower

    def expand(self, halves: Halves, state: torch.Tensor) -> None:
        filling = resident_blocks(self._kernel("product.cu", "expand_product"), _THREADS, 0)
        arguments = _record_of(halves), state, bits_of(state.shape[-1]), len(state)
        threads = min(state.numel(), filling * _THREADS)
        self._each("product.cu", "expand_product", threads, *arguments, reads=halves)

    def contract(self, halves: Halves, adjoints: torch.Tensor) -> Halves:
        (rows, batch_size, amplitudes), (upper, lower) = adjoints.shape, halves
        height, width = upper.shape[1], lower.shape[1]
        strips = -(-width // PATCH_WIDTH)
        lines = _band_lines(height, rows * batch_size * strips)
        bands = height // lines
        of_upper = self._allocate((rows, batch_size, strips, height), self._dtype)
        of_lower = self._allocate((rows, batch_size, bands, width), self._dtype)
        inputs = _record_of(halves), adjoints, bits_of(amplitudes), batch_size, rows, lines
        threads = rows * batch_size * strips * bands * WARP
        self._each(
            "product.cu", "contract_product", threads, *inputs, of_upper, of_lower, reads=halves
        )
        return self._summed(of_upper), self._summed(of_lower)

    def factor_overlaps(
        self, halves: Halves, contracted: Halves, split: int, overlaps: torch.Tensor
    ) -> None:
        count, rows, batch_size = overlaps.shape
        runs, columns = count // OVERLAPS_PER_RUN, rows * batch_size
        lanes = _lanes_or_block(1 << runs - split)
        inputs = _record_of(halves), *contracted, split, runs, batch_size, columns
        threads = runs * columns * lanes
        self._each("product.cu", "factor_overlaps", threads, *inputs, overlaps, lanes, reads=halves)

    def observe_terms(
        self, terms: PauliSum, coefficients: torch.Tensor, state: torch.Tensor
    ) -> torch.Tensor:
        if terms not in self._tables:
            groups = _term_groups(terms)
            self._tables.setdefault(terms, _Tables(self._upload(groups, terms.masks), len(groups)))
        (table, masks), count = self._tables[terms]
        batch_size, bits = len(state), bits_of(state.shape[1])
        chunks = min(max(_FILLING_WARPS // (batch_size * count), 1), 1 << bits - _LINE_BITS)
        sums = self.reals((len(terms), batch_size, chunks))
        arguments = table, count, masks, coefficients, state, bits, batch_size, chunks, sums
        self._each("readout.cu", "observe_terms", count * batch_size * chunks * WARP, *arguments)
        return self._summed(sums)

    def probabilities(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        rest_bits = len(grid.rest)
        part_bits = min(max(rest_bits - _MAX_PARTS_BITS, _MIN_PART_BITS), rest_bits)
        parts, lanes = 1 << rest_bits - part_bits, _lanes(1 << part_bits)
        sums = self.reals((*result.shape, parts)) if parts > 1 else result
        arguments = _grid_record(grid, state), state, part_bits, sums, lanes
        self._each("readout.cu", "add_probabilities", sums.numel() * lanes, *arguments)
        if parts > 1:
            self._add_up(sums, parts, 1, result)

    def add_probabilities_adjoint(
        self, grid: Grid, state: torch.Tensor, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        self._walk("add_probabilities_adjoint", grid, state, state, cotangent, adjoint)

    def amplitudes(self, grid: Grid, state: torch.Tensor, result: torch.Tensor) -> None:
        self._walk("read_amplitudes", grid, state, state, result)

    def add_amplitudes_adjoint(
        self, grid: Grid, cotangent: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        self._walk("add_amplitudes_adjoint", grid, adjoint, cotangent, adjoint)

    def traces(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        state: torch.Tensor,
        result: torch.Tensor,
    ) -> None:
        tensors, record = self._trace_tables(traces, grid, coefficients, len(state))
        lanes = _lanes_or_block(1 << len(grid.rest))
        arguments = _grid_record(grid, state), record, state, result, lanes
        reads = tensors, coefficients
        self._each("traces.cu", "read_traces", result.numel() * lanes, *arguments, reads=reads)

    def add_traces_adjoint(
        self,
        traces: Traces,
        grid: Grid,
        coefficients: torch.Tensor | None,
        cotangent: torch.Tensor | None,
        adjoint: torch.Tensor,
    ) -> None:
        tensors, record = self._trace_tables(traces, grid, coefficients, len(adjoint))
        groups, reads = len(traces.bounds) - 1, (tensors, coefficients)
        arguments = _grid_record(grid, adjoint), record, tensors[1], groups, cotangent, adjoint
        threads = groups * len(adjoint) << len(grid.rest) + len(grid.own)
        self._each("traces.cu", "add_traces_adjoint", threads, *arguments, reads=reads)

    def _trace_tables(
        self, traces: Traces, grid: Grid, coefficients: torch.Tensor | None, batch_size: int
    ) -> _Tables:
        if traces not in self._tables:
            self._tables.setdefault(
                traces, _Tables(self._upload(traces.terms, traces.bounds), None)
            )
        tensors = self._tables[traces].tensors
        scales = (
            (0, 0)
            if coefficients is None
            else (coefficients.data_ptr(), batch_stride(coefficients))
        )
        strides = traces.strides(batch_size, 1 << len(grid.own))
        fields = tensors[0].data_ptr(), len(traces), *scales, *strides
        return _Tables(tensors, np.array([fields], _TRACES)[0])

    def _collect(
        self,
        sources: torch.Tensor,
        some: range,
        sums: torch.Tensor,
        warps: int,
        overlaps: torch.Tensor,
    ) -> None:
        """Adds up `some` of the `overlap_sources`, whose passes' sums follow one another."""
        (_, rows, batch_size), lanes = overlaps.shape, _lanes_or_block(warps)
        arguments = sources, some.start, len(some), sums, batch_size, warps, rows, overlaps, lanes
        threads = len(some) * rows * batch_size * lanes
        self._each("numbers.cu", "collect_overlaps", threads, *arguments)

    def _add_up(self, parts: torch.Tensor, count: int, inner: int, totals: torch.Tensor) -> None:
        """Sums [outer, count, inner] over its middle axis."""
        lanes = 1 if inner >= WARP else _lanes_or_block(count)
        name = "add_up_numbers" if parts.dtype == torch.float64 else "add_up_reals"
        arguments = parts, count, inner, totals, totals.numel(), lanes
        self._each("numbers.cu", name, totals.numel() * lanes, *arguments)

    def _summed(self, parts: torch.Tensor) -> torch.Tensor:
        """The sum over axis 2."""
        if (count := parts.shape[2]) == 1:
            return parts.squeeze(2)
        totals = self._allocate((*parts.shape[:2], *parts.shape[3:]), parts.dtype)
        source, target = (torch.view_as_real(t) if t.is_complex() else t for t in (parts, totals))
        self._add_up(source, count, source.shape[3:].numel(), target)
        return totals

    def _walk(self, name: str, grid: Grid, states: torch.Tensor, *arguments: Argument) -> None:
        positions = len(states) << len(grid.rest) + len(grid.own)
        self._each("readout.cu", name, positions, _grid_record(grid, states), *arguments)

    def _each(
        self, file: str, name: str, threads: int, *arguments: Argument, reads: object = None
    ) -> None:
        """Launches a kernel with at least so many threads."""
        if threads:
            kernel, blocks = self._kernel(file, name), -(-threads // _THREADS)
            self._queue(kernel, *arguments, blocks=blocks, threads=_THREADS, reads=reads)

    def _rotation_tables(self, rotations: Rotations) -> _Tables:
        if rotations not in self._tables:
            thetas = rotations.thetas
            tensors = self._upload(rotations.runs, rotations.axes, thetas.outputs, thetas.entries)
            fields = *(tensor.data_ptr() for tensor in tensors), len(rotations.runs)
            self._tables.setdefault(rotations, _Tables(tensors, np.array([fields], _ROTATIONS)[0]))
        return self._tables[rotations]


resident_blocks = cache(Kernel.resident_blocks)


def batch_stride(table: torch.Tensor) -> int:
    return table.shape[1] if len(table) > 1 else 0


def overlap_sources(passes: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """Where the passes leave each of `count` overlaps: those in `places`, and then the others."""
    sources, lengths = np.zeros(count, _OVERLAP_SOURCE), passes["overlaps"]
    sources["place"] = np.concatenate([places, np.setdiff1d(np.arange(count), places)])
    measured = sources[: len(places)]
    measured["pass_first"] = np.repeat(np.cumsum(lengths) - lengths, lengths)
    measured["pass_overlaps"] = np.repeat(lengths, lengths)
    measured["within"] = np.arange(len(places)) - measured["pass_first"]
    return sources


def _band_lines(height: int, strips: int) -> int:
    """A warp waits for each line in turn, so bands are thinner while the warps are few."""
    filling = 1 << bits_of(max(strips * height // _CONTRACTING_WARPS, _MIN_BAND_LINES))
    return min(max(min(filling, _BAND_LINES), height // _MAX_BANDS), height)


def _lanes(addends: int) -> int:
    """How many threads share a sum. Each takes at least two addends."""
    return min(1 << bits_of(max(addends // 2, 1)), WARP)


def _lanes_or_block(addends: int) -> int:
    """As `_lanes`, for kernels with so few sums that a long one would hold up the rest."""
    return _THREADS if addends >= 4 * _THREADS else _lanes(addends)


def _record_of(halves: Halves) -> np.void:
    upper, lower = halves
    addresses, strides = map(torch.Tensor.data_ptr, halves), map(batch_stride, halves)
    fields = *addresses, *strides, upper.shape[1], bits_of(lower.shape[1])
    record: np.void = np.array([fields], _HALVES)[0]
    return record


def _grid_record(grid: Grid, states: torch.Tensor) -> np.void:
    vectors = grid.rest + grid.own
    sizes = len(vectors), len(grid.rest), bits_of(states.shape[1]), len(states)
    padded = vectors + [0] * (_MAX_GRID_BITS - len(vectors))
    record: np.void = np.array([(grid.origin, *sizes, padded)], _GRID)[0]
    return record


def _term_groups(terms: PauliSum) -> np.ndarray:
    changes = np.flatnonzero(np.diff(2 * terms.flips + terms.imaginary)) + 1
    groups = [
        (terms.flips[first], terms.imaginary[first], first, min(first + WARP, end), 0)
        for start, end in pairwise([0, *changes.tolist(), len(terms)])
        for first in range(start, end, WARP)
    ]
    return np.array(groups, _TERM_GROUP)
