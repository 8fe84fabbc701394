"""NumPy's operations on integers, as circuit generators."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inspan.fhe.circuits.arithmetic import Arithmetic, inverted, resized
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist, Word


def _joined(words: Sequence[Word]) -> Word:
    return [bit for word in words for bit in word]


def _differs(math: Arithmetic, a: Word, b: Word) -> int:
    return math.any(list(map(math.gates.xor, a, b)))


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
    "minimum": lambda math, signed, a, b: math.choose(math.less(a, b, signed), a, b),
    "maximum": lambda math, signed, a, b: math.choose(math.less(a, b, signed), b, a),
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


class Operation(NamedTuple):
    """One element-wise operation. Each operand is first zero- or sign-extended to `width` bits."""

    name: str
    width: int
    signed: bool
    arguments: tuple[tuple[int, bool], ...]  # for each: its operand's index, and if it is signed

    @property
    def has_shallow_form(self) -> bool:
        return self.name not in (*_WITHOUT_CARRIES, "==", "!=")

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        words = [resized(operands[which], self.width, signed) for which, signed in self.arguments]
        return _BUILDERS[self.name](Arithmetic(netlist, shallow), self.signed, *words)


class Summation(NamedTuple):
    """The sum of the integers of `width` bits that its one operand holds end to end."""

    width: int
    signed: bool
    result_width: int

    @property
    def has_shallow_form(self) -> bool:
        return True

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        (bits,) = operands
        words = [bits[first : first + self.width] for first in range(0, len(bits), self.width)]
        return Arithmetic(netlist, shallow).total(words, self.result_width, self.signed)
