"""Gates as the linear combinations of bits that bootstraps read.

Bits are ±1/8, so a bit of weight 4 moves a sum by the whole torus. Hence weights count modulo 4, as
−1, 1 or 2. A sum keeps their two binary digits as sets of nodes, and adds by operations on sets.
"""

from collections.abc import Iterable
from typing import NamedTuple

Nodes = frozenset[int]

NO_NODES: Nodes = frozenset()


class Combination:
    """A sum, and the gate that bootstraps it to take its sign. It is never changed once made.

    Every node moves the sum by an even number of eighths, so the parity of `base` is the sum's, and
    gives its noise margin: an even sum is an XOR's, at ±1/4, and an odd one may be at ±1/8.
    """

    __slots__ = "base", "high", "margin", "odd", "sources"

    def __init__(self, odd: Nodes, high: Nodes, base: int) -> None:
        self.odd = odd  # the nodes of weight 1 or −1
        self.high = high  # those of weight 2 or −1
        self.base = base % 8  # the sum in eighths if all its nodes are false
        self.sources = odd | high if odd and high else odd or high
        self.margin = 1 / 8 if base & 1 else 1 / 4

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
        """In the order of `sources`."""
        odd, high = self.odd, self.high
        if not (odd and high):
            return [1] * len(odd) or [2] * len(high)
        return [2 if node not in odd else -1 if node in high else 1 for node in self.sources]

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
        term, own, weight = frozenset((node,)), self.odd, self.weight(node)
        # `^` copies its right operand and walks its left, so the wider set goes on the right.
        if weight != 1:
            high = term ^ high
        if weight != 2:
            own -= term
        if odd and own:
            high = (odd & own) ^ high
        odd = odd ^ own if odd else own
        return Combination(odd, high ^ self.high, self.base + weight + factor * other.base)


class Selection(NamedTuple):
    """A multiplexer on a public condition, which copies a ciphertext."""

    literals: tuple[int, ...]  # the condition, and then the results if it is true and false

    @property
    def sources(self) -> Nodes:
        return frozenset(literal >> 1 for literal in self.literals)


Gates = dict[int, Combination | Selection]  # by node, in topological order


def latest(times: list[int], nodes: Nodes) -> int:
    """The highest time of the nodes, or 0. For so few, a loop is much faster than `max`."""
    found = 0
    for node in nodes:
        if times[node] > found:
            found = times[node]
    return found
