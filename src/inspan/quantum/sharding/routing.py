"""Dividing a sweep into legs that need no other member, with few exchanges between them."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from inspan.quantum.bits import ONE, Span, parity, set_bits
from inspan.quantum.frame import Frame, Shard
from inspan.quantum.fusion import Run, sweep_of
from inspan.quantum.sharding.exchanges import local_run, plan_exchange
from inspan.quantum.steps import ExchangeStep
from inspan.quantum.sweep import Sweep

# How many runs a leg steps over in search of more. A bound keeps planning linear in time.
_LOOKAHEAD = 1024


class Router:
    """Follows a program. Flips and masks come to it as if the state were whole.

    Its choices do not depend on the rank, so every member plans the same exchanges.
    """

    def __init__(self, bits: int, shard: Shard) -> None:
        identity = tuple(1 << bit for bit in range(bits))
        self.layout = Frame(identity, identity, shard)  # its wires are the bits of the whole index
        self.is_sharded = shard.bits > 0

    def stored(self, frame: Frame) -> Frame:
        flips, reads = frame.flips, frame.reads
        if self.is_sharded:
            flips, reads = list(map(self._flip, flips)), list(map(self._mask, reads))
        return Frame(tuple(flips), tuple(reads), self.layout.shard)

    def steps(
        self, runs: Sequence[Run], next_flips: Sequence[int]
    ) -> Iterator[Sweep | ExchangeStep]:
        """They carry out `runs`, and leave `next_flips` local."""
        if not self.is_sharded:
            yield from self._sweep(runs)
            return
        waiting = deque(runs)
        while True:
            leg = [local_run(self.layout, self._stored_run(run)) for run in self._take(waiting)]
            if not waiting and all(map(self._is_local, next_flips)):
                yield from self._sweep(leg)
                return
            soon = (run.flip for run in islice(waiting, _LOOKAHEAD) if not run.is_phase)
            exchange = plan_exchange(self.layout, map(self._flip, chain(soon, next_flips)))
            yield from self._sweep(leg + [local_run(self.layout, s.run) for s in exchange.shears])
            yield ExchangeStep(self.layout.local_bits)
            self.layout = exchange.after(self.layout)

    def _take(self, waiting: deque[Run]) -> list[Run]:
        """The earliest runs that are local, and later ones that may overtake the rest."""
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
