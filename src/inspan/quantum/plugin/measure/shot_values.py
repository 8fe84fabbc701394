"""The result of a measurement in each shot: a value, or a row of bits."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from math import inf, prod

import numpy as np
from pennylane.measurements import (
    CountsMP,
    ExpectationMP,
    MeasurementProcess,
    SampleMP,
    VarianceMP,
)
from pennylane.operation import Operator
from pennylane.ops import MeasurementValue, SProd
from pennylane.ops.qubit.observables import BasisStateProjector

from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.measurements import Expectation, sums_in
from inspan.quantum.plugin.convert.algebra import (
    has_only_words,
    is_compound,
    linear_terms,
    product_of,
)
from inspan.quantum.plugin.convert.mid_circuit import MidMeasurements, evaluate, measured_in
from inspan.quantum.plugin.convert.observables import OpaqueObservable, read_factor, read_observable
from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.measure.bases import Bases
from inspan.quantum.plugin.measure.eigenbases import (
    eigenbasis_of,
    gates_for_probabilities,
    widest_block,
)
from inspan.quantum.scheduling.memory import check_results
from inspan.quantum.statevector.shots import Samples

# Gives values [batch, shot], or bits [batch, shot, wire].
Observer = Callable[[Samples], np.ndarray]

# If a draw serves more words than this, it pays to evaluate them on its distinct outcomes only.
_FEW_WORDS = 16
_MAX_PRODUCT_WORDS = 64  # Each word may need a draw, but a product's eigenbasis needs just one.
# A product that would need a wider matrix diagonalised is multiplied out instead.
_MAX_QUICK_BLOCK_WIRES = 8


def observer_of(
    measurement: MeasurementProcess, bases: Bases, outcomes: MidMeasurements
) -> Observer:
    has_values = type(measurement) in (SampleMP, CountsMP, ExpectationMP, VarianceMP)
    if (value := measurement.mv) is not None:
        bits = _outcome_bits(measurement, bases, outcomes)
        is_value = has_values and isinstance(value, MeasurementValue)
        return (lambda drawn: evaluate(value, bits(drawn))) if is_value else bits
    observable = (
        measurement.obs.base if isinstance(measurement.obs, OpaqueObservable) else measurement.obs
    )
    if observable is not None and has_values:
        return _values(observable, bases, termwise=type(measurement) is ExpectationMP)
    gates = () if observable is None else gates_for_probabilities(observable)
    bits = _wire_bits(measurement.wires or list(bases.positions), bases, gates)
    if has_values and (spectrum := measurement.eigvals()) is not None:
        return lambda drawn: to_array(spectrum)[packed(bits(drawn))]
    return bits


def spectrum_of(measurement: MeasurementProcess) -> np.ndarray:
    """The values that a shot could show."""
    if (observable := measurement.obs) is None:
        check_results(32 << len(measurement.wires))
        return to_array(measurement.eigvals()).real.astype(float)
    if type(observable) is BasisStateProjector:
        return np.array([0.0, 1.0])
    position = {label: index for index, label in enumerate(observable.wires)}
    if has_only_words(observable):
        reading = read_observable(observable, position)
        if reading.only_words and len(reading.words) == 1:
            signs = [1, -1] if reading.words.x[0] | reading.words.z[0] else [1]
            return np.asarray(reading.coefficients * signs)
    check_results((32 + 9 * len(position)) << len(position))
    bits = (np.arange(1 << len(position))[:, None] >> np.arange(len(position)) & 1).astype(np.uint8)
    return eigenbasis_of(observable).values(lambda wires: bits[:, [position[w] for w in wires]])


def _outcome_bits(
    measurement: MeasurementProcess, bases: Bases, outcomes: MidMeasurements
) -> Observer:
    ops = measured_in(measurement)
    if not outcomes:  # they were deferred, so each is on a wire of its own
        return _wire_bits([op.wires[0] for op in ops], bases)
    numbers = outcomes.numbers(ops)
    return lambda drawn: drawn.records.take(numbers, axis=-1).view(np.uint8)


def _wire_bits(wires: Sequence[Hashable], bases: Bases, gates: Sequence[Operator] = ()) -> Observer:
    return drawn_bits(bases.for_wires(wires, gates), [bases.positions[label] for label in wires])


def drawn_bits(draw: int, columns: list[int]) -> Observer:
    def observe(drawn: Samples) -> np.ndarray:
        octets = np.ascontiguousarray(drawn.outcomes[:, draw, :, None], "<i8").view(np.uint8)
        bits = np.unpackbits(octets, axis=-1, count=max(columns, default=0) + 1, bitorder="little")
        return bits if columns == list(range(bits.shape[-1])) else bits.take(columns, axis=-1)

    return observe


def _values(observable: Operator, bases: Bases, termwise: bool) -> Observer:
    """`termwise` lets terms come from different draws, which is right for their mean alone."""
    if only_words := has_only_words(observable):
        reading = read_factor(observable, bases.positions, _MAX_PRODUCT_WORDS)
        if reading.only_words and (termwise or _commute_qubitwise([reading])):
            return _in_groups(reading.hermitian_part(), bases)
        sums = list(sums_in([reading]))
        if not any(each.terms for each in sums) and _commute_qubitwise(sums):
            return _in_one_draw(reading, bases.for_word(*_union(sums)))
    terms = linear_terms(observable)
    if termwise and len(terms) > 1:
        observers = [_values(SProd(c, product_of(f)), bases, termwise) for c, f in terms]
        return lambda drawn: np.asarray(sum(observe(drawn) for observe in observers))
    if len(terms) == 1 and is_compound(observable):
        observable = SProd(terms[0][0], product_of(terms[0][1]))  # Flatten it.
    if widest_block(observable) > _MAX_QUICK_BLOCK_WIRES and (only_words or termwise):
        # PennyLane has already multiplied out Pauli words, but no matrices.
        reading = read_observable(observable, bases.positions, inf if only_words else 2**20)
        if reading.only_words and (termwise or _commute_qubitwise([reading])):
            return _in_groups(reading, bases)
    gates, values = eigenbasis_of(observable)
    observe = _wire_bits(observable.wires, bases, gates)
    column = {label: index for index, label in enumerate(observable.wires)}

    def eigenvalues(drawn: Samples) -> np.ndarray:
        bits = observe(drawn)
        return values(lambda wires: bits[..., [column[label] for label in wires]])

    return eigenvalues


def _in_one_draw(reading: Expectation, draw: int) -> Observer:
    """All words commute, so a product's value is the product of its factors' values."""

    def total(operator: Expectation, drawn: Samples) -> np.ndarray:
        values = _word_values(operator, {draw: list(range(len(operator.words)))})(drawn)
        for scale, factors in operator.products:
            values = values + prod((total(factor, drawn) for factor in factors), start=scale)
        return values

    return lambda drawn: total(reading, drawn).real


def _union(sums: Sequence[Expectation]) -> tuple[int, int]:
    x, z = np.hstack([(each.words.x, each.words.z) for each in sums])
    return int(np.bitwise_or.reduce(x)), int(np.bitwise_or.reduce(z))


def _commute_qubitwise(sums: Sequence[Expectation]) -> bool:
    """Whether all words commute qubit-wise."""
    all_x, all_z = _union(sums)
    x, z = np.hstack([(each.words.x, each.words.z) for each in sums])
    return not (((x ^ all_x) | (z ^ all_z)) & (x | z)).any()


def _in_groups(reading: Expectation, bases: Bases) -> Observer:
    x, z = reading.words.x, reading.words.z
    if _commute_qubitwise([reading]):
        return _word_values(reading, {bases.for_word(*_union([reading])): list(range(len(x)))})
    groups = defaultdict(list)
    for k in np.argsort(-np.bitwise_count(x | z).astype(int), kind="stable").tolist():
        groups[bases.for_word(int(x[k]), int(z[k]))].append(k)
    return _word_values(reading, groups)


def _word_values(reading: Expectation, groups: dict[int, list[int]]) -> Observer:
    supports = reading.words.x | reading.words.z

    def total(outcomes: np.ndarray, members: list[int]) -> np.ndarray:
        sums = np.zeros(outcomes.shape, reading.coefficients.dtype)
        for support, c in zip(supports[members], reading.coefficients[members], strict=True):
            sums += np.where(np.bitwise_count(outcomes & support) & 1, -c, c)
        return sums

    def observe(drawn: Samples) -> np.ndarray:
        values = np.zeros(drawn.kept.shape, reading.coefficients.dtype)
        for draw, members in groups.items():
            if len(members) <= _FEW_WORDS:
                values += total(drawn.outcomes[:, draw], members)
            else:
                distinct, which = np.unique(drawn.outcomes[:, draw], return_inverse=True)
                values += total(distinct, members)[which]
        return values

    return observe
