"""The native gate set, and the decomposition of PennyLane's other operations into it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane.exceptions import DeviceError
from pennylane.operation import Channel, Operator
from pennylane.ops import Adjoint, Conditional, Controlled, Exp, MidMeasure, Pow
from pennylane.ops.qubit.observables import BasisStateProjector
from pennylane.pulse import ParametrizedEvolution

from inspan.quantum.ir.composites import FOURIER, GROVER
from inspan.quantum.ir.gates import FIXED_WIDTH
from inspan.quantum.plugin.convert.channels import (
    NOISE,
    STRENGTH_CHANNELS,
    ConditionedChannel,
    ReadoutError,
    modified_channel_error,
    native_channel,
)
from inspan.quantum.plugin.convert.evolutions import PauliEvolution
from inspan.quantum.plugin.convert.exponentials import (
    controlled_powers,
    evolution_gates,
    trotter_rotations,
)
from inspan.quantum.plugin.convert.mid_circuit import with_one_condition
from inspan.quantum.plugin.convert.operator_matrices import MAX_MATRIX_WIRES, matrix_of
from inspan.quantum.plugin.convert.parameters import (
    has_complex_type,
    is_traced,
    is_trainable,
    numbers_of,
)
from inspan.quantum.plugin.convert.size_checks import check_length, least_gates, repeats_of
from inspan.quantum.plugin.convert.templates import dimensions_of
from inspan.quantum.plugin.convert.wires import with_opaque_labels

_FERMIONIC = "FermionicSingleExcitation", "FermionicDoubleExcitation"
_ANY_WIDTH = "MultiRZ", "PauliRot", "GlobalPhase", FOURIER, GROVER, *_FERMIONIC
# By exact type, since a subclass may mean something else.
ANGLE_GATES: dict[type, str] = {getattr(qml, name): name for name in (*FIXED_WIDTH, *_ANY_WIDTH)}
_OTHER_GATES = (qml.Identity, qml.BasisState, qml.QubitUnitary, qml.DiagonalQubitUnitary)
_KEPT_AS_THEY_ARE = frozenset(
    {*ANGLE_GATES, *STRENGTH_CHANNELS, MidMeasure, BasisStateProjector, ReadoutError}
)

MAX_FUSED_MATRIX_WIRES = 3
_MIN_SQUARED_POWER = 256  # From here on, squaring a matrix beats repeating its gates.

# A callback for the number of gates that a decomposition adds, so that it can refuse early.
Expect = Callable[[int], None]


class NotNativeError(DeviceError):
    """A tape has not been through the device's preprocessing."""


class Core(NamedTuple):
    """An operation without its controls and adjoints."""

    op: Operator
    controls: tuple[tuple[Hashable, int], ...] = ()
    inverse: bool = False


def core_of(op: Operator) -> Core:
    controls: tuple[tuple[Hashable, int], ...] = ()
    inverse = False
    while type(op) not in ANGLE_GATES:
        if isinstance(op, Controlled):
            controls += tuple(zip(op.control_wires, map(int, op.control_values), strict=True))
        elif isinstance(op, Adjoint):
            inverse = not inverse
        else:
            break
        op = op.base
    return Core(op, controls, inverse)


def native_wires(op: Operator) -> tuple[Hashable, ...]:
    """The wires in the engine's order: a fermionic excitation has its end orbitals first."""
    labels: tuple[Hashable, ...] = op.wires.labels
    if type(op) is qml.FermionicSingleExcitation:
        return labels[0], labels[-1], *labels[1:-1]
    if type(op) is qml.FermionicDoubleExcitation:
        lower, upper = (tuple(op.hyperparameters[key]) for key in ("wires1", "wires2"))
        if len(lower + upper) > len(labels):
            raise ValueError(f"{op.name} needs distinct wires, but got {lower} and {upper}.")
        return lower[0], lower[-1], upper[0], upper[-1], *lower[1:-1], *upper[1:-1]
    return labels


def to_native(
    op: Operator, is_first: bool, keep_arrays: bool, expect: Expect = lambda _: None
) -> list[Operator]:
    """`keep_arrays` is whether trainable arrays may stay. A device Jacobian cannot take them."""
    if type(op) in _KEPT_AS_THEY_ARE or type(op) is qml.QubitDensityMatrix:
        return [op]
    if is_first and isinstance(op, qml.StatePrep) and _may_stay(op, keep_arrays):
        return [op]
    return list(_reduce(op, keep_arrays, expect))


def has_complex_angles(op: Operator) -> bool:
    """Whether a traced number of it has a complex type, so that it has two derivatives."""
    numbers = op.data if type(op) in ANGLE_GATES else numbers_of(op)
    return any(type(v) is not float and has_complex_type(v) and is_traced(v) for v in numbers)


def as_matrices(op: Operator) -> list[Operator]:
    """Rewrites a native operation, since the engine differentiates angles along the reals only."""
    core = core_of(op)
    if type(core.op) in STRENGTH_CHANNELS and has_complex_angles(op):
        raise TypeError(f"The strengths of {core.op.name} must have a real type.")
    if isinstance(core.op, (*_OTHER_GATES, *NOISE, qml.StatePrep)) or not has_complex_angles(op):
        return [op]
    if isinstance(op, Conditional):
        return [Conditional(op.meas_val, part) for part in as_matrices(op.base)]
    if type(core.op) is qml.GlobalPhase:
        phase = qml.math.exp(-1j * core.op.data[0])
        parts = [qml.QubitUnitary(qml.math.reshape(phase, (*phase.shape, 1, 1)), [])]
    elif core.op.has_matrix and 0 < len(core.op.wires) <= MAX_FUSED_MATRIX_WIRES + 1:
        parts = [qml.QubitUnitary(matrix_of(core.op), core.op.wires)]
    else:
        natives = (each for part in _decompose(core.op) for each in to_native(part, False, True))
        parts = [matrix for each in natives for matrix in as_matrices(each)]
    return list(_modified(parts, core))


def _modified(parts: list[Operator], core: Core) -> Iterator[Operator]:
    """The parts of a core, each under that core's controls and adjoint."""
    for part in map(Adjoint, reversed(parts)) if core.inverse else parts:
        yield Controlled(part, *zip(*core.controls, strict=True)) if core.controls else part


def _reduce(op: Operator, keep_arrays: bool, expect: Expect) -> Iterator[Operator]:
    if type(op) in ANGLE_GATES or type(op) is qml.CNOT:
        yield op
        return
    core = core_of(op)
    # PennyLane forgets a ControlledQubitUnitary's control values when it converts its matrix.
    if _is_native(core.op, keep_arrays) and (
        core.op is op or type(core.op) is not qml.QubitUnitary
    ):
        yield op
    elif isinstance(op, Conditional):
        inner = _reduce(op.base, keep_arrays, expect)
        yield from (with_one_condition(Conditional(op.meas_val, part)) for part in inner)
    elif isinstance(op, Channel):
        yield native_channel(op)
    elif type(core.op) is ConditionedChannel:
        yield from _modified([native_channel(core.op.base)], core)
    elif core.op is op:
        expect(least_gates(op))
        parts = _expand(op, keep_arrays)
        expect(len(parts))
        for part in parts:
            yield from to_native(part, False, keep_arrays, expect)
    else:
        parts = list(_reduce(core.op, keep_arrays, expect))
        if noise := [part for part in parts if isinstance(part, NOISE)]:
            raise modified_channel_error(noise[0])
        yield from _modified(parts, core)


def _is_native(op: Any, keep_arrays: bool) -> bool:
    if type(op) is qml.BasisState:  # bits have no derivative, so none must be asked for
        return not is_trainable(op.data[0])
    if type(op) in ANGLE_GATES or type(op) in _OTHER_GATES or type(op) is PauliEvolution:
        return True
    return dimensions_of(op) is not None and _may_stay(op, keep_arrays)


def _may_stay(op: Operator, keep_arrays: bool) -> bool:
    return keep_arrays or not any(map(is_trainable, op.data))


def _expand(op: Operator, keep_arrays: bool) -> list[Operator]:
    if isinstance(op, MidMeasure | qml.Projector | qml.QubitDensityMatrix):
        raise DeviceError(
            f"{op.name} is not supported under a control, a condition or an adjoint, nor in any "
            "basis but the computational one."
        )
    _refuse_lost_gradient(op)
    if type(op) is qml.BasisEmbedding:  # Its decomposition would make the bits a structure.
        return [qml.BasisState(op.data[0], op.wires)]
    if type(op) is qml.TrotterProduct:
        check_length(op)
        if whole := trotter_rotations(op):
            return [whole]
    if powers := controlled_powers(op):
        return powers
    has_matrix = op.has_matrix and 0 < len(op.wires) <= MAX_MATRIX_WIRES
    if isinstance(op, Exp | ParametrizedEvolution):
        gates = evolution_gates(op)
        return [qml.QubitUnitary(matrix_of(op), op.wires)] if gates is None else gates
    # The matrix is exact. A decomposition is faster for wide gates and for trainable angles.
    is_long = isinstance(op, Pow) and repeats_of(op) >= max(_MIN_SQUARED_POWER, 1 << len(op.wires))
    if any(map(is_trainable, numbers_of(op))):
        prefers_matrix = keep_arrays and (is_long or isinstance(op, qml.SpecialUnitary))
    else:
        prefers_matrix = is_long or len(op.wires) <= MAX_FUSED_MATRIX_WIRES
    if not (has_matrix and prefers_matrix) and op.has_decomposition:
        with suppress(qml.exceptions.DecompositionUndefinedError):
            return _decompose(op)
    if has_matrix:
        return [qml.QubitUnitary(matrix_of(op), op.wires)]
    raise DeviceError(
        f"Operator {op.name} on wires {op.wires.tolist()} is not supported by Inspan: it has no "
        f"decomposition, and no matrix on at most {MAX_MATRIX_WIRES} wires."
    )


def _refuse_lost_gradient(op: Operator) -> None:
    if type(op) is qml.BlockEncode:  # its constructor copies a tensor, and only its norm is traced
        norm = op.hyperparameters["norm"]
        if isinstance(norm, torch.Tensor) and is_traced(norm):
            raise DeviceError(
                "Under torch, PennyLane's BlockEncode loses the gradient of its matrix. Detach "
                "it, or build the unitary yourself for a QubitUnitary."
            )
    if type(op) is qml.SpecialUnitary and isbox(op.data[0]):
        raise DeviceError("autograd cannot differentiate a SpecialUnitary. Use torch or JAX.")


def _decompose(op: Operator) -> list[Operator]:
    check_length(op)
    parts = with_opaque_labels(op).decomposition()
    parts = [parts] if isinstance(parts, Operator) else list(parts)
    if parts and any(map(is_traced, numbers_of(op))):
        passed_on = any(is_traced(value) for part in parts for value in numbers_of(part))
        # BasisRotation finds its Givens angles outside the framework.
        if not passed_on or isinstance(op, qml.BasisRotation):
            raise DeviceError(
                f"PennyLane's decomposition of {op.name} loses the gradient of its parameters. "
                "Detach them, or write it with gates."
            )
    return parts
