"""Transforms that the user applies at the device's level, which are mostly noise models."""

import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import pennylane as qml
from pennylane.devices import Device, ExecutionConfig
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
from inspan.quantum.plugin.convert.register import Register
from inspan.quantum.plugin.convert.tapes import Transformed
from inspan.quantum.plugin.preprocess import before_noise

_ADVICE = "Apply the transform to the QNode, or use diff_method='adjoint' without shots."
_BY_DIFFERENCES = qml.gradients.finite_diff.__name__, qml.gradients.spsa_grad.__name__


class PipelineView(Device):
    """Stands for a device, with `transforms` as the whole of its preprocessing."""

    def __init__(self, device: Device, transforms: qml.CompilePipeline) -> None:
        super().__init__(wires=device.wires)
        self._device, self._transforms = device, transforms

    def supports_derivatives(self, *arguments: Any, **options: Any) -> bool:
        return bool(self._device.supports_derivatives(*arguments, **options))

    def preprocess_transforms(
        self, execution_config: ExecutionConfig | None = None
    ) -> qml.CompilePipeline:
        return self._transforms

    def execute(self, *arguments: Any, **options: Any) -> Any:
        return self._device.execute(*arguments, **options)


class AddedTransforms(NamedTuple):
    """Those of a device. Gradient transforms come before them, and miss what they bring in."""

    register: Register
    transforms: tuple[BoundTransform, ...]

    def add_derivatives(self, tape: QuantumScript) -> bool:
        """Whether they add a differentiated number, be it their own or made from a gate's."""
        return bool(self.transforms) and self._adds(self._gates_of(tape), is_differentiated)

    def guard(self, method: Transform) -> Transform:
        """`method`, with an error for a gradient that it would lose."""

        def expand(tape: QuantumScript, **options: Any) -> Transformed:
            self._check(self._gates_of(tape), method.__name__)
            if method.expand_transform is None:
                return [tape], itemgetter(0)
            expanded: Transformed = method.expand_transform(tape, **options)
            return expanded

        return qml.transform(method.tape_transform, expand_transform=expand, final_transform=True)

    def _check(self, tape: QuantumScript, method: str) -> None:
        if self._adds(_with_constants(tape), is_traced):
            raise DeviceError(
                "A transform of the device, such as a noise model, adds a trainable number, whose "
                f"gradient {method} would lose. {_ADVICE} If no gradient is wanted, pass a "
                "constant or diff_method=None."
            )
        if method not in _BY_DIFFERENCES and self._adds(tape, is_differentiated):
            warnings.warn(
                "A transform of the device, such as a noise model, uses a trainable angle again, "
                f"so {method} gives a wrong gradient, as it would on hardware. {_ADVICE}",
                stacklevel=2,
            )

    def _gates_of(self, tape: QuantumScript) -> QuantumScript:
        (gates,), _ = before_noise(self.register, defers=False)([tape])
        return gates

    def _adds(self, tape: QuantumScript, counts: Callable[[Any], bool]) -> bool:
        def count(each: QuantumScript) -> int:
            return sum(map(counts, traced_numbers(each)))

        with qml.QueuingManager.stop_recording():
            tapes, _ = qml.CompilePipeline(*self.transforms)([tape])
        return max(map(count, tapes), default=0) > count(tape)


def _with_constants(tape: QuantumScript) -> QuantumScript:
    values = tape.get_parameters(trainable_only=False, operations_only=True)
    traced = {index: value for index, value in enumerate(values) if is_traced(value)}
    constants = [(placeholder if is_tracer(v) else to_array)(v) for v in traced.values()]
    with qml.QueuingManager.stop_recording():
        return tape.bind_new_parameters(constants, list(traced))
