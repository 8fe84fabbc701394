"""Where the entries that a trace sums lie, in a density matrix or a shard of one."""

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.backends.shard_grid import Grid, grid_within
from inspan.quantum.backends.traces import REAL_PARTS
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import Span
from inspan.quantum.ir.measurements import Wires


def diagonal_grid(frame: Frame, wires: Wires, flipped: Wires = ()) -> Grid:
    """The entries whose row and column differ on just the `flipped` wires, by the rows' `wires`."""
    origin = frame.origin ^ frame.flip(len(frame.flips) // 2 + wire for wire in flipped)
    own = [_along_diagonal(frame, wire) for wire in reversed(wires)]
    return grid_within(frame, origin, own, _traced_out(frame, wires))


def reduced_grid(frame: Frame, wires: Wires) -> Grid:
    """Its outcomes are the entries of the reduced density matrix of `wires`."""
    both = *wires, *(len(frame.flips) // 2 + wire for wire in wires)
    own = [frame.flips[wire] for wire in reversed(both)]
    return grid_within(frame, frame.origin, own, _traced_out(frame, wires))


def traces_of(backend: Backend, frame: Frame, state: torch.Tensor) -> np.ndarray:
    """On a shard, these are partial sums."""
    if (grid := diagonal_grid(frame, ())).origin is None:
        return np.zeros(len(state))
    sums = backend.reals((len(state),))
    backend.traces(REAL_PARTS, grid, None, state, sums)
    return to_host(sums).astype(float)


def add_identity(backend: Backend, frame: Frame, scales: np.ndarray, state: torch.Tensor) -> None:
    """Adds the identity times `scales` [batch or 1]."""
    if (grid := diagonal_grid(frame, ())).origin is not None:
        coefficients = tensor_like(state, 2.0 * scales[:, None])
        backend.add_traces_adjoint(REAL_PARTS, grid, coefficients, None, state)


def _along_diagonal(frame: Frame, wire: int) -> int:
    return frame.flip((wire, len(frame.flips) // 2 + wire))


def _traced_out(frame: Frame, kept: Wires) -> list[int]:
    others = (wire for wire in range(len(frame.flips) // 2) if wire not in kept)
    return Span(_along_diagonal(frame, wire) for wire in others).basis
