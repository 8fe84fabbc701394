"""The product of an encrypted vector and a plain matrix.

In non-adjacent form, each weight adds or subtracts a few shifted copies of its input. Where two
inputs meet at the same shift again and again, their sum or difference is made once and used in
their place. That is Hartley's elimination of common subexpressions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inspan.fhe.circuits.arithmetic import Arithmetic, Term, resized
from inspan.fhe.circuits.netlist import Netlist, Word
from inspan.fhe.circuits.sums import Additive, Slots, Sum, Values
from inspan.fhe.scheme.lwe_list import chunks

# Pairs are sought in blocks of the matrix, so that the search stays linear in its size.
_BLOCK_ROWS, _BLOCK_COLUMNS = 64, 16
# A shared sum costs more for each bit than the adders that it saves, since its bits are refreshed.
_SHARED_COST = 1.5


@dataclass(frozen=True)
class Products(Additive):
    """Its one operand holds an integer for each row. It gives `width` bits for each column."""

    rows: tuple[tuple[int, ...], ...]
    signed: bool
    width: int
    has_shallow_form = False

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        math = Arithmetic(netlist, shallow)
        return [bit for column in self._columns(math, operands[0]) for bit in column.added_up(math)]

    def sums(self, values: Values, operands: Sequence[Slots]) -> list[Sum]:
        return self._columns(values.math, values.bits(operands[0]))

    def _columns(self, math: Arithmetic, bits: Word) -> list[Sum]:
        words = (bits[part] for part in chunks(len(bits), len(bits) // len(self.rows)))
        inputs = [Sum.of_integer(resized(w, self.width, self.signed), self.signed) for w in words]
        digits = signed_digits(np.array(self.rows, np.int64), self.width)
        columns: list[list[Term]] = [[] for _ in self.rows[0]]
        for rows in chunks(len(inputs), _BLOCK_ROWS):
            for some in chunks(len(columns), _BLOCK_COLUMNS):
                addends, left = _with_shared_pairs(math, inputs[rows], digits[rows, some])
                for addend, column, shift in np.argwhere(left).tolist():
                    factor = int(left[addend, column, shift]) << shift
                    columns[some.start + column] += addends[addend].times(factor).terms
        return [Sum.of(terms, self.width) for terms in columns]


def signed_digits(weights: np.ndarray, width: int) -> np.ndarray:
    """Returns [..., shift] of 0 and ±1: the non-adjacent form, modulo 2^width."""
    rest, digits = weights.astype(np.uint64), []
    for _ in range(width):
        is_odd, is_negative = rest & 1 == 1, rest & 3 == 3
        digits.append(is_odd.astype(np.int8) - 2 * is_negative.astype(np.int8))
        rest = (rest >> 1) + is_negative
    return np.stack(digits, -1)


def _with_shared_pairs(
    math: Arithmetic, inputs: list[Sum], digits: np.ndarray
) -> tuple[list[Sum], np.ndarray]:
    """Returns more addends, with fewer digits in all. Digits are [addend, column, shift]."""
    addends, width = list(inputs), inputs[0].width
    # At the highest shifts most bits fall off the result, and sharing would gain nothing.
    whole = np.arange(width) + max(len(each.weights) for each in inputs) <= width
    columns, shifts = np.nonzero(digits.any(0) & whole)
    table = digits[:, columns, shifts].astype(np.float32)
    while len(active := np.flatnonzero(np.count_nonzero(table, 1) > 1)) > 1:
        own, sizes = table[active], np.array([len(addends[each].weights) for each in active])
        agreement = own @ own.T
        meetings = np.triu(abs(own) @ abs(own).T + abs(agreement), 1) / 2
        gains = meetings * (np.minimum.outer(sizes, sizes) - 1)
        gains -= _SHARED_COST * np.maximum.outer(sizes, sizes)
        best = np.unravel_index(gains.argmax(), gains.shape)
        if gains[best] <= 0:
            break
        (a, b), sign = active[list(best)], 1 if agreement[best] >= 0 else -1
        pair = Sum.total([addends[a], addends[b].times(sign)], width)
        addends.append(Sum.of_integer(pair.added_up(math), signed=True))
        meet = table[a] * table[b] == sign
        table = np.vstack([table, table[a] * meet])
        table[a, meet] = table[b, meet] = 0
    left = np.pad(digits, ((0, len(addends) - len(inputs)), (0, 0), (0, 0)))
    left[:, columns, shifts] = table
    return addends, left
