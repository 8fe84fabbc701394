"""Gate bootstrapping: each gate as the sign of a linear combination of its operands.

Bits are encoded as ±1/8, and a bootstrap returns the sign of a phase. A gate is defined only by its
truth table, in `GATES`. Its plain operands are substituted first. The table that remains is looked
up among the cheapest linear combinations that the noise model allows. All of this is pure.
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
    eighths: int  # the constant term, in eighths of the torus

    def phase(self, bits: tuple[bool, ...]) -> int:
        """The noiseless phase for these inputs, in eighths from −4 to 3."""
        terms = (w if bit else -w for w, bit in zip(self.weights, bits, strict=True))
        return (sum(terms) + self.eighths + 4) % 8 - 4

    @property
    def margin(self) -> float:
        """The least distance of any input's phase from a change of sign, as a torus fraction."""
        distances = (abs(self.phase(bits)) for bits in _cases(len(self.weights)))
        return min(min(distance, 4 - distance) for distance in distances) / 8

    def failure_log2(self, parameters: Parameters) -> float:
        return noise.failure_log2(parameters, self.weights, self.margin)


class Formula(NamedTuple):
    """How to compute one truth table.

    With no bootstrap, its one sum is already a valid bit. Otherwise its sums are the terms of a
    `Backend.bootstrap`, of which only a mux has two.
    """

    sums: tuple[LinearCombination, ...]
    bootstrapped: bool


class FormulaTable(NamedTuple):
    """A gate's formula for each combination of its plain operands, in binary order."""

    weights: np.ndarray  # [combination, term, encrypted operand]
    eighths: np.ndarray  # [combination, term]
    bootstrapped: bool


@cache
def formula_table(gate: str, encrypted: tuple[bool, ...], parameters: Parameters) -> FormulaTable:
    """Specialises a gate. `encrypted` says for each operand whether it is a ciphertext."""
    arity = sum(encrypted)

    def result(secret: tuple[bool, ...], plain: tuple[bool, ...]) -> bool:
        sources = iter(plain), iter(secret)
        return bool(GATES[gate](*(next(sources[each]) for each in encrypted)))

    tables = [
        tuple(result(secret, plain) for secret in _cases(arity))
        for plain in _cases(len(encrypted) - arity)
    ]
    chosen = [formulas(arity, parameters)[table] for table in tables]
    # No gate needs a bootstrap for only some values of its plain operands.
    (bootstrapped,) = {formula.bootstrapped for formula in chosen}
    weights = np.array([[each.weights for each in formula.sums] for formula in chosen], np.int32)
    eighths = np.array([[each.eighths for each in formula.sums] for formula in chosen], np.int32)
    return FormulaTable(weights, eighths, bootstrapped)


@cache
def formulas(arity: int, parameters: Parameters) -> dict[_Table, Formula]:
    """Maps each computable truth table to the safest of its cheapest formulas."""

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
    if arity == 3:  # a mux is (a and b) or (not a and c), with its operands in any order
        for order in permutations(range(3)):
            halves = (tuple(half[place] for place in order) for half in ((1, 1, 0), (-1, 0, 1)))
            yield Formula(
                tuple(LinearCombination(weights, -1) for weights in halves), bootstrapped=True
            )


def _cases(arity: int) -> Iterator[tuple[bool, ...]]:
    return product((False, True), repeat=arity)
