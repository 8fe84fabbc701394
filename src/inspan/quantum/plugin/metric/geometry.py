"""A QNode's state as a function of its gate parameters, whichever framework traces those."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError, QuantumFunctionError
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript
from pennylane.transforms.core import BoundTransform

from inspan.core.out_of_memory import reports_out_of_memory, require_host_memory
from inspan.quantum.plugin.convert.parameter_slots import with_values
from inspan.quantum.plugin.convert.parameters import are_same, is_tracer, placeholder, to_array
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.plugin.preprocess import decompose, resolve_wires, up_to_added

_COPIES = 6  # of the tensor, and of the classical Jacobian, that exist at once


def derivative_error() -> QuantumFunctionError:
    return QuantumFunctionError(
        "inspan.quantum.metric_tensor has no derivatives. Treat the tensor as a constant, or "
        "differentiate qml.metric_tensor."
    )


class Geometry:
    """One call. A framework differentiates `parameters`, and passes the result to `tensor`."""

    _tape: ParsedTape

    def __init__(
        self,
        node: qml.QNode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        positions: Sequence[int],
    ) -> None:
        self._node, self._args, self._kwargs, self._positions = node, args, kwargs, positions
        self._simulator, self._register = node.device._simulator, node.device._register
        self._directions = sum(prod(np.shape(args[position])) for position in positions)
        self._check_room(0)

    @reports_out_of_memory
    def parameters(self, arguments: Sequence[Any], is_traced: Callable[[Any], bool]) -> list[Any]:
        """Reads the circuit. Returns its traced parameters, a complex one as its two parts."""
        args = list(self._args)
        for position, argument in zip(self._positions, arguments, strict=True):
            args[position] = argument
        tape = self._native_tape(args)
        values = tape.get_parameters(trainable_only=False)
        traced = {index: value for index, value in enumerate(values) if is_traced(value)}
        self._tape = self._register.parse(tape, traced.keys(), _read_value)
        if self._tape.batched:
            raise ValueError(
                "The metric tensor is that of one state, but the circuit has a batch of "
                f"{self._tape.job.inputs.batch_size}. Call it for each batch element."
            )
        self._check_room(sum(prod(slot.shape) << slot.is_complex for slot in self._tape.slots))
        return [
            part
            for value, slot in zip(traced.values(), self._tape.slots, strict=True)
            for part in (
                [qml.math.real(value), qml.math.imag(value)] if slot.is_complex else [value]
            )
        ]

    @reports_out_of_memory
    def tensor(self, values: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """`values` is the parameters as one vector, and `jacobian` is [value, direction]."""
        job, slots = self._tape.job, self._tape.slots
        if not (slots and self._directions):
            return np.zeros((self._directions,) * 2)
        inputs = with_values(job.inputs, slots, self._by_slot(values[None]))
        tangents = self._tape.tangents(self._by_slot(jacobian.T))
        return np.asarray(self._simulator.metric(job._replace(inputs=inputs), tangents))

    def _by_slot(self, vectors: np.ndarray) -> list[np.ndarray]:
        values, end = [], 0
        for slot in self._tape.slots:
            size = prod(slot.shape)
            start, end = end, end + (size << slot.is_complex)
            value = vectors[:, start : start + size]
            values.append(value + 1j * vectors[:, start + size : end] if slot.is_complex else value)
        return values

    def _native_tape(self, args: Sequence[Any]) -> QuantumScript:
        tape = self._node.construct(args, dict(self._kwargs))
        if tape.shots:
            raise DeviceError(
                f"inspan.quantum.metric_tensor is exact, but the QNode has {tape.shots}. Pass "
                "qml.set_shots(node, None), or estimate it with qml.metric_tensor."
            )
        tapes, _ = self._node.compile_pipeline([tape])
        options = {"mixed": False, "keep_arrays": True, "adjoint": True}
        to_native = BoundTransform(decompose, (self._simulator,), options)
        if added := self._node.device._transforms:
            tapes, _ = up_to_added(self._register, added, to_native)(tapes)
        if not tapes or not all(_have_same_gates(each, tapes[0]) for each in tapes[1:]):
            raise ValueError(
                "The metric tensor is that of one state, but the QNode's transforms make "
                f"{len(tapes)} different circuits. Pass the QNode without them."
            )
        if MidMeasure in map(type, tapes[0].operations):
            raise DeviceError(
                "After a mid-circuit measurement the state is mixed, so it has no Fubini-Study "
                "metric. For that of the purified state, apply qml.defer_measurements."
            )
        bare = QuantumScript(tapes[0].operations, trainable_params=())
        (bare,), _ = resolve_wires(bare, self._register, defers=True)
        (native,), _ = to_native(bare)
        return native

    def _check_room(self, values: int) -> None:
        needed = 8 * _COPIES * self._directions * (self._directions + values)
        subject = f"The metric tensor of {self._directions:,} numbers"
        require_host_memory(needed, subject, "Name fewer arguments in argnums.")


def _have_same_gates(tape: QuantumScript, other: QuantumScript) -> bool:
    """Transforms copy operations. Their numbers may be traced, so those compare by identity."""
    (numbers, structure), (other_numbers, other_structure) = (
        qml.pytrees.flatten(each.operations) for each in (tape, other)
    )
    return bool(structure == other_structure) and are_same(numbers, other_numbers)


def _read_value(value: Any) -> np.ndarray:
    return placeholder(value) if is_tracer(value) else to_array(value)
