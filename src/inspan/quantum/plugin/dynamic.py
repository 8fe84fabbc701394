"""Choosing how mid-circuit measurements are simulated and differentiated."""

import warnings
from dataclasses import replace

import pennylane as qml
from pennylane.devices import ExecutionConfig, MCMConfig
from pennylane.exceptions import DeviceError
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.routes import traced_numbers

_BRANCHING = ("tree-traversal", "device")
_SHIFT_RULES = (qml.gradients.param_shift, qml.gradients.hadamard_grad)


def prefers_parameter_shift(config: ExecutionConfig, tape: QuantumScript) -> bool:
    """Adjoint gradients defer measurements, which takes the memory that a tree was to save."""
    measures = any(type(op) is MidMeasure for op in tape.operations)
    return config.mcm_config.mcm_method in _BRANCHING and measures and not postselects(tape)


def postselects(tape: QuantumScript) -> bool:
    return any(
        isinstance(op, qml.Projector) or (type(op) is MidMeasure and op.postselect is not None)
        for op in tape.operations
    )


def resolve_method(config: ExecutionConfig, tape: QuantumScript | None) -> MCMConfig:
    method, mode = config.mcm_config.mcm_method, config.mcm_config.postselect_mode
    has_shots = tape is not None and bool(tape.shots)
    if method is None:
        method = "one-shot" if has_shots and mode != "fill-shots" else "deferred"
    elif method in _BRANCHING:
        needs_adjoint = config.gradient_method == "adjoint" and tape and traced_numbers(tape)
        method = "deferred" if needs_adjoint else "tree-traversal"
    elif method not in ("one-shot", "deferred"):
        raise DeviceError(
            f"mcm_method={method!r} is not supported on inspan.qubit. Use 'deferred', 'one-shot' "
            "or 'tree-traversal'."
        )
    if mode == "fill-shots" and has_shots and method != "deferred":
        raise DeviceError("postselect_mode='fill-shots' needs mcm_method='deferred'.")
    return replace(config.mcm_config, mcm_method=method)


def warn_of_biased_shifts(config: ExecutionConfig, tape: QuantumScript) -> None:
    shifts = any(config.gradient_method is rule for rule in _SHIFT_RULES)
    if shifts and postselects(tape) and traced_numbers(tape):
        warnings.warn(
            "Postselection divides by a probability, so shift rules give wrong gradients for the "
            "gates that change it. Use diff_method='adjoint' without shots, or 'finite-diff'.",
            stacklevel=2,
        )
