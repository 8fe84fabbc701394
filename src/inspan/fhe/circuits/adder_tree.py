"""A carry-save tree of full adders, in an order that lets the planner elide most sum bits."""

import heapq
from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence

from inspan.fhe.circuits.netlist import FALSE, Netlist, Word

_MIN_INPUTS = 9  # with fewer in a column, chains gain nothing

_Bit = tuple[int, int]  # a depth in adders, and a literal


def two_rows(gates: Netlist, columns: Sequence[Word], shallow: bool) -> tuple[Word, Word]:
    """Returns two integers with the columns' total. A bit of column i is worth 2^i."""
    # Shifted copies of one integer often share adders between columns, which chains would undo.
    counts = Counter(literal >> 1 for column in columns for literal in column)
    inputs = {node for node, count in counts.items() if count == 1 and gates.is_copy(2 * node)}
    rows = []
    carries: list[_Bit] = []
    for literals in columns:
        column = _Column(gates, [*((0, literal) for literal in literals), *carries])
        if not shallow:
            column.spread(inputs)
        elif len(column.bits) % 2:  # a half adder first, or else carries would ripple
            heapq.heappush(column.bits, (0, FALSE))
        rows.append([*column.last_two(), FALSE, FALSE])
        carries = column.carries
    return [row[0] for row in rows], [row[1] for row in rows]


class _Column:
    def __init__(self, gates: Netlist, bits: Iterable[_Bit]) -> None:
        self._gates = gates
        self.carries: list[_Bit] = []
        single: set[_Bit] = set()
        for bit in (bit for bit in bits if bit[1] != FALSE):
            if bit in single:  # as in a square, and twice a bit takes no gate
                self.carries.append(bit)
            single ^= {bit}
        self.bits = sorted(single)

    def spread(self, nodes: Container[int]) -> None:
        """Starts a chain of adders on each three inputs, and gives it as many bits as it can bear.

        Inputs may all be one ciphertext, so their noise grows with the square of their number.
        Before its sum bit needs a bootstrap, a chain bears four inputs and three other bits, or
        three and six. There are as few chains as use up both kinds.
        """
        inputs = deque(bit for bit in self.bits if bit[1] >> 1 in nodes)
        others = deque(bit for bit in self.bits if bit[1] >> 1 not in nodes)
        n, m = len(inputs), len(others)
        if n < _MIN_INPUTS:
            return
        count = min(max((3 * n + m) // 15, n // 4, (n - m + 2) // 3), n // 3)
        threes = [self._add(*(inputs.popleft() for _ in range(3))) for _ in range(count)]
        fours = []
        while inputs and others and threes:
            fours.append(self._add(threes.pop(), inputs.popleft(), others.popleft()))
        for chains in threes, threes, fours, threes:
            for place, total in enumerate(chains[: len(others) // 2]):
                chains[place] = self._add(total, others.popleft(), others.popleft())
        self.bits = sorted([*threes, *fours, *inputs, *others])

    def last_two(self) -> Word:
        """Adds up the three earliest bits, until at most two are left."""
        bits = self.bits
        while len(bits) > 2:
            heapq.heappush(bits, self._add(*(heapq.heappop(bits) for _ in range(3))))
        return [literal for _, literal in bits]

    def _add(self, *bits: _Bit) -> _Bit:
        """A full adder, which returns its sum bit."""
        (_, x), (_, y), (_, z) = bits
        depth, total = max(bits)[0] + 1, self._gates.xor(self._gates.xor(x, y), z)
        self.carries.append((depth, self._gates.majority(x, y, z)))
        return depth, total
