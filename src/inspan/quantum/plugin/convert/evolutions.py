"""`qml.evolve` and `qml.exp` of words that do not commute, as the engine's time evolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.operation import Operation, Operator
from pennylane.ops import Evolution, Exp
from pennylane.wires import Wires

from inspan.quantum.ir.hamiltonians import Hamiltonian
from inspan.quantum.plugin.convert.algebra import (
    LinearTerm,
    as_scalars,
    count_multiplied_out,
    has_traced_entries,
    linear_terms,
    multiplied_out,
    product_of,
)
from inspan.quantum.plugin.convert.observables import read_factor
from inspan.quantum.plugin.convert.parameters import (
    in_one_framework,
    is_real,
    is_traced,
    is_trainable,
    stacked,
    to_array,
)
from inspan.quantum.scheduling.memory import check_wire_count

_MAX_WORDS_OF_PRODUCTS = 1 << 16
_ROUNDING = 1e-13  # An imaginary part this much smaller than the operator counts as 0.

# The coefficient of each word, by the word's X and Z masks.
Sentence = dict[tuple[int, int], complex]


class NotPauliError(Exception):
    """An evolution has no form that the engine takes. The message completes "since ..."."""


class PauliEvolution(Operation):
    """Its one parameter is the gate's inputs after the coefficients (`ir/hamiltonians.py`)."""

    num_params = 1
    ndim_params = (1,)

    def __init__(
        self, amplitudes: Any, wires: Any, hamiltonian: Hamiltonian, coefficients: np.ndarray
    ) -> None:
        super().__init__(amplitudes, wires=wires)
        self.hyperparameters.update(hamiltonian=hamiltonian, coefficients=coefficients)


class ScaledOperator(NamedTuple):
    """A Hermitian sum of words, times a real factor that may be traced or a batch."""

    factor: Any
    sentence: dict[tuple[int, int], float]


def exponential_evolution(op: Exp) -> PauliEvolution:
    time, unit = _time_of(op)
    factors, sentences = zip(*split(linear_terms(op.base), op.wires, unit), strict=True)
    if any(map(qml.math.ndim, factors)):
        ones = np.ones(np.broadcast_shapes(*map(qml.math.shape, factors)))
        factors = tuple(_product(factor, ones) for factor in factors)
    weights = qml.math.T(stacked(factors)) if any(map(is_traced, factors)) else np.array(factors).T
    return evolution_of(_product(qml.math.expand_dims(time, -1), weights), op.wires, sentences)


def split(terms: Sequence[LinearTerm], wires: Wires, unit: complex = 1) -> list[ScaledOperator]:
    """unit × the sum of `terms`: an operator for each traced factor, and one for all the rest."""
    check_wire_count(len(wires))
    if any(has_traced_entries(factor) for _, factors in terms for factor in factors):
        raise NotPauliError("the entries of a matrix in its generator are traced")
    if count_multiplied_out(terms) > max(_MAX_WORDS_OF_PRODUCTS, len(terms)):
        raise NotPauliError("its generator is too long a product of sums to multiply out")
    positions = {label: position for position, label in enumerate(wires)}
    operators: list[ScaledOperator] = []
    rest: Sentence = {}
    for factor, parts in multiplied_out(terms):
        sentence = _sentence_of(product_of(parts), positions, unit)
        if is_traced(factor) or qml.math.ndim(factor):
            if not is_real(factor):
                raise NotPauliError("a traced coefficient of its generator has a complex type")
            real = qml.math.real(factor) if is_traced(factor) else to_array(factor).real
            operators.append(ScaledOperator(real, _hermitian(sentence)))
            continue
        (scale,) = as_scalars([factor]).tolist()
        for word, value in sentence.items():
            rest[word] = rest.get(word, 0) + scale * value
    return operators + [ScaledOperator(1.0, _hermitian(rest))] * bool(rest or not operators)


def evolution_of(
    amplitudes: Any,
    wires: Wires,
    sentences: Sequence[dict[tuple[int, int], float]],
    panels: int = 0,
    tolerance: float = 0.0,
) -> PauliEvolution:
    places: dict[tuple[int, int], int] = {}
    operators = tuple(tuple(places.setdefault(w, len(places)) for w in each) for each in sentences)
    x, z = zip(*places, strict=True)
    coefficients = np.array([value for each in sentences for value in each.values()])
    hamiltonian = Hamiltonian(x, z, operators, panels, tolerance)
    return PauliEvolution(amplitudes, wires, hamiltonian, coefficients)


def _time_of(op: Exp) -> tuple[Any, complex]:
    """A real time and a unit, for which the exponent is -i × time × unit × base."""
    value = op.param if isinstance(op, Evolution) else op.coeff
    unit = 1 if isinstance(op, Evolution) else 1j
    if is_real(value):
        return qml.math.real(value), unit
    if is_trainable(value):
        raise NotPauliError(
            "its traced coefficient has a complex type, so that it need not stay unitary; "
            "write qml.evolve(H, t) with a real t"
        )
    if to_array(value).real.any():
        raise NotPauliError("it is not unitary")
    return to_array(value).imag, 1j * unit


def _sentence_of(op: Operator, positions: dict[Any, int], unit: complex) -> Sentence:
    read = read_factor(op, positions, _MAX_WORDS_OF_PRODUCTS)
    if not read.only_words:
        raise NotPauliError(
            "its generator has a matrix on more than 3 wires, or too long a product of sums"
        )
    words = zip(read.words.x.tolist(), read.words.z.tolist(), strict=True)
    return dict(zip(words, (unit * read.coefficients).tolist(), strict=True))


def _hermitian(sentence: Sentence) -> dict[tuple[int, int], float]:
    values = np.array(list(sentence.values()), complex)
    if np.abs(values.imag).sum() > _ROUNDING * np.abs(values).sum():
        raise NotPauliError("its generator is not Hermitian, or a term of it that is scaled apart")
    return {word: value.real for word, value in sentence.items()} or {(0, 0): 0.0}


def _product(left: Any, right: Any) -> Any:
    left, right = in_one_framework(left, right)
    return right * left if isinstance(left, np.ndarray | np.generic) else left * right
