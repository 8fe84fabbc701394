"""What draws read of density matrices: the diagonal, or for a shadow the reduced matrix."""

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.backends.traces import BOTH_PARTS
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.ir.measurements import Probabilities, Wires
from inspan.quantum.statevector.mixed.diagonals import reduced_grid
from inspan.quantum.statevector.mixed.readout import MixedReadout
from inspan.quantum.statevector.worker import Worker


def diagonals_of(worker: Worker, frame: Frame, wires: Wires, state: torch.Tensor) -> np.ndarray:
    """[batch, outcome] of `wires`, without the negative numbers that rounding can leave."""
    (diagonals,) = MixedReadout(worker, frame, state).measure([Probabilities(wires)], WHOLE)
    return np.asarray(np.maximum(diagonals, 0), float)


def reduced_by_wires(
    backend: Backend, frame: Frame, wires: Wires, state: torch.Tensor
) -> torch.Tensor:
    """The density matrices of `wires`, with each wire's row bit and then its column bit."""
    grid, count = reduced_grid(frame, wires), len(wires)
    own = [grid.own[bit + half] for bit in range(count) for half in (0, count)]
    entries = backend.reals((len(state), 2 << 2 * count))
    backend.traces(BOTH_PARTS, grid._replace(own=own), None, state, entries)
    return entries.view(state.dtype)
