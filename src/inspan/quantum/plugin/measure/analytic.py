"""Each exact measurement as a function of those that the engine makes.

The functions use `qml.math`, so the user's framework differentiates them.
"""

from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import (
    DensityMatrixMP,
    ExpectationMP,
    MeasurementProcess,
    MutualInfoMP,
    ProbabilityMP,
    PurityMP,
    StateMeasurement,
    StateMP,
    VarianceMP,
    VnEntropyMP,
)
from pennylane.operation import Operator
from pennylane.ops import MeasurementValue, Sum
from pennylane.wires import Wires

from inspan.quantum.plugin.convert.algebra import (
    has_traced_entries,
    has_traced_numbers,
    is_word,
    linear_terms,
)
from inspan.quantum.plugin.convert.mid_circuit import evaluate
from inspan.quantum.plugin.convert.observables import OpaqueObservable
from inspan.quantum.plugin.convert.parameters import numbers_of, times
from inspan.quantum.plugin.convert.tapes import is_native
from inspan.quantum.plugin.measure.eigenbases import gates_for_probabilities
from inspan.quantum.plugin.measure.recipes import FinalState, Recipe, joined
from inspan.quantum.plugin.measure.traced_observables import traced_mean, traced_variance
from inspan.quantum.scheduling.memory import check_results


def recipe_of(
    measurement: MeasurementProcess, state: FinalState, adjoint: bool, has_vjp: bool
) -> Recipe:
    """`adjoint` is whether the framework sees these functions. If not, nothing counts as traced."""
    kind, observable = type(measurement), measurement.obs
    if kind is ExpectationMP and observable is not None:
        if adjoint and _is_traced(observable):
            return traced_mean(linear_terms(observable), state, has_vjp)
        return Recipe([_hidden(measurement)])
    if kind in (StateMP, ProbabilityMP, DensityMatrixMP) and not state.wires:
        return _of_no_wires(kind)
    if is_native(measurement):
        return Recipe([measurement])
    if kind is VarianceMP and observable is not None:
        if adjoint and _is_traced(observable):
            return traced_variance(linear_terms(observable), state, has_vjp)
        parts = [Recipe([ExpectationMP(OpaqueObservable(observable, s))]) for s in (True, False)]
        return joined(parts, lambda square, mean: square - mean**2)
    if kind is ProbabilityMP:
        return rotated_probabilities(observable)
    if kind in (ExpectationMP, VarianceMP):
        return _moment(measurement)
    if kind is PurityMP:
        return joined([_smaller_density(measurement.wires, state)], _purity)
    if kind is VnEntropyMP:
        return _entropy(measurement.wires, measurement.log_base, state)
    if kind is MutualInfoMP:
        first, second = measurement.raw_wires
        parts = [_entropy(w, measurement.log_base, state) for w in (first, second, first + second)]
        return joined(parts, lambda a, b, both: a + b - both)
    if isinstance(measurement, StateMeasurement) and observable is None:
        return _of_whole_state(measurement, state)
    raise DeviceError(
        f"{kind.__name__} is not supported without shots: {measurement}. Samples "
        "and counts need them, as in qml.set_shots(qnode, 1000)."
    )


def _of_whole_state(measurement: StateMeasurement, state: FinalState) -> Recipe:
    kind, process = StateMP, measurement.process_state
    if state.is_density_matrix:
        kind, process = DensityMatrixMP, measurement.process_density_matrix
    whole = Recipe([kind(state.wires)]) if state.wires else _of_no_wires(kind)
    return joined([whole], lambda result: process(result, state.wires))


def _hidden(measurement: ExpectationMP) -> ExpectationMP:
    """A plain Pauli word stays, so that qml.Tracker sees which ones could be measured together."""
    observable = measurement.obs
    stays = (
        is_word(observable)
        or isinstance(observable, OpaqueObservable)
        or not (isinstance(observable, Sum) or numbers_of(observable))
    )
    return measurement if stays else ExpectationMP(OpaqueObservable(observable))


def _is_traced(observable: Operator) -> bool:
    return not isinstance(observable, OpaqueObservable) and has_traced_numbers(observable)


def _of_no_wires(kind: type) -> Recipe:
    """The engine has at least one wire. That stays 0, so the only entry is the first."""
    first = (..., slice(1), slice(1)) if kind is DensityMatrixMP else (..., slice(1))
    return Recipe([kind(wires=Wires([0]))], lambda result: result[first])


def rotated_probabilities(observable: Operator) -> Recipe:
    if has_traced_entries(observable):
        raise DeviceError(
            f"The eigenbasis of {observable.name} cannot be traced. Detach its entries, or turn "
            "to that basis with gates."
        )
    gates = gates_for_probabilities(observable)
    return Recipe([ProbabilityMP(wires=observable.wires)], gates=gates)


def _moment(measurement: MeasurementProcess) -> Recipe:
    """The mean or variance of a function of mid-circuit outcomes, or of given eigenvalues."""
    if (value := measurement.mv) is None:
        native, values = ProbabilityMP(wires=measurement.wires), measurement.eigvals()
    else:
        count = len(value.measurements)
        check_results(16 * count << count)
        native = ProbabilityMP(obs=[MeasurementValue([op]) for op in value.measurements])
        values = evaluate(value, np.arange(1 << count)[:, None] >> np.arange(count)[::-1] & 1) + 0.0

    def finish(probabilities: Any) -> Any:
        mean, square = (qml.math.sum(times(v, probabilities), axis=-1) for v in (values, values**2))
        return mean if isinstance(measurement, ExpectationMP) else square - mean**2

    return Recipe([native], finish)


def _smaller_density(wires: Wires, state: FinalState) -> Recipe:
    """The smaller reduced density matrix of a bipartition, since both have one spectrum."""
    others = state.wires - wires
    if len(others) >= len(wires) or state.is_mixed:
        return Recipe([DensityMatrixMP(wires)])
    if others:
        return Recipe([DensityMatrixMP(others)])
    norm = ExpectationMP(qml.Identity(wires[:1]))
    return Recipe([norm], lambda total: qml.math.reshape(total, (*qml.math.shape(total), 1, 1)))


def _purity(rho: Any) -> Any:
    return qml.math.real(qml.math.sum(rho * qml.math.conj(rho), axis=(-2, -1)))


def _entropy(wires: Wires, base: float | None, state: FinalState) -> Recipe:
    def entropy(rho: Any) -> Any:
        spectrum = qml.math.eigvalsh(rho)
        spectrum = qml.math.where(spectrum <= 0, qml.math.ones_like(spectrum), spectrum)
        unit = float(np.log(base)) if base else 1
        return qml.math.sum(-spectrum * qml.math.log(spectrum), axis=-1) / unit

    return joined([_smaller_density(wires, state)], entropy)
