"""Classical shadows of a sharded state, with the bits that the whole state would give.

The first few wires are measured in their reduced density matrix. What their outcomes leave of the
state fits one member. So all add up their parts of it, and they take turns to measure the rest.
"""

from functools import reduce

import numpy as np
import torch

from inspan.core.progress import counting
from inspan.quantum.backends.indexing import index_chunks, tensor_like
from inspan.quantum.backends.shard_grid import Grid, grid_of
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import WHOLE
from inspan.quantum.ir.gf2 import combinations_of, set_bits
from inspan.quantum.ir.measurements import Density, Wires
from inspan.quantum.statevector.mixed.diagonals import reduced_grid
from inspan.quantum.statevector.mixed.readout import MixedReadout
from inspan.quantum.statevector.readout import Readout
from inspan.quantum.statevector.shadows import DENSITIES, VECTORS, ShadowTree
from inspan.quantum.statevector.worker import Worker


def leading_wires(wires: Wires, shard_bits: int, mixed: bool) -> Wires:
    """As many as leave at most half a shard."""
    return wires[: (shard_bits >> mixed) + 1]


class ShardedShadow:
    def __init__(self, worker: Worker, frame: Frame, wires: Wires, mixed: bool) -> None:
        self._worker, self._frame = worker, frame
        self._leading = leading_wires(wires, frame.shard.bits, mixed)
        self._form, self._readout = (DENSITIES, MixedReadout) if mixed else (VECTORS, Readout)
        # The grid's outcomes are the places of the entries in that form.
        if mixed:
            self._grid = _by_wires(reduced_grid(frame, wires), len(wires))
            self._rest_bits = 2 * (len(wires) - len(self._leading))
        else:
            others = (wire for wire in range(len(frame.flips)) if wire not in wires)
            self._grid = grid_of(frame, (*wires, *others))
            self._rest_bits = len(frame.flips) - len(self._leading)

    def draw(
        self,
        state: torch.Tensor,
        owners: np.ndarray,
        recipes: np.ndarray,
        uniforms: np.ndarray,
        level_bytes: int,
    ) -> np.ndarray:
        """As `ShadowTree.draw`. Every member gets all the bits."""
        worker, count = self._worker, len(self._leading)
        assert worker.group
        tree = ShadowTree(DENSITIES, recipes[:, :count], uniforms[:, :count], level_bytes)
        leading = tree.draw(self._leading_densities(state), owners)
        if count == recipes.shape[1]:
            return leading
        paths = np.column_stack([owners, 2 * recipes[:, :count] + leading])
        paths, which = np.unique(paths, axis=0, return_inverse=True)
        rest, size, rank = np.zeros_like(recipes[:, count:]), worker.group.size, worker.group.rank
        with counting("Taking a classical shadow", len(paths)) as advance:
            for first in range(0, len(paths), size):
                node = self._own_node(state, paths[first : first + size])
                if node is not None:
                    own = which == first + rank
                    given = recipes[own, count:], uniforms[own, count:]
                    tree = ShadowTree(self._form, *given, level_bytes)
                    rest[own] = tree.draw(node[None], np.zeros(own.sum(), int))
                del node  # The next round needs its room.
                advance(size)
        return np.hstack([leading, worker.total(rest)])

    def _leading_densities(self, state: torch.Tensor) -> torch.Tensor:
        readout, count = self._readout(self._worker, self._frame, state), len(self._leading)
        (densities,) = readout.measure([Density(self._leading)], WHOLE)
        order = combinations_of([1 << bit + half for bit in range(count) for half in (0, count)])
        return torch.from_numpy(densities.reshape(len(state), -1).take(order, axis=1))

    def _own_node(self, state: torch.Tensor, paths: np.ndarray) -> torch.Tensor | None:
        """What is left after this member's path, of one for each member."""
        assert self._worker.group
        own = None
        for rank, (owner, *choices) in enumerate(paths):
            node = self._part_of_node(
                state[owner], reduce(np.kron, self._form.projections[choices])
            )
            self._worker.group.all_reduce(node)
            own = node if rank == self._worker.group.rank else own
        return own

    def _part_of_node(self, shard: torch.Tensor, projection: np.ndarray) -> torch.Tensor:
        grid, node = self._grid, shard.new_zeros(1 << self._rest_bits)
        weights, changes = tensor_like(shard, projection), [0] * len(grid.rest) + grid.changes
        chunks = zip(
            index_chunks(shard, grid.origin, grid.rest + grid.own),
            index_chunks(shard, grid.first_outcome, changes),
            strict=False,  # A shard may have none of the entries.
        )
        for indices, places in chunks:
            terms = torch.view_as_real(shard[indices] * weights[places >> self._rest_bits])
            torch.view_as_real(node).index_add_(0, places & len(node) - 1, terms)
        return node


def _by_wires(grid: Grid, count: int) -> Grid:
    """From outcomes with all row bits and then all column bits, to those of `DENSITIES`."""

    def moved(outcome: int) -> int:
        return sum(1 << 2 * (bit % count) + bit // count for bit in set_bits(outcome))

    changes = list(map(moved, grid.changes))
    return grid._replace(first_outcome=moved(grid.first_outcome), changes=changes)
