"""Qubit remapping for sharded states: which amplitudes share a member, and how they move.

A member holds the indices whose top g bits, the global bits, equal its rank. Controls and phases
can read those bits, so only a block that flips them needs amplitudes from another member.

Data moves only by an exchange: an in-place all-to-all that swaps the global bits with the top g
local bits, the ports. Its messages are contiguous, and need no packing. Before it, a few shears
(CNOTs on the bits of the index) write into the ports the parities that are to become the global
bits. They run in the last pass of the preceding sweep, and the adjoint pass undoes them like any
other gate.

A large shard is exchanged in slabs, so that a sweep can work on one while another is under way.
The top local bits then number the slabs, and the ports lie below them. More shears can write
into those top bits some parities that the next blocks leave alone.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import pi
from typing import NamedTuple

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import Run, sweep_of
from inspan.quantum.compiler.rotations import AxisRotation
from inspan.quantum.compiler.steps import ExchangeStep, SlabSweep
from inspan.quantum.compiler.sweep import Block, PairBlock, Sweep
from inspan.quantum.ir.gf2 import ONE, Span, parity, top_bit

_X = AxisRotation("X", pi, None), AxisRotation("I", -pi, None)
# Fewer flips after an exchange hide less of it than the pass that their slabs may cost.
MIN_PIPELINED_FLIPS = 16


class Shear(NamedTuple):
    """Toggles one local bit of each index from which `mask` reads 1."""

    bit: int
    mask: int

    @property
    def run(self) -> Run:
        return Run(self.bit, (self.bit, self.mask ^ ONE), list(_X))

    def flip(self, flip: int) -> int:
        return flip ^ self.bit * parity(flip & self.mask)

    def read(self, mask: int) -> int:
        return mask ^ self.mask if mask & self.bit else mask


def sheared(frame: Frame, shears: Iterable[Shear]) -> Frame:
    flips, reads = tuple(frame.flips), tuple(frame.reads)
    for shear in shears:
        flips, reads = tuple(map(shear.flip, flips)), tuple(map(shear.read, reads))
    return replace(frame, flips=flips, reads=reads)


def exchanged(frame: Frame) -> Frame:
    width, ports = frame.shard.bits + frame.slab_bits, sum(_ports(frame))

    def swapped(vector: int) -> int:
        differing = (vector ^ vector >> width) & ports
        return vector ^ differing ^ differing << width

    flips, reads = tuple(map(swapped, frame.flips)), tuple(map(swapped, frame.reads))
    return replace(frame, flips=flips, reads=reads)


def most_local_flips(state_bits: int, shard_bits: int) -> int:
    """The number of arbitrary flips that one exchange can always make local together."""
    return state_bits - 2 * shard_bits + 1


def plan_shears(frame: Frame, flips: Iterable[int], into_slabs: bool = False) -> list[Shear]:
    """The shears before an exchange that makes as many `flips` local as it can, earliest first.

    With `into_slabs`, the earliest of those also stay within a slab.
    """
    ports, staying = _ports(frame), frame.local_bits - frame.shard.bits
    tops = [1 << bit for bit in range(frame.local_bits - frame.slab_bits, frame.local_bits)]
    # The ports come last, since they can leave without a shear. If the slabs are to stay as they
    # are, their bits come first, so that no shear need cross them.
    units = sorted((1 << bit for bit in range(len(frame.flips))), key=ports.__contains__)
    candidates = [*flips, *([] if into_slabs else tops), *units]
    shears = _shears_into(
        frame, ports, _global_masks(frame, _kept_span(frame, candidates, staying))
    )
    if into_slabs:
        kept = _kept_span(frame, candidates, staying - frame.slab_bits).basis
        for shear in shears:
            kept, candidates = list(map(shear.flip, kept)), list(map(shear.flip, candidates))
        # The earliest flips that leave get no slab's bit, so they are in a slab when they return.
        leaving = Span()
        for flip in candidates:
            if (direction := flip & sum(ports)) not in leaving:
                leaving.add(direction)
                kept.append(flip)
        shears += _shears_into(frame, tops, _global_masks(frame, Span(kept)), sum(ports))
    return shears


def local_run(frame: Frame, run: Run, in_slab: bool = False) -> Run:
    """`run` as the frame's shard sees it. Only phases may have a flip that leaves it, or a slab."""
    select, *conditions = map(frame.local_mask, run.masks)
    stays = frame.is_in_slab(run.flip) if in_slab else frame.is_local(run.flip)
    return Run(run.flip * stays, (select, *filter(None, conditions)), run.factors, run.trainable)


def exchange_step(frame: Frame) -> ExchangeStep:
    return ExchangeStep(frame.local_bits, frame.slab_bits)


def slab_sweep(frame: Frame, runs: Sequence[Run]) -> SlabSweep | None:
    """The slabs' sweeps have the parameters of the whole, and their overlaps add up to its own."""
    if not runs:
        return None
    sweep = sweep_of(runs, frame.local_bits)

    def within(slab: Frame, block: Block) -> Block:
        first, *others = map(slab.local_mask, block.masks)
        is_pair = isinstance(block, PairBlock)
        return block._replace(masks=(first, *(filter(None, others) if is_pair else others)))

    slabs = (
        Sweep(slab.local_bits, tuple(within(slab, each) for each in sweep.blocks), sweep.rotations)
        for slab in frame.slabs()
    )
    return SlabSweep(sweep, tuple(slabs))


def _ports(frame: Frame) -> list[int]:
    end = frame.local_bits - frame.slab_bits
    return [1 << bit for bit in range(end - frame.shard.bits, end)]


def _shears_into(frame: Frame, targets: list[int], masks: list[int], fixed: int = 0) -> list[Shear]:
    """Makes the `targets` read a basis of the `masks`, and leaves the `fixed` bits alone."""
    shears, free = [], ((1 << frame.local_bits) - 1) & ~fixed
    for target in targets:
        if not any(mask & target for mask in masks):
            bits = masks[0] & free  # A shear within a slab can join a pipelined sweep.
            shears.append(Shear(top_bit(bits % (2 * _ports(frame)[-1]) or bits), target))
            masks = list(map(shears[-1].read, masks))
        masks.remove(own := next(mask for mask in masks if mask & target))
        # Any basis of the masks will do, so take one that the shear leaves unchanged.
        masks = [mask ^ own if mask & target else mask for mask in masks]
        if own != target:
            shears.append(Shear(target, own ^ target))
        free ^= target
    return shears


def _kept_span(frame: Frame, flips: Iterable[int], staying: int) -> Span:
    """The earliest flips that span all g arriving directions, and `staying` local ones."""
    span, arriving = Span(), frame.shard.bits
    for flip in flips:
        new = span.remainder(flip)
        if not frame.is_local(new):
            arriving -= 1
        elif new and staying:
            staying -= 1
        else:
            continue
        span.add(new)
        if not staying and not arriving:
            break
    return span


def _global_masks(frame: Frame, span: Span) -> list[int]:
    """A basis of the masks that no flip in `span` changes."""
    basis = span.basis
    pivots = sum(map(top_bit, basis))
    free = (1 << bit for bit in range(frame.local_bits) if not pivots >> bit & 1)
    return [bit | sum(top_bit(vector) for vector in basis if vector & bit) for bit in free]
