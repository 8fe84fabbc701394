"""Batches of strengths under gradient transforms.

PennyLane's channels do not declare a batch. Its shifts would move all the strengths at once, and
pair each element of another batch with all of them.
"""

import copy
from operator import itemgetter

import pennylane as qml
from pennylane.operation import Operator
from pennylane.ops import Conditional
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.convert.channels import STRENGTH_CHANNELS
from inspan.quantum.plugin.convert.parameters import is_traced
from inspan.quantum.plugin.convert.tapes import Transformed


def has_strength_batch(op: Operator) -> bool:
    if isinstance(op, Conditional):
        return has_strength_batch(op.base)
    has_strengths = type(op) in STRENGTH_CHANNELS or type(op) is qml.ThermalRelaxationError
    return has_strengths and any(qml.math.ndim(value) == 1 for value in op.data)


@qml.transform
def split_strength_batches(tape: QuantumScript) -> Transformed:
    """A tape for each element, unless nothing is traced."""
    if not (
        any(map(has_strength_batch, tape.operations))
        and any(map(is_traced, tape.get_parameters(trainable_only=False)))
    ):
        return [tape], itemgetter(0)
    with qml.QueuingManager.stop_recording():
        operations = [_declared(op) if has_strength_batch(op) else op for op in tape.operations]
    declared = QuantumScript(operations, tape.measurements, tape.shots, tape.trainable_params)
    split: Transformed = qml.transforms.broadcast_expand(declared)
    return split


def _declared(op: Operator) -> Operator:
    if isinstance(op, Conditional):
        return type(op)(op.meas_val, _declared(op.base))
    sizes = {qml.math.shape(value)[0] for value in op.data if qml.math.ndim(value)}
    if len(sizes) > 1:
        raise ValueError(f"The batches of {op.name} must have one size, but got {sorted(sizes)}.")
    op = copy.copy(op)
    op._batch_size, op._ndim_params = sizes.pop(), (0,) * len(op.data)
    return op
