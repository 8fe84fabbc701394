"""nuFHE's two generators."""

import hashlib
import itertools
import operator
import warnings

from inspan.fhe.randomness import Entropy, system_entropy


class SecureRNG:
    """The operating system's generator."""

    def _entropy(self, count: int) -> bytes:
        return system_entropy(count)


class DeterministicRNG:
    """Repeats for the same integer `seed`, so whoever guesses that has the keys."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else operator.index(seed)
        self._calls = itertools.count()
        warnings.warn(
            "DeterministicRNG is for tests: anyone who guesses its seed can decrypt everything. "
            "Use SecureRNG for real data.",
            stacklevel=2,
        )

    def _entropy(self, count: int) -> bytes:
        if self._seed is None:
            return system_entropy(count)
        label = f"inspan.compat.nufhe {self._seed} {next(self._calls)}"
        return hashlib.shake_256(label.encode()).digest(count)


Rng = SecureRNG | DeterministicRNG


def entropy_of(rng: Rng | None) -> Entropy:
    if rng is None:
        return system_entropy
    if not isinstance(rng, Rng):
        raise TypeError(f"Expected a SecureRNG or DeterministicRNG, but got {type(rng).__name__}.")
    return rng._entropy
