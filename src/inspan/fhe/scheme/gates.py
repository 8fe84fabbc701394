"""Gates as weighted sums, and how plain operands simplify them. All of this is pure.

Bits are ±1/8, and a bootstrap takes the sign of a sum. What a gate still has to compute, once its
plain operands are known, is looked up by its truth table among the cheapest sums that are safe.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme import noise

GATES: dict[str, Callable[..., int]] = {
    "copy": lambda a: a,
    "not": lambda a: not a,
    "and": lambda a, b: a and b,
    "nand": lambda a, b: not (a and b),
    "or": lambda a, b: a or b,
    "nor": lambda a, b: not (a or b),
    "xor": lambda a, b: a != b,
    "xnor": lambda a, b: a == b,
    "andny": lambda a, b: not a and b,
    "andyn": lambda a, b: a and not b,
    "orny": lambda a, b: not a or b,
    "oryn": lambda a, b: a or not b,
    "mux": lambda a, b, c: b if a else c,
    "majority": lambda a, b, c: a + b + c >= 2,
    "xor3": lambda a, b, c: (a + b + c) % 2,
}

_Table = tuple[bool, ...]


class LinearCombination(NamedTuple):
    weights: tuple[int, ...]
    eighths: int  # a constant

    def phase(self, bits: tuple[bool, ...]) -> int:
        """In eighths, from −4 to 3."""
        terms = (w if bit else -w for w, bit in zip(self.weights, bits, strict=True))
        return (sum(terms) + self.eighths + 4) % 8 - 4

    @property
    def margin(self) -> float:
        distances = (abs(self.phase(bits)) for bits in _cases(len(self.weights)))
        return min(min(distance, 4 - distance) for distance in distances) / 8

    def failure_log2(self, parameters: Parameters) -> float:
        return noise.failure_log2(parameters, self.weights, self.margin)


class Formula(NamedTuple):
    """One sum that is a bit already; or else the terms of a `Backend.bootstrap`."""

    sums: tuple[LinearCombination, ...]
    bootstrapped: bool


class FormulaTable(NamedTuple):
    """A formula for each combination of the plain operands, in binary order."""

    weights: np.ndarray  # [combination, term, encrypted operand]
    eighths: np.ndarray  # [combination, term]
    bootstrapped: bool


@cache
def formula_table(gate: str, encrypted: tuple[bool, ...], parameters: Parameters) -> FormulaTable:
    """`encrypted` says which operands are."""
    arity = sum(encrypted)

    def result(secret: tuple[bool, ...], plain: tuple[bool, ...]) -> bool:
        sources = iter(plain), iter(secret)
        return bool(GATES[gate](*(next(sources[each]) for each in encrypted)))

    tables = [
        tuple(result(secret, plain) for secret in _cases(arity))
        for plain in _cases(len(encrypted) - arity)
    ]
    chosen = [formulas(arity, parameters)[table] for table in tables]
    # In none of the gates does the cost depend on the plain values.
    (bootstrapped,) = {formula.bootstrapped for formula in chosen}
    weights = np.array([[each.weights for each in formula.sums] for formula in chosen], np.int32)
    eighths = np.array([[each.eighths for each in formula.sums] for formula in chosen], np.int32)
    return FormulaTable(weights, eighths, bootstrapped)


@cache
def formulas(arity: int, parameters: Parameters) -> dict[_Table, Formula]:
    """For each truth table that has one, the safest of the cheapest formulas."""

    def risk(formula: Formula) -> float:
        return max(each.failure_log2(parameters) for each in formula.sums)

    safe = [
        formula
        for formula in _candidates(arity)
        if all(noise.is_safe(parameters, each.weights, each.margin) for each in formula.sums)
    ]
    found: dict[_Table, Formula] = {}
    for formula in sorted(safe, key=lambda each: (each.bootstrapped * len(each.sums), risk(each))):
        table = tuple(any(s.phase(bits) > 0 for s in formula.sums) for bits in _cases(arity))
        found.setdefault(table, formula)
    return found


def _candidates(arity: int) -> Iterator[Formula]:
    for *weights, eighths in product(range(-2, 3), repeat=arity + 1):
        sums = (LinearCombination(tuple(weights), eighths),)
        yield Formula(sums, bootstrapped=sum(map(abs, weights)) + abs(eighths) != 1)
    if arity == 3:  # (a and b) or (not a and c), in any order
        for order in permutations(range(3)):
            halves = (tuple(half[place] for place in order) for half in ((1, 1, 0), (-1, 0, 1)))
            yield Formula(
                tuple(LinearCombination(weights, -1) for weights in halves), bootstrapped=True
            )


def _cases(arity: int) -> Iterator[tuple[bool, ...]]:
    return product((False, True), repeat=arity)
