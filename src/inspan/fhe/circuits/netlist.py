"""The netlist: an XOR-majority graph that simplifies as it is built.

A literal is twice a node's number, plus 1 if it is negated, so NOT is `literal ^ 1`. Node 0 is
false. AND and OR are majorities with a constant. Constants are folded, and structural hashing makes
each distinct gate only once.
"""

from collections.abc import Iterable
from functools import reduce

FALSE, TRUE = 0, 1

_MAX_ALTERNATIVES = 4  # few enough for one bootstrap to XOR them, whatever their noise

Word = list[int]  # literals, the lowest bit first


class Kind:
    """Not an enum, whose members Python 3.11 is slow to look up."""

    INPUT, XOR, MAJORITY = 0, 1, 2
    SELECT = 3  # a multiplexer on a public condition, which takes no bootstrap


Node = tuple[int, int, int, int]  # a kind, and three literals


def decided_majority(a: int, b: int, c: int) -> int | None:
    """Returns the majority if two of the literals are equal or opposite, and otherwise None."""
    if a ^ b < 2:
        return a if a == b else c
    if a ^ c < 2:
        return a if a == c else b
    if b ^ c < 2:
        return b if b == c else a
    return None


class Netlist:
    """Nodes are in topological order. A public node is one whose value the server knows."""

    def __init__(self) -> None:
        self.nodes: list[Node] = [(Kind.INPUT, 0, 0, 0)]
        # For the XORs that `one_of` made: their exclusive bits, and 1 if the node negates their OR.
        self.alternatives: dict[int, tuple[Word, int]] = {}
        self._public = [True]
        self._literals: dict[Node, int] = {}

    def input(self, public: bool = False) -> int:
        return self._node((Kind.INPUT, len(self.nodes), 0, 0), public)

    def is_public(self, literal: int) -> bool:
        return self._public[literal >> 1]

    def is_copy(self, literal: int) -> bool:
        """Whether this is an encrypted input or a selection, which no bootstrap makes."""
        node = literal >> 1
        return self.nodes[node][0] in (Kind.INPUT, Kind.SELECT) and not self._public[node]

    def and_(self, a: int, b: int) -> int:
        if a & b & 1 and (carry := self._carry(a ^ 1, b ^ 1, exclusive=False)) is not None:
            return carry ^ 1
        return self.majority(FALSE, a, b)

    def or_(self, a: int, b: int) -> int:
        return self.and_(a ^ 1, b ^ 1) ^ 1

    def one_of(self, bits: Iterable[int]) -> int:
        """The OR of bits of which at most one is true, whatever the circuit's inputs are.

        That is their XOR, and also their sum, which need take no bootstrap.
        """
        word = [bit for bit in bits if bit != FALSE]
        while len(word) > _MAX_ALTERNATIVES:
            starts = range(0, len(word), _MAX_ALTERNATIVES)
            word = [self.one_of(word[start : start + _MAX_ALTERNATIVES]) for start in starts]
        result = reduce(self.xor, word, FALSE)
        if self.nodes[result >> 1][0] == Kind.XOR and result >> 1 > max(word) >> 1:
            self.alternatives[result >> 1] = word, result & 1
        return result

    def xor(self, a: int, b: int) -> int:
        flip = (a ^ b) & 1
        a, b = (a & ~1, b & ~1) if a < b else (b & ~1, a & ~1)
        if a in (FALSE, b):
            return a ^ b ^ flip
        if self._public[a >> 1] or self._public[b >> 1]:
            a, b = (a, b) if self._public[a >> 1] else (b, a)
            return self._select(a, b ^ 1, b) ^ flip
        if Kind.MAJORITY in (self.nodes[a >> 1][0], self.nodes[b >> 1][0]):
            carry = self._carry(a, b, exclusive=True) or self._toggle(a, b) or self._toggle(b, a)
            if carry is not None:
                return carry ^ flip
        return self._node((Kind.XOR, a, b, FALSE)) ^ flip

    def majority(self, a: int, b: int, c: int) -> int:
        if (winner := decided_majority(a, b, c)) is not None:
            return winner
        a, b, c = sorted((a, b, c))
        public = self._public
        if public[a >> 1] + public[b >> 1] + public[c >> 1] > 1:
            x, y, z = sorted((a, b, c), key=self.is_public, reverse=True)
            return self._select(y, self._select(x, TRUE, z), self._select(x, z, FALSE))
        flip = a & 1
        return self._node((Kind.MAJORITY, a ^ flip, b ^ flip, c ^ flip)) ^ flip

    def mux(self, condition: int, a: int, b: int) -> int:
        if self._public[condition >> 1]:
            return self._select(condition, a, b)
        if a in (FALSE, TRUE):
            return self.or_(condition, b) if a else self.and_(condition ^ 1, b)
        if b in (FALSE, TRUE):
            return self.or_(condition ^ 1, a) if b else self.and_(condition, a)
        return self.xor(b, self.and_(condition, self.xor(a, b)))

    def _select(self, condition: int, a: int, b: int) -> int:
        if condition & 1:
            condition, a, b = condition ^ 1, b, a
        if condition == FALSE or a == b:
            return b
        if a in (FALSE, TRUE) and b == a ^ 1:
            return condition ^ b
        public = self._public[a >> 1] and self._public[b >> 1]
        return self._node((Kind.SELECT, condition, a, b), public)

    def _node(self, node: Node, public: bool = False) -> int:
        new = 2 * len(self.nodes)
        if (literal := self._literals.setdefault(node, new)) == new:
            self.nodes.append(node)
            self._public.append(public)
        return literal

    # Bristol files build a full adder's carry from two-input gates. The methods below recognise its
    # usual forms, and replace each by one majority.

    def _toggle(self, x: int, product: int) -> int | None:
        """Matches x ⊕ ((x ⊕ a) ∧ (x ⊕ b)) and x ⊕ ((x ⊕ a) ∧ (a ⊕ b)), which are majorities."""
        if (factors := self._factors(product)) is None:
            return None
        for p, q in factors, factors[::-1]:
            if (a := self._other_addend(p, x)) is None:
                continue
            if (b := self._other_addend(q, x)) is not None:
                return self.majority(x, a, b)
            if (b := self._other_addend(q, a)) is not None:
                return self.majority(x, a, b ^ 1)
        return None

    def _carry(self, left: int, right: int, exclusive: bool) -> int | None:
        """Matches (a ∧ b) ∨ (c ∧ (a ⊕ b)), which is a majority.

        If the outer ∨ is not `exclusive`, a ∨ b may stand in place of a ⊕ b.
        """
        first, second = self._factors(left), self._factors(right)
        if first is None or second is None:
            return None
        for (a, b), pair in (first, second), (second, first):
            for c, either in pair, pair[::-1]:
                is_or = not exclusive and self._factors(either ^ 1) == (a ^ 1, b ^ 1)
                if is_or or self._other_addend(either, a) == b:
                    return self.majority(a, b, c)
        return None

    def _factors(self, literal: int) -> tuple[int, int] | None:
        kind, constant, a, b = self.nodes[literal >> 1]
        return (a, b) if kind == Kind.MAJORITY and constant == FALSE and not literal & 1 else None

    def _other_addend(self, total: int, addend: int) -> int | None:
        """Returns total ⊕ addend, if `total` is an XOR that reads `addend`."""
        kind, a, b, _ = self.nodes[total >> 1]
        return a ^ b ^ addend ^ (total & 1) if kind == Kind.XOR and addend & ~1 in (a, b) else None
