"""A traced operation on a batch, and what is known of its results.

A signal names a bit. It holds the number of its source in its upper half, and its place there in
the lower. A source is a call, or a list of ciphertexts. Source 0 has false and true.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from inspan.core.plan_cache import cached_plans
from inspan.fhe.circuits.compiler import CircuitGenerator
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist
from inspan.fhe.circuits.stage import Instance, Stage

SOURCE_SHIFT = 32
PLACE_MASK = (1 << SOURCE_SHIFT) - 1


class Slots:
    """Numbers the bits of one lane of a batch. Inputs that are equal in every lane share a slot."""

    def __init__(self, lanes: int) -> None:
        constants = (np.full(lanes, bit, np.int64).tobytes() for bit in (FALSE, TRUE))
        self._slots: dict[Hashable, int] = {key: bit for bit, key in enumerate(constants)}
        self.inputs: dict[int, np.ndarray] = {}  # by slot, the signal in each lane

    def of_input(self, signals: np.ndarray) -> int:
        key = signals.tobytes()
        if (slot := self._slots.get(key)) is None:
            slot = self._slots[key] = len(self._slots)
            self.inputs[slot] = signals
        return slot

    def of_result(self, signal: int) -> int:
        """The slot of a bit that the first lane computes, or of a constant."""
        return signal if signal <= TRUE else self._slots.setdefault(signal, len(self._slots))

    @property
    def public(self) -> tuple[int, ...]:
        return tuple(slot for slot, signals in self.inputs.items() if signals.max() <= TRUE)


class Summary(NamedTuple):
    """What building one element of a call shows. This is how a trace comes to know ranges."""

    # For each output bit: false, true, or 2 + its number among the element's distinct results. If
    # the call only moves bits, it is the slot of an input.
    outputs: np.ndarray
    results: int  # 0 if the call only moves bits
    gates: int


class Call(NamedTuple):
    source: int
    generator: CircuitGenerator
    operands: Sequence[np.ndarray]  # [element, bit] of signals
    shape: tuple[int, ...]
    summary: Summary
    lanes: int  # the batch that it would have in a stage of its own

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def signal_count(self) -> int:
        return self.elements * self.summary.results

    def gates(self, lanes: int) -> int:
        """The size of its circuit, if its elements are spread over so many lanes."""
        return self.summary.gates * (self.elements // lanes)

    def outputs(self, elements: int) -> np.ndarray:
        """Returns [element, bit] of signals, for the first so many elements."""
        outputs, results, _ = self.summary
        firsts = (self.source << SOURCE_SHIFT) + np.arange(elements)[:, None] * results
        return np.where(outputs <= TRUE, outputs, firsts + outputs - 2)


def leading_sizes(shape: tuple[int, ...]) -> list[int]:
    """The number of elements in each run of leading axes, from all of them down to none."""
    return list(accumulate(shape, mul, initial=1))[::-1]


@cached_plans(1 << 20, weigh=lambda summary: 1024 + summary.gates // 8)
def summary_of(
    generator: CircuitGenerator,
    operands: tuple[tuple[int, ...], ...],
    public: tuple[int, ...],
    width: int,
) -> Summary:
    """Builds one element, whose operands are in slots that count up from 2."""
    netlist, end = Netlist(), max(TRUE, *map(max, operands)) + 1
    slots, results, known = tuple(range(2, end)), tuple(range(end, end + width)), set(public)
    inputs = [netlist.input(slot in known) for slot in slots]
    stage = Stage(slots, (Instance(generator, operands, results),), results)
    literals = stage.build(netlist, [inputs], False)
    numbers = {literal: slot for slot, literal in enumerate([FALSE, TRUE, *inputs])}
    if numbers.keys() >= set(literals):
        return Summary(np.array([numbers[each] for each in literals]), 0, len(netlist.nodes))
    numbers = {FALSE: FALSE, TRUE: TRUE}
    outputs = np.array([numbers.setdefault(each, len(numbers)) for each in literals])
    return Summary(outputs, len(numbers) - 2, len(netlist.nodes))
