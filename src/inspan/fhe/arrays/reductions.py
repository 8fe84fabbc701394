"""Sums along an axis, as rounds of circuits that each add up a few words."""

import math

import numpy as np

from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.circuits.operands import Secret
from inspan.fhe.circuits.operations import Total
from inspan.fhe.scheme.encryption import unmasked
from inspan.fhe.scheme.lwe_list import Rows

# To a circuit. More would need fewer rounds, but take longer to plan than they save.
_MAX_WORDS = 32


def total_of(words: Secret, signed: bool, most_bits: int) -> Secret:
    """[element, word, bit] → [element, bit], with as many bits as the sum can need."""
    rows, numbers = words
    while numbers.shape[1] != 1:
        elements, count, width = numbers.shape
        rows, false = with_false(rows)
        if not count:
            return Secret(rows, np.full((elements, 1), false))
        rounds = math.ceil(math.log(count, _MAX_WORDS))
        size = max(math.ceil(count ** (1 / rounds)), 2)
        groups, result_width = -(-count // size), min(width + (size - 1).bit_length(), most_bits)
        padding = (0, 0), (0, groups * size - count), (0, 0)
        padded = np.pad(numbers, padding, constant_values=false)
        operand = Secret(rows, padded.reshape(elements, groups, size * width))
        design = Total(width, signed, result_width)
        (rows,), _ = current_evaluator("sum")._compute(design, [operand], [result_width], "sum")
        numbers = np.arange(len(rows)).reshape(elements, groups, result_width)
    return Secret(rows, numbers[:, 0])


def with_width(word: Secret, width: int, signed: bool) -> Rows:
    """New rows [element, bit], cut off or extended. This takes no gate."""
    rows, false = with_false(word.rows)
    numbers = word.array[..., :width]
    fill = numbers[..., -1:] if signed else np.full_like(numbers[..., -1:], false)
    return rows.gathered(
        np.concatenate([numbers, fill.repeat(width - numbers.shape[-1], -1)], -1).ravel()
    )


def with_false(rows: Rows) -> tuple[Rows, int]:
    """The same rows and one more, with its number, which is false for any key."""
    return Rows(rows.identity, [*rows.shards, *unmasked(rows.identity.parameters).shards]), len(
        rows
    )
