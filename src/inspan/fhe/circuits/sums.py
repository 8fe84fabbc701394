"""Integers that are not yet added up, so that a sum of sums takes one adder tree."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, Self

from inspan.fhe.circuits.arithmetic import Arithmetic, Term, resized, terms_of
from inspan.fhe.circuits.netlist import FALSE, TRUE, Word

Slots = Sequence[int]  # the names of a stage's bits, of which 0 is false and 1 is true


class Sum(NamedTuple):
    """constant + Σ bit × weight, which is an integer modulo 2^width."""

    weights: dict[int, int]  # by literal
    constant: int
    width: int

    @classmethod
    def of(cls, terms: Iterable[Term], width: int) -> Self:
        """Merges equal bits, so that the copies of a sign become one negative weight."""
        weights: dict[int, int] = {}
        for bit, weight in terms:
            weights[bit] = weights.get(bit, 0) + weight
        weights.pop(FALSE, None)
        constant = weights.pop(TRUE, 0)
        return cls(weights, constant, width)

    @classmethod
    def of_integer(cls, word: Word, signed: bool) -> Self:
        return cls.of(terms_of(word, signed), len(word))

    @classmethod
    def total(cls, sums: Sequence["Sum"], width: int) -> Self:
        *others, longest = sorted(sums, key=lambda each: len(each.weights))
        weights = dict(longest.weights)
        for bit, weight in (term for each in others for term in each.weights.items()):
            weights[bit] = weights.get(bit, 0) + weight
        return cls(weights, sum(each.constant for each in sums), width)

    @property
    def terms(self) -> list[Term]:
        return [*self.weights.items(), (TRUE, self.constant)]

    def times(self, factor: int) -> "Sum":
        return Sum.of(((bit, weight * factor) for bit, weight in self.terms), self.width)

    def never_wraps(self, signed: bool) -> bool:
        low = self.constant + sum(min(weight, 0) for weight in self.weights.values())
        high = self.constant + sum(max(weight, 0) for weight in self.weights.values())
        least = -(1 << self.width - 1) if signed else 0
        return least <= low and high < least + (1 << self.width)

    def added_up(self, math: Arithmetic) -> Word:
        return math.weighted_sum(self.terms, self.width)


class Values:
    """The literal in each slot of a stage. A sum is added up only when its bits are read."""

    def __init__(self, math: Arithmetic, shared: Container[int]) -> None:
        self.math = math
        self._shared = shared  # the slots that have several readers
        self._literals = {FALSE: FALSE, TRUE: TRUE}
        self._pending: dict[int, tuple[Sum, Word]] = {}

    def set_bits(self, slots: Slots, word: Word) -> None:
        for slot, literal in zip(slots, word, strict=True):
            self._literals.setdefault(slot, literal)

    def set_sum(self, slots: Slots, value: Sum) -> None:
        entry = value, list(slots)
        self._pending.update((slot, entry) for slot in slots if slot not in self._literals)

    def bits(self, slots: Slots) -> Word:
        for slot in slots:
            if slot not in self._literals:
                value, own = self._pending[slot]
                self.set_bits(own, value.added_up(self.math))
        return [self._literals[slot] for slot in slots]

    def integer(self, slots: Slots, signed: bool) -> Sum:
        """The integer in these slots, as the sum of its bits."""
        return Sum.of_integer(self.bits(slots), signed)

    def addend(self, slots: Word, signed: bool) -> Sum:
        """Like `integer`, but a sum that nothing else reads gives its own terms."""
        if (last := max(slots)) not in self._literals:
            value, own = self._pending[last]
            is_whole = slots == own[: len(slots)] or any(
                slots == resized(own, len(slots), sign) and value.never_wraps(sign)
                for sign in (False, True)
            )
            if is_whole and not any(slot > TRUE and slot in self._shared for slot in own):
                return value._replace(width=len(slots))
        return self.integer(slots, signed)

    def product(self, a: Sum, b: Sum) -> Sum:
        pairs = ((x, y, u * v) for x, u in a.terms for y, v in b.terms)
        and_, modulus = self.math.gates.and_, 1 << a.width
        return Sum.of(((and_(x, y), weight) for x, y, weight in pairs if weight % modulus), a.width)


class Additive(ABC):
    """A circuit generator whose outputs may be left as sums."""

    @abstractmethod
    def sums(self, values: Values, operands: Sequence[Slots]) -> list[Sum] | None:
        """Returns each integer of the output, or None if they are no sums."""
