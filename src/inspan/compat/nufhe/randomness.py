"""nuFHE's two generators."""

import hashlib
import itertools
import math
import operator
import warnings
from collections.abc import Sequence

import numpy as np

from inspan.core.out_of_memory import reports_out_of_memory, require_host_memory
from inspan.fhe.scheme.capacity import USE_FEWER
from inspan.fhe.scheme.randomness import Entropy, Use, normal, system_entropy

_Shape = int | Sequence[int]
_BYTES_PER_VALUE = 40  # the peak of `gauss`, with its temporaries


class _Generator:
    """The public draws of both generators, which are plain values for a program's own use."""

    def _source(self) -> Entropy:
        return system_entropy

    @reports_out_of_memory
    def uniform_bool(self, shape: _Shape) -> np.ndarray:
        """Returns uniform zeros and ones, as an `int32` array of this `shape`."""
        words = self.uniform_torus32(shape)
        words &= 1
        return words

    @reports_out_of_memory
    def uniform_torus32(self, shape: _Shape) -> np.ndarray:
        """Returns uniform torus elements, as an `int32` array of this `shape`."""
        shape = _checked(shape)
        words = np.frombuffer(self._source()(4 * math.prod(shape), "public"), "<i4")
        return words.astype(np.int32).reshape(shape)

    @reports_out_of_memory
    def gauss(self, shape: _Shape, std_dev: float) -> np.ndarray:
        """Returns a `float64` array of this `shape`, normal with mean 0 and deviation `std_dev`."""
        if not 0 <= std_dev < math.inf:
            raise ValueError(f"Expected a finite std_dev of at least 0, but got {std_dev}.")
        return normal(self._source(), std_dev, *_checked(shape))


class SecureRNG(_Generator):
    """The operating system's generator."""


class DeterministicRNG(_Generator):
    """A repeatable generator for tests. Anyone with its seed can make its secret keys again.

    Args:
        seed: An integer. With None, it draws from the operating system as `SecureRNG` does.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = None if seed is None else operator.index(seed)
        self._calls = itertools.count()
        warnings.warn(
            "DeterministicRNG is for tests. It hides nothing under a secret key that it made, and "
            "under any key it shows when a message repeats. Use SecureRNG for real data.",
            stacklevel=2,
        )

    def _source(self) -> Entropy:
        return system_entropy if self._seed is None else self._seeded_entropy

    def _seeded_entropy(self, count: int, use: Use) -> bytes:
        label = f"inspan.compat.nufhe {self._seed} {use} {next(self._calls)}"
        return hashlib.shake_256(label.encode()).digest(count)


Rng = SecureRNG | DeterministicRNG


def entropy_of(rng: Rng | None) -> Entropy:
    if rng is None:
        return system_entropy
    if not isinstance(rng, Rng):
        raise TypeError(f"Expected a SecureRNG or DeterministicRNG, but got {type(rng).__name__}.")
    return rng._source()


def _checked(shape: _Shape) -> tuple[int, ...]:
    shape = np.broadcast_shapes(shape)
    count = math.prod(shape)
    require_host_memory(_BYTES_PER_VALUE * count, f"{count:,} random values", USE_FEWER)
    return shape
