"""A fused circuit as steps: one batch for each depth, on wires that are reused once they are dead.

Wire 0 is always false. Bits are ±1/8, so a weight of −1 negates.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

import numpy as np

from inspan.fhe.circuits.fusion import Fused, Gate


class Action(Enum):
    BOOTSTRAP = auto()  # the sign of the weighted sum
    SELECT = auto()  # the second source where the first, a public one, is true; else the third
    COPY = auto()


class Step(NamedTuple):
    """All its gates read before any writes. Those with the most sources come first."""

    action: Action
    sources: np.ndarray  # [gate, source], of wires
    weights: np.ndarray  # the same, with 0 where a gate has no more
    eighths: np.ndarray  # [gate]
    targets: np.ndarray


class Cost(NamedTuple):
    """What one evaluation of a circuit takes."""

    bootstraps: int
    depth: int  # the batches of bootstraps that must follow each other


class Plan(NamedTuple):
    wires: int
    inputs: np.ndarray  # the wire of each input, or 0 if nothing reads it
    steps: tuple[Step, ...]
    outputs: Step  # its targets count the outputs

    @property
    def batch_sizes(self) -> list[int]:
        """The bootstraps at each depth."""
        return [len(step.targets) for step in self.steps if step.action is Action.BOOTSTRAP]

    @property
    def cost(self) -> Cost:
        return Cost(sum(self.batch_sizes), len(self.batch_sizes))

    def evaluate(self, bits: np.ndarray) -> np.ndarray:
        """[input, element] → [output, element], by the same sums without encryption."""
        wires = np.empty((self.wires, bits.shape[1]), np.int8)
        wires[self.inputs], wires[0] = 2 * bits.astype(np.int8) - 1, -1
        for step in self.steps:
            wires[step.targets] = _plain_results(step, wires)
        return _plain_results(self.outputs, wires) > 0


def schedule(fused: Fused, inputs: Sequence[int]) -> Plan:
    """`inputs` are the literals of the netlist's inputs."""
    rounds = _rounds(fused.gates)
    last_reads = {
        source: number
        for number, nodes in enumerate(rounds)
        for node in nodes
        for source in fused.gates[node].sources
    }
    last_reads |= dict.fromkeys([0, *(literal >> 1 for literal in fused.outputs)], len(rounds))
    deaths = defaultdict(list)
    for node, number in last_reads.items():
        deaths[number].append(node)

    unused, free = count(1), []
    wires = {0: 0} | {
        literal >> 1: next(unused) for literal in inputs if literal >> 1 in last_reads
    }
    steps = []
    for number, nodes in enumerate(rounds):
        selects = fused.gates[nodes[0]].selects
        sums = {node: _sum(fused.gates[node], wires) for node in nodes}
        free += [wires[node] for node in deaths[number]]
        nodes.sort(key=lambda node: -len(sums[node].wires))
        wires |= {node: free.pop() if free else next(unused) for node in nodes}
        action = Action.SELECT if selects else Action.BOOTSTRAP
        steps.append(_step(action, [sums[node] for node in nodes], [wires[node] for node in nodes]))
    copies = [_literals([literal], wires) for literal in fused.outputs]
    input_wires = np.array([wires.get(literal >> 1, 0) for literal in inputs], int)
    return Plan(
        next(unused), input_wires, tuple(steps), _step(Action.COPY, copies, range(len(copies)))
    )


class _Sum(NamedTuple):
    wires: list[int]
    weights: list[int]
    eighths: int = 0


def _rounds(gates: dict[int, Gate]) -> list[list[int]]:
    """Each gate as early as it can be. Selections come between the depths, and add none."""
    times: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    rounds = defaultdict(list)
    for node, gate in gates.items():
        depth, selections = max(map(times.__getitem__, gate.sources))
        times[node] = (depth, selections + 1) if gate.selects else (depth + 1, 0)
        rounds[times[node]].append(node)
    return [rounds[time] for time in sorted(rounds)]


def _literals(literals: Sequence[int], wires: dict[int, int]) -> _Sum:
    return _Sum([wires[each >> 1] for each in literals], [1 - 2 * (each & 1) for each in literals])


def _sum(gate: Gate, wires: dict[int, int]) -> _Sum:
    if gate.selects:
        return _literals(gate.operands, wires)
    voters = _literals([literal for literal in gate.operands if literal >> 1], wires)
    constants = sum(2 * literal - 1 for literal in gate.operands if not literal >> 1)
    # A true addend, as 2 × bit + 2, adds half the torus. With no majority, start from false.
    eighths = (constants if gate.operands else -2) + 2 * len(gate.addends) + 4 * gate.flip
    addends = [wires[node] for node in gate.addends]
    return _Sum(voters.wires + addends, voters.weights + [2] * len(addends), (eighths + 4) % 8 - 4)


def _step(action: Action, sums: Sequence[_Sum], targets: Sequence[int]) -> Step:
    width = max(len(sums[0].wires), 1)
    sources = np.array([each.wires + [0] * (width - len(each.wires)) for each in sums], np.int64)
    weights = np.array([each.weights + [0] * (width - len(each.wires)) for each in sums], np.int32)
    eighths = np.array([each.eighths for each in sums], np.int32)
    return Step(action, sources, weights, eighths, np.array(targets, np.int64))


def _plain_results(step: Step, wires: np.ndarray) -> np.ndarray:
    terms = (wires[step.sources] * step.weights[..., None].astype(np.int8)).swapaxes(0, 1)
    if step.action is Action.SELECT:
        return np.asarray(np.where(terms[0] > 0, terms[1], terms[2]))
    total = terms.sum(axis=0, dtype=np.int8) + step.eighths[:, None].astype(np.int8)
    return np.asarray(np.where(total & 7 < 4, np.int8(1), np.int8(-1)))
