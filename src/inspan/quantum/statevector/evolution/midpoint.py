"""The Schrödinger equation on one panel, by the Gragg-Bulirsch-Stoer method.

A step runs the midpoint rule with 2, 4, ... 2k substeps, and combines the results to the order 2k.
The states at odd substeps are kept times i, so that each substep is one call of the kernel, which
adds in place. That needs three more states, where a Runge-Kutta method of order 8 needs twelve.

Steps are planned from bounds on H and its derivatives, not from the state. So the work is known
beforehand, shards agree on it without a word, and the host never waits for a GPU.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.ir.hamiltonians import NODE_COUNT, interpolation
from inspan.quantum.statevector.evolution.action import PauliAction

# Extrapolation multiplies rounding errors, by 119 for 8 sequences and by 6 for 4.
_MAX_SEQUENCES = {torch.complex128: 8, torch.complex64: 4}
_TAIL_TERMS = 3
# A derivative of the amplitudes may oscillate within a panel, even where they are 0 themselves.
_DERIVATIVE_RATE = 4.0


class _Rule(NamedTuple):
    """The substeps of all sequences, one after another, in a step of length 1."""

    factors: list[float]  # of each sequence's result
    times: np.ndarray
    scales: np.ndarray  # of H
    quadrature: np.ndarray  # the weights of the odd substeps in an integral over the step


class Midpoint(NamedTuple):
    steps: int
    sequences: int

    @classmethod
    def plan(
        cls, bounds: np.ndarray, tolerance: float, dtype: torch.dtype, has_derivatives: bool
    ) -> "Midpoint":
        """`bounds` are those of `taylor_bounds`.

        The solution of y' = y Σ bound_j t^j majorises the state's Taylor series, of which a step of
        order p misses the terms after p. It takes the order that gets those small most cheaply.
        """
        most = _MAX_SEQUENCES[dtype]
        rates = np.pad(bounds, (0, 2 * most + _TAIL_TERMS))
        rates[0] += _DERIVATIVE_RATE * has_derivatives
        unit = max(float(np.max(rates ** (1 / np.arange(1, len(rates) + 1)))), 1.0)
        rates *= unit ** -np.arange(1.0, len(rates) + 1)  # In this unit nothing overflows.
        majorant = [1.0]
        for n in range(1, 2 * most + _TAIL_TERMS + 1):
            majorant.append(float(rates[:n] @ majorant[::-1]) / n)

        def of(sequences: int) -> Midpoint:
            orders = range(2 * sequences + 1, 2 * sequences + 1 + _TAIL_TERMS)
            share = tolerance / (_TAIL_TERMS * unit)
            steps = unit * max((majorant[n] / share) ** (1 / (n - 1)) for n in orders)
            return cls(max(math.ceil(steps), 1), sequences)

        return min(map(of, range(2, most + 1)), key=lambda plan: plan.applications)

    @property
    def applications(self) -> int:
        return self.steps * self.sequences * (self.sequences + 1)

    def evolve(
        self, action: PauliAction, weights: np.ndarray, states: torch.Tensor, differentiates: bool
    ) -> np.ndarray | None:
        """As `Chebyshev.evolve`, with weights and a gradient for each node.

        That gradient is ∫ 2 Re <iλ|word|ψ> × the node's Lagrange polynomial, by the same rule.
        """
        rule, total = _rule(self.sequences), None
        even, odd, result = action.workspace(3, states)
        for step in range(self.steps):
            lagrange = interpolation((step + rule.times) / self.steps) / self.steps
            sums = iter(
                action.coefficients(np.tensordot(rule.scales[:, None] * lagrange, weights, 1))
            )
            overlaps = []
            result.zero_()
            for pairs, factor in enumerate(rule.factors, 1):
                even.copy_(states)
                torch.mul(states, 1j, out=odd)
                for _ in range(pairs):
                    action.add(next(sums), even, odd)
                    if differentiates:
                        overlaps.append(action.overlaps(odd))
                    action.add(next(sums), odd, even)
                result.add_(even, alpha=factor)
            states.copy_(result)
            if differentiates:
                quadrature = tensor_like(states, lagrange[1::2].T * rule.quadrature)
                integrals = (quadrature[:, :, None, None] * torch.stack(overlaps)).sum(1)
                total = integrals if total is None else total.add_(integrals)
        return None if total is None else action.by_words(total)


def taylor_bounds(amplitudes: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """The largest norm within the panel of each Taylor coefficient of H, for each batch element.

    It takes amplitudes [node, batch, operator] and the operators' norms, and gives [order, batch].
    """
    return np.asarray((np.abs(np.tensordot(_taylor(), amplitudes, 1)) @ norms).max(axis=1))


@cache
def _taylor() -> np.ndarray:
    """[order, time, node]."""
    times = np.linspace(0, 1, 2 * NODE_COUNT + 1)
    return np.array([interpolation(times, n) / math.factorial(n) for n in range(NODE_COUNT)])


@cache
def _rule(sequences: int) -> _Rule:
    counts = range(2, 2 * sequences + 1, 2)
    factors = [math.prod(n * n / (n * n - m * m) for m in counts if m != n) for n in counts]
    return _Rule(
        factors,
        np.array([m / n for n in counts for m in range(n)]),
        np.array([(2 * (-1) ** m if m else 1) / n for n in counts for m in range(n)]),
        np.repeat(2 * np.array(factors) / counts, np.array(counts) // 2),
    )
