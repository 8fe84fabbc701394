"""Gates as the linear combinations of bits that bootstraps read.

Bits are ±1/8, so a bit of weight 4 moves a sum by the whole torus. Hence weights count modulo 4, as
−1, 1 or 2. A sum keeps their two binary digits as sets of nodes, and adds by operations on sets.
"""

from collections.abc import Iterable
from typing import NamedTuple

Nodes = frozenset[int]

NO_NODES: Nodes = frozenset()


class Combination:
    """It is never changed once it is made."""

    __slots__ = "base", "high", "nodes", "odd"

    def __init__(self, odd: Nodes, high: Nodes, base: int) -> None:
        self.odd = odd  # the nodes of weight 1 or −1
        self.high = high  # those of weight 2 or −1
        self.base = base % 8  # the sum in eighths if all its nodes are false
        self.nodes = odd | high if odd and high else odd or high

    @classmethod
    def of(cls, terms: Iterable[tuple[int, int]], eighths: int = 0) -> "Combination":
        """Adds up literals, each with its weight, and a constant."""
        weights = {0: 0}
        for literal, weight in terms:
            node, weight = literal >> 1, -weight if literal & 1 else weight
            weights[node] = weights.get(node, 0) + weight
            eighths -= weight
        del weights[0]  # which is always false
        odd = frozenset([node for node, weight in weights.items() if weight & 1])
        high = frozenset([node for node, weight in weights.items() if weight & 2])
        return cls(odd, high, eighths)

    @property
    def weights(self) -> list[int]:
        """In the order of `nodes`."""
        return list(map(self.weight, self.nodes)) if self.odd else [2] * len(self.nodes)

    def weight(self, node: int) -> int:
        """The weight of one of its nodes."""
        return 2 if node not in self.odd else -1 if node in self.high else 1

    def replaced(self, node: int, other: "Combination", factor: int) -> "Combination":
        """Returns this sum with factor × other in place of the term of `node`."""
        odd, high = other.odd, other.high
        if factor == 2:
            odd, high = NO_NODES, odd
        elif factor == -1:
            high ^= odd
        term = {node}
        high = (self.high - term) ^ high
        if own := self.odd:
            own -= term
            odd, high = odd ^ own, high ^ (odd & own)
        return Combination(odd, high, self.base + self.weight(node) + factor * other.base)


class Bootstrap:
    """A gate that takes the sign of a sum."""

    __slots__ = "margin", "sources", "sum"

    def __init__(self, total: Combination, margin: float) -> None:
        self.sum, self.sources = total, total.nodes
        self.margin = margin  # the sum is ±1/4 if this is 1/4, and odd in eighths if it is 1/8


class Selection(NamedTuple):
    """A multiplexer on a public condition, which copies a ciphertext."""

    literals: tuple[int, ...]  # the condition, and then the results if it is true and false

    @property
    def sources(self) -> Nodes:
        return frozenset(literal >> 1 for literal in self.literals)


Gates = dict[int, Bootstrap | Selection]  # by node, in topological order
