"""PennyLane's channels, in the forms that the engine takes."""

from typing import Any

import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.operation import Channel, Operator
from pennylane.ops import SymbolicOp

from inspan.quantum.ir.channels import NAMED_CHANNELS, RELAXATION
from inspan.quantum.plugin.convert.channel_checks import check_relaxation_times
from inspan.quantum.plugin.convert.parameter_slots import real_angles
from inspan.quantum.plugin.convert.parameters import is_traced, stacked, times, to_array


class Relaxation(Channel):
    """Thermal relaxation, by P(1 → 0), P(0 → 1) and the factor on the coherences.

    It is linear in those, so it loses no digits when the gate time is far above t1.
    """

    num_params = 3
    num_wires = 1
    name = "ThermalRelaxationError"

    @staticmethod
    def compute_kraus_matrices(*_: Any) -> list[Any]:
        raise qml.operation.OperatorPropertyUndefined


class KrausChannel(Channel):
    """Any other channel, with its Kraus matrices in one array."""

    num_params = 1
    ndim_params = (3,)

    @staticmethod
    def compute_kraus_matrices(matrices: Any) -> list[Any]:
        return list(matrices)


class ReadoutError(Operator):
    """Shrinks each wire's Bloch vector, as flips of its measured bit do in whichever basis."""

    def __init__(self, wires: Any, probability: float) -> None:
        super().__init__(wires=wires)
        self.hyperparameters["probability"] = probability


class ConditionedChannel(SymbolicOp):
    """A channel under `qml.cond`. The controls that deferral gives it hold classical bits."""

    has_matrix = False


# By exact type, since a subclass may have other Kraus matrices.
STRENGTH_CHANNELS: dict[type, str] = {
    Relaxation if name == RELAXATION else getattr(qml, name): name for name in NAMED_CHANNELS
}
# The operations that can make a pure state mixed.
NOISE = Channel, qml.QubitDensityMatrix, ReadoutError


def native_channel(op: Channel) -> Channel:
    if type(op) in STRENGTH_CHANNELS or type(op) is KrausChannel:
        return op
    if type(op) is qml.ThermalRelaxationError:
        return _relaxation(op)
    matrices, size = op.kraus_matrices(), 1 << len(op.wires)
    if (shapes := {tuple(qml.math.shape(matrix)) for matrix in matrices}) != {(size, size)}:
        raise ValueError(
            f"{op.name} on {len(op.wires)} wires needs Kraus matrices of the shape "
            f"{(size, size)}, but got {sorted(shapes)}."
        )
    channel = KrausChannel(stacked(matrices), wires=op.wires)
    channel.name = op.name  # for messages
    return channel


def modified_channel_error(op: Operator) -> DeviceError:
    return DeviceError(
        f"{op.name} is not unitary, so it has no adjoint and no controlled form. To apply a "
        "channel only for some outcomes, use qml.cond on a mid-circuit measurement."
    )


def _relaxation(op: qml.ThermalRelaxationError) -> Relaxation:
    excited, t1, t2, time = numbers = list(map(_in_double_precision, op.data))
    if not any(map(is_traced, numbers)):  # Traced ones are checked when the job runs.
        check_relaxation_times(*numbers)
    reset = -qml.math.expm1(times(-time, 1 / t1))
    coherence = qml.math.exp(times(-time, 1 / t2))
    return Relaxation(times(1 - excited, reset), times(excited, reset), coherence, op.wires)


def _in_double_precision(value: Any) -> Any:
    if not is_traced(value):
        return real_angles(to_array(value))[()]
    return value.double() if hasattr(value, "double") else value
