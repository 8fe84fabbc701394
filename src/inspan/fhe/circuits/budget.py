"""The noise budget of a circuit's bootstraps, and the tags that make their errors independent.

Bootstrapping is deterministic, so two gates whose inputs happen to be equal give equal errors. A
gate with a tag adds that tag's ciphertext of zero to its sum, which parts it from every gate with
another tag or with none. docs/fhe-circuits.md has the whole argument.
"""

from collections import defaultdict
from collections.abc import Container
from functools import lru_cache

from inspan.fhe.circuits.combinations import Bootstrap, Gates
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme import noise


class Budget:
    """Judges sums. Only `private` nodes may be tagged, and all others may be one ciphertext.

    A private node is a bootstrap whose result is never copied, by a selection or as an output. So
    it cannot come back under another name, in this run or as an input of a later one.
    """

    def __init__(self, parameters: Parameters, private: Container[int]) -> None:
        self._parameters, self.private = parameters, private
        self._is_safe = lru_cache(None)(self._judge)

    def allows(self, gate: Bootstrap) -> bool:
        private, shared, ones, twos = self.private, 0, 0, 0
        for node, weight in gate.sum.weights.items():
            if node not in private:
                shared += abs(weight)
            elif weight == 2:
                twos += 1
            else:
                ones += 1
        return self._is_safe(shared, ones, twos, gate.margin)

    def tags(self, gates: Gates) -> dict[int, int]:
        """Colours the private nodes from 1 up, so that those of one sum all differ.

        A sum that is safe even if its errors are all equal asks for no tags.
        """
        readers = defaultdict(list)
        for node, gate in gates.items():
            if isinstance(gate, Bootstrap):
                total = sum(map(abs, gate.sum.weights.values()))
                if not self._is_safe(total, 0, 0, gate.margin):
                    for source in filter(self.private.__contains__, gate.sources):
                        readers[source].append(node)
        tags, taken = {}, dict.fromkeys(gates, 0)  # for each sum, a bit for each of its tags
        for node, own in readers.items():
            used = 0
            for reader in own:
                used |= taken[reader]
            free = ~used & used + 1
            tags[node] = free.bit_length()
            for reader in own:
                taken[reader] |= free
        return tags

    def _judge(self, shared: int, ones: int, twos: int, margin: float) -> bool:
        return noise.is_safe(self._parameters, [shared], margin, [1] * ones + [2] * twos)
