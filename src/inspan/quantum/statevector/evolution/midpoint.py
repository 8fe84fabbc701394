"""The Schrödinger equation on one panel, by the Gragg-Bulirsch-Stoer method.

The states at the midpoint rule's odd substeps are kept times i, so that each substep is one call of
the kernel, which adds in place. That needs three more states, where a Runge-Kutta method of order 8
needs twelve.

Steps are planned from bounds on H and its derivatives, not from the state. So the work is known
beforehand, shards agree on it without a word, and the host never waits for a GPU.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.ir.hamiltonians import NODE_COUNT, interpolation
from inspan.quantum.statevector.evolution.action import PauliAction, sliced
from inspan.quantum.statevector.evolution.extrapolation import log_error, rule_of

# Extrapolation multiplies rounding errors, by 119 for 8 sequences and by 6 for 4.
_MAX_SEQUENCES = {torch.complex128: 8, torch.complex64: 4}
# The terms of the error after the leading one may add to it by this factor.
_SAFETY = 8
# A derivative of the amplitudes may oscillate within a panel, even where they are 0 themselves.
_DERIVATIVE_RATE = 4.0


class Midpoint(NamedTuple):
    steps: int
    sequences: int

    @classmethod
    def plan(
        cls, bounds: np.ndarray, tolerance: float, dtype: torch.dtype, has_derivatives: bool
    ) -> "Midpoint":
        """It takes the order that meets the tolerance most cheaply, given `taylor_bounds`."""
        bounds = bounds + _DERIVATIVE_RATE * has_derivatives * np.eye(len(bounds))[0]

        def of(sequences: int) -> Midpoint:
            excess = log_error(sequences, bounds) + math.log(_SAFETY / tolerance)
            return cls(max(math.ceil(math.exp(excess / (2 * sequences))), 1), sequences)

        return min(map(of, range(2, _MAX_SEQUENCES[dtype] + 1)), key=lambda plan: plan.applications)

    @property
    def applications(self) -> int:
        return self.steps * self.sequences * (self.sequences + 1)

    def evolve(
        self, action: PauliAction, weights: np.ndarray, states: torch.Tensor, differentiates: bool
    ) -> np.ndarray | None:
        """As `Chebyshev.evolve`, with weights and a gradient for each node.

        That gradient is ∫ 2 Re <iλ|word|ψ> × the node's Lagrange polynomial, by the same rule.
        """
        factors, total = rule_of(self.sequences).factors, None
        even, odd, result = action.workspace(3, states)
        for step in range(self.steps):
            to_substeps, quadrature = _tables_of(self, step)
            sums, overlaps = action.coefficients(np.tensordot(to_substeps, weights, 1)), []
            result.zero_()
            for pairs, factor in enumerate(factors, 1):
                even.copy_(states)
                torch.mul(states, 1j, out=odd)
                own = sliced(sums, pairs * (pairs - 1), 2 * pairs)
                overlaps += action.leapfrog(own, even, odd, differentiates)
                result.add_(even, alpha=factor)
            states.copy_(result)
            if differentiates:
                weighted = tensor_like(states, quadrature)[:, :, None, None] * torch.stack(overlaps)
                total = weighted.sum(1) if total is None else total.add_(weighted.sum(1))
        return None if total is None else action.by_words(total)


def taylor_bounds(amplitudes: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """The largest norm within the panel of each Taylor coefficient of H, for each batch element.

    It takes amplitudes [node, batch, operator] and the operators' norms, and gives [order, batch].
    """
    return np.asarray((np.abs(np.tensordot(_taylor(), amplitudes, 1)) @ norms).max(axis=1))


@lru_cache(256)
def _tables_of(plan: Midpoint, step: int) -> tuple[np.ndarray, np.ndarray]:
    """[substep, node] for the weights of H, and [node, odd substep] for their gradient."""
    rule = rule_of(plan.sequences)
    lagrange = interpolation((step + rule.times) / plan.steps) / plan.steps
    return rule.scales[:, None] * lagrange, lagrange[1::2].T * rule.quadrature


@cache
def _taylor() -> np.ndarray:
    """[order, time, node]."""
    times = np.linspace(0, 1, 2 * NODE_COUNT + 1)
    return np.array([interpolation(times, n) / math.factorial(n) for n in range(NODE_COUNT)])
