"""Qubit remapping for sharded states: which amplitudes share a member, and how they move.

A member holds the indices whose top g bits, the global bits, equal its rank. Controls and phases
can read those bits, so only a block that flips them needs amplitudes from another member.

Data moves only by an exchange: an in-place all-to-all that swaps the global bits with the top g
local bits, the ports. Its messages are contiguous, and need no packing. Before it, a few shears
(CNOTs on the bits of the index) write into the ports the parities that are to become the global
bits. They run in the last pass of the preceding sweep, and the adjoint pass undoes them like any
other gate.
"""

from collections.abc import Iterable
from math import pi
from typing import NamedTuple

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import Run
from inspan.quantum.compiler.rotations import AxisRotation
from inspan.quantum.ir.gf2 import ONE, Span, parity, top_bit

_X = AxisRotation("X", pi, None), AxisRotation("I", -pi, None)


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
    return Frame(flips, reads, frame.shard)


def exchanged(frame: Frame) -> Frame:
    width, ports = frame.shard.bits, sum(_ports(frame))

    def swapped(vector: int) -> int:
        differing = (vector ^ vector >> width) & ports
        return vector ^ differing ^ differing << width

    return Frame(tuple(map(swapped, frame.flips)), tuple(map(swapped, frame.reads)), frame.shard)


def most_local_flips(state_bits: int, shard_bits: int) -> int:
    """The number of arbitrary flips that one exchange can always make local together."""
    return state_bits - 2 * shard_bits + 1


def plan_shears(frame: Frame, flips: Iterable[int]) -> list[Shear]:
    """The shears before an exchange that makes as many `flips` local as it can, earliest first."""
    masks = _global_masks(frame, _kept_span(frame, flips))
    shears, free = [], (1 << frame.local_bits) - 1
    for port in _ports(frame):
        if not any(mask & port for mask in masks):
            shears.append(Shear(top_bit(masks[0] & free), port))
            masks = list(map(shears[-1].read, masks))
        masks.remove(own := next(mask for mask in masks if mask & port))
        # Any basis of the global masks will do, so take one that the shear leaves unchanged.
        masks = [mask ^ own if mask & port else mask for mask in masks]
        if own != port:
            shears.append(Shear(port, own ^ port))
        free ^= port
    return shears


def local_run(frame: Frame, run: Run) -> Run:
    """`run` as the frame's shard sees it. Only phases may come with a flip that is not local."""
    select, *conditions = map(frame.local_mask, run.masks)
    flip = run.flip if frame.is_local(run.flip) else 0
    return Run(flip, (select, *filter(None, conditions)), run.factors, run.trainable)


def _ports(frame: Frame) -> list[int]:
    return [1 << bit for bit in range(frame.local_bits - frame.shard.bits, frame.local_bits)]


def _kept_span(frame: Frame, flips: Iterable[int]) -> Span:
    """The flips that are local after an exchange, which replaces exactly g local directions."""
    span, bits = Span(), len(frame.flips)
    staying, arriving = frame.local_bits - frame.shard.bits, frame.shard.bits
    # The ports come last, since they can leave without a shear.
    for candidates in flips, (1 << bit for bit in range(bits)):
        for flip in candidates:
            new = span.remainder(flip)
            if not frame.is_local(new):
                arriving -= 1
            elif new and staying:
                staying -= 1
            else:
                continue
            span.add(new)
            if not staying and not arriving:
                return span
    return span


def _global_masks(frame: Frame, span: Span) -> list[int]:
    """A basis of the masks that no flip in `span` changes."""
    basis = span.basis
    pivots = sum(map(top_bit, basis))
    free = (1 << bit for bit in range(frame.local_bits) if not pivots >> bit & 1)
    return [bit | sum(top_bit(vector) for vector in basis if vector & bit) for bit in free]
