"""Linear algebra over GF(2) on the bits of an index: vectors are integers, and XOR adds them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

# A mask is an affine function of an index: it "reads" the parity of `mask & (index | ONE)`. No
# index has this bit, so it is the mask's constant term.
ONE = 1 << 62


def parity(bits: int) -> int:
    return bits.bit_count() & 1


def set_bits(vector: int) -> Iterator[int]:
    return (bit for bit in range(vector.bit_length()) if vector >> bit & 1)


def combinations_of(vectors: Sequence[int]) -> np.ndarray:
    """Entry i is the XOR of the vectors j for which i has bit j."""
    table = np.zeros(1 << len(vectors), np.int64)
    for bit, vector in enumerate(vectors):
        table[1 << bit : 2 << bit] = table[: 1 << bit] ^ vector
    return table


def packed(bits: np.ndarray) -> np.ndarray:
    """Packs the bits of the last axis into integers, the most significant first."""
    return np.asarray(bits @ (1 << np.arange(bits.shape[-1]))[::-1])


class Span:
    """A subspace. Each basis vector's top bit, its pivot, is set in no other basis vector."""

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self._by_pivot: dict[int, int] = {}
        for vector in vectors:
            self.add(vector)

    def __len__(self) -> int:
        return len(self._by_pivot)

    def __contains__(self, vector: int) -> bool:
        return self.remainder(vector) == 0

    @property
    def basis(self) -> list[int]:
        return sorted(self._by_pivot.values())

    def remainder(self, vector: int) -> int:
        for pivot, member in self._by_pivot.items():
            if vector & pivot:
                vector ^= member
        return vector

    def add(self, vector: int) -> None:
        if vector := self.remainder(vector):
            new_pivot = top_bit(vector)
            for pivot, member in self._by_pivot.items():
                if member & new_pivot:
                    self._by_pivot[pivot] = member ^ vector
            self._by_pivot[new_pivot] = vector


def bits_of(size: int) -> int:
    """The base-2 logarithm of a power of two."""
    return size.bit_length() - 1


def top_bit(vector: int) -> int:
    return 1 << (vector.bit_length() - 1)
