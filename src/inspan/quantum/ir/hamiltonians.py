"""The structure of a time evolution under H(t) = Σ amplitude(t) × operator.

Each operator is a fixed sum of Pauli words. A pulse's window of time is divided into panels, on
each of which the amplitudes are polynomials, given by their values at the Gauss nodes. Amplitudes
include the duration, so every panel, like every constant H, acts for a time of 1.

The gate's inputs are the operators' coefficients, each panel's `PanelKind`, and then the amplitudes
[panel, node, operator]. A constant H has no kinds, and one amplitude for each operator.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

NODE_COUNT = 16
_points, _weights = legendre.leggauss(NODE_COUNT)
NODES, NODE_WEIGHTS = (_points + 1) / 2, _weights / 2  # on [0, 1]
_TO_LEGENDRE = np.linalg.inv(legendre.legvander(_points, NODE_COUNT - 1))


class PanelKind(IntEnum):
    """An input, not structure, since a compiled function finds its panels only when it runs."""

    UNUSED = 0
    CONSTANT = 1  # The amplitudes are constant, and so are their derivatives by the parameters.
    VARYING = 2
    OVERFLOW = 3  # The panels ran out before the window did.


class Hamiltonian(NamedTuple):
    x: tuple[int, ...]  # As in `PauliWords`, but bit k stands for the gate's wire k.
    z: tuple[int, ...]
    operators: tuple[tuple[int, ...], ...]  # the words that each one has a coefficient for
    panels: int = 0  # 0 if H is constant
    tolerance: float = 0.0  # of a pulse's integration, in the norm of the state

    @property
    def coefficient_count(self) -> int:
        return sum(map(len, self.operators))

    @property
    def amplitude_shape(self) -> tuple[int, int, int]:
        panels, nodes = (self.panels, NODE_COUNT) if self.panels else (1, 1)
        return panels, nodes, len(self.operators)


def interpolation(times: np.ndarray, derivative: int = 0) -> np.ndarray:
    """The matrix from a polynomial's values at the nodes to those of a derivative at `times`."""
    series = legendre.legder(_TO_LEGENDRE, derivative, scl=2)
    return np.asarray(legendre.legvander(2 * times - 1, len(series) - 1) @ series)
