"""Integer arithmetic as gates, in two's complement. Operands are of one width."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from inspan.fhe.circuits.adder_tree import two_rows
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist, Word

_MIN_BOOTH_WIDTH = 16  # below this, recoding costs more than it saves

Term = tuple[int, int]  # a literal, and the integer that it is worth if it is true


def terms_of(word: Word, signed: bool, factor: int = 1) -> list[Term]:
    """The terms of an integer times a plain factor, for `Arithmetic.weighted_sum`."""
    top = len(word) - 1 if signed else None
    return [(bit, (-factor if place == top else factor) << place) for place, bit in enumerate(word)]


def resized(word: Word, width: int, signed: bool) -> Word:
    return word[:width] + [word[-1] if signed else FALSE] * (width - len(word))


def inverted(word: Word) -> Word:
    return [bit ^ 1 for bit in word]


class Arithmetic:
    """Writes arithmetic into a netlist.

    Adders are ripple-carry. With `shallow` they are parallel-prefix, which takes a logarithmic
    depth and about three times the gates.
    """

    def __init__(self, netlist: Netlist, shallow: bool) -> None:
        self.gates = netlist
        self._shallow = shallow

    def add(self, a: Word, b: Word, carry: int = FALSE) -> Word:
        return self._sum_bits(a, b, self._carries(a, b, carry))

    def subtract(self, a: Word, b: Word) -> Word:
        return self.add(a, inverted(b), TRUE)

    def negate_if(self, condition: int, a: Word) -> Word:
        """Negation flips every bit above the lowest 1."""
        above = self._carries(a, [TRUE] * len(a), FALSE)
        flips = (self.gates.and_(condition, any_below) for any_below in above)
        return [self.gates.xor(bit, flip) for bit, flip in zip(a, flips, strict=False)]

    def less(self, a: Word, b: Word, signed: bool) -> int:
        a, b = ([*word[:-1], word[-1] ^ signed] for word in (a, b))
        return self._carries(inverted(a), b, FALSE)[-1]

    def any(self, bits: Word) -> int:
        while len(bits) > 1:
            bits = [
                self.gates.or_(*pair)
                for pair in zip_longest(bits[::2], bits[1::2], fillvalue=FALSE)
            ]
        return bits[0] if bits else FALSE

    def choose(self, condition: int, a: Word, b: Word) -> Word:
        return [self.gates.mux(condition, *pair) for pair in zip(a, b, strict=True)]

    def shift(self, a: Word, count: Word, left: bool, signed: bool) -> Word:
        """A barrel shifter. A negative count, or one of the width or more, leaves no bits."""
        fill, stages = a[-1] if signed and not left else FALSE, (len(a) - 1).bit_length()
        a = a[::-1] if left else a
        for stage, bit in enumerate(count[:stages]):
            a = self.choose(bit, a[1 << stage :] + [fill] * (1 << stage), a)
        a = self.choose(self.any(count[stages:]), [fill] * len(a), a)
        return a[::-1] if left else a

    def multiply(self, a: Word, b: Word) -> Word:
        for word, other in (a, b), (b, a):
            if (factor := _constant(other)) is not None:
                return self._scale(word, factor)
        if terms := self.booth_terms(a, b):
            return self.weighted_sum(terms, len(a))
        return self._add_columns(
            [
                [self.gates.and_(a[i], b[place - i]) for i in range(place + 1)]
                for place in range(len(a))
            ]
        )

    def booth_terms(self, a: Word, b: Word) -> list[Term] | None:
        """The terms of a × b with `b` in digits from −2 to 2, or None if plain ANDs are cheaper.

        A term takes two bootstraps, as do the two ANDs that it replaces, and so saves an adder.
        Bits that repeat or are plain make ANDs free, which recoding would lose.
        """
        gates, width = self.gates, len(a)
        secret = {bit >> 1 for bit in (*a, *b) if not gates.is_public(bit)}
        if width < _MIN_BOOTH_WIDTH or width % 2 or len(secret) < 2 * width:
            return None
        terms = []
        for place in range(0, width, 2):
            below, middle, negative = [FALSE, *b][place : place + 3]
            is_one = gates.xor(below, middle)
            # Three bits are all equal if their majority equals their parity. That is one bootstrap.
            parity = gates.xor(gates.xor(below, negative ^ 1), middle)
            is_two = gates.xor(gates.majority(below, middle, negative ^ 1), parity) ^ 1
            row = [
                gates.xor(gates.xor(gates.and_(is_one, once), gates.and_(is_two, twice)), negative)
                for once, twice in zip(a[: width - place], [FALSE, *a], strict=False)
            ]
            terms += [*terms_of(row, False, 1 << place), (negative, 1 << place)]
        return terms

    def weighted_sum(self, terms: Iterable[Term], width: int) -> Word:
        """Returns Σ bit × weight, modulo 2^width, from one adder tree.

        Bits above the sum's range take no gate: they are false, or copies of the sign.
        """
        weights: dict[int, int] = defaultdict(int)
        constant = 0
        for bit, weight in terms:
            constant += weight * (bit & 1)
            weights[bit & ~1] += -weight if bit & 1 else weight
        weights = {bit: _centred(weight, width) for bit, weight in weights.items() if bit != FALSE}
        low = _centred(constant + sum(min(weight, 0) for weight in weights.values()), width)
        high = low + sum(map(abs, weights.values()))
        needed = max(high, ~low, 0).bit_length() + (low < 0)
        columns: list[Word] = [[] for _ in range(min(max(needed, 1), width))]
        for bit, weight in weights.items():
            for place, digit in _signed_digits(weight, len(columns)):
                columns[place].append(bit ^ (digit < 0))  # −b is (not b) − 1
                constant -= (digit < 0) << place
        for place, column in enumerate(columns):
            column.append(constant >> place & 1)
        return resized(self._add_columns(columns), width, signed=low < 0)

    def divide(self, a: Word, b: Word, signed: bool) -> tuple[Word, Word]:
        """Floor division, whose remainder has the sign of `b`. Both results are 0 if `b` is."""
        if (_constant(b) or 0).bit_count() == 1 and not (signed and b[-1]):
            power = b.index(TRUE)
            return resized(a[power:], len(a), signed), a[:power] + [FALSE] * (len(a) - power)
        if not signed:
            return self._divide_naturals(a, b)
        divisor = self.negate_if(b[-1], b)
        *dividend, negative = self.negate_if(b[-1], resized(a, len(a) + 1, signed))
        negative = self.gates.and_(negative, self.any(b))

        # Since ~x is -x - 1, x // d = ~(~x // d) and x % d = d + ~(~x % d).
        def flipped(word: Word) -> Word:
            return [self.gates.xor(bit, negative) for bit in word]

        quotient, remainder = map(flipped, self._divide_naturals(flipped(dividend), divisor))
        remainder = self.add(remainder, [self.gates.and_(bit, negative) for bit in divisor])
        return quotient, self.negate_if(b[-1], remainder)

    def _scale(self, a: Word, factor: int) -> Word:
        """Multiplies by a constant in non-adjacent form, so a run of ones costs two addends."""
        columns: list[Word] = [[] for _ in a]
        for place, digit in _signed_digits(factor, len(a)):
            for column, bit in zip(columns[place:], a if digit > 0 else inverted(a), strict=False):
                column.append(bit)
            columns[place].append(TRUE if digit < 0 else FALSE)
        return self._add_columns(columns)

    def _divide_naturals(self, a: Word, b: Word) -> tuple[Word, Word]:
        """Restoring division. The remainder has only as many bits as have been brought down."""
        width = max((place + 1 for place, bit in enumerate(b) if bit != FALSE), default=0)
        # For each place, whether b has a 1 there or above.
        reaches = self._carries(b[::-1], [TRUE] * len(b), FALSE)[::-1]
        quotient: Word = []
        remainder: Word = []
        for bit in reversed(a):
            remainder = [self.gates.and_(bit, reaches[0]), *remainder]
            negated = inverted(resized(b, len(remainder), signed=False))
            carries = self._carries(remainder, negated, TRUE)
            small_enough = self.gates.and_(reaches[0], reaches[len(remainder)] ^ 1)
            fits = self.gates.and_(carries[-1], small_enough)
            remainder = self.choose(fits, self._sum_bits(remainder, negated, carries), remainder)
            quotient, remainder = [fits, *quotient], remainder[:width]
        return quotient, remainder + [FALSE] * (len(a) - len(remainder))

    def _sum_bits(self, a: Word, b: Word, carries: Iterable[int]) -> Word:
        return [
            self.gates.xor(self.gates.xor(x, y), c) for x, y, c in zip(a, b, carries, strict=False)
        ]

    def _carries(self, a: Word, b: Word, carry: int) -> Word:
        """Returns the carry into each place, and then the carry out of the last.

        A run of places acts on a carry c as majority(x, y, c). Two runs join by two majorities,
        since majority(x, y, majority(u, v, c)) = majority(majority(x, y, u), majority(x, y, v), c).
        """
        majority, runs = self.gates.majority, [(carry, carry), *zip(a, b, strict=True)]

        def join(upper: int, lower: int) -> None:
            u, v = runs[lower]
            runs[upper] = majority(*runs[upper], u), majority(*runs[upper], v)

        if self._shallow:  # Sklansky's tree
            for level in range(len(a).bit_length()):
                for place in (place for place in range(len(runs)) if place >> level & 1):
                    join(place, (place >> level << level) - 1)
        else:
            for place in range(1, len(runs)):
                join(place, place - 1)
        return [x for x, _ in runs]

    def _add_columns(self, columns: Sequence[Word]) -> Word:
        return self.add(*two_rows(self.gates, columns, self._shallow))


def _constant(word: Word) -> int | None:
    is_constant = all(bit in (FALSE, TRUE) for bit in word)
    return sum(bit << place for place, bit in enumerate(word)) if is_constant else None


def _centred(number: int, width: int) -> int:
    """Of the numbers that equal this one modulo 2^width, returns the nearest to 0."""
    half = 1 << width - 1
    return half - (half - number) % (2 * half)


def _signed_digits(number: int, width: int) -> Iterator[tuple[int, int]]:
    """Yields (place, ±1) of the non-adjacent form, in which a run of ones has two digits."""
    while number and (place := (number & -number).bit_length() - 1) < width:
        digit = 2 - (number >> place & 3)
        number -= digit << place
        yield place, digit
