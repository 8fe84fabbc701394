"""Choosing which amplitudes share a member, and how to get from one choice to the next.

A member holds the indices whose top g bits spell its rank. Conditions and phases can read those
bits, so only a block whose flip changes them needs anything from another member.

There is one way to move data: an all-to-all in place, which trades those g bits for the next g, the
ports. Its pieces are contiguous, and need no packing. Before it, a few shears write into the ports
the parities that are to name the member afterwards. A shear is a controlled X, so it rides along in
the last pass of the sweep before it, on the same kernels, and the adjoint method undoes it too.
"""

from collections.abc import Iterable
from math import pi
from typing import NamedTuple

from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.fusion import Run
from inspan.quantum.compiler.rotations import Factor
from inspan.quantum.ir.gf2 import ONE, Span, parity, top_bit

_X = Factor("X", pi, None), Factor("I", -pi, None)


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

    def traded(vector: int) -> int:
        differing = (vector ^ vector >> width) & ports
        return vector ^ differing ^ differing << width

    return Frame(tuple(map(traded, frame.flips)), tuple(map(traded, frame.reads)), frame.shard)


def most_local_flips(state_bits: int, shard_bits: int) -> int:
    """How many flips, whichever they are, one exchange can make local together."""
    return state_bits - 2 * shard_bits + 1


def plan_shears(frame: Frame, flips: Iterable[int]) -> list[Shear]:
    """For an exchange that makes `flips` local: the first ones, and as many more as can be."""
    names = _naming_masks(frame, _kept_span(frame, flips))
    shears, free = [], (1 << frame.local_bits) - 1
    for port in _ports(frame):
        if not any(name & port for name in names):
            shears.append(Shear(top_bit(names[0] & free), port))
            names = list(map(shears[-1].read, names))
        names.remove(own := next(name for name in names if name & port))
        # Any basis of the names will do, and this one is left alone by the shear.
        names = [name ^ own if name & port else name for name in names]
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
    """What is to be local. An all-to-all takes away exactly g of the directions that are now."""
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


def _naming_masks(frame: Frame, span: Span) -> list[int]:
    """A basis of the masks that no flip in `span` changes."""
    basis = span.basis
    pivots = sum(map(top_bit, basis))
    free = (1 << bit for bit in range(frame.local_bits) if not pivots >> bit & 1)
    return [bit | sum(top_bit(vector) for vector in basis if vector & bit) for bit in free]
