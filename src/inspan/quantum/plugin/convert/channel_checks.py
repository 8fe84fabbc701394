"""Refusing numbers that make no channel.

PennyLane checks them as it builds Kraus matrices. The device builds none, and a replay runs none of
PennyLane's code, so they are checked among a job's inputs.
"""

from typing import Any, NamedTuple

import numpy as np

from inspan.core.plan_cache import cached_plans
from inspan.quantum.ir.channels import NAMED_CHANNELS, RELAXATION
from inspan.quantum.ir.circuit import Circuit

_TRACE_TOLERANCE = 1.001e-5  # PennyLane's own
_ROUNDING = 1e-6  # of a sum or a product of strengths, which may be in single precision
_THERMAL = "ThermalRelaxationError"


def check_strengths(circuit: Circuit, angles: np.ndarray) -> None:
    if NAMED_CHANNELS.isdisjoint(circuit.counts):
        return
    for name, rows in _strength_rows(circuit).by_name.items():
        strengths = angles[rows]
        if name == RELAXATION:
            _check_relaxation(*strengths)
            continue
        _require((strengths >= 0) & (strengths <= 1), name, "strengths in [0, 1]", strengths)
        if name == "ResetError":
            total = strengths.sum(axis=0)
            _require(total <= 1 + _ROUNDING, name, "p0 + p1 to be at most 1", total)


def check_relaxation_times(*numbers: Any) -> None:
    excited, t1, t2, time = np.broadcast_arrays(*numbers)
    _require((excited >= 0) & (excited <= 1), _THERMAL, "pe in [0, 1]", excited)
    _require(t1 > 0, _THERMAL, "t1 to be positive", t1)
    _require((t2 > 0) & (t2 <= 2 * t1), _THERMAL, "t2 to be positive and at most 2 t1", t2)
    _require(time >= 0, _THERMAL, "tg to be at least 0", time)


def check_trace(kraus_matrices: np.ndarray) -> None:
    """The array is [batch, operator, size, size]."""
    total = (kraus_matrices.conj().mT @ kraus_matrices).sum(axis=1)
    if not (error := np.abs(total - np.eye(total.shape[-1])).max()) <= _TRACE_TOLERANCE:
        raise ValueError(
            "Kraus matrices must preserve the trace, but the sum of K†K differs from the identity "
            f"by {error:.3g}."
        )


def _check_relaxation(decay: np.ndarray, excitation: np.ndarray, coherence: np.ndarray) -> None:
    """As `check_relaxation_times`, by what follows from those."""
    least = np.minimum(decay, excitation)
    _require(least >= 0, _THERMAL, "pe in [0, 1], t1 > 0 and tg ≥ 0", least, "the probability ")
    # Only readout error has a negative factor, and that need not be a channel.
    holds = (coherence < 0) | (coherence**2 <= 1 - decay - excitation + _ROUNDING)
    _require(holds, _THERMAL, "t2 to be positive and at most 2 t1", coherence, "exp(-tg / t2) = ")


def _require(holds: Any, name: str, expected: str, values: np.ndarray, label: str = "") -> None:
    if not holds.all():
        raise ValueError(f"{name} needs {expected}, but got {label}{values[~holds][0]}.")


class _StrengthRows(NamedTuple):
    by_name: dict[str, np.ndarray]  # [strength, gate]
    weight: int  # Its key keeps the circuit alive.


@cached_plans(1 << 19, lambda rows: rows.weight)
def _strength_rows(circuit: Circuit) -> _StrengthRows:
    by_name: dict[str, list[tuple[int, ...]]] = {}
    for gate in circuit.gates:
        if gate.name in NAMED_CHANNELS:
            own = gate.inputs[: len(gate.inputs) - gate.conditional]
            by_name.setdefault(gate.name, []).append(own)
    arrays = {name: np.array(rows).T for name, rows in by_name.items()}
    return _StrengthRows(arrays, len(circuit) + 256)
