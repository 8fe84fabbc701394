"""A circuit's scalar results under autograd, as entries of one vector [1, result]."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import SparseObject, defvjp_argnums, primitive, vspace
from autograd.numpy.numpy_vjps import untake
from autograd.tracer import isbox, new_box


@primitive
def entry(vector: np.ndarray, position: int) -> Any:
    """Indexing, with a quicker backward pass. Each row of a Jacobian goes back through them all."""
    return vector[0, position, ...]  # An array, which `step_and_cost` hands to the user.


class _EntryVjp:
    def __init__(self, argnums: Any, entry: Any, arguments: Any, options: Any) -> None:
        self.vector, self.position = arguments
        self._space: Any = None  # A stack never goes back through its entries.

    def __call__(self, cotangent: Any) -> tuple[Any]:
        self._space = space = self._space or vspace(self.vector)
        if isbox(cotangent):
            return (untake(cotangent, (0, self.position), space),)
        return (SparseObject(space, partial(self._add, cotangent)),)

    def _add(self, cotangent: Any, total: np.ndarray) -> np.ndarray:
        total[0, self.position] += cotangent
        return total


@primitive
def _entries(vector: np.ndarray, positions: np.ndarray) -> Any:
    """As `entry`, for several positions, which may repeat."""
    return vector[0, positions]


def _entries_vjp(argnums: Any, entries: Any, arguments: Any, options: Any) -> Any:
    vector, positions = arguments

    def pull_back(cotangent: Any) -> tuple[Any]:
        if isbox(cotangent):
            return (untake(cotangent, (0, positions), vspace(vector)),)
        return (np.bincount(positions, np.real(cotangent), vector.shape[1])[None],)

    return pull_back


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Autograd's `stack`, but a circuit's scalar results are read from their vector at once.

    Otherwise each of a Jacobian's n rows would go back through 3n nodes.
    """
    is_flat = axis in (0, -1) and isinstance(arrays, list | tuple)
    nodes: list[Any] = [each._node if isbox(each) else None for each in arrays] if is_flat else []
    if not all(isinstance(getattr(node, "vjp", None), _EntryVjp) for node in nodes):
        nodes = []
    if len(parents := {node.parents[0] for node in nodes}) != 1:
        return anp.stack(arrays, axis)
    vector = new_box(nodes[0].vjp.vector, arrays[0]._trace, parents.pop())
    return _entries(vector, np.array([node.vjp.position for node in nodes]))


defvjp_argnums(entry, _EntryVjp)
defvjp_argnums(_entries, _entries_vjp)
