"""Exact results from density matrices. All are linear in ρ, so their λ do not depend on it.

A Pauli word or a probability reads only 2^n of the 4^n entries. Any other observable A is written
out, by applying it to the rows of the identity, and then Tr Aρ is an overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends.indexing import real_overlaps, tensor_like, to_host
from inspan.quantum.backends.shard_grid import Grid
from inspan.quantum.backends.traces import BOTH_PARTS, CONJUGATES, REAL_PARTS, Traces
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.mixed.trailing import NO_CHANNELS, TrailingChannels
from inspan.quantum.compiler.paulis import WHOLE, Share
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.ir.gf2 import ONE, set_bits
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import (
    Density,
    Expectation,
    Measurement,
    PauliWords,
    Probabilities,
)
from inspan.quantum.statevector.host_readout import Access
from inspan.quantum.statevector.mixed.diagonals import add_identity, diagonal_grid, reduced_grid
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.worker import Worker


@dataclass(frozen=True)
class _WordPlan:
    """The words whose entries the shard holds some of, sorted by the wires that they flip."""

    traces: Traces
    grid: Grid
    words: np.ndarray  # the number of each term, counted through all the lists
    owners: np.ndarray  # and its list
    losses: np.ndarray  # [trailing channel, term]

    def __len__(self) -> int:
        return len(self.words) + self.losses.size // 16


class _WordTable(NamedTuple):
    plan: _WordPlan
    coefficients: torch.Tensor  # [batch or 1, term]
    sums: SparseMap  # from the terms to the rows of the results
    weights: SparseMap  # and back


class MixedReadout(Readout):
    """Observables are never shared out, since their terms cost little beside the circuit."""

    def __init__(
        self,
        worker: Worker,
        frame: Frame,
        state: torch.Tensor,
        trailing: TrailingChannels = NO_CHANNELS,
        strengths: np.ndarray | None = None,
    ) -> None:
        """`strengths` [channel, batch or 1] are those of the `trailing` channels."""
        super().__init__(worker, frame, state)
        self._trailing, self._strengths = trailing, () if strengths is None else strengths

    def write_row(
        self, observable: Expectation, share: Share, value: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        self._backend.clear(adjoint)
        if not observable.only_words:
            self._write_operator(observable, np.ones(len(adjoint)), adjoint)
            value.copy_(real_overlaps(adjoint, self._state))
            adjoint.mul_(0.5)
            return
        self._measure_scalars({0: observable}, share, value[None])
        plan, coefficients, _, _ = self._word_table({0: observable})
        if len(plan.words):
            self._backend.add_traces_adjoint(plan.traces, plan.grid, coefficients, None, adjoint)

    def _access(self, measurement: Measurement) -> Access:
        assert isinstance(measurement, Probabilities | Density)
        backend, state, wires = self._backend, self._state, measurement.wires
        is_matrix = isinstance(measurement, Density)
        parts, weights = (BOTH_PARTS, CONJUGATES) if is_matrix else (REAL_PARTS, REAL_PARTS)
        return Access(
            (reduced_grid if is_matrix else diagonal_grid)(self._frame, wires),
            lambda grid, result: backend.traces(parts, grid, None, state, result),
            lambda grid, *tensors: backend.add_traces_adjoint(weights, grid, None, *tensors),
        )

    def _measure_scalars(
        self, by_row: dict[int, Measurement], share: Share, table: torch.Tensor
    ) -> None:
        if sums := _pauli_sums(by_row):
            plan, coefficients, adding, _ = self._word_table(sums)
            values = self._backend.reals((len(plan.words), len(self._state)))
            if len(values):
                self._backend.traces(plan.traces, plan.grid, coefficients, self._state, values)
            self._backend.combine(adding, values, table)
        for row in by_row.keys() - sums:
            operator = self._backend.empty(tuple(self._state.shape))
            self._write_operator(by_row[row], np.ones(len(operator)), operator)
            table[row] = real_overlaps(operator, self._state)
            del operator  # The memory plan has no room for two.

    def _write_scalars_adjoint(
        self,
        by_row: dict[int, Measurement],
        table: torch.Tensor,
        share: Share,
        adjoint: torch.Tensor,
    ) -> None:
        sums = _pauli_sums(by_row)
        if rows := sorted(by_row.keys() - sums):
            others = [by_row[row] for row in rows]
            self._of_identity().write_adjoint(
                others, list(to_host(table)[rows] / 2), WHOLE, adjoint
            )
        else:
            self._backend.clear(adjoint)
        if not sums:
            return
        plan, coefficients, _, spreading = self._word_table(sums)
        if len(plan.words):
            weights = self._backend.reals((len(plan.words), len(self._state)))
            self._backend.combine(spreading, table, weights)
            self._backend.add_traces_adjoint(plan.traces, plan.grid, coefficients, weights, adjoint)

    def _write_operator(
        self, measurement: Measurement, weights: np.ndarray, target: torch.Tensor
    ) -> None:
        self._of_identity().write_adjoint([measurement], [weights], WHOLE, target)

    def _of_identity(self) -> Readout:
        """For that state, the λ of a measurement on the row wires is its operator."""
        identity = self._backend.empty(tuple(self._state.shape))
        self._backend.clear(identity)
        add_identity(self._backend, self._frame, np.ones(1), identity)
        return Readout(self._worker, self._frame, identity)

    def _word_table(self, sums: dict[int, Expectation]) -> _WordTable:
        key = "traces", *((row, id(observable)) for row, observable in sums.items())
        return self._worker.constant(key, partial(self._new_word_table, sums))

    def _new_word_table(self, sums: dict[int, Expectation]) -> _WordTable:
        plan = _word_plan(tuple(each.words for each in sums.values()), self._frame, self._trailing)
        joined = np.concatenate([each.coefficients.real for each in sums.values()])
        coefficients = joined[None, plan.words]
        for strengths, losses in zip(self._strengths, plan.losses, strict=True):
            coefficients = coefficients * (1 - strengths[:, None] * losses)
        rows, terms = np.array(list(sums)), np.arange(len(plan.words))
        adding = SparseMap.of(len(rows), plan.owners, terms, 1, targets=rows)
        spreading = SparseMap.of(len(terms), terms, rows[plan.owners], 1)
        return _WordTable(plan, tensor_like(self._state, coefficients), adding, spreading)


def _pauli_sums(by_row: dict[int, Measurement]) -> dict[int, Expectation]:
    return {row: m for row, m in by_row.items() if isinstance(m, Expectation) and m.only_words}


@interned()
def _word_plan(lists: Sequence[PauliWords], frame: Frame, trailing: TrailingChannels) -> _WordPlan:
    """A word's entry in row c is (-i)^Ys × (-1)^(z·c), in the column c XOR x. It meets ρ there."""
    x, z = (np.concatenate([getattr(words, name) for words in lists]) for name in "xz")
    wire_count, (flips, which) = len(frame.flips) // 2, np.unique(x, return_inverse=True)
    grids = [diagonal_grid(frame, (), tuple(set_bits(flip))) for flip in flips.tolist()]
    offsets = np.array([-1 if grid.origin is None else grid.origin for grid in grids], int)[which]
    ys = np.bitwise_count(x & z).astype(int)
    masks = (ys >> 1 & 1) * ONE
    for wire, read in enumerate(frame.reads[wire_count:]):
        masks ^= (z >> wire & 1) * frame.local_mask(read)
    order = np.argsort(offsets, kind="stable")[np.count_nonzero(offsets < 0) :]
    return _WordPlan(
        Traces.of(offsets[order], masks[order], ys[order] & 1, batch_last=True),
        diagonal_grid(frame, ())._replace(origin=0),
        order,
        np.repeat(np.arange(len(lists)), list(map(len, lists)))[order],
        trailing.losses(PauliWords(x[order], z[order])),
    )
