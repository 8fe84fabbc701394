"""A tape with traced numbers as a call of a `CircuitFunction`, which the user's framework records.

A transform sees one tape at a time, so the call is left to `device.execute`, which joins all tapes
in one request. That returns plain numbers, which are what PennyLane's cache and tracker keep. The
recorded results wait in the tape's `Recording` until the transform's postprocessing takes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane.math import Interface
from pennylane.tape import QuantumScript

from inspan.quantum.plugin.convert.parameter_slots import gather_of
from inspan.quantum.plugin.convert.parameters import (
    is_traced,
    is_tracer,
    placeholder,
    to_array,
)
from inspan.quantum.plugin.convert.register import Register
from inspan.quantum.plugin.convert.tapes import (
    Transformed,
    as_tuple,
    bare_if_single,
    shots_error,
)
from inspan.quantum.plugin.gradients.frameworks import call
from inspan.quantum.plugin.gradients.frameworks.torch_products import is_transformed, refusing
from inspan.quantum.plugin.gradients.function import CircuitFunction, Tracker
from inspan.quantum.plugin.gradients.result_types import in_framework, map_results
from inspan.quantum.plugin.gradients.wiring import flattened
from inspan.quantum.simulator import Simulator

ATTRIBUTE = "_inspan_recording"
_JAX = Interface.JAX, Interface.JAX_JIT


@dataclass(eq=False)
class Recording:
    traced: dict[int, Any]  # by their positions among the tape's parameters
    results: Any = None


def recording_of(tape: QuantumScript) -> Recording | None:
    return getattr(tape, ATTRIBUTE, None)


@qml.transform
def record(
    tape: QuantumScript,
    framework: Interface,
    register: Register,
    simulator: Simulator,
    tracker: Tracker,
) -> Transformed:
    """`tracker` counts the work that does not pass through `device.execute`."""
    values = [value for op in tape.operations for value in op.data]
    if framework is Interface.NUMPY:  # PennyLane chose that before the device's transforms ran.
        if not (trained := list(filter(is_traced, values))):
            return [tape], itemgetter(0)
        framework = Interface(qml.math.get_interface(*trained))
    is_recorded = isbox if framework is Interface.AUTOGRAD else is_traced
    if framework in _JAX:  # A tensor is then a constant, as it is for PennyLane.
        values = [to_array(v) if isinstance(v, torch.Tensor) else v for v in values]
    traced = {index: value for index, value in enumerate(values) if is_recorded(value)}
    convert = partial(in_framework, framework, values)
    if not (traced and tape.measurements):
        return [tape], lambda results: convert(results[0])
    if tape.shots and framework is Interface.TORCH:  # where a backward pass may never come
        error = shots_error(tape)
        nothing: Any = sum(refusing(value, error).real.sum() * 0 for value in traced.values())
        attach = partial(map_results, lambda r: r + nothing.to(r) if r.is_floating_point() else r)
        return [tape], lambda results: attach(convert(results[0]))
    read = partial(_read, tape, traced, register, simulator)
    if framework in _JAX:  # The results may not exist for some time.
        answer = bare_if_single(call(*read(tracker)))
        return [], lambda _: answer
    # The transforms before this one have made the tape the device's own.
    setattr(tape, ATTRIBUTE, recording := Recording(traced))

    def finish(results: Sequence[Any]) -> Any:
        answer, recording.results = recording.results, None
        if answer is not None:
            return answer
        plain = as_tuple(results[0], len(tape.measurements))
        if any(map(is_traced, plain)):  # The tape has been through `qml.execute` again.
            return results[0]
        function, operands = read(tracker)  # PennyLane has answered from its cache.
        function.known_results = np.array(flattened(list(map(to_array, plain)), 1, function.dtype))
        return bare_if_single(call(function, operands))

    return [tape], finish


def run_recorded(
    tapes: Sequence[QuantumScript],
    register: Register,
    simulator: Simulator,
    tracker: Tracker,
    jacobian_at_once: bool,
) -> list[Any]:
    """Fills the tapes' recordings, and returns their results as plain numbers."""
    recordings: list[Recording] = [getattr(tape, ATTRIBUTE) for tape in tapes]
    (first, *others), operands = zip(
        *(
            _read(tape, recording.traced, register, simulator, tracker)
            for tape, recording in zip(tapes, recordings, strict=True)
        ),
        strict=True,
    )
    function = first.joined(others) if others else first
    # Under torch's transforms it is not known yet whether a backward pass will follow.
    function.jacobian_at_once = jacobian_at_once and not is_transformed()
    results, plain = iter(call(function, [each for own in operands for each in own])), []
    for tape, recording in zip(tapes, recordings, strict=True):
        own = list(islice(results, len(tape.measurements)))
        recording.results = bare_if_single(own)
        plain.append(bare_if_single([r if is_tracer(r) else to_array(r)[()] for r in own]))
    return plain


def _read(
    tape: QuantumScript,
    traced: dict[int, Any],
    register: Register,
    simulator: Simulator,
    tracker: Tracker,
) -> tuple[CircuitFunction, list[Any]]:
    """The tape as a function of its traced parameters, and those in the function's order."""
    identities = set(map(id, traced.values()))

    def read_value(value: Any) -> np.ndarray:
        return placeholder(value) if id(value) in identities else to_array(value)

    parsed = register.parse(tape, traced.keys(), read_value)
    parsed.check_derivatives(as_jacobian=False)
    pairs = sorted(
        zip(parsed.slots, traced.values(), strict=True), key=lambda p: p[0].kind != "angles"
    )
    arrays = [slot for slot, _ in pairs if slot.kind != "angles"]
    gather = gather_of(parsed.job.inputs, parsed.slots)
    function = CircuitFunction(simulator, parsed.job, gather, arrays, parsed.batched, tracker)
    function.is_reused = False
    return function, [value for _, value in pairs]
