"""The transforms of a device, which come after a gradient transform and escape it."""

import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.tape import QuantumScript
from pennylane.transforms.core import BoundTransform, Transform

from inspan.quantum.plugin.convert.parameters import (
    is_differentiated,
    is_traced,
    is_tracer,
    placeholder,
    to_array,
    traced_numbers,
)
from inspan.quantum.plugin.convert.tapes import Transformed, own_copy
from inspan.quantum.plugin.gradients.parameter_shift import preceded
from inspan.quantum.plugin.gradients.strength_batches import has_strength_batch

_ADVICE = "Apply the transform to the QNode, or use diff_method='adjoint' without shots."
_BY_DIFFERENCES = qml.gradients.finite_diff.__name__, qml.gradients.spsa_grad.__name__


class AddedTransforms(NamedTuple):
    """Tells what they do to a tape by running them on it."""

    start: qml.CompilePipeline  # that gives the gates which they see
    transforms: tuple[BoundTransform, ...]

    def add_derivatives(self, tape: QuantumScript) -> bool:
        """Whether they add a differentiated number, be it their own or made from a gate's."""
        return self._adds(self._gates_of(tape), _differentiated)

    def guard(self, method: Transform) -> Transform:
        """`method`, with an error for a gradient that it would lose."""

        @qml.transform
        def check(tape: QuantumScript) -> Transformed:
            self._check(self._gates_of(tape), method.__name__)
            return [tape], itemgetter(0)

        return preceded(method, check)

    def _check(self, tape: QuantumScript, method: str) -> None:
        if self._adds(_with_constants(tape), _traced):
            raise DeviceError(
                "A transform of the device, such as a noise model, adds a trainable number, whose "
                f"gradient {method} would lose. {_ADVICE} If no gradient is wanted, pass a "
                "constant or diff_method=None."
            )
        if _batches(tape) and _differentiated(tape) and self._adds(tape, _batches):
            raise DeviceError(
                f"A transform of the device adds a batch, which {method} cannot pair with the "
                f"circuit's own. {_ADVICE}"
            )
        if method not in _BY_DIFFERENCES and self._adds(tape, _differentiated):
            warnings.warn(
                "A transform of the device, such as a noise model, uses a trainable angle again, "
                f"so {method} gives a wrong gradient, as it would on hardware. {_ADVICE}",
                stacklevel=2,
            )

    def _gates_of(self, tape: QuantumScript) -> QuantumScript:
        (gates,), _ = self.start([tape])
        return gates

    def _adds(self, tape: QuantumScript, count: Callable[[QuantumScript], int]) -> bool:
        with qml.QueuingManager.stop_recording():
            tapes, _ = qml.CompilePipeline(own_copy, *self.transforms)([tape])
        return max(map(count, tapes), default=0) > count(tape)


def _traced(tape: QuantumScript) -> int:
    return len(traced_numbers(tape))


def _differentiated(tape: QuantumScript) -> int:
    return sum(map(is_differentiated, traced_numbers(tape)))


def _batches(tape: QuantumScript) -> int:
    return sum(has_strength_batch(op) or op.batch_size is not None for op in tape.operations)


def _with_constants(tape: QuantumScript) -> QuantumScript:
    values = tape.get_parameters(trainable_only=False, operations_only=True)
    traced = {index: value for index, value in enumerate(values) if is_traced(value)}
    constants = [(placeholder if is_tracer(v) else to_array)(v) for v in traced.values()]
    with qml.QueuingManager.stop_recording():
        return tape.bind_new_parameters(constants, list(traced))
