"""A compiled circuit: one batch of linear combinations for each depth, on numbered wires.

Wire 0 is always false. Bits are ±1/8, so a weight of −1 negates.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np


class Action(Enum):
    BOOTSTRAP = auto()  # the sign of the weighted sum
    SELECT = auto()  # the second source where the first, a public one, is true; else the third
    COPY = auto()


class Step(NamedTuple):
    """Gates that all read their sources before any writes. Those with most sources come first."""

    action: Action
    sources: np.ndarray  # [gate, source], of wires
    weights: np.ndarray  # [gate, source], with 0 where a gate has fewer sources
    eighths: np.ndarray  # [gate]
    tags: np.ndarray  # [gate]: which ciphertext of zero is added, from 1 up, or 0 for none
    targets: np.ndarray


class Cost(NamedTuple):
    """What one evaluation of a circuit takes."""

    bootstraps: int
    depth: int  # the number of batches of bootstraps that must run in sequence


class Plan(NamedTuple):
    wires: int
    inputs: np.ndarray  # the wire of each input, or 0 if nothing reads it
    steps: tuple[Step, ...]
    outputs: Step  # its targets are the positions of the output bits
    zeros: int  # the highest tag

    @property
    def batch_sizes(self) -> list[int]:
        """The bootstraps at each depth."""
        return [len(step.targets) for step in self.steps if step.action is Action.BOOTSTRAP]

    @property
    def cost(self) -> Cost:
        return Cost(sum(self.batch_sizes), len(self.batch_sizes))

    def evaluate(self, bits: np.ndarray) -> np.ndarray:
        """Maps [input, element] to [output, element], by the same sums with no encryption."""
        wires = np.empty((self.wires, bits.shape[1]), np.int8)
        wires[self.inputs], wires[0] = 2 * bits.astype(np.int8) - 1, -1
        for step in self.steps:
            wires[step.targets] = _plain_results(step, wires)
        return _plain_results(self.outputs, wires) > 0


def _plain_results(step: Step, wires: np.ndarray) -> np.ndarray:
    weights = step.weights.T[..., None].astype(np.int8)
    if step.action is Action.SELECT:
        condition, a, b = wires[step.sources.T] * weights
        return np.asarray(np.where(condition > 0, a, b))
    total = step.eighths[:, None].astype(np.int8).repeat(wires.shape[1], 1)
    for sources, own in zip(step.sources.T, weights, strict=True):
        count = np.count_nonzero(own)  # the gates with an nth source are a prefix
        total[:count] += wires[sources[:count]] * own[:count]
    return np.asarray(np.where(total & 7 < 4, np.int8(1), np.int8(-1)))
