"""Probabilities and amplitudes for the host, in chunks, so that they need no second state.

On a shard, each result is that shard's partial sum.
"""

from collections.abc import Iterator

import numpy as np
import torch

from inspan.core import transfer
from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import chunk_bits, tensor_like
from inspan.quantum.backends.shard_grid import Grid, grid_of
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.measurements import Amplitudes, Probabilities


def read_result(
    backend: Backend, frame: Frame, measurement: Probabilities | Amplitudes, state: torch.Tensor
) -> np.ndarray:
    is_complex = isinstance(measurement, Amplitudes)
    read = backend.amplitudes if is_complex else backend.probabilities
    dtype = state.dtype if is_complex else state.dtype.to_real()
    new = torch.zeros if frame.shard.bits else torch.empty
    result = new((len(state), 1 << len(measurement.wires)), dtype=dtype, device="cpu")
    for outcomes, part in _parts(frame, measurement, state):
        chunk = backend.reals((len(state), 1 << len(part.own) + is_complex))
        read(part, state, chunk)
        if isinstance(outcomes, slice):
            transfer.copy(result[:, outcomes], chunk.view(dtype))
        else:
            result[:, outcomes] = transfer.copy_to(result.device, chunk.view(dtype))
    return result.numpy()


def add_adjoint(
    backend: Backend,
    frame: Frame,
    measurement: Probabilities | Amplitudes,
    cotangent: np.ndarray,
    state: torch.Tensor,
    adjoint: torch.Tensor,
) -> None:
    cotangent = np.broadcast_to(cotangent, (len(state), cotangent.shape[1]))
    for outcomes, part in _parts(frame, measurement, state):
        if isinstance(measurement, Amplitudes):
            chunk = tensor_like(state, cotangent[:, outcomes].astype(complex, copy=False))
            backend.add_amplitudes_adjoint(part, torch.view_as_real(chunk).flatten(1), adjoint)
        else:
            chunk = tensor_like(state, cotangent[:, outcomes].real)
            backend.add_probabilities_adjoint(part, state, chunk, adjoint)


def _parts(
    frame: Frame, measurement: Probabilities | Amplitudes, state: torch.Tensor
) -> Iterator[tuple[slice | np.ndarray, Grid]]:
    grid = grid_of(frame, measurement.wires)
    count = 1 << min(len(grid.own), chunk_bits(state))
    for first in range(0, 1 << len(grid.own), count) if grid.origin is not None else ():
        part = grid.part(first, count)
        yield part.outcomes() if frame.shard.bits else slice(first, first + count), part
