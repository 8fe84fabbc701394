"""Gate fusion: merges rotations into as few blocks as their commutation allows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from inspan.quantum.compiler.rotations import (
    OVERLAPS_PER_RUN,
    PARAMETERS_PER_PAIR,
    AxisRotation,
    Rotations,
)
from inspan.quantum.compiler.sweep import (
    MAX_TERMS_PER_BLOCK,
    Block,
    PairBlock,
    PhaseBlock,
    Sweep,
    reads_of,
)
from inspan.quantum.ir.gf2 import ONE, Span, parity

# One thread multiplies out a run, so a long one would hold up the others.
MAX_RUN_LENGTH = 24
_MAX_OPEN_RUNS = 64
# A phase block needs a sine and a cosine for each amplitude, which costs as much as a few pairs.
_MIN_RUNS_PER_PHASE_BLOCK = 4
# Each condition of a run doubles its number of terms in a phase block.
_MAX_PHASE_CONDITIONS = 2


@dataclass
class Run:
    """Rotations on the same pairs of amplitudes, which multiply to one 2 × 2 matrix."""

    flip: int  # a run of phases may have 0, which keeps it from being a pair block
    masks: tuple[int, ...]  # the first orders a pair, and the rest are conditions
    factors: list[AxisRotation] = field(default_factory=list)
    trainable: bool = False
    ancilla: int = 0  # as for a pair block

    @property
    def reads(self) -> tuple[int, ...]:
        return reads_of(self.flip, self.masks, self.ancilla)

    @property
    def is_phase(self) -> bool:
        diagonal = all(factor.axis in "IZ" for factor in self.factors)
        return diagonal and len(self.masks) - 1 <= _MAX_PHASE_CONDITIONS

    @property
    def axis(self) -> str | None:
        axes = {factor.axis for factor in self.factors}
        return axes.pop() if len(axes) == 1 else None


def commute(flip: int, masks: Sequence[int], other_flip: int, other_masks: Sequence[int]) -> bool:
    """True if neither block changes what the other reads."""
    for mask in masks:
        if (mask & other_flip).bit_count() & 1:
            return False
    for mask in other_masks:  # noqa: SIM110  (planning spends most of its time here)
        if (mask & flip).bit_count() & 1:
            return False
    return True


def _are_disjoint(masks: Sequence[int], other_masks: Sequence[int]) -> bool:
    """True if two runs have opposite conditions, so that they share no amplitude."""
    return any(condition ^ ONE in other_masks[1:] for condition in masks[1:])


class Fuser:
    """Takes rotations in the order in which they act, and joins them into runs."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        # Runs that commute with everything after them, so that a new rotation may still join them.
        self._open: dict[tuple[int, tuple[int, ...]], Run] = {}

    def __len__(self) -> int:
        return len(self.runs)

    def add(
        self,
        flip: int,
        masks: tuple[int, ...],
        factor: AxisRotation,
        trainable: bool,
        ancilla: int = 0,
    ) -> None:
        run = self._open.get((flip, masks))
        if run is None or len(run.factors) == MAX_RUN_LENGTH:
            recent = list(self._open.items())[-_MAX_OPEN_RUNS:]
            reads = reads_of(flip, masks, ancilla)
            self._open = {
                key: other
                for key, other in recent
                if commute(flip, reads, other.flip, other.reads)
                or (flip == other.flip and _are_disjoint(masks, other.masks))
            }
            run = self._open[flip, masks] = Run(flip, masks, ancilla=ancilla)
            self.runs.append(run)
        run.factors.append(factor)
        run.trainable |= trainable


def sweep_of(runs: Sequence[Run], bits: int) -> Sweep:
    groups = list(_gather_phases(runs))
    pairs = [group for group in groups if isinstance(group, Run)]
    blocks: list[Block] = []
    terms: list[list[AxisRotation]] = []
    pairs_placed = 0
    for group in groups:
        if isinstance(group, Run):
            at = PARAMETERS_PER_PAIR * pairs_placed, OVERLAPS_PER_RUN * pairs_placed
            blocks.append(
                PairBlock(group.flip, group.masks, group.trainable, *at, group.axis, group.ancilla)
            )
            pairs_placed += 1
            continue
        expansion = _expand(group)
        masks, trainable = tuple(expansion), any(run.trainable for run in group)
        for first in range(0, len(masks), MAX_TERMS_PER_BLOCK):
            term = len(terms) + first
            at = PARAMETERS_PER_PAIR * len(pairs) + term, OVERLAPS_PER_RUN * len(pairs) + term
            blocks.append(PhaseBlock(masks[first : first + MAX_TERMS_PER_BLOCK], trainable, *at))
        terms += expansion.values()
    return Sweep(bits, tuple(blocks), Rotations.of([run.factors for run in pairs], terms))


def _gather_phases(runs: Sequence[Run]) -> Iterator[Run | list[Run]]:
    """Holds diagonal runs back for as long as they commute with what follows, to merge them."""
    held: list[Run] = []
    read = Span()

    def release() -> Sequence[Run | list[Run]]:
        are_pairs = len(held) < _MIN_RUNS_PER_PHASE_BLOCK and all(run.flip for run in held)
        return held if are_pairs else [held]

    for run in runs:
        if run.is_phase:
            held.append(run)
            for mask in run.masks:
                read.add(mask & ~ONE)
            continue
        if any(parity(run.flip & mask) for mask in read.basis):
            yield from release()
            held, read = [], Span()
        yield run
    yield from release()


def _expand(runs: Sequence[Run]) -> dict[int, list[AxisRotation]]:
    """The runs' phases as a sum over masks. A condition c is the projector (1 + (-1)^c) / 2."""
    terms = defaultdict(list)
    for run in runs:
        select, *conditions = run.masks
        products = [0]
        for condition in conditions:
            products += [product ^ condition for product in products]
        for factor in run.factors:
            for product in products:
                mask = product ^ select if factor.axis == "Z" else product
                scale = (-factor.scale if mask & ONE else factor.scale) / len(products)
                terms[mask & ~ONE].append(factor._replace(scale=scale))
    return terms
