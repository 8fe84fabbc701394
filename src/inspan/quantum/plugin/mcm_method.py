"""How mid-circuit measurements are to be simulated and differentiated."""

from dataclasses import replace

from pennylane.devices import ExecutionConfig, MCMConfig
from pennylane.exceptions import DeviceError
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.convert.parameters import traced_numbers
from inspan.quantum.plugin.convert.register import Register
from inspan.quantum.plugin.gradients.parameter_shift import has_shift_rules
from inspan.quantum.plugin.gradients.routes import ADJOINT_METHODS

_BRANCHING = ("tree-traversal", "device")
_ASKED = "asked to branch"


def prefers_parameter_shift(config: ExecutionConfig, tape: QuantumScript) -> bool:
    """Adjoint gradients defer measurements, which costs the memory that tree traversal saves."""
    return (
        config.mcm_config.mcm_method in _BRANCHING
        and any(type(op) is MidMeasure for op in tape.operations)
        and has_shift_rules(tape)
    )


def remembering(config: ExecutionConfig) -> ExecutionConfig:
    """Tree traversal may become deferral, whose gates a noise model must then not see."""
    if config.mcm_config.mcm_method not in _BRANCHING:
        return config
    return replace(config, device_options={**config.device_options, _ASKED: True})


def asked_to_branch(config: ExecutionConfig) -> bool:
    return _ASKED in config.device_options


def resolve_method(
    config: ExecutionConfig, tape: QuantumScript | None, register: Register
) -> MCMConfig:
    method, mode = config.mcm_config.mcm_method, config.mcm_config.postselect_mode
    has_shots = tape is not None and bool(tape.shots)
    if method is None:
        method = "one-shot" if has_shots and mode != "fill-shots" else "deferred"
    elif method in _BRANCHING:
        needs_adjoint = config.gradient_method in ADJOINT_METHODS and tape and traced_numbers(tape)
        needs_wires = register.readout_prob and not has_shots  # to shrink, for readout error
        method = "deferred" if needs_adjoint or needs_wires else "tree-traversal"
    elif method not in ("one-shot", "deferred"):
        raise DeviceError(
            f"mcm_method={method!r} is not supported by Inspan. Use 'deferred', 'one-shot' "
            "or 'tree-traversal'."
        )
    if mode == "fill-shots" and has_shots and method != "deferred":
        raise DeviceError("postselect_mode='fill-shots' needs mcm_method='deferred'.")
    is_new = method != config.mcm_config.mcm_method
    return replace(config.mcm_config, mcm_method=method) if is_new else config.mcm_config
