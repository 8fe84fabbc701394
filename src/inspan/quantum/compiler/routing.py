"""Dividing a sweep into segments that need no other member, with few exchanges between them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from inspan.quantum.compiler.exchanges import exchanged, local_run, plan_shears, sheared
from inspan.quantum.compiler.frame import Frame, Shard
from inspan.quantum.compiler.fusion import Run, sweep_of
from inspan.quantum.compiler.steps import ExchangeStep
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.ir.gf2 import ONE, Span, parity, set_bits

# How many runs a segment steps over in search of more. A bound keeps planning linear in time.
_LOOKAHEAD = 1024


class Router:
    """Inserts exchanges into a program, whose flips and masks are those of an unsharded state.

    Its choices do not depend on the rank, so every member plans the same exchanges.
    """

    def __init__(self, bits: int, shard: Shard, may_reorder: bool) -> None:
        """`may_reorder` is whether the initial product state can have its bits in any order."""
        identity = tuple(1 << bit for bit in range(bits))
        self.layout = Frame(identity, identity, shard)  # It maps the unsharded index's bits.
        self.is_sharded = shard.bits > 0
        self.initial_order = list(range(bits))  # the bits as they are stored at first, lowest first
        self._may_reorder = may_reorder

    def stored(self, frame: Frame) -> Frame:
        flips, reads = frame.flips, frame.reads
        if self.is_sharded:
            flips, reads = list(map(self._flip, flips)), list(map(self._mask, reads))
        return Frame(tuple(flips), tuple(reads), self.layout.shard)

    def steps(
        self, runs: Sequence[Run], required: Sequence[int] = (), preferred: Sequence[int] = ()
    ) -> Iterator[Sweep | ExchangeStep]:
        """Yields steps that apply `runs`, and leave the flips in `required` local.

        Those in `preferred` are made local where an exchange happens anyway. For the rest, the last
        sweep does the shears, so that a later exchange needs none.
        """
        if not self.is_sharded:
            yield from self._sweep(runs)
            return
        waiting = deque(runs)
        if self._may_reorder:
            self._begin(chain(_next_flips(waiting), required, preferred))
        while True:
            segment = [local_run(self.layout, self._stored_run(run)) for run in self._take(waiting)]
            if not waiting and all(map(self._is_local, required)):
                break
            yield from self._sweep(
                segment + self._shear_for(chain(_next_flips(waiting), required, preferred))
            )
            yield ExchangeStep(self.layout.local_bits)
            self.layout = exchanged(self.layout)
        if segment and (unmet := [flip for flip in preferred if not self._is_local(flip)]):
            segment += self._shear_for(unmet)
        yield from self._sweep(segment)

    def _begin(self, flips: Iterable[int]) -> None:
        """Chooses the initial layout: the bits that are flipped last become the global bits."""
        by_need = dict.fromkeys(bit for flip in flips for bit in reversed([*set_bits(flip)]))
        order = [*by_need, *(bit for bit in self.initial_order if bit not in by_need)]
        top = order[self.layout.local_bits :]
        self.initial_order.sort(key=top.__contains__)
        places = tuple(1 << self.initial_order.index(bit) for bit in range(len(order)))
        self.layout, self._may_reorder = Frame(places, places, self.layout.shard), False

    def _shear_for(self, flips: Iterable[int]) -> list[Run]:
        shears = plan_shears(self.layout, map(self._flip, flips))
        self.layout = sheared(self.layout, shears)
        return [local_run(self.layout, shear.run) for shear in shears]

    def _take(self, waiting: deque[Run]) -> list[Run]:
        """Takes the earliest runs that are local, and later ones that commute past the rest."""
        taken: list[Run] = []
        skipped: list[Run] = []
        flips, masks = Span(), Span()  # of those skipped
        while waiting and len(skipped) < _LOOKAHEAD and len(masks) < len(self.layout.flips):
            run = waiting.popleft()
            flip = 0 if run.is_phase else run.flip
            if (
                self._is_local(flip)
                and not any(parity(flip & mask) for mask in masks.basis)
                and not any(parity(other & mask) for other in flips.basis for mask in run.masks)
            ):
                taken.append(run)
                continue
            skipped.append(run)
            flips.add(flip)
            for mask in run.masks:
                masks.add(mask & ~ONE)
        waiting.extendleft(reversed(skipped))
        return taken

    def _sweep(self, runs: Sequence[Run]) -> list[Sweep]:
        return [sweep_of(runs, self.layout.local_bits)] if runs else []

    def _stored_run(self, run: Run) -> Run:
        return replace(run, flip=self._flip(run.flip), masks=tuple(map(self._mask, run.masks)))

    def _is_local(self, flip: int) -> bool:
        return self.layout.is_local(self._flip(flip))

    def _flip(self, flip: int) -> int:
        return self.layout.flip(set_bits(flip))

    def _mask(self, mask: int) -> int:
        return self.layout.read(set_bits(mask & ~ONE)) ^ mask & ONE


def _next_flips(runs: Iterable[Run]) -> Iterator[int]:
    return (run.flip for run in islice(runs, _LOOKAHEAD) if not run.is_phase)
