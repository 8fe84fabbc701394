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
        self._space = vspace(self.vector)

    def __call__(self, cotangent: Any) -> tuple[Any]:
        if isbox(cotangent):
            return (untake(cotangent, (0, self.position), self._space),)
        return (SparseObject(self._space, partial(self._add, cotangent)),)

    def _add(self, cotangent: Any, total: np.ndarray) -> np.ndarray:
        total[0, self.position] += cotangent
        return total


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
    return vector[0, [node.vjp.position for node in nodes]]


defvjp_argnums(entry, _EntryVjp)
