"""Where each trainable parameter of a tape lies among a job's inputs."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from inspan.quantum.ir.circuit import Gradients, Inputs


class Source(NamedTuple):
    kind: str  # "angles", "array" or "diagonal"
    at: int
    shape: tuple[int, ...]  # of one sample
    batched: bool
    is_complex: bool = False

    def gradient(self, gradients: Gradients) -> np.ndarray:
        """[row, sample, *shape]."""
        if self.kind == "angles":
            rows = gradients.angles[self.at : self.at + prod(self.shape)]
            return rows.transpose(1, 2, 0).reshape(*rows.shape[1:], *self.shape)
        array = gradients.arrays[self.at]
        if self.kind == "diagonal":
            array = np.diagonal(array, axis1=-2, axis2=-1)
        return array if self.is_complex else array.real


def with_values(inputs: Inputs, sources: Sequence[Source], values: Sequence[np.ndarray]) -> Inputs:
    """Copies of all samples, one after another. Values are [copy, *the parameter's shape]."""
    copies, samples = len(values[0]), inputs.samples
    tiled = inputs.select(np.tile(np.arange(samples), copies))
    arrays = list(tiled.arrays)
    for source, value in zip(sources, values, strict=True):
        value = value.reshape(copies, samples if source.batched else 1, *source.shape)
        if copies > 1:
            value = np.broadcast_to(value, (copies, samples, *source.shape))
        value = value.reshape(-1, *source.shape)
        if source.kind == "angles":
            rows = real_angles(value).reshape(len(value), -1).T
            tiled.angles[source.at : source.at + len(rows)] = rows
        else:
            is_diagonal = source.kind == "diagonal"
            value = value[..., None] * np.eye(value.shape[-1]) if is_diagonal else value
            arrays[source.at] = value.astype(complex)
    return Inputs(tiled.angles, tuple(arrays))


def real_angles(angles: np.ndarray) -> np.ndarray:
    if angles.dtype.kind not in "biufc":
        raise TypeError(f"Gate angles must be numbers, but got values of type {angles.dtype}.")
    if angles.dtype.kind == "c" and angles.imag.any():
        raise ValueError(f"Gate angles must be real, but got {angles[angles.imag != 0][0]}.")
    return angles.real.astype(float)
