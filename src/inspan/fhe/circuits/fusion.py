"""Fusing a netlist into as few bootstraps as the noise model allows.

One bootstrap takes the sign of a sum. An operand of weight 2 moves that sum by half the torus, and
so flips the result. Hence one bootstrap computes the XOR of several bits, or an AND or a majority
XOR a few more. An XOR that only feeds other XORs may then need no bootstrap of its own.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from inspan.fhe.circuits.netlist import FALSE, Kind, Netlist, Word, decided_majority
from inspan.fhe.parameters import DEFAULT, INSECURE_FOR_TESTS, Parameters
from inspan.fhe.scheme import noise

_MAX_ADDENDS = 12  # wider sums save next to nothing


class Gate(NamedTuple):
    """A fused gate, which computes flip ⊕ addends ⊕ majority(operands).

    If `selects` is true, it is instead a multiplexer whose first operand is a public condition.
    """

    operands: tuple[int, ...]  # literals; three or none
    addends: tuple[int, ...] = ()  # nodes
    flip: int = 0
    selects: bool = False

    @property
    def sources(self) -> list[int]:
        return [*(literal >> 1 for literal in self.operands), *self.addends]


class Fused(NamedTuple):
    gates: dict[int, Gate]  # by node, in topological order, without dead gates
    outputs: Word


@cache
def max_addends(parameters: Parameters, voters: int) -> int:
    """How many bits one bootstrap can safely XOR onto a majority of `voters` encrypted bits."""
    if parameters == INSECURE_FOR_TESTS:  # so that tests run the plans that users get
        parameters = DEFAULT
    margin = 1 / 8 if voters else 1 / 4
    counts = range(1, _MAX_ADDENDS + 1)
    return sum(noise.is_safe(parameters, [1] * voters + [2] * count, margin) for count in counts)


def fuse(netlist: Netlist, outputs: Word, parameters: Parameters) -> Fused:
    nodes = netlist.nodes
    live, materialized = _uses(netlist, outputs)
    limit = max_addends(parameters, 0)
    # `sums` has each XOR as a set of addends. `aliases` has the literal that replaces each node.
    sums: dict[int, tuple[frozenset[int], int]] = {}
    aliases = list(range(0, 2 * len(nodes), 2))
    gates: dict[int, Gate] = {}
    known: dict[frozenset[int], int] = {}

    def resolved(literal: int) -> int:
        return aliases[literal >> 1] ^ literal & 1

    def as_sum(literal: int) -> tuple[frozenset[int], int]:
        node = literal >> 1
        if node in sums and not materialized[node]:
            return sums[node][0], sums[node][1] ^ literal & 1
        return frozenset([node] if node else []), literal & 1

    for node, (kind, a, b, c) in enumerate(nodes):
        if not live[node] or kind == Kind.INPUT:
            continue
        if kind != Kind.XOR:
            operands = resolved(a), resolved(b), resolved(c)
            # If XORs cancel, two operands may be equal or opposite. Such a majority must be folded,
            # since its noise margin would be wrong.
            if kind == Kind.MAJORITY and (winner := decided_majority(*operands)) is not None:
                aliases[node] = winner
                materialized[winner >> 1] |= materialized[node]
                continue
            for literal in operands:
                materialized[literal >> 1] = True
            gates[node] = Gate(operands, selects=kind == Kind.SELECT)
            continue
        a, b = resolved(a), resolved(b)
        while True:
            (left, left_flip), (right, right_flip) = as_sum(a), as_sum(b)
            addends, flip = left ^ right, left_flip ^ right_flip
            if len(addends) <= limit:
                break
            materialized[(a if len(left) > len(right) else b) >> 1] = True
        if len(addends) <= 1:
            aliases[node] = 2 * sum(addends) ^ flip
        elif addends in known:
            aliases[node] = known[addends] ^ flip
        else:
            known[addends], sums[node] = 2 * node ^ flip, (addends, flip)
            gates[node] = Gate((), tuple(sorted(addends)), flip)
            continue
        materialized[aliases[node] >> 1] |= materialized[node]

    outputs = list(map(resolved, outputs))
    return Fused(_absorb_majorities(_needed(gates, outputs), outputs, parameters), outputs)


def _uses(netlist: Netlist, outputs: Word) -> tuple[list[bool], list[bool]]:
    """Returns two flags for each node: whether it is live, and whether it is materialized.

    A node is materialized, which means that it needs a ciphertext of its own, if it is an output or
    if anything but an XOR reads it.
    """
    live, materialized = [False] * len(netlist.nodes), [False] * len(netlist.nodes)
    for literal in outputs:
        live[literal >> 1] = materialized[literal >> 1] = True
    for node in reversed(range(len(netlist.nodes))):
        kind, a, b, c = netlist.nodes[node]
        if live[node] and kind != Kind.INPUT:
            live[a >> 1] = live[b >> 1] = live[c >> 1] = True
            if kind != Kind.XOR:
                materialized[a >> 1] = materialized[b >> 1] = materialized[c >> 1] = True
    return live, materialized


def _needed(gates: dict[int, Gate], outputs: Word) -> dict[int, Gate]:
    needed = {literal >> 1 for literal in outputs}
    for node in reversed(gates):
        if node in needed:
            needed.update(gates[node].sources)
    return {node: gate for node, gate in gates.items() if node in needed}


def _absorb_majorities(
    gates: dict[int, Gate], outputs: Word, parameters: Parameters
) -> dict[int, Gate]:
    """Moves a majority into the XOR that reads it, where that saves its bootstrap."""
    readers = Counter(source for gate in gates.values() for source in gate.sources)
    readers.update(literal >> 1 for literal in outputs)
    for node, gate in list(gates.items()):
        for addend in reversed(gate.addends):
            inner = gates.get(addend)
            if not inner or inner.selects or inner.addends or readers[addend] > 1:
                continue
            voters = sum(literal >> 1 != FALSE for literal in inner.operands)
            if len(gate.addends) - 1 <= max_addends(parameters, voters):
                rest = tuple(each for each in gate.addends if each != addend)
                gates[node] = Gate(gates.pop(addend).operands, rest, gate.flip)
                break
    return gates
