"""Taking derivatives out of PennyLane's hands.

PennyLane's routes for device derivatives give a silent zero for a second derivative, and know
nothing of `torch.func`. So it is told that the interface is NumPy, and the device's own last
transform brings in the user's framework (`recording.py`).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pennylane.devices import ExecutionConfig
from pennylane.math import Interface, get_interface
from pennylane.measurements import ExpectationMP
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.convert.algebra import has_traced_factors
from inspan.quantum.plugin.convert.native import ANGLE_GATES, core_of
from inspan.quantum.plugin.convert.parameters import (
    has_history,
    is_trainable,
    numbers_of,
    traced_numbers,
)

# From this size on, an adjoint pass for each observable costs more than a second request.
_MIN_WIRES_FOR_ONE_PASS = 12
_FRAMEWORK = "framework"

ADJOINT_METHODS = ("adjoint", "best", "device", "backprop")


def choose_route(
    config: ExecutionConfig, tape: QuantumScript | None, mixed: bool
) -> dict[str, Any]:
    """The fields of `config` to change.

    PennyLane's workflow asks twice, and the interface becomes NumPy only the second time. In
    between, that name would make PennyLane walk every term of every observable once more.
    """
    if _FRAMEWORK in config.device_options and config.gradient_method == "adjoint":
        return {} if config.interface is Interface.NUMPY else {"interface": Interface.NUMPY}
    interface, on_execution = config.interface, config.grad_on_execution
    vjp_route = bool(config.use_device_jacobian_product)
    if tape is not None:
        vjp_route = vjp_route or _wants_vjp_route(tape, mixed)
        on_execution = on_execution is not False
        if interface is Interface.NUMPY and hides_gradients(tape):
            interface = Interface(get_interface(*traced_numbers(tape)))
    changes = {
        "gradient_method": "adjoint",
        "use_device_gradient": True,
        "use_device_jacobian_product": vjp_route,
        "grad_on_execution": bool(on_execution),
    }
    if tape is None:  # The caller is not PennyLane's workflow, and will use the device's methods.
        if interface not in (Interface.JAX, Interface.JAX_JIT):
            return changes
        changes |= {"use_device_jacobian_product": True, "interface": Interface.NUMPY}
    return changes | {"device_options": {**config.device_options, _FRAMEWORK: interface}}


def wants_jacobian_at_once(config: ExecutionConfig) -> bool:
    """Whether a recorded forward pass computes the Jacobian, which saves a second request."""
    return bool(config.grad_on_execution and not config.use_device_jacobian_product)


def _wants_vjp_route(tape: QuantumScript, mixed: bool) -> bool:
    """A whole Jacobian is for a few expectation values of gates with scalar angles."""
    if not all(
        type(m) is ExpectationMP and m.obs and not has_traced_factors(m.obs)
        for m in tape.measurements
    ):
        return True
    if len(tape.measurements) > 1 and len(tape.wires) << mixed >= _MIN_WIRES_FOR_ONE_PASS:
        return True
    return any(
        getattr(value, "ndim", 0) > 0
        if type(op) in ANGLE_GATES or type(core_of(op).op) in ANGLE_GATES
        else is_trainable(value)
        for op in tape.operations
        for value in numbers_of(op)
    )


def framework_of(config: ExecutionConfig) -> Interface | None:
    """The user's interface, where the device has taken its derivatives over."""
    return config.device_options.get(_FRAMEWORK)


def records(config: ExecutionConfig, has_transforms: bool) -> bool:
    """A transform of the device may add the only trained numbers, such as a noise model's."""
    framework = framework_of(config)
    return framework is not None and (has_transforms or framework is not Interface.NUMPY)


def widened(results: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Casts to double precision, which is the type that PennyLane declares to `jax.jit`."""
    return [r.astype(np.result_type(r, float)) if r.dtype.kind in "fc" else r for r in results]


def hides_gradients(tape: QuantumScript) -> bool:
    """PennyLane differentiates only `op.data`, and picks the interface from that."""
    return any(
        sum(map(has_history, numbers_of(op))) > sum(map(has_history, op.data))
        for op in tape.operations
    )
