"""NumPy's operations on integers, as circuit generators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inspan.fhe.circuits.arithmetic import Arithmetic, inverted, resized, terms_of
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist, Word
from inspan.fhe.circuits.sums import Additive, Slots, Sum, Values
from inspan.fhe.scheme.gates import GATES


def significant(word: Word, signed: bool) -> Word:
    """Drops the upper bits that only extend the integer."""
    width = len(word)
    while width > 1 and word[width - 1] == (word[width - 2] if signed else FALSE):
        width -= 1
    return word[:width]


def _joined(words: Sequence[Word]) -> Word:
    return [bit for word in words for bit in word]


def _differs(math: Arithmetic, a: Word, b: Word) -> int:
    return math.any(list(map(math.gates.xor, a, b)))


def _minimum(math: Arithmetic, signed: bool, a: Word, b: Word) -> Word:
    result = math.choose(math.less(a, b, signed), a, b)
    if signed and (a[-1], b[-1]) != (FALSE, FALSE):
        return result
    width = min(len(significant(each, signed=False)) for each in (a, b))
    return resized(result[:width], len(a), signed=False)


def _maximum(math: Arithmetic, signed: bool, a: Word, b: Word) -> Word:
    *result, top = math.choose(math.less(a, b, signed), b, a)
    return [*result, FALSE if signed and FALSE in (a[-1], b[-1]) else top]


def _ordered(math: Arithmetic, signed: bool, a: Word, b: Word) -> Word:
    """The smaller and then the larger, which share a comparison and the bits that differ."""
    swaps, gates = math.less(b, a, signed), math.gates
    flips = [gates.and_(swaps, gates.xor(x, y)) for x, y in zip(a, b, strict=True)]
    return [*map(gates.xor, a, flips), *map(gates.xor, b, flips)]


# Each entry takes an `Arithmetic`, whether the operands are signed, and then the operands.
COMPARISONS: dict[str, Callable[..., Word]] = {
    "<": lambda math, signed, a, b: [math.less(a, b, signed)],
    ">": lambda math, signed, a, b: [math.less(b, a, signed)],
    "<=": lambda math, signed, a, b: [math.less(b, a, signed) ^ 1],
    ">=": lambda math, signed, a, b: [math.less(a, b, signed) ^ 1],
    "==": lambda math, signed, a, b: [_differs(math, a, b) ^ 1],
    "!=": lambda math, signed, a, b: [_differs(math, a, b)],
}
_WITH_CARRIES: dict[str, Callable[..., Word]] = {
    "+": lambda math, signed, a, b: math.add(a, b),
    "-": lambda math, signed, a, b: math.subtract(a, b),
    "*": lambda math, signed, a, b: math.multiply(a, b),
    "//": lambda math, signed, a, b: math.divide(a, b, signed)[0],
    "%": lambda math, signed, a, b: math.divide(a, b, signed)[1],
    "divmod": lambda math, signed, a, b: _joined(math.divide(a, b, signed)),
    "negative": lambda math, signed, a: math.negate_if(TRUE, a),
    "abs": lambda math, signed, a: math.negate_if(a[-1] if signed else FALSE, a),
    "minimum": _minimum,
    "maximum": _maximum,
    "sort": _ordered,
}
_WITHOUT_CARRIES: dict[str, Callable[..., Word]] = {
    "&": lambda math, signed, a, b: list(map(math.gates.and_, a, b)),
    "|": lambda math, signed, a, b: list(map(math.gates.or_, a, b)),
    "^": lambda math, signed, a, b: list(map(math.gates.xor, a, b)),
    "~": lambda math, signed, a: inverted(a),
    "<<": lambda math, signed, a, count: math.shift(a, count, True, signed),
    ">>": lambda math, signed, a, count: math.shift(a, count, False, signed),
    "where": lambda math, signed, condition, a, b: math.choose(condition[0], a, b),
}
_BUILDERS = COMPARISONS | _WITH_CARRIES | _WITHOUT_CARRIES
# These run at the width that their operands fill, and so many bits more. Only the quotient of the
# lowest integer and −1 outgrows its operands.
_SPARE_BITS = dict.fromkeys([*COMPARISONS, "minimum", "maximum", "sort", "abs", "%"], 0)
_SPARE_BITS |= {"//": 1, "divmod": 1}


@dataclass(frozen=True)
class Operation(Additive):
    """One element-wise operation. Each operand is first zero- or sign-extended to `width` bits."""

    name: str
    width: int
    signed: bool
    arguments: tuple[tuple[int, bool], ...]  # for each: its operand's index, and if it is signed

    @property
    def has_shallow_form(self) -> bool:
        return self.name not in (*_WITHOUT_CARRIES, "==", "!=")

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        words, width = self._extended(operands), self.width
        if self.name in _SPARE_BITS:
            filled = max(len(significant(word, self.signed)) for word in words)
            width = min(filled + _SPARE_BITS[self.name], width)
        math = Arithmetic(netlist, shallow)
        bits = _BUILDERS[self.name](math, self.signed, *(word[:width] for word in words))
        if self.name in COMPARISONS:
            return bits
        signed, starts = self.signed and self.name != "abs", range(0, len(bits), width)
        return _joined([resized(bits[at : at + width], self.width, signed) for at in starts])

    def sums(self, values: Values, operands: Sequence[Slots]) -> list[Sum] | None:
        words = self._extended(operands)
        if self.name == "*":
            if terms := values.math.booth_terms(*map(values.bits, words)):
                return [Sum.of(terms, self.width)]
            return [values.product(*(values.integer(word, self.signed) for word in words))]
        if self.name not in ("+", "-", "negative"):
            return None
        *first, last = (values.addend(word, self.signed) for word in words)
        return [Sum.total([*first, last if self.name == "+" else last.times(-1)], self.width)]

    def _extended(self, operands: Sequence[Slots]) -> list[Word]:
        return [resized([*operands[which]], self.width, signed) for which, signed in self.arguments]


@dataclass(frozen=True)
class Summation(Additive):
    """The sum of the integers of `width` bits that its one operand holds end to end."""

    width: int
    signed: bool
    result_width: int
    has_shallow_form = True

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        terms = (term for word in self._words(operands[0]) for term in terms_of(word, self.signed))
        return Arithmetic(netlist, shallow).weighted_sum(terms, self.result_width)

    def sums(self, values: Values, operands: Sequence[Slots]) -> list[Sum]:
        words = (resized(word, self.result_width, self.signed) for word in self._words(operands[0]))
        return [Sum.total([values.addend(word, self.signed) for word in words], self.result_width)]

    def _words(self, bits: Slots) -> list[Word]:
        return [[*bits[first : first + self.width]] for first in range(0, len(bits), self.width)]


@dataclass(frozen=True)
class BooleanGate:
    """One of `GATES`, for a trace to record."""

    name: str
    has_shallow_form = False

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        bits = _joined(operands)

        def expanded(*known: bool) -> int:
            if len(known) == len(bits):
                return TRUE if GATES[self.name](*known) else FALSE
            return netlist.mux(bits[len(known)], expanded(*known, True), expanded(*known, False))

        return [netlist.majority(*bits) if self.name == "majority" else expanded()]
