"""Exact results under readout error: the means of what shots would give.

Where each wire is measured in a basis of its own, flipping its bit only shrinks its Bloch vector.
So all such measurements share one circuit. An observable with an entangled eigenbasis is first
rotated to it, in a circuit of its own.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import ExpectationMP, MeasurementProcess, ProbabilityMP, VarianceMP
from pennylane.operation import Operator
from pennylane.ops.qubit.observables import BasisStateProjector
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.plugin.convert.algebra import (
    constant_sentence,
    has_traced_numbers,
    leaves_of,
    linear_terms,
    product_of,
    sum_of_words,
)
from inspan.quantum.plugin.convert.channels import ReadoutError
from inspan.quantum.plugin.convert.parameters import times
from inspan.quantum.plugin.convert.register import Register, reads_bits
from inspan.quantum.plugin.convert.tapes import Transformed, as_tuple, bare_if_single
from inspan.quantum.plugin.measure.analytic import rotated_probabilities
from inspan.quantum.plugin.measure.eigenbases import eigenbasis_of
from inspan.quantum.scheduling.memory import check_results


class _Part(NamedTuple):
    """A term of a result."""

    measurement: MeasurementProcess
    gates: Sequence[Operator] = ()  # that rotate to its basis
    weight: Any = None


@qml.transform
def add_readout_error(tape: QuantumScript, register: Register) -> Transformed:
    if not register.lacks_readout_error(tape):
        return [tape], lambda results: results[0]
    return _in_parts(tape, _parts_of, register.readout_prob)


@qml.transform
def rotate_variances(tape: QuantumScript) -> Transformed:
    """Shift rules would measure an observable's square term by term, with other readout errors."""
    if not any(map(_is_entangled_variance, tape.measurements)):
        return [tape], lambda results: results[0]
    return _in_parts(tape, lambda m: _parts_of(m) if _is_entangled_variance(m) else [_Part(m)])


def _in_parts(
    tape: QuantumScript,
    parts_of: Callable[[MeasurementProcess], Iterable[_Part]],
    probability: float = 0.0,
) -> Transformed:
    with qml.QueuingManager.stop_recording():
        plans = [list(parts_of(measurement)) for measurement in tape.measurements]
        groups: dict[Hashable, list[_Part]] = {}
        for part in (part for plan in plans for part in plan):
            key = (id(part),) if part.gates else reads_bits(part.measurement)
            groups.setdefault(key, []).append(part)
        tapes = [_tape_for(parts, tape, probability) for parts in groups.values()]

    def join(results: Sequence[Any]) -> Any:
        values = {
            id(part): value if part.weight is None else qml.math.real(times(part.weight, value))
            for parts, result in zip(groups.values(), results, strict=True)
            for part, value in zip(parts, as_tuple(result, len(parts)), strict=True)
        }
        return bare_if_single([reduce(add, (values[id(part)] for part in plan)) for plan in plans])

    if tape.shots.has_partitioned_shots:
        return tapes, lambda results: tuple(map(join, zip(*results, strict=True)))
    return tapes, join


def _tape_for(parts: Sequence[_Part], tape: QuantumScript, probability: float) -> QuantumScript:
    measurements = [part.measurement for part in parts]
    operations = [*tape.operations, *parts[0].gates]
    if probability and reads_bits(measurements[0]):
        wires = Wires.all_wires([measurement.wires for measurement in measurements])
        operations.append(ReadoutError(wires, probability))
    of_gates = sum(len(op.data) for op in tape.operations)
    trainable = [index for index in tape.trainable_params if index < of_gates]
    return QuantumScript(operations, measurements, tape.shots, trainable)


def _is_entangled_variance(measurement: MeasurementProcess) -> bool:
    observable = measurement.obs if type(measurement) is VarianceMP else None
    return observable is not None and not _has_product_basis(observable)


def _parts_of(measurement: MeasurementProcess) -> Iterator[_Part]:
    kind, observable = type(measurement), measurement.obs
    if observable is None or not reads_bits(measurement):
        yield _Part(measurement)
    elif kind is ProbabilityMP:
        (probabilities,), _, gates = rotated_probabilities(observable)
        yield _Part(probabilities, gates)
    elif _is_local(observable) if kind is ExpectationMP else _has_product_basis(observable):
        yield _Part(measurement)
    elif kind is not ExpectationMP:
        yield _in_eigenbasis(kind, observable)
    else:
        for weight, factors in linear_terms(observable):
            term = product_of(factors)
            part = _Part(kind(term)) if _is_local(term) else _in_eigenbasis(kind, term)
            yield part._replace(weight=weight)


def _is_local(observable: Operator) -> bool:
    """Whether each of its terms is measured wire by wire."""
    return bool(sum_of_words(observable)) or all(
        len(leaf.wires) <= 1
        or type(leaf) is BasisStateProjector
        or constant_sentence(leaf) is not None
        for leaf in leaves_of(observable)
    )


def _has_product_basis(observable: Operator) -> bool:
    """Whether one basis for each wire serves all its terms."""
    bases: set[tuple[Hashable, Hashable]] = set()
    for leaf in leaves_of(observable):
        if type(leaf) is BasisStateProjector:
            bases |= {(wire, "Z") for wire in leaf.wires}
        elif (sentence := constant_sentence(leaf)) is not None:
            bases |= {letter for word in sentence for letter in word.items()}
        elif len(leaf.wires) == 1:
            bases.add((leaf.wires[0], id(leaf)))
        else:
            return False
    return len(observable.wires) == 1 or len(bases) == len(dict(bases))


def _in_eigenbasis(kind: type, observable: Operator) -> _Part:
    if has_traced_numbers(observable) or isinstance(observable, qml.SparseHamiltonian):
        raise DeviceError(
            f"With readout_prob, {observable.name} is measured in its eigenbasis, so it can be "
            "neither sparse nor traced. Write it as a sum of Pauli words, and take its expval."
        )
    (gates, values), wires = eigenbasis_of(observable), observable.wires
    check_results((32 + 9 * len(wires)) << len(wires))
    bits = np.indices([2] * len(wires), np.uint8).reshape(len(wires), -1).T
    eigenvalues = values(lambda own: bits[:, wires.indices(Wires(own))])
    return _Part(kind(eigvals=eigenvalues, wires=wires), gates)
