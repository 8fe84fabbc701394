"""exp(-iH) for a constant H, as a Chebyshev series (Tal-Ezer and Kosloff).

With K = H / radius, it is Σ (2 - δ_n0) J_n(radius) (-i)^n T_n(K). Let x_n be T_n(K) ψ with the sign
of i^(n - n mod 2). Then x_(n+1) = x_(n-1) + s_n K x_n, with s = 1, -2, 2, -2, ... So a term is one
call of the kernel, which adds in place, and two states hold the whole recurrence.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import jv

from inspan.quantum.statevector.evolution.action import Coefficients, PauliAction, sliced

# The rounding errors of a gradient grow with the length of a series, so a long time is sliced.
_MAX_RADIUS = {torch.complex128: 512, torch.complex64: 64}
# Even where H is 0, its derivatives need some terms.
_MIN_RADIUS = 0.25
# Rounding errors grow fastest at the ends of the interval.
_MARGIN = 1.01
# Derivatives lose some digits to the terms that are left out.
_DERIVATIVE_MARGIN = 1e-3


class Chebyshev(NamedTuple):
    slices: int
    radius: float  # of each slice
    factors: list[complex]  # of each x_n

    @classmethod
    def plan(cls, norm: float, tolerance: float, dtype: torch.dtype) -> "Chebyshev":
        """`norm` is a bound on that of H."""
        slices = max(math.ceil(norm / _MAX_RADIUS[dtype]), 1)
        radius = max(_MARGIN * norm / slices, _MIN_RADIUS)
        # Past its argument, a Bessel function decays on a scale of that argument's cube root.
        bessels = jv(np.arange(int(radius + 12 * radius ** (1 / 3)) + 16), radius)
        least = max(_DERIVATIVE_MARGIN * tolerance / slices, torch.finfo(dtype).eps / 64)
        factors = 2 * bessels[: max(np.flatnonzero(np.abs(bessels) >= least)[-1] + 1, 4)] + 0j
        factors[0] /= 2
        factors[1::2] *= -1j
        return cls(slices, radius, factors.tolist())

    @property
    def applications(self) -> int:
        return self.slices * (len(self.factors) - 1)

    def evolve(
        self, action: PauliAction, weights: np.ndarray, states: torch.Tensor, differentiates: bool
    ) -> np.ndarray | None:
        """Applies exp(-iH), for weights [1, batch or 1, word].

        If it differentiates, `states` are pairs, and this undoes an evolution under -H. It returns
        the gradient [1, batch, word] by the weights of that one.
        """
        scale = 1 / (self.slices * self.radius)
        sums = action.coefficients(np.multiply.outer([1, 2, -2], scale * weights[0]))
        first, *later = (sliced(sums, n) for n in range(3))
        x, total = action.workspace(2, states), None
        for _ in range(self.slices):
            x[0].copy_(states)
            x[1].zero_()
            states.mul_(self.factors[0])
            for n, factor in enumerate(self.factors[1:]):
                action.leapfrog(later[n % 2] if n else first, x[n % 2], x[1 - n % 2])
                states.add_(x[1 - n % 2], alpha=factor)
            if differentiates:
                overlaps = self._pull_back(action, later, x, states[:, 1])
                total = overlaps if total is None else total + overlaps
        return None if total is None else scale * action.by_words(total)[None]

    def _pull_back(
        self,
        action: PauliAction,
        later: list[Coefficients],
        x: list[torch.Tensor],
        adjoint: torch.Tensor,
    ) -> torch.Tensor:
        """Runs the recurrence backward, with its adjoint, which is Clenshaw's, as the second part.

        Since dU = -U dU† U, the series that has undone U also gives its gradient, from the λ
        before it. With alternating signs, both parts follow the same recurrence.
        """
        last = len(self.factors) - 1
        x[0][:, 1] = x[1][:, 1] = 0
        total = None
        for n in reversed(range(last)):
            current = x[n % 2]
            factor = 1j * (-1) ** n * self.factors[n + 1].conjugate()
            current[:, 1].add_(adjoint, alpha=factor)
            overlaps = action.overlaps(current).mul_(-2 if n else -1)
            total = overlaps if total is None else total.add_(overlaps)
            if n:
                action.leapfrog(later[1 - n % 2], current, x[1 - n % 2])
        assert total is not None
        return total
