"""Scheduling gates by depth, and allocating wires, which are reused once they are dead."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count

import numpy as np

from inspan.fhe.circuits.combinations import Bootstrap, Gates, Selection
from inspan.fhe.circuits.elision import Elided
from inspan.fhe.circuits.plan import Action, Plan, Step

_DEPTH = 1 << 32  # the time of a bootstrap, where a selection takes 1


def schedule(circuit: Elided, inputs: Sequence[int]) -> Plan:
    """Turns gates into a plan. `inputs` are the literals of the netlist's inputs."""
    # Until wires are allocated, the steps name nodes.
    steps = [_step(gates, circuit.tags) for gates in _rounds(circuit.gates)]
    copies = [[literal] for literal in circuit.outputs]
    outputs = _of_literals(Action.COPY, copies, range(len(copies)))
    nodes = np.array(inputs, np.int64) >> 1
    wires = _wires(steps, outputs, nodes, max(chain(circuit.gates, nodes.tolist()), default=0))
    return Plan(
        int(wires.max()) + 1,
        wires[nodes],
        tuple(s._replace(sources=wires[s.sources], targets=wires[s.targets]) for s in steps),
        outputs._replace(sources=wires[outputs.sources]),
        zeros=max(circuit.tags.values(), default=0),
    )


def _rounds(gates: Gates) -> list[Gates]:
    """Groups the gates by the earliest time that they can run. Selections add no depth."""
    times = [0] * (max(gates, default=0) + 1)
    rounds: dict[int, Gates] = defaultdict(dict)
    for node, gate in gates.items():
        ready = max([times[source] for source in gate.sources] or [0])
        times[node] = ready + 1 if isinstance(gate, Selection) else ready - ready % _DEPTH + _DEPTH
        rounds[times[node]][node] = gate
    return [rounds[time] for time in sorted(rounds)]


def _step(gates: Gates, tags: dict[int, int]) -> Step:
    """The gates of a round are all selections, or all bootstraps."""
    if selections := [gate.literals for gate in gates.values() if isinstance(gate, Selection)]:
        return _of_literals(Action.SELECT, selections, gates)
    targets = sorted(gates, key=lambda node: -len(gates[node].sources))
    sums = [gate.sum for gate in map(gates.get, targets) if isinstance(gate, Bootstrap)]
    counts = np.array([len(each.nodes) for each in sums])
    is_used = np.arange(max(counts[0], 1)) < counts[:, None]
    sources, weights = np.zeros(is_used.shape, np.int64), np.zeros(is_used.shape, np.int32)
    sources[is_used] = [*chain.from_iterable([each.nodes for each in sums])]
    weights[is_used] = [*chain.from_iterable([each.weights for each in sums])]
    eighths = weights.sum(1, np.int32) + np.array([each.base for each in sums], np.int32)
    own_tags = np.array([tags.get(node, 0) for node in targets], np.int64)
    nodes = np.array(targets, np.int64)
    return Step(Action.BOOTSTRAP, sources, weights, (eighths + 4) % 8 - 4, own_tags, nodes)


def _of_literals(action: Action, rows: Sequence[Sequence[int]], targets: Iterable[int]) -> Step:
    literals = np.array(rows, np.int64)
    signs = (1 - 2 * (literals & 1)).astype(np.int32)
    eighths, tags = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.int64)
    return Step(action, literals >> 1, signs, eighths, tags, np.fromiter(targets, np.int64))


def _wires(steps: Sequence[Step], outputs: Step, inputs: np.ndarray, last_node: int) -> np.ndarray:
    """Returns the wire of each node. An input that nothing reads has wire 0."""
    last_reads = np.full(last_node + 1, -1)
    for number, step in enumerate((*steps, outputs)):
        last_reads[step.sources] = number
    last_reads[0] = len(steps)
    by_death = np.argsort(last_reads, kind="stable")
    starts = np.searchsorted(last_reads[by_death], np.arange(len(steps) + 1))

    wires, read = np.zeros(last_node + 1, np.int64), inputs[last_reads[inputs] >= 0]
    wires[read], unused, free = 1 + np.arange(len(read)), count(1 + len(read)), []
    for step, start, stop in zip(steps, starts, starts[1:], strict=False):
        free += wires[by_death[start:stop]].tolist()
        wires[step.targets] = [
            free.pop() if free else next(unused) for _ in range(len(step.targets))
        ]
    return wires
