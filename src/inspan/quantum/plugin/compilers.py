"""Errors for the compilers that cannot work with the device: qjit, capture and too new a JAX."""

import sys

import pennylane as qml
from pennylane.exceptions import DeviceError

JAX_ADVICE = "Install a JAX that PennyLane works with: pip install 'jax<0.11' 'jaxlib<0.11'"
_INSTEAD = "Use inspan.quantum.jit, or jax.jit with jax<0.11."


def jax_obstacle() -> str | None:
    """Why the imported JAX cannot trace a QNode. PennyLane fails before it reaches the device."""
    if (jax := sys.modules.get("jax")) is None or hasattr(jax.core, "is_concrete"):
        return None
    return (
        f"PennyLane {qml.__version__} calls jax.core.is_concrete, which JAX {jax.__version__} no "
        "longer has, so jax.jit and jax.grad of a QNode fail."
    )


def qjit_error() -> DeviceError:
    return DeviceError(
        "qml.qjit cannot compile for Inspan: Catalyst needs a device with a C++ runtime, and "
        f"jax==0.7.1. {_INSTEAD} A Catalyst program can call the QNode in catalyst.pure_callback."
    )


def capture_error() -> DeviceError:
    return DeviceError(
        "Inspan runs tapes, not captured programs, which need qml.qjit and jax==0.7.1. Call "
        f"qml.capture.disable(). {_INSTEAD}"
    )
