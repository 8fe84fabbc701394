"""What `qml.Tracker` counts for recorded tapes, in the terms of PennyLane's own routes.

Whole Jacobians count as `derivatives`, as they do on `default.qubit`, and all else as `vjps`.
"""

from functools import wraps
from typing import Any, TypeVar

import pennylane as qml
from pennylane.devices import Device, ExecutionConfig
from pennylane.devices.modifiers import simulator_tracking
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.gradients.recording import recording_of
from inspan.quantum.plugin.gradients.routes import wants_jacobian_at_once

_Device = TypeVar("_Device", bound=type[Device])


def tracked(cls: _Device) -> _Device:
    """As `simulator_tracking`, which would count every forward pass as a plain execution."""
    uncounted = cls.execute
    counted = simulator_tracking(cls).execute

    @wraps(counted)
    def execute(self: Device, circuits: Any, execution_config: Any = None) -> Any:
        tapes = [circuits] if isinstance(circuits, QuantumScript) else circuits
        config = execution_config or ExecutionConfig()
        is_counting = self.tracker.active and any(map(recording_of, tapes))
        if not (is_counting and wants_jacobian_at_once(config)):
            return counted(self, circuits, config)
        for tape in tapes:
            self.tracker.update(resources=tape.specs["resources"], errors=tape.specs["errors"])
        count = len(tapes)
        self.tracker.update(execute_and_derivative_batches=1, executions=count, derivatives=count)
        self.tracker.record()
        return uncounted(self, circuits, config)

    cls.execute = execute
    return cls


class DerivativeTracker:
    """Passes on those counts of a `CircuitFunction` that `device.execute` has not made."""

    def __init__(self, tracker: qml.Tracker, tapes: int, config: ExecutionConfig) -> None:
        self._tracker, self._counts = tracker, dict[str, int]()
        # These counts stand for all backward passes together.
        self._jacobians: dict[str, int] | None = None
        if not config.use_device_jacobian_product:
            counts = {"derivative_batches": 1, "derivatives": tapes}
            self._jacobians = {} if config.grad_on_execution else counts

    @property
    def active(self) -> bool:
        return bool(self._tracker.active)

    def update(self, **counts: int) -> None:
        if "vjps" in counts and self._jacobians is not None:
            counts, self._jacobians = self._jacobians, {}
        self._counts = {} if "simulations" in counts else counts

    def record(self) -> None:
        if self._counts:
            self._tracker.update(**self._counts)
            self._tracker.record()
