"""Evolving states through the panels of a schedule, by applying H to them."""

import numpy as np
import torch

from inspan.quantum.backends.indexing import tensor_like
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.hamiltonians import NODE_WEIGHTS
from inspan.quantum.ir.measurements import Wires
from inspan.quantum.statevector.evolution.action import PauliAction
from inspan.quantum.statevector.evolution.chebyshev import Chebyshev
from inspan.quantum.statevector.evolution.midpoint import Midpoint, taylor_bounds
from inspan.quantum.statevector.evolution.schedule import Panel, Schedule, mean_of, placed
from inspan.quantum.statevector.worker import Worker

MAX_APPLICATIONS = 10**7
_MAX_NORM = 1e100  # A larger one is planned as this, so that the plan does not overflow.
# Rounding errors alone are as large as this.
_MIN_TOLERANCE = {torch.complex128: 1e-13, torch.complex64: 1e-6}
_MAX_TOLERANCE = 1e-2  # For longer steps, the leading term no longer bounds the error.


class Propagation:
    """A method for each panel. The identity word only turns the phase, so those leave it out."""

    def __init__(self, schedule: Schedule, dtype: torch.dtype, has_derivatives: bool) -> None:
        self._schedule, self._panels = schedule, schedule.panels()
        self._is_turning = ~schedule.is_identity
        self._norms = abs(schedule.coefficients) @ self._is_turning.astype(float)
        self._norm = 0.0  # ∫ ‖H‖ dt, at most
        least = 0 if schedule.is_constant else _MIN_TOLERANCE[dtype]
        tolerance = min(max(schedule.tolerance, least), _MAX_TOLERANCE) / max(len(self._panels), 1)
        with np.errstate(all="ignore"):
            self._methods = [
                self._plan(panel.amplitudes, tolerance, dtype, has_derivatives)
                for panel in self._panels
            ]
        self.applications = sum(method.applications for method in self._methods)

    def check_length(self) -> None:
        if self.applications > MAX_APPLICATIONS:
            raise ValueError(
                f"The time evolution would apply its Hamiltonian {self.applications:.2g} times, "
                f"and the limit is {MAX_APPLICATIONS:.0g}. The sum of its coefficients' sizes, "
                f"times the time, is {self._norm:.3g}. Check their units, or take a shorter time."
            )

    def evolve(self, worker: Worker, frame: Frame, wires: Wires, states: torch.Tensor) -> None:
        """`states` is [batch, part, index]."""
        action = PauliAction(worker, frame, placed(self._schedule.words, wires), states)
        pairs = zip(self._panels, self._methods, strict=True)
        if not (self._schedule.is_one_history and _are_equal(worker, states)):
            for panel, method in pairs:
                self._cross(action, panel, method, states[panel.elements], False)
            return
        # Only the last element evolves. The others copy it when their time has come.
        last, copied = states[-1:], 0
        for panel, method in pairs:
            states[copied : panel.elements.start], copied = last, panel.elements.start
            own = panel._replace(amplitudes=panel.amplitudes[:, -1:])
            self._cross(action, own, method, last, False)
        states[copied:-1] = last

    def differentiate(
        self, worker: Worker, frame: Frame, wires: Wires, pairs: torch.Tensor
    ) -> np.ndarray:
        """Evolves pairs (ψ, iλ), and so undoes the inverse of the schedule.

        Returns the gradient [panel, node, batch, operator] by the amplitudes of that inverse.
        """
        schedule = self._schedule
        action = PauliAction(worker, frame, placed(schedule.words, wires), pairs)
        panels, nodes, _, operators = schedule.amplitudes.shape
        if (nodes, operators) == (1, 1):  # A lone operator commutes with its evolution.
            at_once = schedule.by_amplitudes(action.by_words(action.overlaps(pairs)))
            self.evolve(worker, frame, wires, pairs)
            return at_once[None, None]
        gradient = np.zeros((panels, nodes, len(pairs), operators))
        for panel, method in zip(self._panels, self._methods, strict=True):
            by_weights = self._cross(action, panel, method, pairs[panel.elements], True)
            assert by_weights is not None
            own = schedule.by_amplitudes(by_weights)
            if len(own) < nodes:
                own = NODE_WEIGHTS[:, None, None] * own
            gradient[panel.number, :, panel.elements] = own
        return np.where(schedule.kinds[:, None, :, None], gradient, 0)[::-1, ::-1]

    def _cross(
        self,
        action: PauliAction,
        panel: Panel,
        method: Chebyshev | Midpoint,
        states: torch.Tensor,
        differentiates: bool,
    ) -> np.ndarray | None:
        with np.errstate(invalid="ignore"):
            weights = self._schedule.weights(panel.amplitudes)
            turning = weights * self._is_turning
            phases = mean_of(weights - turning).sum(axis=-1)
            if phases.any():
                states.mul_(tensor_like(states, np.exp(-1j * phases))[:, None, None])
        return method.evolve(action, turning, states, differentiates)

    def _plan(
        self, amplitudes: np.ndarray, tolerance: float, dtype: torch.dtype, has_derivatives: bool
    ) -> Chebyshev | Midpoint:
        """One method serves the whole batch. An element that is not finite just becomes NaN."""
        is_constant = len(amplitudes) == 1
        bounds = (
            np.abs(amplitudes) @ self._norms
            if is_constant
            else taylor_bounds(amplitudes, self._norms)
        )
        bounds = np.where(np.isfinite(bounds), bounds, 0).max(axis=1)
        self._norm += bounds[0]
        bounds = np.minimum(bounds, _MAX_NORM)
        if is_constant:
            return Chebyshev.plan(float(bounds[0]), tolerance, dtype)
        return Midpoint.plan(bounds, tolerance, dtype, has_derivatives)


def _are_equal(worker: Worker, states: torch.Tensor) -> bool:
    differs = not torch.equal(states[1:], states[:-1])
    return not worker.total(np.array([float(differs)])).item()
