"""Dividing a sweep into segments that need no other member, with few exchanges between them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from inspan.quantum.compiler.exchanges import (
    MIN_PIPELINED_FLIPS,
    Shear,
    exchange_step,
    exchanged,
    local_run,
    plan_shears,
    sheared,
    slab_sweep,
)
from inspan.quantum.compiler.frame import Frame, Shard
from inspan.quantum.compiler.fusion import Run, sweep_of
from inspan.quantum.compiler.steps import ExchangeStep, PipelinedStep
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.compiler.tiling import FLIPS_IN_A_PASS, TileShape, tile_blocks
from inspan.quantum.ir.gf2 import ONE, Span, parity, set_bits

# How many runs a segment steps over in search of more. A bound keeps planning linear in time.
_LOOKAHEAD = 1024
# Slabs of a smaller shard would cross a fast link in less time than a collective takes to start.
MIN_BITS_FOR_SLABS = 26
# Each bit halves the part of an exchange that no pass hides, but takes a direction from the passes.
_SLAB_BITS = 2
# Passes are counted as on a GPU, whose tiles have so many of the lowest bits beside their flips.
_LOWEST_BITS = 3


class Router:
    """Inserts exchanges into a program, whose flips and masks are those of an unsharded state.

    Its choices do not depend on the rank, so every member plans the same exchanges.
    """

    def __init__(self, bits: int, shard: Shard, may_reorder: bool) -> None:
        """`may_reorder` is whether the initial product state can have its bits in any order."""
        identity = tuple(1 << bit for bit in range(bits))
        self.is_sharded = shard.bits > 0
        has_slabs = bits - shard.bits >= max(MIN_BITS_FOR_SLABS, shard.bits + _SLAB_BITS)
        # It maps the unsharded index's bits.
        self.layout = Frame(identity, identity, shard, _SLAB_BITS * (self.is_sharded and has_slabs))
        self.initial_order = list(range(bits))  # the bits as they are stored at first, lowest first
        self._may_reorder = may_reorder

    def stored(self, frame: Frame) -> Frame:
        flips, reads = frame.flips, frame.reads
        if self.is_sharded:
            flips = list(map(self._flip, flips))
            reads = [_stored_mask(self.layout, mask) for mask in reads]
        return replace(self.layout, flips=tuple(flips), reads=tuple(reads))

    def steps(
        self, runs: Sequence[Run], required: Sequence[int] = (), preferred: Sequence[int] = ()
    ) -> Iterator[Sweep | ExchangeStep | PipelinedStep]:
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
            taken = self._take(waiting, self.layout.is_local)
            if not waiting and all(map(self._is_local, required)):
                break
            is_pipelined = self.layout.slab_bits > 0 and len(waiting) >= MIN_PIPELINED_FLIPS
            flips = map(self._flip, chain(_next_flips(waiting), required, preferred))
            shears = plan_shears(self.layout, flips, is_pipelined)
            taken, last = self._cut(taken, shears) if is_pipelined else (taken, [])
            yield from self._sweep(self._local(taken) + self._shear(shears))
            before = slab_sweep(self.layout, self._local(last, in_slab=True))
            self.layout = layout = exchanged(self.layout)
            if is_pipelined:
                after = slab_sweep(layout, self._after_exchange(waiting, required, preferred))
                yield PipelinedStep(layout.local_bits, layout.slab_bits, before, after)
            else:
                yield exchange_step(layout)
        if taken:
            yield from self._sweep(self._local(taken) + self._shear(self._last_shears(preferred)))

    def _cut(self, runs: list[Run], shears: Sequence[Shear]) -> tuple[list[Run], list[Run]]:
        """The runs before the shears, and those that follow them within the slabs.

        More of the latter hide more of the exchange, but never as much as a further pass costs.
        """
        layouts = self.layout, sheared(self.layout, shears)
        shape = TileShape(self.layout.local_bits, FLIPS_IN_A_PASS + _LOWEST_BITS, _LOWEST_BITS)

        def passes(cut: tuple[list[Run], list[Run]]) -> int:
            first, last = (
                [_stored(layout, replace(run, flip=0) if run.is_phase else run) for run in own]
                for layout, own in zip(layouts, cut, strict=True)
            )
            sweeps = first + [shear.run for shear in shears], last
            return sum(1 for sweep in sweeps for _ in tile_blocks(sweep, shape))

        limits = self.layout.local_bits, FLIPS_IN_A_PASS  # The first wins a tie.
        return min((self._cut_at(limit, runs, shears) for limit in limits), key=passes)

    def _cut_at(
        self, most_flips: int, runs: list[Run], shears: Sequence[Shear]
    ) -> tuple[list[Run], list[Run]]:
        span = Span()

        def stays(flip: int) -> bool:
            for shear in shears:
                flip = shear.flip(flip)
            fits = len(span) < most_flips or flip in span
            if is_taken := fits and self.layout.is_in_slab(flip):
                span.add(flip)
            return is_taken

        backwards = deque(reversed(runs))
        last = self._take(backwards, stays)
        return list(reversed(backwards)), last[::-1]

    def _after_exchange(
        self, waiting: deque[Run], required: Sequence[int], preferred: Sequence[int]
    ) -> list[Run]:
        runs = self._local(self._take(waiting, self.layout.is_in_slab), in_slab=True)
        if not waiting and all(map(self._is_local, required)):
            shears = self._last_shears(preferred)
            if all(self.layout.is_in_slab(shear.bit) for shear in shears):
                runs += self._shear(shears)
        return runs

    def _begin(self, flips: Iterable[int]) -> None:
        """Chooses the initial layout: the bits that are flipped last become the global bits."""
        by_need = dict.fromkeys(bit for flip in flips for bit in reversed([*set_bits(flip)]))
        order = [*by_need, *(bit for bit in self.initial_order if bit not in by_need)]
        top = order[self.layout.local_bits :]
        self.initial_order.sort(key=top.__contains__)
        places = tuple(1 << self.initial_order.index(bit) for bit in range(len(order)))
        self.layout, self._may_reorder = replace(self.layout, flips=places, reads=places), False

    def _local(self, runs: Iterable[Run], in_slab: bool = False) -> list[Run]:
        return [local_run(self.layout, _stored(self.layout, run), in_slab) for run in runs]

    def _last_shears(self, preferred: Sequence[int]) -> list[Shear]:
        unmet = [self._flip(flip) for flip in preferred if not self._is_local(flip)]
        return plan_shears(self.layout, unmet) if unmet else []

    def _shear(self, shears: Sequence[Shear]) -> list[Run]:
        self.layout = sheared(self.layout, shears)
        return [local_run(self.layout, shear.run) for shear in shears]

    def _take(self, waiting: deque[Run], stays: Callable[[int], bool]) -> list[Run]:
        """Takes the earliest runs whose flips stay, and later ones that commute past the rest."""
        taken: list[Run] = []
        skipped: list[Run] = []
        flips, masks = Span(), Span()  # of those skipped
        while waiting and len(skipped) < _LOOKAHEAD and len(masks) < len(self.layout.flips):
            run = waiting.popleft()
            flip = 0 if run.is_phase else run.flip
            if (
                not any(parity(flip & mask) for mask in masks.basis)
                and not any(parity(other & mask) for other in flips.basis for mask in run.masks)
                and stays(self._flip(flip))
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

    def _is_local(self, flip: int) -> bool:
        return self.layout.is_local(self._flip(flip))

    def _flip(self, flip: int) -> int:
        return self.layout.flip(set_bits(flip))


def _stored(layout: Frame, run: Run) -> Run:
    masks = tuple(_stored_mask(layout, mask) for mask in run.masks)
    return replace(run, flip=layout.flip(set_bits(run.flip)), masks=masks)


def _stored_mask(layout: Frame, mask: int) -> int:
    return layout.read(set_bits(mask & ~ONE)) ^ mask & ONE


def _next_flips(runs: Iterable[Run]) -> Iterator[int]:
    return (run.flip for run in islice(runs, _LOOKAHEAD) if not run.is_phase)
