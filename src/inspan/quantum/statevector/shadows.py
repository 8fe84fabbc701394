"""Classical shadows: each shot measures the wires in Pauli bases of its own.

The wires are measured one after another, and each is dropped from the state, which halves it.
Shots whose bases and outcomes agree so far share what is left, so they form a tree. It is walked
depth first, with the nodes of a level side by side as a batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.core.progress import counting
from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.backends.shard_grid import Grid, grid_of
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.gf2 import bits_of, combinations_of
from inspan.quantum.ir.measurements import Wires
from inspan.quantum.statevector.branching import outcome_probabilities, renumber

# Row 2 × recipe + outcome is the bra of that eigenstate of X, Y or Z.
_BRAS = np.array([[1, 1], [1, -1], [1, -1j], [1, 1j], [2**0.5, 0], [0, 2**0.5]]) / 2**0.5


class Representation(NamedTuple):
    """How to measure the first wire of nodes [node, part, rest], whose parts are that wire's."""

    marginals: Callable[[torch.Tensor], torch.Tensor]  # [node, 3] of ρ00, ρ11 and ρ10
    projections: np.ndarray  # [2 × recipe + outcome, part]: the weights of the parts in a child


def _vector_marginals(nodes: torch.Tensor) -> torch.Tensor:
    squares = torch.view_as_real(nodes).flatten(2).norm(dim=-1).square_()
    coherences = torch.linalg.vecdot(nodes[:, 0], nodes[:, 1])
    return torch.cat([squares.to(nodes.dtype), coherences[:, None]], dim=1)


def _density_marginals(nodes: torch.Tensor) -> torch.Tensor:
    diagonal = combinations_of([0b11 << bit for bit in range(0, bits_of(nodes.shape[2]), 2)])
    traces = nodes.index_select(2, torch.from_numpy(diagonal).to(nodes.device)).sum(2)
    return traces[:, [0b00, 0b11, 0b10]]


# Amplitudes, with the measured wires on the top bits.
VECTORS = Representation(_vector_marginals, _BRAS)
# Density matrices of just the measured wires, with each wire's row bit and then its column bit.
DENSITIES = Representation(
    _density_marginals, (_BRAS[:, :, None] * _BRAS[:, None].conj()).reshape(-1, 4)
)


def in_wire_order(
    backend: Backend, frame: Frame, wires: Wires, state: torch.Tensor
) -> torch.Tensor:
    """A copy of the states, as `VECTORS`."""
    grid = grid_of(frame, wires)
    vectors = grid.rest + grid.own
    whole = Grid(grid.origin, vectors, [], 0, [1 << bit for bit in range(len(vectors))])
    amplitudes = backend.reals((len(state), 2 << len(vectors)))
    backend.amplitudes(whole, state, amplitudes)
    return amplitudes.view(state.dtype)


class ShadowTree:
    def __init__(
        self, form: Representation, recipes: np.ndarray, uniforms: np.ndarray, level_bytes: int
    ) -> None:
        """Both arrays are [shot, wire]. A level holds `level_bytes` of nodes, or else just one."""
        self._form = form
        self._recipes, self._uniforms = recipes, uniforms
        self._level_bytes = level_bytes
        self._bits = np.zeros(recipes.shape, np.int8)

    def draw(self, states: torch.Tensor, owners: np.ndarray) -> np.ndarray:
        """The bits [shot, wire], from the state that `owners` names for each shot."""
        with counting("Taking a classical shadow", len(owners)) as self._advance:
            self._descend(states, np.arange(len(owners)), owners, 0)
        return self._bits

    def _descend(
        self, nodes: torch.Tensor, shots: np.ndarray, owners: np.ndarray, wire: int
    ) -> None:
        checkpoint()
        choices, parts = self._form.projections.shape
        nodes, recipes = nodes.unflatten(1, (parts, -1)), self._recipes[shots, wire]
        ones = self._probabilities_of_one(nodes)[owners, recipes]
        self._bits[shots, wire] = bits = self._uniforms[shots, wire] < ones
        if wire + 1 == self._recipes.shape[1]:
            self._advance(len(shots))
            return
        children, owners = renumber(choices * owners + 2 * recipes + bits)
        width = max(self._level_bytes // nodes[0, 0].nbytes, 1)
        for first in range(0, len(children), width):
            own = (owners >= first) & (owners < first + width)
            some = np.divmod(children[first : first + width], choices)
            self._descend(self._children(nodes, *some), shots[own], owners[own] - first, wire + 1)

    def _probabilities_of_one(self, nodes: torch.Tensor) -> np.ndarray:
        """[node, recipe]. Nodes are not normalised, since only ratios matter."""
        zero, one, coherence = to_host(self._form.marginals(nodes)).astype(complex).T
        bloch = np.stack([2 * coherence.real, 2 * coherence.imag, (zero - one).real], axis=1)
        return outcome_probabilities(bloch / (zero + one).real[:, None], nodes.dtype)[..., 1]

    def _children(
        self, nodes: torch.Tensor, parents: np.ndarray, choices: np.ndarray
    ) -> torch.Tensor:
        rows = torch.from_numpy(parents).to(nodes.device)
        weights = tensor_like(nodes, self._form.projections[choices])
        children = nodes[:, 0].index_select(0, rows).mul_(weights[:, :1])
        for part in range(1, nodes.shape[1]):
            children.addcmul_(nodes[:, part].index_select(0, rows), weights[:, part, None])
        return children
