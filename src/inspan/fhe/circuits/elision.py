"""Eliding bootstraps: a gate's readers take a sum in place of its result, if their noise allows.

Every gate is safe as fusion leaves it, and a bootstrap is elided only if all its readers stay safe.
So no step adds a bootstrap or a level, or needs to be undone.
"""

from collections import Counter
from collections.abc import Container
from itertools import chain
from typing import NamedTuple, cast

from inspan.fhe.circuits.budget import Budget
from inspan.fhe.circuits.combinations import NO_NODES, Combination, Gates, Nodes, Selection, latest
from inspan.fhe.circuits.fusion import Fused, Gate, needed
from inspan.fhe.circuits.netlist import TRUE, Kind, Word
from inspan.fhe.parameters import Parameters


class Elided(NamedTuple):
    gates: Gates
    tags: dict[int, int]  # by node, for those that have one
    outputs: Word


def elide(fused: Fused, parameters: Parameters) -> Elided:
    gates: Gates = {node: _as_sum(fused.gates[node]) for node in _by_level(fused.gates)}
    selections = {node: gate for node, gate in gates.items() if isinstance(gate, Selection)}
    private = gates.keys() - selections.keys() - {literal >> 1 for literal in fused.outputs}
    private -= {source for gate in selections.values() for source in gate.sources}
    budget = Budget(parameters, private)
    # An XOR that has absorbed a majority is no longer linear, so exclusive ones wait their turn.
    exclusive = {node for node, gate in fused.gates.items() if gate.are_exclusive}
    # Depths only break ties, so those of the first pass serve both.
    depths = [0] * (max(gates, default=0) + 1)
    _absorb_majorities(gates, budget, depths, exclusive)
    _inline_sums(gates, budget, _identities(fused, gates))
    gates = needed(gates, fused.outputs)
    count = len(gates)
    _absorb_majorities(gates, budget, depths, ())
    if len(gates) < count:  # Terms may have cancelled.
        gates = needed(gates, fused.outputs)
    return Elided(gates, budget.tags(gates), fused.outputs)


def _by_level(gates: dict[int, Gate]) -> list[int]:
    """An order in which an adder's carry comes before all that read its sum bit."""
    levels = [0] * (max(gates, default=0) + 1)
    for node, gate in gates.items():
        levels[node] = 1 + latest(levels, gate.sources)
    return sorted(gates, key=levels.__getitem__)


def _as_sum(gate: Gate) -> Combination | Selection:
    if gate.kind == Kind.SELECT:
        return Selection(gate.operands)
    if gate.kind == Kind.MAJORITY:  # Its operands are of three nodes, so no weights add up.
        a, b, c = gate.operands
        if not (count := (a & 1) + (b & 1) + (c & 1)):
            return Combination(gate.sources, NO_NODES, -3)
        negated = frozenset([each >> 1 for each in gate.operands if each & 1 and each != TRUE])
        return Combination(gate.sources, negated, 2 * count - 3)
    # A bit of weight 2 moves the sum by half the torus, from −1/4 to 1/4 or back.
    starts_true = sum(gate.operands, gate.flip) & 1
    return Combination(NO_NODES, gate.sources, 2 if starts_true else -2)


def _identities(fused: Fused, gates: Gates) -> dict[int, Combination]:
    """Returns the gates whose result is exactly a sum of other bits, with that sum."""
    majorities: dict[Nodes, int] = {}  # the first on each set of nodes, which is kept
    for node in gates:
        if (gate := fused.gates[node]).kind == Kind.MAJORITY:
            majorities.setdefault(gate.sources, node)

    identities = {}
    for node in gates:
        gate = fused.gates[node]
        if gate.are_exclusive:  # all but one of them are −1/8
            sign = 1 - 2 * gate.flip
            terms = ((literal, sign) for literal in gate.operands)
            identities[node] = Combination.of(terms, sign * (len(gate.operands) - 1))
        elif (first := majorities.get(gate.sources, node)) != node and gate.kind != Kind.SELECT:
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
    sums = cast(dict[int, Combination], gates)  # No selection reads a private node, or is one.
    private = filter(budget.private.__contains__, gates)
    readers: dict[int, list[int]] = {
        node: [] for node in private if node in identities or sums[node].margin == 1 / 4
    }
    for node, each in gates.items():
        for source in each.sources:
            if source in readers:
                readers[source].append(node)
    elided: dict[int, Combination | None] = {}  # each with its identity in the gates that stay

    for node, own in readers.items():
        gate = sums[node]
        identity = _expanded(identities[node], elided) if node in identities else None
        if identity and not budget.allows(identity):
            identity = None  # which also keeps identities short, and so planning linear
        if not identity and (gate.margin != 1 / 4 or any(node in sums[each].odd for each in own)):
            continue
        changed = {}
        # The widest reader is the likeliest to refuse, which spares the work on the others.
        for reader in sorted(own, key=lambda each: -len(sums[each].sources)):
            total = sums[reader]
            if identity:
                total = total.replaced(node, identity, total.weight(node))
            else:  # An XOR's own sum is twice its result.
                total = total.replaced(node, gate, 1)
            if not budget.allows(total):
                break
            changed[reader] = total
        else:
            gates.update(changed)
            elided[node] = identity
            del gates[node]


def _expanded(total: Combination, elided: dict[int, Combination | None]) -> Combination | None:
    for node in elided.keys() & total.sources:
        if not (identity := elided[node]):
            return None
        total = total.replaced(node, identity, total.weight(node))
    return total


def _absorb_majorities(
    gates: Gates, budget: Budget, depths: list[int], skipped: Container[int]
) -> None:
    """Moves a majority into the one XOR that reads it, whose other bits then flip its sign."""
    readers = Counter(chain.from_iterable([gate.sources for gate in gates.values()]))
    movable: set[int] = set()
    for node, gate in list(gates.items()):
        if isinstance(gate, Selection):
            depths[node] = latest(depths, gate.sources)
            continue
        if gate.margin == 1 / 4 and node not in skipped and (sole := gate.sources & movable):
            for source in sorted(sorted(sole), key=depths.__getitem__, reverse=True):
                merged = gate.replaced(source, cast(Combination, gates[source]), 1)
                if budget.allows(merged):
                    gates[node] = gate = merged
                    del gates[source]
                    break
        if gate.margin == 1 / 8 and readers[node] == 1 and node in budget.private:
            movable.add(node)
        if not depths[node]:
            depths[node] = 1 + latest(depths, gate.sources)
