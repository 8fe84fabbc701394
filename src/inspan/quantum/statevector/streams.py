"""The random numbers of shots. They depend only on the seed, their use and the shot's number.

So a seed gives the same samples on any team, in any memory and in any order of work.
"""

from enum import IntEnum

import numpy as np


class Use(IntEnum):
    STEP = 0  # of the program
    PAULI_ERROR = 1
    MISREAD_DRAW = 2
    MISREAD_RECORDS = 3


class Streams:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def uniforms(self, use: Use, stream: int, shots: np.ndarray, each: int = 1) -> np.ndarray:
        """Uniform numbers [shot, each], for `shots` in ascending order."""
        first, last = int(shots[0]), int(shots[-1])
        bits = np.random.PCG64([self._seed, stream, use]).advance(first * each)
        uniforms = np.random.Generator(bits).random((last + 1 - first, each))
        return uniforms if len(uniforms) == len(shots) else uniforms[shots - first]


def refuse_nan(numbers: np.ndarray) -> None:
    """For the probabilities that random numbers are about to be compared with."""
    if not np.isfinite(numbers).all():
        raise ValueError(
            "Cannot sample a state that holds NaN or infinity, or that is 0. Check the circuit's "
            "angles, matrices and prepared amplitudes."
        )
