"""A `ParametrizedEvolution` as the engine's time evolution.

JAX samples the coefficients at the nodes of each panel, and differentiates those samples. So the
engine never calls the user's functions.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from pennylane.pulse import HardwareHamiltonian, ParametrizedEvolution

from inspan.core.out_of_memory import require_host_memory
from inspan.quantum.ir.hamiltonians import NODES, PanelKind
from inspan.quantum.plugin.convert.algebra import linear_terms
from inspan.quantum.plugin.convert.evolutions import (
    NotPauliError,
    PauliEvolution,
    evolution_of,
    split,
)
from inspan.quantum.plugin.convert.parameters import is_traced, is_tracer, times, to_array
from inspan.quantum.plugin.convert.pulse_panels import Panels, find_panels

# These are `odeint`'s, which PennyLane passes them to.
_DEFAULTS = {"atol": 1.4e-8, "rtol": 1.4e-8, "mxstep": np.inf, "hmax": np.inf}
_SINGLE_TOLERANCE = 1e-6
# Under `jax.jit` each call pays for the unused panels too. Otherwise they are dropped.
_SPARE_PANELS = 512
_PANELS_PER_OSCILLATION = 1.5
_MAX_EXPECTED_INPUTS = 1 << 21  # A guess must not use up the memory.
_MAX_PANELS = 1 << 14
_BYTES_PER_INPUT = 128


def pulse_evolution(op: ParametrizedEvolution) -> PauliEvolution:
    options, is_batch = _options_of(op), op.hyperparameters["return_intermediate"]
    moments = jnp.asarray(_in_jax(op.t), jnp.result_type(float))
    moments = moments if is_batch else moments[np.array([0, -1])]
    coefficients, sentences = _coefficients_of(op)
    if (result := jax.eval_shape(coefficients, moments[0])).dtype.kind == "c":
        raise NotPauliError("a coefficient of its Hamiltonian has a complex type")
    # Half of it is for the fit of the coefficients, and half for the integration.
    tolerance = (options["atol"] + options["rtol"]) / 2
    if result.dtype.itemsize < 8:
        tolerance = max(tolerance, _SINGLE_TOLERANCE)
    norms = np.array([sum(map(abs, sentence.values())) for sentence in sentences])
    is_compiled = is_tracer(jax.lax.stop_gradient(coefficients(moments[0]) + moments[0]))
    capacity = len(moments) - 2 + (_room(op, options, sentences) if is_compiled else _MAX_PANELS)
    panels = find_panels(coefficients, norms, moments, tolerance, options["hmax"], capacity)
    if not is_tracer(panels.kinds):
        count = max(np.count_nonzero(panels.kinds), 1)
        panels = Panels(*(np.asarray(table)[:count] for table in panels))
    starts, ends = panels.bounds(moments)
    nodes = starts[:, None] + NODES * (ends - starts)[:, None]
    # An unused panel must not sample a time at which the coefficients have no derivative.
    nodes = jnp.where(panels.kinds[:, None] != 0, nodes, nodes[0, 0])
    samples = jax.vmap(coefficients)(nodes.ravel()).reshape(len(nodes), -1)
    amplitudes, kinds = ((ends - starts)[:, None] * samples).ravel(), panels.kinds
    if is_batch:
        needed = _BYTES_PER_INPUT * len(moments) * len(amplitudes)
        require_host_memory(needed, f"A pulse at {len(moments)} times", "Take fewer times.")
        is_past = panels.intervals < np.arange(len(moments))[:, None]
        is_used = is_past != op.hyperparameters["complementary"]
        kinds = jnp.where(is_used | (kinds == PanelKind.OVERFLOW), kinds, PanelKind.UNUSED.value)
        amplitudes = jnp.broadcast_to(amplitudes, (len(moments), len(amplitudes)))
    inputs = jnp.concatenate([kinds, amplitudes], axis=-1)
    return evolution_of(inputs, op.wires, sentences, len(nodes), tolerance)


def _options_of(op: ParametrizedEvolution) -> dict[str, float]:
    if unknown := op.odeint_kwargs.keys() - _DEFAULTS.keys():
        raise TypeError(f"{op.name} takes the options {[*_DEFAULTS]}, but got {sorted(unknown)}.")
    if any(map(is_tracer, op.odeint_kwargs.values())):
        raise NotPauliError("an option of its solver is traced")
    options = {name: float(value) for name, value in (_DEFAULTS | op.odeint_kwargs).items()}
    atol, rtol, hmax = (options[name] for name in ("atol", "rtol", "hmax"))
    if not (min(atol, rtol) >= 0 and 0 < atol + rtol < np.inf and hmax > 0):
        raise ValueError(
            f"{op.name} needs finite tolerances that are not negative and not both 0, and a "
            f"positive hmax, but got {atol=}, {rtol=} and {hmax=}."
        )
    if qml.math.ndim(op.t) != 1 or len(op.t) < 2:
        raise ValueError(f"{op.name} needs a duration or two or more times, but got t={op.t}.")
    return options


def _coefficients_of(op: ParametrizedEvolution) -> tuple[Any, list[dict[tuple[int, int], float]]]:
    """A function from a time to the amplitudes of the operators, and those operators."""
    hamiltonian, parameters = op.H, list(map(_in_jax, op.data))
    functions = hamiltonian.coeffs_parametrized
    if isinstance(hamiltonian, HardwareHamiltonian):
        parameters = hamiltonian.reorder_fn(parameters, functions)
    drift = [
        (times(scale, coefficient), factors)
        for scale, fixed in zip(hamiltonian.coeffs_fixed, hamiltonian.ops_fixed, strict=True)
        for coefficient, factors in linear_terms(fixed)
    ]
    groups = [split(linear_terms(driven), op.wires) for driven in hamiltonian.ops_parametrized]
    groups += [split(drift, op.wires)] * bool(drift)

    def coefficients(time: Any) -> Any:
        values = [f(p, time) for f, p in zip(functions, parameters, strict=True)] + [1.0]
        scaled = [
            jnp.asarray(value) * _in_jax(factor)
            for value, group in zip(values, groups, strict=False)
            for factor, _ in group
        ]
        if shapes := [value.shape for value in scaled if value.size != 1]:
            raise ValueError(f"A pulse's coefficients must be scalars, but one is {shapes[0]}.")
        return jnp.stack([value.reshape(()) for value in scaled]) * jnp.ones_like(time)

    return coefficients, [sentence for group in groups for _, sentence in group]


def _room(
    op: ParametrizedEvolution,
    options: dict[str, float],
    sentences: list[dict[tuple[int, int], float]],
) -> int:
    """The number of panels for a compiled pulse, from what is known before it runs.

    A vector among the parameters may hold bins. A drive may be resonant with the drift, in which a
    word with the coefficient c turns by 2c in a unit of time.
    """
    bins = sum({qml.math.shape(each)[0] for each in op.data if qml.math.ndim(each) == 1})
    window = 0 if is_tracer(op.t) else np.abs(np.diff(to_array(op.t))).sum()
    drift = sentences[-1] if op.H.ops_fixed else {}
    frequency = max((abs(c) for word, c in drift.items() if any(word)), default=0) / np.pi
    expected = bins + window * (_PANELS_PER_OSCILLATION * frequency + 1 / options["hmax"])
    rows = len(op.t) if op.hyperparameters["return_intermediate"] else 1
    affordable = _MAX_EXPECTED_INPUTS / (rows * len(NODES) * len(sentences))
    asked = options["mxstep"] if np.isfinite(options["mxstep"]) else 0
    return int(min(max(_SPARE_PANELS + np.fmin(expected, affordable), asked), _MAX_PANELS))


def _in_jax(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    if is_traced(value):
        raise NotPauliError("only JAX can trace the numbers of a pulse")
    return jnp.asarray(to_array(value))
