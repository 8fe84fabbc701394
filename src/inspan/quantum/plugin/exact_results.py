"""Each exact measurement as a function of those that the engine makes.

The functions use `qml.math`, so the user's framework differentiates them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import torch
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
from pennylane.ops import Exp, MeasurementValue, MidMeasure, Sum
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.budget import check_host_room
from inspan.quantum.plugin.exponentials import exponential_matrix
from inspan.quantum.plugin.mid_circuit import evaluate
from inspan.quantum.plugin.observables import Constant
from inspan.quantum.plugin.tapes import is_native
from inspan.quantum.plugin.values import (
    has_complex_type,
    is_plainly_hermitian,
    is_traced,
    linear_terms,
    numbers_of,
    plain_sentence,
    product_of,
)


class Reading(NamedTuple):
    natives: list[MeasurementProcess]
    finish: Callable[..., Any] | None = None  # of their results; None if the one is the answer


def joined(readings: Sequence[Reading], finish: Callable[..., Any]) -> Reading:
    """`finish` takes the answer of each reading."""

    def finish_all(*results: Any) -> Any:
        rest = iter(results)
        return finish(
            *(r.finish(*islice(rest, len(r.natives))) if r.finish else next(rest) for r in readings)
        )

    return Reading([native for reading in readings for native in reading.natives], finish_all)


def reading_of(measurement: MeasurementProcess, tape: QuantumScript, adjoint: bool) -> Reading:
    """`adjoint` is whether the framework sees these functions. If not, nothing counts as traced."""
    kind, observable = type(measurement), measurement.obs
    if kind is ExpectationMP and observable is not None:
        if adjoint and _is_traced(observable):
            return _traced_expectation(linear_terms(observable))
        return Reading([_hidden(measurement)])
    if is_native(measurement):
        return Reading([measurement])
    if kind is VarianceMP and observable is not None:
        return _variance(observable, adjoint and _is_traced(observable))
    if kind in (ExpectationMP, VarianceMP):
        return _moment(measurement)
    if kind is PurityMP:
        return joined([_spectral_twin(measurement.wires, tape)], _purity)
    if kind is VnEntropyMP:
        return _entropy(measurement.wires, measurement.log_base, tape)
    if kind is MutualInfoMP:
        first, second = measurement.raw_wires
        parts = [_entropy(w, measurement.log_base, tape) for w in (first, second, first + second)]
        return joined(parts, lambda a, b, both: a + b - both)
    if isinstance(measurement, StateMeasurement) and observable is None:
        wires = tape.wires
        return Reading([StateMP(wires)], lambda state: measurement.process_state(state, wires))
    raise DeviceError(
        f"{kind.__name__} is not supported on inspan.qubit without shots: {measurement}. Samples "
        "and counts need them, as in qml.set_shots(qnode, 1000)."
    )


def _hidden(measurement: ExpectationMP) -> ExpectationMP:
    """A plain Pauli word stays, so that qml.Tracker sees which ones could be measured together."""
    observable = measurement.obs
    stays = isinstance(observable, Constant) or not (
        isinstance(observable, Sum) or numbers_of(observable)
    )
    return measurement if stays else ExpectationMP(Constant(observable))


def _is_traced(observable: Operator) -> bool:
    if isinstance(observable, Constant) or plain_sentence(observable) is not None:
        return False
    return any(map(is_traced, numbers_of(observable)))


def _variance(observable: Operator, traced: bool) -> Reading:
    if traced:
        terms = list(_hermitian_terms(observable))
        square = [(_times(a, b), left + right) for (a, left), (b, right) in product(terms, terms)]
        parts = [_traced_expectation(square), _traced_expectation(terms)]
    else:
        parts = [Reading([ExpectationMP(Constant(observable, s))]) for s in (True, False)]
    return joined(parts, lambda square, mean: square - mean**2)


def _hermitian_terms(observable: Operator) -> Iterator[tuple[Any, list[Operator]]]:
    """Those of its Hermitian part."""
    for coefficient, factors in linear_terms(observable):
        if is_plainly_hermitian(coefficient, factors):
            yield coefficient, factors
        else:
            yield coefficient / 2, factors
            daggers = [f if f.is_verified_hermitian else qml.adjoint(f) for f in reversed(factors)]
            yield qml.math.conj(coefficient) / 2, daggers


def _traced_expectation(terms: Iterable[tuple[Any, list[Operator]]]) -> Reading:
    return joined([_traced_term(*term) for term in terms], lambda *values: sum(values))


def _traced_term(coefficient: Any, factors: list[Operator]) -> Reading:
    if any(map(_is_traced, factors)):
        wires = Wires.all_wires([factor.wires for factor in factors])
        check_host_room(16 << 2 * len(wires))
        matrix = reduce(qml.math.dot, (_traced_matrix(factor, wires) for factor in factors))
        weights = _times(coefficient, qml.math.transpose(matrix))
        return Reading([DensityMatrixMP(wires)], lambda rho: _real_sum(_times(weights, rho)))
    term = product_of(factors)
    if not has_complex_type(coefficient):
        return Reading([ExpectationMP(Constant(term))], lambda value: _times(coefficient, value))
    real, imaginary = qml.math.real(coefficient), qml.math.imag(coefficient)
    parts = [ExpectationMP(Constant(part)) for part in (term, qml.s_prod(1j, term))]
    return Reading(parts, lambda a, b: _times(real, a) + _times(imaginary, b))


def _traced_matrix(factor: Operator, wires: Wires) -> Any:
    factor = exponential_matrix(factor) if isinstance(factor, Exp) else factor
    return qml.math.cast(factor.matrix(wires), complex)


def _moment(measurement: MeasurementProcess) -> Reading:
    """Of a function of mid-circuit outcomes, or of given eigenvalues."""
    if (value := measurement.mv) is None:
        native, values = ProbabilityMP(wires=measurement.wires), measurement.eigvals()
    else:
        count = len(value.measurements)
        check_host_room(16 * count << count)
        native = ProbabilityMP(obs=[MeasurementValue([op]) for op in value.measurements])
        values = evaluate(value, np.arange(1 << count)[:, None] >> np.arange(count)[::-1] & 1) + 0.0

    def finish(probabilities: Any) -> Any:
        mean, square = (
            qml.math.sum(_times(v, probabilities), axis=-1) for v in (values, values**2)
        )
        return mean if isinstance(measurement, ExpectationMP) else square - mean**2

    return Reading([native], finish)


def _spectral_twin(wires: Wires, tape: QuantumScript) -> Reading:
    """A matrix with the spectrum of the wires' state. In a pure state, the others' has it too."""
    others = tape.wires - wires
    if len(others) >= len(wires) or any(type(op) is MidMeasure for op in tape.operations):
        return Reading([DensityMatrixMP(wires)])
    if others:
        return Reading([DensityMatrixMP(others)])
    norm = ExpectationMP(qml.Identity(wires[0]))
    return Reading([norm], lambda total: qml.math.reshape(total, (*qml.math.shape(total), 1, 1)))


def _purity(rho: Any) -> Any:
    return _real_sum(rho * qml.math.conj(rho))


def _entropy(wires: Wires, base: float | None, tape: QuantumScript) -> Reading:
    def entropy(rho: Any) -> Any:
        spectrum = qml.math.eigvalsh(rho)
        spectrum = qml.math.where(spectrum <= 0, qml.math.ones_like(spectrum), spectrum)
        unit = float(np.log(base)) if base else 1
        return qml.math.sum(-spectrum * qml.math.log(spectrum), axis=-1) / unit

    return joined([_spectral_twin(wires, tape)], entropy)


def _real_sum(matrices: Any) -> Any:
    return qml.math.real(qml.math.sum(matrices, axis=(-2, -1)))


def _times(left: Any, right: Any) -> Any:
    """Even if only one of them belongs to the framework, or to its device."""
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return left.to(right.device) * right
    if isinstance(left, np.ndarray):
        left, right = right, left
    return left * (qml.math.convert_like(right, left) if isinstance(right, np.ndarray) else right)
