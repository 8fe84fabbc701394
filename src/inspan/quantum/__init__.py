"""Simulators with adjoint gradients: `qml.device("inspan.qubit")` and `"inspan.mixed"`."""

from inspan.core.errors import require_extra

require_extra("quantum", "pennylane", "numba", "scipy")

from inspan.quantum.plugin.device import MixedDevice, QubitDevice  # noqa: E402
from inspan.quantum.plugin.jit import jit  # noqa: E402
from inspan.quantum.plugin.metric import metric_tensor  # noqa: E402

__all__ = ["MixedDevice", "QubitDevice", "jit", "metric_tensor"]
