"""Calls that write in place, which reach other values through views, and the caller's own too."""

from typing import Any

import numpy as np
import torch

from inspan.quantum.plugin.tracing import calls
from inspan.quantum.plugin.tracing.graph import Node, Origin, Variable

_NORMALISATIONS = "batch_norm", "instance_norm"  # They update their running statistics.


class Writes:
    def __init__(self) -> None:
        self._latest, self._origin = -1, Origin.CONSTANT
        self._before: list[tuple[Any, Any]] = []  # the caller's arrays, with their old entries

    @property
    def reach_the_caller(self) -> bool:
        return bool(self._before)

    def may_reach(self, variable: Variable) -> bool:
        """Views are not tracked, so a write counts for every earlier value."""
        return variable.number <= self._latest

    def origin_of(self, variable: Variable) -> Origin:
        return max(variable.origin, self._origin) if self.may_reach(variable) else variable.origin

    def add(self, result: Variable) -> None:
        self._latest = result.number
        self._origin = max(result.origin, self._origin, Origin.OUTSIDE)

    def save(self, value: Any) -> None:
        """Call it before a write to an argument or a closed-over tensor."""
        if isinstance(value, torch.Tensor):
            self._before.append((value.data, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            self._before.append((value, value.copy()))

    def undo(self) -> None:
        """The plain call that follows a failed trace makes the same writes again."""
        while self._before:
            value, entries = self._before.pop()
            value[...] = entries


def targets_of(node: Node) -> list[Variable]:
    if node.name in _NORMALISATIONS:
        return [each for each in node.inputs[1:] if not each.sample.requires_grad]
    if not calls.writes_in_place(node):
        return []
    target = node.kwargs.get("out", node.args[0] if node.args else None)
    return [target] if type(target) is Variable else []


def owner_of(variable: Variable) -> Variable | np.ndarray | None:
    """The input or the constant whose memory a value may share. None if a call has made it."""
    value: Any = variable
    while type(value) is Variable and value.node is not None:
        if not (value.node.args and calls.may_give_a_view(value.node)):
            return None
        value = value.node.args[0]
    return value if isinstance(value, Variable | np.ndarray) else None
