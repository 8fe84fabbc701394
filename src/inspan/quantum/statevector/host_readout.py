"""Results that are arrays, for the host. They go in chunks, so that they need no second state.

On a shard, each result is that shard's partial sum.
"""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from inspan.core import transfer
from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import chunk_bits, tensor_like
from inspan.quantum.backends.shard_grid import Grid, grid_of
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.measurements import (
    Amplitudes,
    Measurement,
    Probabilities,
    is_complex,
    shape_of,
)


class Access(NamedTuple):
    """How a back end measures an array. Its functions take the grid, or any part of it."""

    grid: Grid
    read: Callable[[Grid, torch.Tensor], None]  # into a result
    add_adjoint: Callable[[Grid, torch.Tensor, torch.Tensor], None]  # from a cotangent, to λ


def pure_access(
    backend: Backend, frame: Frame, measurement: Measurement, state: torch.Tensor
) -> Access:
    assert isinstance(measurement, Probabilities | Amplitudes)
    grid = grid_of(frame, measurement.wires)
    if isinstance(measurement, Amplitudes):
        return Access(
            grid,
            lambda part, result: backend.amplitudes(part, state, result),
            backend.add_amplitudes_adjoint,
        )
    return Access(
        grid,
        lambda part, result: backend.probabilities(part, state, result),
        lambda part, *tensors: backend.add_probabilities_adjoint(part, state, *tensors),
    )


def read_result(
    backend: Backend,
    frame: Frame,
    measurement: Measurement,
    state: torch.Tensor,
    access: Access | None = None,
) -> np.ndarray:
    access = access or pure_access(backend, frame, measurement, state)
    dtype = state.dtype if is_complex(measurement) else state.dtype.to_real()
    new, shape = torch.zeros if frame.shard.bits else torch.empty, shape_of(measurement)
    result = new((len(state), prod(shape)), dtype=dtype, device="cpu")
    for outcomes, part in _parts(frame, access.grid, state):
        chunk = backend.reals((len(state), 1 << len(part.own) + dtype.is_complex))
        access.read(part, chunk)
        if isinstance(outcomes, slice):
            transfer.copy(result[:, outcomes], chunk.view(dtype))
        else:
            result[:, outcomes] = transfer.copy_to(result.device, chunk.view(dtype))
    return result.numpy().reshape(len(state), *shape)


def add_adjoint(
    frame: Frame,
    measurement: Measurement,
    access: Access,
    cotangent: np.ndarray,
    adjoint: torch.Tensor,
) -> None:
    cotangent = cotangent.reshape(len(cotangent), -1)
    cotangent = np.broadcast_to(cotangent, (len(adjoint), cotangent.shape[1]))
    for outcomes, part in _parts(frame, access.grid, adjoint):
        if is_complex(measurement):
            chunk = tensor_like(adjoint, cotangent[:, outcomes].astype(complex, copy=False))
            chunk = torch.view_as_real(chunk).flatten(1)
        else:
            chunk = tensor_like(adjoint, cotangent[:, outcomes].real)
        access.add_adjoint(part, chunk, adjoint)


def _parts(
    frame: Frame, grid: Grid, state: torch.Tensor
) -> Iterator[tuple[slice | np.ndarray, Grid]]:
    count = 1 << min(len(grid.own), chunk_bits(state))
    for first in range(0, 1 << len(grid.own), count) if grid.origin is not None else ():
        part = grid.part(first, count)
        yield part.outcomes() if frame.shard.bits else slice(first, first + count), part
