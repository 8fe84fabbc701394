"""Copies of a density matrix, from which the adjoint pass gets it back before each channel.

Channels are never inverted: that amplifies rounding errors, and some have no inverse. With too few
copies for all of them, steps run again, by Griewank's binomial schedule. So k copies serve
C(k + 1 + r, r) points if a step may run r times.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from math import comb

import torch

from inspan.quantum.backends import Backend

# Checkpoints beyond this size are taken only from memory that is to spare.
_MAX_REQUIRED_BYTES = 1 << 30


def required_checkpoints(points: int, state_bytes: int) -> int:
    """So many keep the repetitions logarithmic in the depth."""
    return min(points.bit_length(), _MAX_REQUIRED_BYTES // state_bytes)


def places(points: int, copies: int) -> Iterator[int]:
    """Which of the points between a kept state and the next wanted one get a copy."""
    left, place = points + 2, -1
    for held in range(copies + 1, 1, -1):
        if left <= 2:
            return
        runs = next(r for r in count(1) if comb(held + r, r) >= left)
        step = max(left - comb(held - 1 + runs, runs), comb(held + runs - 2, held), 1)
        left, place = left - step, place + step
        yield place


class Checkpoints:
    """Brings `state` to any position of a program. Positions must be asked for last first."""

    def __init__(self, backend: Backend, state: torch.Tensor, points: Sequence[int]) -> None:
        """`points` are the positions that will be asked for, in the program's order."""
        self._backend, self._state, self._points = backend, state, points
        self._saved: list[tuple[int, torch.Tensor]] = []
        self._unused: list[torch.Tensor] = []  # A replay would hold every new tensor.

    @property
    def nbytes(self) -> int:
        return (len(self._saved) + len(self._unused)) * self._state.nbytes

    def advance(self, first: int, end: int, copies: int) -> Iterator[int]:
        """Yields the positions of steps for the caller to apply, and takes copies between them."""
        between = self._points[bisect_right(self._points, first) : bisect_left(self._points, end)]
        chosen = {between[place] for place in places(len(between), copies - len(self._saved))}
        for position in range(first, end):
            if position in chosen:
                shape = tuple(self._state.shape)
                copy = self._unused.pop() if self._unused else self._backend.empty(shape)
                self._backend.copy(self._state, copy)
                self._saved.append((position, copy))
            yield position

    def restore(self, position: int, copies: int, start: Callable[[], None]) -> Iterator[int]:
        """As `advance`, from the latest copy. Without one, `start` writes the initial state."""
        if not self._saved:
            start()
            return self.advance(0, position, copies)
        first, copy = self._saved[-1]
        self._backend.copy(copy, self._state)
        if first == position:
            self._unused.append(self._saved.pop()[1])
        return self.advance(first, position, copies)
