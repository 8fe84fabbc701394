"""Fusing a netlist's XORs into wider ones, each of which is safe whatever its operands are.

One bootstrap takes the sign of a sum. An operand of weight 2 moves that sum by half the torus, and
so flips the result. Hence one bootstrap computes the XOR of several bits, and an XOR that only
feeds other XORs may need no bootstrap of its own.
"""

import operator
from dataclasses import dataclass
from functools import cache, reduce
from itertools import compress
from typing import NamedTuple, Protocol, TypeVar

from inspan.fhe.circuits.combinations import NO_NODES, Nodes
from inspan.fhe.circuits.netlist import Kind, Netlist, Word, decided_majority
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme import noise

_MAX_ADDENDS = 12  # wider sums save next to nothing


@dataclass(slots=True)
class Gate:
    kind: int  # a `Kind`
    sources: Nodes  # an XOR's result is their parity, or its negation
    operands: tuple[int, ...] = ()  # three literals, or the bits of a `Netlist.one_of`
    flip: int = 0  # 1 if an XOR of these operands, or else of its sources, is negated
    are_exclusive: bool = False  # whether at most one of an XOR's operands can be true


class Fused(NamedTuple):
    gates: dict[int, Gate]  # by node, in topological order, without dead gates
    outputs: Word


@cache
def max_addends(parameters: Parameters) -> int:
    """How many bits one bootstrap can safely XOR, even if they are all one ciphertext."""
    counts = range(1, _MAX_ADDENDS + 1)
    return sum(noise.is_safe(parameters, [2] * count, 1 / 4) for count in counts)


def fuse(netlist: Netlist, outputs: Word, parameters: Parameters) -> Fused:
    nodes = netlist.nodes
    live, materialized = _uses(netlist, outputs)
    limit = max_addends(parameters)
    # `sums` has each XOR as a set of addends. `aliases` has the literal that replaces each node.
    sums: dict[int, tuple[Nodes, int]] = {}
    aliases = list(range(0, 2 * len(nodes), 2))
    gates: dict[int, Gate] = {}
    known: dict[Nodes, int] = {}

    def resolved(literal: int) -> int:
        return aliases[literal >> 1] ^ literal & 1

    def as_sum(node: int) -> tuple[Nodes, int]:
        if not materialized[node] and node in sums:
            return sums[node]
        return frozenset((node,)) if node else NO_NODES, 0

    for node, (kind, a, b, c) in compress(enumerate(nodes), live):
        if kind == Kind.INPUT:
            continue
        if node in netlist.alternatives:
            bits, flip = netlist.alternatives[node]
            terms = tuple(map(resolved, bits))
            # Equal terms cancel in the XOR, which then would not read all that the sum does.
            are_distinct = len({each >> 1 for each in terms}) == len(terms)
            sources = reduce(operator.xor, (frozenset([each >> 1]) for each in terms)) - {0}
            gates[node] = Gate(kind, sources, terms, flip, are_distinct)
            continue
        if kind != Kind.XOR:
            a, b, c = resolved(a), resolved(b), resolved(c)
            # If XORs cancel, two operands may be equal or opposite. Such a majority must be folded,
            # since its noise margin would be wrong.
            if kind == Kind.MAJORITY and (winner := decided_majority(a, b, c)) is not None:
                aliases[node] = winner
                materialized[winner >> 1] |= materialized[node]
                continue
            materialized[a >> 1] = materialized[b >> 1] = materialized[c >> 1] = True
            sources = frozenset(filter(None, (a >> 1, b >> 1, c >> 1)))
            gates[node] = Gate(kind, sources, (a, b, c))
            continue
        a, b = aliases[a >> 1], aliases[b >> 1]  # an XOR's operands are never negated
        while True:
            (left, left_flip), (right, right_flip) = as_sum(a >> 1), as_sum(b >> 1)
            addends, flip = left ^ right, left_flip ^ right_flip ^ (a ^ b) & 1
            if len(addends) <= limit:
                break
            materialized[(a if len(left) > len(right) else b) >> 1] = True
        if len(addends) <= 1:
            aliases[node] = 2 * sum(addends) ^ flip
        elif addends in known:
            aliases[node] = known[addends] ^ flip
        else:
            known[addends], sums[node] = 2 * node ^ flip, (addends, flip)
            gates[node] = Gate(kind, addends, (), flip)
            continue
        materialized[aliases[node] >> 1] |= materialized[node]

    outputs = list(map(resolved, outputs))
    return Fused(needed(gates, outputs), outputs)


def _uses(netlist: Netlist, outputs: Word) -> tuple[list[bool], list[bool]]:
    """Returns two flags for each node: whether it is live, and whether it is materialized.

    A node is materialized, which means that it needs a ciphertext of its own, if it is an output or
    if anything but a plain XOR reads it.
    """
    nodes, alternatives = netlist.nodes, netlist.alternatives
    live, materialized = [False] * len(nodes), [False] * len(nodes)
    for literal in outputs:
        live[literal >> 1] = materialized[literal >> 1] = True
    for node in filter(live.__getitem__, reversed(range(len(nodes)))):
        kind, a, b, c = nodes[node]
        if node in alternatives:
            for literal in alternatives[node][0]:
                live[literal >> 1] = materialized[literal >> 1] = True
        elif kind == Kind.XOR:
            live[a >> 1] = live[b >> 1] = True
        elif kind != Kind.INPUT:
            live[a >> 1] = live[b >> 1] = live[c >> 1] = True
            materialized[a >> 1] = materialized[b >> 1] = materialized[c >> 1] = True
    return live, materialized


class _Reader(Protocol):
    @property
    def sources(self) -> Nodes: ...


_AnyGate = TypeVar("_AnyGate", bound=_Reader)


def needed(gates: dict[int, _AnyGate], outputs: Word) -> dict[int, _AnyGate]:
    """Returns the gates without the dead ones."""
    live = {literal >> 1 for literal in outputs}
    for node in reversed(gates):
        if node in live:
            live |= gates[node].sources
    if live.issuperset(gates):
        return gates
    return {node: gate for node, gate in gates.items() if node in live}
