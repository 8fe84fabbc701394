"""The noise budget of a circuit's bootstraps, and the tags that make their errors independent.

Bootstrapping is deterministic, so two gates whose inputs happen to be equal give equal errors. A
gate with a tag adds that tag's ciphertext of zero to its sum, which parts it from every gate with
another tag or with none. docs/fhe-circuits.md has the whole argument.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from inspan.fhe.circuits.combinations import Combination, Gates
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme import noise


class Budget:
    """Judges sums. Only `private` nodes may be tagged, and all others may be one ciphertext.

    A private node is a bootstrap whose result is never copied, by a selection or as an output. So
    it cannot come back under another name, in this run or as an input of a later one.
    """

    def __init__(self, parameters: Parameters, private: set[int]) -> None:
        self.private, self._is_safe = private, _judge(parameters)

    def allows(self, gate: Combination) -> bool:
        shared, odd = gate.sources - self.private, gate.odd
        shared_ones = len(shared & odd) if shared and odd else 0
        ones = len(odd) - shared_ones
        twos = len(gate.sources) - len(shared) - ones
        return self._is_safe(2 * len(shared) - shared_ones, ones, twos, gate.margin)

    def tags(self, gates: Gates) -> dict[int, int]:
        """Colours the private nodes from 1 up, so that those of one sum all differ.

        A sum that is safe even if its errors are all equal asks for no tags.
        """
        readers: dict[int, list[int]] = defaultdict(list)
        for number, gate in enumerate(gates.values()):
            if isinstance(gate, Combination):
                sources = gate.sources
                if not self._is_safe(2 * len(sources) - len(gate.odd), 0, 0, gate.margin):
                    for source in sources:
                        readers[source].append(number)
        tags, taken = {}, [0] * len(gates)  # for each sum, a bit for each of its tags
        for node in filter(self.private.__contains__, gates):
            if own := readers.get(node):
                used = 0
                for reader in own:
                    used |= taken[reader]
                free = ~used & used + 1
                tags[node] = free.bit_length()
                for reader in own:
                    taken[reader] |= free
        return tags


@cache
def _judge(parameters: Parameters) -> Callable[[int, int, int, float], bool]:
    """Sums come in few shapes, so each verdict is kept."""

    @cache
    def is_safe(shared: int, ones: int, twos: int, margin: float) -> bool:
        return noise.is_safe(parameters, [shared], margin, [1] * ones + [2] * twos)

    return is_safe
