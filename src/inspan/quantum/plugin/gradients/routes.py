"""PennyLane's two routes for device derivatives, and the workarounds that they need.

On the Jacobian route the device returns all derivatives, and PennyLane contracts them. That takes
the least host time, but is wrong for trainable arrays and for `state`. On the VJP route the device
gets the cotangents, and one adjoint pass serves any number of measurements.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pennylane.devices import ExecutionConfig
from pennylane.math import Interface, get_interface
from pennylane.measurements import ExpectationMP
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.convert.algebra import has_traced_factors
from inspan.quantum.plugin.convert.native import ANGLE_GATES, core_of, has_complex_angles
from inspan.quantum.plugin.convert.parameters import (
    has_history,
    is_trainable,
    numbers_of,
    traced_numbers,
)
from inspan.quantum.plugin.gradients.second_order import second_derivative_error

# From this size on, an adjoint pass for each observable costs more than the VJP route's overhead.
_MIN_WIRES_FOR_ONE_PASS = 12
_JAX_OPTION = "jax_route"

ADJOINT_METHODS = ("adjoint", "best", "device")


def choose_route(
    config: ExecutionConfig, tape: QuantumScript | None, takes_snapshots: bool
) -> dict[str, Any]:
    """The fields of `config` to change."""
    decided = config.use_device_gradient and config.grad_on_execution is not None
    if decided and config.gradient_method == "adjoint":
        return {}
    if config.derivative_order > 1:
        raise second_derivative_error()
    vjp_route = bool(config.use_device_jacobian_product) or takes_snapshots
    interface, on_execution = config.interface, config.grad_on_execution
    if tape is not None:
        vjp_route = vjp_route or wants_vjp_route(tape)
        traced = traced_numbers(tape)
        on_execution = bool(traced) if on_execution is None else on_execution
        if interface is Interface.NUMPY and traced and hides_gradients(tape):
            interface = Interface(get_interface(*traced))
    options = config.device_options
    if interface in (Interface.JAX, Interface.JAX_JIT):  # See jax_primitive.py.
        interface, vjp_route, options = Interface.NUMPY, True, {**options, _JAX_OPTION: True}
    return {
        "device_options": options,
        "interface": interface,
        "gradient_method": "adjoint",
        "use_device_gradient": True,
        "use_device_jacobian_product": vjp_route,
        "grad_on_execution": bool(on_execution),
    }


def uses_jax(config: ExecutionConfig) -> bool:
    return _JAX_OPTION in config.device_options


def widened(results: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Casts to double precision, which is the type that PennyLane declares to `jax.jit`."""
    return [r.astype(np.result_type(r, float)) if r.dtype.kind in "fc" else r for r in results]


def wants_vjp_route(tape: QuantumScript) -> bool:
    if not all(
        type(m) is ExpectationMP and m.obs and not has_traced_factors(m.obs)
        for m in tape.measurements
    ):
        return True
    if len(tape.measurements) > 1 and len(tape.wires) >= _MIN_WIRES_FOR_ONE_PASS:
        return True
    if any(map(has_complex_angles, tape.operations)):
        return True
    return any(
        getattr(value, "ndim", 0) > 0
        if type(op) in ANGLE_GATES or type(core_of(op).op) in ANGLE_GATES
        else is_trainable(value)
        for op in tape.operations
        for value in numbers_of(op)
    )


def hides_gradients(tape: QuantumScript) -> bool:
    """PennyLane differentiates only `op.data`, and picks the interface from that."""
    return any(
        sum(map(has_history, numbers_of(op))) > sum(map(has_history, op.data))
        for op in tape.operations
    )


def vjp_for_interface(gradients: Sequence[np.ndarray], interface: Interface) -> tuple[Any, ...]:
    if interface is not Interface.TORCH:
        return tuple(gradients)
    # torch's complex gradients are the conjugates of autograd's. PennyLane converts the cotangent
    # on the way in, but nothing on the way out.
    conjugates = (gradient.conj() for gradient in gradients)
    return _MixedShapes(conjugates) if len(gradients) > 1 else tuple(conjugates)


class _MixedShapes(tuple[Any, ...]):
    """PennyLane squeezes the gradients as one array, just to see whether there are any."""

    def squeeze(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.empty(len(self))
