"""Scheduling gates by depth, and allocating wires, which are reused once they are dead."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import cast

import numpy as np

from inspan.fhe.circuits.combinations import Combination, Gates, Selection, latest
from inspan.fhe.circuits.elision import Elided
from inspan.fhe.circuits.plan import Action, Plan, Step

_DEPTH = 1 << 32  # the time of a bootstrap, where a selection takes 1


def schedule(circuit: Elided, inputs: Sequence[int]) -> Plan:
    """Turns gates into a plan. `inputs` are the literals of the netlist's inputs."""
    # Until wires are allocated, the steps name nodes.
    steps = _steps(_rounds(circuit.gates), circuit.tags)
    copies = [[literal] for literal in circuit.outputs]
    outputs = _of_literals(Action.COPY, copies, range(len(copies)))
    nodes = np.array(inputs, np.int64) >> 1
    wires = _wires(steps, outputs, nodes, max(chain(circuit.gates, nodes.tolist()), default=0))
    return Plan(
        int(wires.max()) + 1,
        wires[nodes],
        tuple(
            Step(s.action, wires[s.sources], s.weights, s.eighths, s.tags, wires[s.targets])
            for s in steps
        ),
        outputs._replace(sources=wires[outputs.sources]),
        zeros=max(circuit.tags.values(), default=0),
    )


def _rounds(gates: Gates) -> list[Gates]:
    """Groups the gates by the earliest time that they can run. Selections add no depth."""
    times = [0] * (max(gates, default=0) + 1)
    rounds: dict[int, Gates] = defaultdict(dict)
    for node, gate in gates.items():
        ready = latest(times, gate.sources)
        times[node] = ready + 1 if isinstance(gate, Selection) else ready - ready % _DEPTH + _DEPTH
        rounds[times[node]][node] = gate
    return [rounds[time] for time in sorted(rounds)]


def _steps(rounds: Sequence[Gates], tags: dict[int, int]) -> list[Step]:
    """The gates of a round are all selections, or all bootstraps."""
    selects = [isinstance(next(iter(gates.values())), Selection) for gates in rounds]
    sums = [gates for gates, is_select in zip(rounds, selects, strict=True) if not is_select]
    bootstraps = _bootstraps(cast(list[dict[int, Combination]], sums), tags)
    return [
        _selections(cast(dict[int, Selection], gates)) if is_select else next(bootstraps)
        for gates, is_select in zip(rounds, selects, strict=True)
    ]


def _selections(gates: dict[int, Selection]) -> Step:
    return _of_literals(Action.SELECT, [gate.literals for gate in gates.values()], gates)


def _bootstraps(rounds: list[dict[int, Combination]], tags: dict[int, int]) -> Iterator[Step]:
    """Builds all rounds in the same arrays, since a deep circuit has thousands of small ones."""
    gates = [gate for each in rounds for gate in each.values()]
    sizes = np.array([len(each) for each in rounds])
    counts = np.array([len(gate.sources) for gate in gates])
    order = np.lexsort((-counts, np.arange(len(rounds)).repeat(sizes)))
    targets = np.fromiter(chain.from_iterable(rounds), np.int64)[order]
    gates, counts = [gates[place] for place in order.tolist()], counts[order]

    # A round is a matrix with a row for each gate, and the matrices lie end to end.
    firsts = sizes.cumsum() - sizes
    widths = np.maximum(counts[firsts], 1)
    lengths = widths.repeat(sizes)
    rows = lengths.cumsum() - lengths
    places = np.arange(counts.sum()) + (rows - counts.cumsum() + counts).repeat(counts)
    sources, weights = np.zeros(lengths.sum(), np.int32), np.zeros(lengths.sum(), np.int32)
    sources[places] = np.fromiter(chain.from_iterable([gate.sources for gate in gates]), np.int32)
    weights[places] = np.fromiter(chain.from_iterable([gate.weights for gate in gates]), np.int32)

    eighths = np.add.reduceat(weights, rows, dtype=np.int32) + [gate.base for gate in gates]
    eighths = ((eighths + 4) % 8 - 4).astype(np.int32)
    own_tags = np.array([tags.get(node, 0) for node in targets.tolist()], np.int64)
    for first, start, size, width in np.stack([firsts, rows[firsts], sizes, widths], 1).tolist():
        own, terms = slice(first, first + size), slice(start, start + size * width)
        matrices = sources[terms].reshape(size, width), weights[terms].reshape(size, width)
        yield Step(Action.BOOTSTRAP, *matrices, eighths[own], own_tags[own], targets[own])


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
