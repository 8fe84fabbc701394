"""Gates as the linear combinations of bits that bootstraps read.

Bits are ±1/8, so four times any bit is half the torus. Hence no weight need exceed 2.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Combination(NamedTuple):
    weights: dict[int, int]  # by node: −1, 1 or 2
    eighths: int = 0  # the constant, from 0 to 7

    @classmethod
    def of(cls, terms: Iterable[tuple[int, int]], eighths: int = 0) -> "Combination":
        """Adds up literals, each with its weight."""
        nodes = ((literal >> 1, -weight if literal & 1 else weight) for literal, weight in terms)
        return _added({}, nodes, eighths)

    def replaced(self, node: int, other: "Combination", factor: int) -> "Combination":
        """Returns this sum with factor × other in place of the term of `node`."""
        weights = self.weights.copy()
        del weights[node]
        terms = ((each, factor * weight) for each, weight in other.weights.items())
        return _added(weights, terms, self.eighths + factor * other.eighths)


def _added(weights: dict[int, int], terms: Iterable[tuple[int, int]], eighths: int) -> Combination:
    for node, weight in terms:
        if not node:  # which is false
            eighths -= weight
            continue
        weight += weights.pop(node, 0)
        if least := (weight + 1) % 4 - 1:
            weights[node] = least
        eighths += weight - least
    return Combination(weights, eighths % 8)


class Bootstrap(NamedTuple):
    """A gate that takes the sign of a sum."""

    sum: Combination
    margin: float  # the sum is ±1/4 if this is 1/4, and an odd number of eighths if it is 1/8

    @property
    def sources(self) -> Iterable[int]:
        return self.sum.weights


class Selection(NamedTuple):
    """A multiplexer on a public condition, which copies a ciphertext."""

    literals: tuple[int, ...]  # the condition, and then the results if it is true and false

    @property
    def sources(self) -> Iterable[int]:
        return [literal >> 1 for literal in self.literals]


Gates = dict[int, Bootstrap | Selection]  # by node, in topological order
