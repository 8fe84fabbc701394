"""The map from a caller's numbers to a job's angles."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class AngleGather:
    """Each angle is a multiple of one entry of a vector of values, plus an offset.

    The arrays are [angle, batch]. A constant angle has the source `size`, which reads 0.
    """

    size: int
    sources: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray

    def select(self, elements: slice) -> "AngleGather":
        tables = self.sources, self.scales, self.offsets
        return AngleGather(self.size, *(table[:, elements] for table in tables))

    def angles(self, values: np.ndarray) -> np.ndarray:
        """[copy, value] → [angle, copy × batch]."""
        return np.asarray(self.tangents(values) + np.tile(self.offsets, len(values)))

    def tangents(self, values: np.ndarray) -> np.ndarray:
        """As `angles`, without the offsets."""
        padded = np.zeros((len(values), self.size + 1))
        padded[:, :-1] = values
        changes: np.ndarray = (padded[:, self.sources] * self.scales).swapaxes(0, 1)
        return changes.reshape(len(self.sources), len(values) * self.sources.shape[1])

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        """The transpose of `tangents`: [angle, copy × batch] → [copy, value]."""
        angles, batch_size = self.sources.shape
        by_copy = gradient.reshape(angles, gradient.shape[1] // batch_size, batch_size)
        copies, width = by_copy.shape[1], self.size + 1
        targets = self.sources[:, None] + width * np.arange(copies)[:, None]
        terms = by_copy * self.scales[:, None]
        sums = np.bincount(targets.ravel(), terms.ravel(), copies * width)
        return sums.astype(float, copy=False).reshape(copies, width)[:, :-1]
