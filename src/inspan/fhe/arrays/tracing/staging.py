"""Joining traced calls into stages, each of which is one circuit on one batch.

A stage splits the elements of each of its calls evenly among its lanes. All lanes must be wired
alike, and read nothing that another computes. Then only one is planned, and they are the batch.
A call that mixes lanes either leaves its stage fewer of them, or starts the next stage.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inspan.fhe.arrays.storage import grouped
from inspan.fhe.arrays.tracing.calls import PLACE_MASK, SOURCE_SHIFT, Call, Slots, leading_sizes
from inspan.fhe.circuits.netlist import FALSE
from inspan.fhe.circuits.stage import MAX_GATES, Instance, Stage

# The gates that may be planned only to fuse calls or to fold constants. They take about a second.
MAX_UNROLLED = 1 << 15


class Batch(NamedTuple):
    """A stage with its signals, each as [lane, bit]. Its inputs are `public` and then `secret`."""

    stage: Stage
    public: np.ndarray
    secret: np.ndarray
    outputs: np.ndarray


def batches_of(calls: Sequence[Call], results: np.ndarray) -> list[Batch]:
    """Returns the stages that compute the signals `results`, in order."""
    calls = live_calls(calls, results)
    strides = np.zeros(calls[-1].source + 2 if calls else 0, np.int64)
    strides[[call.source for call in calls]] = [call.signal_count for call in calls]
    groups = list(_groups(calls, strides, MAX_UNROLLED))
    if len(groups) > 1:  # unrolling only parts would gain too little to pay for its planning
        groups = list(_groups(calls, strides, 0))
    needs, batches = Needs(calls), []
    needs.add(results)
    for group in reversed(groups):
        batches.append(batch_of(group.calls, group.lanes, needs))
        needs.add(batches[-1].secret)
    return batches[::-1]


def live_calls(calls: Sequence[Call], results: np.ndarray) -> list[Call]:
    live = sources_of(results)
    for call in reversed(calls):
        if call.source in live:
            live.update(*map(sources_of, call.operands))
    return [call for call in calls if call.source in live]


def sources_of(signals: np.ndarray) -> set[int]:
    return set(np.unique(signals >> SOURCE_SHIFT).tolist())


def by_source(signals: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each source, with the flat positions of its signals and their places in it."""
    flat = signals.ravel()
    for source, positions in grouped(flat >> SOURCE_SHIFT):
        yield source, positions, flat[positions] & PLACE_MASK


class Needs:
    """Which results of each call must leave their stage."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._flags = {call.source: np.zeros(call.signal_count, bool) for call in calls}

    def add(self, signals: np.ndarray) -> None:
        for source, _, places in by_source(signals):
            if source in self._flags:
                self._flags[source][places] = True

    def signals(self, call: Call, lanes: int) -> np.ndarray:
        """Returns [lane, bit], with each bit that any lane needs."""
        flags = self._flags[call.source].reshape(lanes, -1)
        firsts = (call.source << SOURCE_SHIFT) + np.arange(lanes)[:, None] * flags.shape[1]
        return np.asarray(firsts + np.flatnonzero(flags.any(0)))


def batch_of(calls: Sequence[Call], lanes: int, needs: Needs) -> Batch:
    slots, own, instances = Slots(lanes), {call.source for call in calls}, []

    def slots_of(operand: np.ndarray) -> Iterator[tuple[int, ...]]:
        columns = operand.reshape(lanes, -1).T
        numbers = [
            slots.of_result(first) if first >> SOURCE_SHIFT in own else slots.of_input(columns[at])
            for at, first in enumerate(columns[:, 0].tolist())
        ]
        return map(tuple, np.reshape(numbers, (-1, operand.shape[1])).tolist())

    for call in calls:
        operands = zip(*map(slots_of, call.operands), strict=True)
        for words, row in zip(operands, call.outputs(call.elements // lanes).tolist(), strict=True):
            instances.append(Instance(call.generator, words, tuple(map(slots.of_result, row))))
    outputs = np.hstack([needs.signals(call, lanes) for call in calls])
    # An evaluator takes the batch from the operands, so there must be one bit at least.
    columns = {FALSE: np.full(lanes, FALSE)} | slots.inputs
    public = FALSE, *slots.public
    secret = sorted(columns.keys() - public)
    is_small = sum(call.gates(lanes) for call in calls) <= MAX_UNROLLED
    stage = Stage(
        (*public, *secret),
        tuple(instances),
        tuple(map(slots.of_result, outputs[0].tolist())),
        is_small and any(call.generator.has_shallow_form for call in calls),
    )
    signals = np.stack([columns[slot] for slot in stage.inputs], 1)
    return Batch(stage, signals[:, : len(public)], signals[:, len(public) :], outputs)


class _Group(NamedTuple):
    calls: list[Call]
    lanes: int
    gates: int
    apart: int  # the gates if each call were a stage


def _groups(calls: Sequence[Call], strides: np.ndarray, allowance: int) -> Iterator[_Group]:
    group = None
    for call in calls:
        if group and (larger := _extended(group, call, strides, allowance)):
            group = larger
            continue
        if group:
            yield group
        group = _Group([call], call.lanes, call.gates(call.lanes), call.gates(call.lanes))
    if group:
        yield group


def _extended(group: _Group, call: Call, strides: np.ndarray, allowance: int) -> _Group | None:
    """Adds a call with as many lanes as can stay, unless that unrolls too much."""
    apart = group.apart + call.gates(call.lanes)
    choices = {math.gcd(group.lanes, call.lanes, size) for size in leading_sizes(call.shape)}
    for lanes in sorted(choices, reverse=True):
        gates = group.gates * (group.lanes // lanes) + call.gates(lanes)
        if gates > min(allowance + 2 * apart, MAX_GATES):
            break
        if all(_is_alike(each, lanes, group.calls[0].source, strides) for each in call.operands):
            group.calls.append(call)
            return _Group(group.calls, lanes, gates, apart)
    return None


def _is_alike(operand: np.ndarray, lanes: int, first_source: int, strides: np.ndarray) -> bool:
    """Whether each lane reads of the stage's own results just what the first does, shifted."""
    signals = operand.reshape(lanes, -1)
    sources = signals >> SOURCE_SHIFT
    steps = np.where(sources >= first_source, strides.take(sources, mode="clip"), 0) // lanes
    expected = signals[0] + np.arange(lanes)[:, None] * steps[0]
    return bool(np.where(steps[0] > 0, signals == expected, steps == 0).all())
