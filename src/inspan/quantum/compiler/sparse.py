"""Sparse affine maps between rows of numbers, as the tables that sparse.cuh mirrors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from inspan.quantum.ir.gather import AngleGather

OUTPUT = np.dtype([("first", "i4"), ("end", "i4"), ("row", "i8"), ("offset", "f8")], align=True)
ENTRY = np.dtype([("row", "i8"), ("weight", "f8")], align=True)


@dataclass(frozen=True, eq=False)
class SparseMap:
    """Each output is a row of the target: an offset, plus a weighted sum of the source's rows.

    An output reads only the rows of its own entries, so a NaN elsewhere does not reach it.
    """

    outputs: np.ndarray
    entries: np.ndarray  # sorted by output

    @classmethod
    def of(
        cls,
        count: int,
        outputs: np.ndarray,
        sources: np.ndarray,
        weights: ArrayLike,
        offsets: ArrayLike = 0,
        targets: np.ndarray | None = None,
    ) -> "SparseMap":
        """From each entry's output, source row and weight. Output k is row targets[k], or k."""
        table, entries = np.zeros(count, OUTPUT), np.zeros(len(outputs), ENTRY)
        lengths = np.bincount(outputs, minlength=count)
        table["end"] = np.cumsum(lengths)
        table["first"] = table["end"] - lengths
        table["row"] = np.arange(count) if targets is None else targets
        table["offset"], entries["row"], entries["weight"] = offsets, sources, weights
        return cls(table, entries[np.argsort(outputs, kind="stable")])

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def lengths(self) -> np.ndarray:
        """How many entries each output has."""
        return np.asarray(self.outputs["end"] - self.outputs["first"])

    @property
    def owners(self) -> np.ndarray:
        """Each entry's output."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def transposed(self, source_rows: int) -> "SparseMap":
        """The map that takes a gradient of the target to that of the source."""
        targets = self.outputs["row"][self.owners]
        return SparseMap.of(source_rows, self.entries["row"], targets, self.entries["weight"])


COPY = SparseMap.of(1, np.zeros(1, int), np.zeros(1, int), 1)  # of a single row


def map_of(gather: AngleGather) -> SparseMap:
    """From the values to the flat angles, each number being a row of its own."""
    sources = gather.sources.ravel()
    fed = np.flatnonzero(sources < gather.size)
    scales, offsets = gather.scales.ravel(), gather.offsets.ravel()
    return SparseMap.of(len(sources), fed, sources[fed], scales[fed], offsets)


def value_sums(gather: AngleGather, of_angles: SparseMap) -> SparseMap:
    """The transpose of `gather` and then `of_angles`: from the flat [row, batch] to the values."""
    angles, batch_size = of_angles.entries["row"], gather.sources.shape[1]
    rows = of_angles.outputs["row"][of_angles.owners, None] * batch_size + np.arange(batch_size)
    weights = of_angles.entries["weight"][:, None] * gather.scales[angles]
    values = gather.sources[angles]
    fed = values < gather.size
    return SparseMap.of(gather.size, values[fed], rows[fed], weights[fed])
