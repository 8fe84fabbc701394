"""Looking up a table at an encrypted index.

Each half of the index is decoded into one-hot bits. An OR of those is their sum, which takes no
bootstrap. So a bit of a plain table's result takes one AND for each value of the upper half.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from inspan.fhe.circuits.arithmetic import Arithmetic, resized, terms_of
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist, Word
from inspan.fhe.circuits.operations import significant

# A sum of half of the lower one-hot bits must leave a bootstrap room for one more input.
_MAX_LOWER_BITS = 5


@dataclass(frozen=True)
class Lookup:
    """Its operands are the index, and then the table's bits unless it is plain.

    A negative index counts from the end, and one beyond the table gives 0.
    """

    entries: int
    signed: bool
    table: bytes | None  # a 0 or 1 for each bit of each entry
    has_shallow_form = False

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        table = operands[1] if self.table is None else list(self.table)
        width = len(table) // self.entries
        columns = [tuple(table[place::width]) for place in range(width)]
        index, is_inside = self._position(Arithmetic(netlist, shallow), operands[0])
        split = _cheapest_split(len(index), len(set(columns)))
        lower = _one_hot(netlist, index[:split], TRUE)
        upper = _one_hot(netlist, index[split:], is_inside)

        def chosen(column: tuple[int, ...]) -> int:
            rows = (column[at : at + len(lower)] for at in range(0, len(column), len(lower)))
            return netlist.one_of(
                netlist.and_(is_row, _selected(netlist, lower, row))
                for is_row, row in zip(upper, rows, strict=False)
            )

        results = {column: chosen(column) for column in dict.fromkeys(columns)}
        return [results[column] for column in columns]

    def _position(self, math: Arithmetic, index: Word) -> tuple[Word, int]:
        """Returns the bits that tell the entries apart, and whether the index has no others."""
        width = max((self.entries - 1).bit_length(), 1)
        index = significant(index, self.signed)
        sign = index[-1] if self.signed else FALSE
        outside = math.any([math.gates.xor(bit, sign) for bit in index[width:]])
        terms = terms_of(resized(index, width, self.signed), signed=False)
        *position, before_start = math.weighted_sum(
            [*terms, (sign, self.entries - (1 << width))], width + 1
        )
        return significant(position, signed=False), math.gates.or_(outside, before_start) ^ 1


def _selected(netlist: Netlist, one_hot: Word, row: Sequence[int]) -> int:
    bits = [*row, *[FALSE] * (len(one_hot) - len(row))]
    flip = 2 * bits.count(TRUE) > len(bits)  # a shorter sum has less noise
    return netlist.one_of(map(netlist.and_, one_hot, (bit ^ flip for bit in bits))) ^ flip


def _one_hot(netlist: Netlist, bits: Word, enabled: int) -> Word:
    """For each value, whether `bits` has it and `enabled` is true."""
    if not bits:
        return [enabled]
    if len(bits) == 1:
        return [netlist.and_(enabled, bits[0] ^ 1), netlist.and_(enabled, bits[0])]
    half = len(bits) // 2
    lower, upper = _one_hot(netlist, bits[:half], enabled), _one_hot(netlist, bits[half:], TRUE)
    return [netlist.and_(high, low) for high in upper for low in lower]


def _cheapest_split(bits: int, outputs: int) -> int:
    def decoding(count: int) -> int:
        return (
            (1 << count) + decoding(count // 2) + decoding(count - count // 2) if count > 1 else 0
        )

    def gates(lower: int) -> int:
        upper = bits - lower
        return decoding(lower) + decoding(upper) + (outputs << upper if upper else 0)

    return min(range(1, min(bits, _MAX_LOWER_BITS) + 1), key=gates)
