"""nuFHE's two generators."""

import hashlib
import itertools
import operator
import warnings

from inspan.fhe.randomness import Entropy, Use, system_entropy


class SecureRNG:
    """The operating system's generator."""

    def _entropy(self, count: int, use: Use) -> bytes:
        return system_entropy(count, use)


class DeterministicRNG:
    """Repeats for the same integer `seed`, and repeated masks give away what they should hide."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else operator.index(seed)
        self._calls = itertools.count()
        warnings.warn(
            "DeterministicRNG is for tests. It hides nothing, even if its seed is kept secret. "
            "Use SecureRNG for real data.",
            stacklevel=2,
        )

    def _entropy(self, count: int, use: Use) -> bytes:
        if self._seed is None:
            return system_entropy(count, use)
        label = f"inspan.compat.nufhe {self._seed} {use} {next(self._calls)}"
        return hashlib.shake_256(label.encode()).digest(count)


Rng = SecureRNG | DeterministicRNG


def entropy_of(rng: Rng | None) -> Entropy:
    if rng is None:
        return system_entropy
    if not isinstance(rng, Rng):
        raise TypeError(f"Expected a SecureRNG or DeterministicRNG, but got {type(rng).__name__}.")
    return rng._entropy
