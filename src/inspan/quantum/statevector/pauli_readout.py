"""The tables with which a device measures Pauli words: as one weighted sum, or many sums apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import WHOLE, PauliSum, Share
from inspan.quantum.compiler.remapping import Remapping, readout_plan
from inspan.quantum.compiler.sparse import SparseMap
from inspan.quantum.ir.measurements import Expectation, Measurement

# Measuring words apart costs a transform for each of their flips. So sums with more words than this
# are measured alone, unless all those flip the same wires.
_MAX_LIGHT_WORDS = 4


class WordTable(NamedTuple):
    """The terms that are local after a remapping."""

    remapping: Remapping
    terms: PauliSum
    coefficients: torch.Tensor  # [term]
    rows: torch.Tensor | None  # for each term, the row of its observable's weights


class TermSums(NamedTuple):
    """Several observables, whose terms are measured apart and then added up."""

    terms: PauliSum
    coefficients: torch.Tensor
    sums: SparseMap  # from the terms' values to the rows of the results


def word_tables(
    observables: Sequence[Expectation],
    rows: Sequence[int] | None,
    frame: Frame,
    share: Share,
    state: torch.Tensor,
) -> list[WordTable]:
    """It is empty if the share has no words."""
    words = tuple(observable.words for observable in observables)
    if not (any(words) and len(plan := readout_plan(words, frame, share))):
        return []

    def table(remapping: Remapping, terms: PauliSum) -> WordTable:
        own = None
        if rows is not None:
            own = torch.from_numpy(np.array(rows, np.int64)[_owners(observables, terms)])
            own = own.to(state.device, non_blocking=state.is_cuda)
        return WordTable(remapping, terms, _coefficients(observables, terms, state), own)

    return [table(*stage) for stage in plan.stages]


def is_light(measurement: Measurement) -> bool:
    if not (isinstance(measurement, Expectation) and measurement.only_words):
        return False
    flips = measurement.words.x
    return len(flips) > 0 and (len(flips) <= _MAX_LIGHT_WORDS or bool((flips == flips[0]).all()))


def term_sums(
    observables: Sequence[Expectation], rows: Sequence[int], frame: Frame, state: torch.Tensor
) -> TermSums | None:
    """It is None if some terms are not local to the shard."""
    (_, terms), *others = readout_plan(tuple(o.words for o in observables), frame, WHOLE).stages
    if others:
        return None
    owners, targets = _owners(observables, terms), np.array(rows)
    sums = SparseMap.of(len(rows), owners, np.arange(len(terms)), 1, targets=targets)
    return TermSums(terms, _coefficients(observables, terms, state), sums)


def _owners(observables: Sequence[Expectation], terms: PauliSum) -> np.ndarray:
    counts = [len(observable.words) for observable in observables]
    return np.asarray(np.repeat(np.arange(len(counts)), counts)[terms.words])


def _coefficients(
    observables: Sequence[Expectation], terms: PauliSum, state: torch.Tensor
) -> torch.Tensor:
    joined = np.concatenate([observable.coefficients for observable in observables])
    return tensor_like(state, joined[terms.words] * terms.signs)
