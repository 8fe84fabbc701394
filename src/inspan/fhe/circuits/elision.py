"""Eliding bootstraps: a gate's readers take a sum in place of its result, if their noise allows.

Every gate is safe as fusion leaves it, and a bootstrap is elided only if all its readers stay safe.
So no step adds a bootstrap or a level, or needs to be undone.
"""

from collections import Counter, defaultdict
from collections.abc import Container
from typing import NamedTuple

from inspan.fhe.circuits.budget import Budget
from inspan.fhe.circuits.combinations import Bootstrap, Combination, Gates, Selection
from inspan.fhe.circuits.fusion import Fused, Gate, needed
from inspan.fhe.circuits.netlist import Kind, Word
from inspan.fhe.parameters import Parameters


class Elided(NamedTuple):
    gates: Gates
    tags: dict[int, int]  # by node, for those that have one
    outputs: Word


def elide(fused: Fused, parameters: Parameters) -> Elided:
    gates: Gates = {node: _as_sum(fused.gates[node]) for node in _by_level(fused.gates)}
    private = {node for node, gate in gates.items() if isinstance(gate, Bootstrap)}
    private -= {literal >> 1 for literal in fused.outputs}
    private -= {n for gate in gates.values() if isinstance(gate, Selection) for n in gate.sources}
    budget = Budget(parameters, private)
    # An XOR that has absorbed a majority is no longer linear, so exclusive ones wait their turn.
    _absorb_majorities(gates, budget, {n for n, gate in fused.gates.items() if gate.are_exclusive})
    _inline_sums(gates, budget, _identities(fused, gates))
    gates = needed(gates, fused.outputs)
    _absorb_majorities(gates, budget, ())
    gates = needed(gates, fused.outputs)
    return Elided(gates, budget.tags(gates), fused.outputs)


def _by_level(gates: dict[int, Gate]) -> list[int]:
    """An order in which an adder's carry comes before all that read its sum bit."""
    levels: dict[int, int] = defaultdict(int)
    for node, gate in gates.items():
        levels[node] = 1 + max(map(levels.__getitem__, gate.sources))
    return sorted(gates, key=levels.__getitem__)


def _as_sum(gate: Gate) -> Bootstrap | Selection:
    if gate.kind == Kind.SELECT:
        return Selection(gate.operands)
    if gate.kind == Kind.MAJORITY:
        return Bootstrap(Combination.of((literal, 1) for literal in gate.operands), 1 / 8)
    # Twice a bit, plus 1/4, is half the torus if it is true and 0 if not. The sum starts at false.
    eighths = 2 * len(gate.operands) + 4 * gate.flip - 2
    return Bootstrap(Combination.of(((literal, 2) for literal in gate.operands), eighths), 1 / 4)


def _identities(fused: Fused, gates: Gates) -> dict[int, Combination]:
    """Returns the gates whose result is exactly a sum of other bits, with that sum."""
    majorities: dict[tuple[int, ...], int] = {}  # the first on each set of nodes, which is kept

    def nodes_of(gate: Gate) -> tuple[int, ...]:
        return tuple(sorted(filter(None, gate.sources)))

    for node in gates:
        if fused.gates[node].kind == Kind.MAJORITY:
            majorities.setdefault(nodes_of(fused.gates[node]), node)

    identities = {}
    for node in gates:
        gate = fused.gates[node]
        if gate.are_exclusive:  # all but one of them are −1/8
            sign = 1 - 2 * gate.flip
            terms = ((literal, sign) for literal in gate.operands)
            identities[node] = Combination.of(terms, sign * (len(gate.operands) - 1))
        elif gate.kind != Kind.SELECT and (first := majorities.get(nodes_of(gate), node)) != node:
            identities[node] = _from_majority(gate, 2 * first, fused.gates[first].operands)
    return identities


def _from_majority(gate: Gate, majority: int, voters: tuple[int, ...]) -> Combination:
    """Any XOR or majority of three bits is linear in them and in one majority of them."""
    if gate.kind == Kind.XOR:  # a ⊕ b ⊕ c = a + b + c − 2 × majority(a, b, c)
        sign = (-1) ** (gate.flip + sum(literal & 1 for literal in (*voters, *gate.operands)))
        return Combination.of([*((voter, sign) for voter in voters), (majority, -2 * sign)])
    same = [voter for voter in voters if voter in gate.operands]
    sign = 1 if len(same) >= 2 else -1
    agreeing = same if sign > 0 else [voter for voter in voters if voter not in same]
    if len(agreeing) == 3:
        return Combination.of([(majority, sign)])
    # majority(a, b, not c) = a + b − majority(a, b, c)
    return Combination.of([*((voter, sign) for voter in agreeing), (majority, -sign)])


def _inline_sums(gates: Gates, budget: Budget, identities: dict[int, Combination]) -> None:
    """Elides gates that have an identity, and XORs that are read only with a weight of 2."""
    readers = defaultdict(list)
    for node, gate in gates.items():
        for source in gate.sources:
            readers[source].append(node)
    elided: dict[int, Combination | None] = {}  # each with its identity in the gates that stay

    for node in list(filter(budget.private.__contains__, gates)):
        gate = _bootstrap(gates, node)
        identity = _expanded(identities[node], elided) if node in identities else None
        if identity and not budget.allows(Bootstrap(identity, 1 / 8)):
            identity = None  # which also keeps identities short, and so planning linear
        if not identity and gate.margin != 1 / 4:
            continue
        changed = {}
        for reader in readers[node]:
            total, margin = _bootstrap(gates, reader)
            if identity:
                total = total.replaced(node, identity, total.weights[node])
            elif total.weights[node] == 2:  # an XOR's own sum is twice its result
                total = total.replaced(node, gate.sum, 1)
            else:
                break
            changed[reader] = Bootstrap(total, margin)
            if not budget.allows(changed[reader]):
                break
        else:
            gates.update(changed)
            elided[node] = identity
            del gates[node]


def _expanded(total: Combination, elided: dict[int, Combination | None]) -> Combination | None:
    for node, weight in total.weights.items():
        if node in elided:
            if not (identity := elided[node]):
                return None
            total = total.replaced(node, identity, weight)
    return total


def _absorb_majorities(gates: Gates, budget: Budget, skipped: Container[int]) -> None:
    """Moves a majority into the one XOR that reads it, whose other bits then flip its sign."""
    readers = Counter(source for gate in gates.values() for source in gate.sources)
    depths: dict[int, int] = defaultdict(int)
    for node, gate in list(gates.items()):
        if isinstance(gate, Bootstrap) and gate.margin == 1 / 4 and node not in skipped:
            sole = [each for each in gate.sources if readers[each] == 1 and each in budget.private]
            for source in sorted(sole, key=depths.__getitem__, reverse=True):
                inner = _bootstrap(gates, source)
                if inner.margin == 1 / 8:
                    merged = Bootstrap(gate.sum.replaced(source, inner.sum, 1), 1 / 8)
                    if budget.allows(merged):
                        gates[node] = merged
                        del gates[source]
                        break
        deepest = max(map(depths.__getitem__, gates[node].sources), default=0)
        depths[node] = deepest + isinstance(gate, Bootstrap)


def _bootstrap(gates: Gates, node: int) -> Bootstrap:
    gate = gates[node]
    assert isinstance(gate, Bootstrap)
    return gate
