"""Temporary qubit remappings, which make an observable's flips local to a shard.

Each is undone after the measurement. An unsharded state needs none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inspan.core.plan_cache import cached_plans
from inspan.quantum.compiler.exchanges import (
    MIN_PIPELINED_FLIPS,
    exchange_step,
    exchanged,
    local_run,
    plan_shears,
    sheared,
)
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import Run, sweep_of
from inspan.quantum.compiler.paulis import PauliSum, Share, sorted_terms
from inspan.quantum.compiler.steps import UnitaryStep
from inspan.quantum.compiler.tiling import FLIPS_IN_A_PASS
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import PauliWords, Wires


class Remapping(NamedTuple):
    frame: Frame  # after the forward steps
    forward: Sequence[UnitaryStep] = ()
    reverse: Sequence[UnitaryStep] = ()


@dataclass(frozen=True)
class ReadoutPlan:
    """Successive remappings, each with the terms that are local after it."""

    stages: Sequence[tuple[Remapping, PauliSum]]

    def __len__(self) -> int:
        return sum(len(terms) for _, terms in self.stages)


def is_measured_in_a_copy(remapping: Remapping, terms: PauliSum) -> bool:
    """Whether one pass can turn a remapped copy of ψ into its image under the last stage's terms.

    The copy needs no memory but the image's, and ψ itself then has no way back to make.
    """
    return bool(remapping.forward) and len(np.unique(terms.flips)) <= FLIPS_IN_A_PASS


@cached_plans(256)
def remapping_for(frame: Frame, wires: Wires) -> Remapping:
    """A remapping after which the flips of all `wires` are local."""
    flips = [frame.flips[wire] for wire in wires]
    return Remapping(frame) if all(map(frame.is_local, flips)) else _remapping(frame, flips)


@interned()
def readout_plan(lists: Sequence[PauliWords], frame: Frame, share: Share) -> ReadoutPlan:
    """Plans a share of the words of all `lists`, which are numbered consecutively."""
    remapping, terms = Remapping(frame), sorted_terms(lists, frame)
    waiting = np.zeros(len(terms), bool)
    waiting[np.array_split(terms.words, share.parts)[share.part]] = True
    stages = []
    while True:
        terms = terms.select(waiting[terms.words])
        are_local = terms.flips >> frame.local_bits == 0
        stages.append((remapping, terms.select(are_local)))
        if are_local.all():
            return ReadoutPlan(
                list(_by_slabs(stages)) if frame.slab_bits and stages[1:] else stages
            )
        waiting[terms.words[are_local]] = False
        remapping = _remapping(remapping.frame, np.unique(terms.flips[~are_local]).tolist())
        terms = sorted_terms(lists, remapping.frame)


def _by_slabs(stages: Sequence[tuple[Remapping, PauliSum]]) -> Iterator[tuple[Remapping, PauliSum]]:
    """Stages are measured last first. So terms within slabs get to follow an exchange at once."""
    for remapping, terms in stages:
        frame = remapping.frame
        stay = terms.flips >> frame.local_bits - frame.slab_bits == 0
        flips = np.unique(terms.flips[stay])
        if terms is stages[-1][1] and is_measured_in_a_copy(remapping, terms):
            yield remapping, terms.with_slabs(frame) if stay.all() else terms
        elif stay.all() or len(flips) >= MIN_PIPELINED_FLIPS:
            # The pass for the other terms has room for more, which may save the slabs a pass.
            room = -len(np.unique(terms.flips[~stay])) % FLIPS_IN_A_PASS
            if (moved := min(room, len(flips) - MIN_PIPELINED_FLIPS)) > 0:
                stay &= terms.flips < flips[-moved]
            yield remapping, terms.select(~stay)
            yield Remapping(frame), terms.select(stay).with_slabs(frame)
        else:
            yield remapping, terms


def _remapping(frame: Frame, flips: Sequence[int]) -> Remapping:
    def swept(runs: Sequence[Run]) -> list[UnitaryStep]:
        return [sweep_of(runs, frame.local_bits)] if runs else []

    shears, step = plan_shears(frame, flips), exchange_step(frame)
    runs = [local_run(frame, shear.run) for shear in shears]
    return Remapping(
        exchanged(sheared(frame, shears)), [*swept(runs), step], [step, *swept(runs[::-1])]
    )
