"""Exchanges that a measurement makes, and takes back. A whole state needs none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from inspan.quantum.compiler.exchanges import exchanged, local_run, plan_shears, sheared
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import Run, sweep_of
from inspan.quantum.compiler.paulis import PauliSum, Share, sorted_terms
from inspan.quantum.compiler.steps import ExchangeStep, UnitaryStep
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import PauliWords, Wires


class Detour(NamedTuple):
    frame: Frame  # at its far end
    there: Sequence[UnitaryStep] = ()
    back: Sequence[UnitaryStep] = ()


@dataclass(frozen=True)
class Tour:
    """Detours that each go on from the last, and the terms to measure at the end of each."""

    stops: Sequence[tuple[Detour, PauliSum]]

    def __len__(self) -> int:
        return sum(len(terms) for _, terms in self.stops)


@lru_cache(maxsize=256)
def detour_for(frame: Frame, wires: Wires) -> Detour:
    """To where the flips of all `wires` are local."""
    flips = [frame.flips[wire] for wire in wires]
    return Detour(frame) if all(map(frame.is_local, flips)) else _detour(frame, flips)


@interned()
def tour_of(lists: Sequence[PauliWords], frame: Frame, share: Share) -> Tour:
    """For a share of the words of all `lists`, which are numbered through."""
    detour, terms = Detour(frame), sorted_terms(lists, frame)
    waiting = np.zeros(len(terms), bool)
    waiting[np.array_split(terms.words, share.parts)[share.part]] = True
    stops = []
    while True:
        terms = terms.select(waiting[terms.words])
        are_local = terms.flips >> frame.local_bits == 0
        stops.append((detour, terms.select(are_local)))
        if are_local.all():
            return Tour(stops)
        waiting[terms.words[are_local]] = False
        detour = _detour(detour.frame, np.unique(terms.flips[~are_local]).tolist())
        terms = sorted_terms(lists, detour.frame)


def _detour(frame: Frame, flips: Sequence[int]) -> Detour:
    def swept(runs: Sequence[Run]) -> list[UnitaryStep]:
        return [sweep_of(runs, frame.local_bits)] if runs else []

    shears, step = plan_shears(frame, flips), ExchangeStep(frame.local_bits)
    runs = [local_run(frame, shear.run) for shear in shears]
    return Detour(
        exchanged(sheared(frame, shears)), [*swept(runs), step], [step, *swept(runs[::-1])]
    )
