"""Where each wire lives in the index of the stored state.

X, CNOT and SWAP only permute basis states, by a map that is linear in the bits of the index. The
engine records that map instead of moving amplitudes, so these gates cost nothing. Later gates and
measurements are translated through it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inspan.quantum.ir.circuit import Gate
from inspan.quantum.ir.gf2 import ONE, parity


class Shard(NamedTuple):
    """The amplitudes whose index has `rank` in its top `bits`. The other bits are local."""

    bits: int = 0
    rank: int = 0


UNSHARDED = Shard()


@dataclass(frozen=True)
class Frame:
    flips: Sequence[int]  # XOR an index with flips[wire] to flip that wire alone
    reads: Sequence[int]  # the mask that reads a wire's value from an index
    shard: Shard = UNSHARDED  # the part of the state that this member holds
    slab_bits: int = 0  # so many of the top local bits number the slabs of a shard

    @property
    def local_bits(self) -> int:
        return len(self.flips) - self.shard.bits

    def is_local(self, flip: int) -> bool:
        """Whether `flip` leads from one amplitude of the shard to another."""
        return not flip >> self.local_bits

    def is_in_slab(self, flip: int) -> bool:
        return self.is_local(flip << self.slab_bits)

    def slabs(self) -> Iterator["Frame"]:
        """Frames whose `local_mask` takes a shard's masks to those of each slab."""
        for slab in range(1 << self.slab_bits):
            bits, rank = self.shard.bits + self.slab_bits, self.shard.rank << self.slab_bits | slab
            yield Frame(self.flips, self.reads, Shard(bits, rank))

    def local_mask(self, mask: int) -> int:
        """The mask that reads the same from an index within the shard."""
        bits = self.local_bits
        return mask & (ONE | (1 << bits) - 1) ^ ONE * parity(mask >> bits & self.shard.rank)

    def flip(self, wires: Iterable[int]) -> int:
        return _xor(self.flips, wires)

    def read(self, wires: Iterable[int], value: int = 0) -> int:
        """The mask that reads 0 where the parity of `wires` is `value`."""
        return _xor(self.reads, wires) ^ (ONE * value)

    @property
    def origin(self) -> int:
        """The index of |0…0>."""
        return self.flip(wire for wire, mask in enumerate(self.reads) if mask & ONE)


class MovingFrame(Frame):
    """A frame that X, CNOT and SWAP gates update in place. Wire w starts at bit `bits[w]`."""

    flips: list[int]
    reads: list[int]

    def __init__(self, bits: Sequence[int]) -> None:
        super().__init__([1 << bit for bit in bits], [1 << bit for bit in bits])

    def x(self, wire: int) -> None:
        self.reads[wire] ^= ONE

    def cnot(self, control: int, value: int, target: int) -> None:
        self.reads[target] ^= self.read([control], 1 - value)
        self.flips[control] ^= self.flips[target]

    def swap(self, first: int, second: int) -> None:
        for table in (self.flips, self.reads):
            table[first], table[second] = table[second], table[first]

    def snapshot(self) -> Frame:
        return Frame(tuple(self.flips), tuple(self.reads))


def is_linear(gate: Gate) -> bool:
    """Whether the frame takes the gate."""
    kinds = ("PauliX", 0), ("PauliX", 1), ("SWAP", 0)
    return (gate.name, len(gate.controls)) in kinds and not gate.conditional


def _xor(table: Sequence[int], wires: Iterable[int]) -> int:
    total = 0
    for wire in wires:
        total ^= table[wire]
    return total
