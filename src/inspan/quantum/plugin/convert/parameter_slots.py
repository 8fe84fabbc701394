"""Where each trainable parameter of a tape lies among a job's inputs."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from inspan.quantum.ir.circuit import Gradients, Inputs
from inspan.quantum.ir.gather import AngleGather


class ParameterSlot(NamedTuple):
    kind: str  # "angles", "array" or "diagonal"
    at: int
    shape: tuple[int, ...]  # of one batch element
    batched: bool
    is_complex: bool = False

    def gradient(self, gradients: Gradients) -> np.ndarray:
        """This parameter's entries of `gradients`, as [Jacobian row, batch, *shape]."""
        if self.kind == "angles":
            rows = gradients.angles[self.at : self.at + prod(self.shape)]
            return rows.transpose(1, 2, 0).reshape(*rows.shape[1:], *self.shape)
        array = gradients.arrays[self.at]
        if self.kind == "diagonal":
            array = np.diagonal(array, axis1=-2, axis2=-1)
        return array if self.is_complex else array.real


def with_values(
    inputs: Inputs, slots: Sequence[ParameterSlot], values: Sequence[np.ndarray]
) -> Inputs:
    """Repeats the batch for each copy, with its own `values` [copy, *the parameter's shape]."""
    copies, batch_size = len(values[0]), inputs.batch_size
    tiled = inputs.select(np.tile(np.arange(batch_size), copies))
    arrays = list(tiled.arrays)
    for slot, value in zip(slots, values, strict=True):
        value = value.reshape(copies, batch_size if slot.batched else 1, *slot.shape)
        if copies > 1:
            value = np.broadcast_to(value, (copies, batch_size, *slot.shape))
        value = value.reshape(-1, *slot.shape)
        if slot.kind == "angles":
            rows = real_angles(value).reshape(len(value), -1).T
            tiled.angles[slot.at : slot.at + len(rows)] = rows
        else:
            is_diagonal = slot.kind == "diagonal"
            value = value[..., None] * np.eye(value.shape[-1]) if is_diagonal else value
            arrays[slot.at] = value.astype(complex)
    return Inputs(tiled.angles, tuple(arrays))


def gather_of(inputs: Inputs, slots: Sequence[ParameterSlot]) -> AngleGather:
    """Reads the slots' angles, one parameter after another. `inputs` must have 0 in their place."""
    offsets = inputs.angles
    sources, size = np.full(offsets.shape, -1), 0
    for slot in slots:
        if slot.kind != "angles":
            continue
        rows, columns = prod(slot.shape), offsets.shape[1] if slot.batched else 1
        count = rows * columns
        own = size + np.arange(count).reshape(columns, rows).T if count > 1 else size
        sources[slot.at : slot.at + rows] = own
        size += count
    return AngleGather(size, np.where(sources < 0, size, sources), np.ones(offsets.shape), offsets)


def real_angles(angles: np.ndarray) -> np.ndarray:
    if angles.dtype.kind not in "biufc":
        raise TypeError(f"Gate angles must be numbers, but got values of type {angles.dtype}.")
    if angles.dtype.kind == "c" and angles.imag.any():
        raise ValueError(f"Gate angles must be real, but got {angles[angles.imag != 0][0]}.")
    return angles.real.astype(float)
