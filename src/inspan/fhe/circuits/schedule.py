"""Scheduling gates by depth, and allocating wires, which are reused once they are dead."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from inspan.fhe.circuits.combinations import Bootstrap, Gates, Selection
from inspan.fhe.circuits.elision import Elided
from inspan.fhe.circuits.plan import Action, Plan, Step


def schedule(circuit: Elided, inputs: Sequence[int]) -> Plan:
    """Turns gates into a plan. `inputs` are the literals of the netlist's inputs."""
    rounds = _rounds(circuit.gates)
    last_reads = {
        source: number
        for number, nodes in enumerate(rounds)
        for node in nodes
        for source in circuit.gates[node].sources
    }
    last_reads |= dict.fromkeys([0, *(literal >> 1 for literal in circuit.outputs)], len(rounds))
    deaths = defaultdict(list)
    for node, number in last_reads.items():
        deaths[number].append(node)

    unused, free = count(1), []
    wires = {0: 0} | {
        literal >> 1: next(unused) for literal in inputs if literal >> 1 in last_reads
    }
    steps = []
    for number, nodes in enumerate(rounds):
        selects = isinstance(circuit.gates[nodes[0]], Selection)
        sums = {node: _sum(circuit.gates[node], circuit.tags.get(node, 0), wires) for node in nodes}
        free += [wires[node] for node in deaths[number]]
        nodes.sort(key=lambda node: -len(sums[node].wires))
        wires |= {node: free.pop() if free else next(unused) for node in nodes}
        action = Action.SELECT if selects else Action.BOOTSTRAP
        steps.append(_step(action, [sums[node] for node in nodes], [wires[node] for node in nodes]))
    copies = [_literals([literal], wires) for literal in circuit.outputs]
    input_wires = np.array([wires.get(literal >> 1, 0) for literal in inputs], int)
    outputs = _step(Action.COPY, copies, range(len(copies)))
    zeros = max(circuit.tags.values(), default=0)
    return Plan(next(unused), input_wires, tuple(steps), outputs, zeros)


class _Sum(NamedTuple):
    wires: list[int]
    weights: list[int]
    eighths: int = 0
    tag: int = 0


def _rounds(gates: Gates) -> list[list[int]]:
    """Groups the gates by the earliest time that they can run. Selections add no depth."""
    times: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    rounds = defaultdict(list)
    for node, gate in gates.items():
        depth, selections = max(map(times.__getitem__, gate.sources), default=(0, 0))
        times[node] = (depth, selections + 1) if isinstance(gate, Selection) else (depth + 1, 0)
        rounds[times[node]].append(node)
    return [rounds[time] for time in sorted(rounds)]


def _literals(literals: Sequence[int], wires: dict[int, int]) -> _Sum:
    return _Sum([wires[each >> 1] for each in literals], [1 - 2 * (each & 1) for each in literals])


def _sum(gate: Bootstrap | Selection, tag: int, wires: dict[int, int]) -> _Sum:
    if isinstance(gate, Selection):
        return _literals(gate.literals, wires)
    weights, eighths = gate.sum
    return _Sum([wires[node] for node in weights], [*weights.values()], (eighths + 4) % 8 - 4, tag)


def _step(action: Action, sums: Sequence[_Sum], targets: Sequence[int]) -> Step:
    counts = np.array([len(each.wires) for each in sums])
    is_used = np.arange(max(counts[0], 1)) < counts[:, None]
    sources, weights = np.zeros(is_used.shape, np.int64), np.zeros(is_used.shape, np.int32)
    sources[is_used] = [*chain.from_iterable(each.wires for each in sums)]
    weights[is_used] = [*chain.from_iterable(each.weights for each in sums)]
    eighths = np.array([each.eighths for each in sums], np.int32)
    tags = np.array([each.tag for each in sums], np.int64)
    return Step(action, sources, weights, eighths, tags, np.array(targets, np.int64))
