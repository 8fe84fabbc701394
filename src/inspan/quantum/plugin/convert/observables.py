"""Reading observables into sums of Pauli words, and of matrices too wide for those."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import matmul
from typing import Any, NamedTuple

import numpy as np
from pennylane.operation import Operator
from pennylane.pauli import PauliSentence, PauliWord

from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import Expectation, PauliWords, Product, Square, Term
from inspan.quantum.plugin.convert.algebra import (
    as_scalars,
    constant_sentence,
    is_compound,
    linear_terms,
    sum_of_words,
)
from inspan.quantum.plugin.convert.matrix_terms import dense_matrix, read_term
from inspan.quantum.plugin.convert.operator_matrices import matrix_of

# A matrix on k wires expands into 4^k words. Beyond these sizes, applying the matrix is cheaper.
_MAX_EXPANDED_WIRES = 3
_MAX_PRODUCT_WORDS = 4**6
_PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


class OpaqueObservable(Operator):
    """An observable whose numbers are hidden from PennyLane.

    PennyLane lists a tape's parameters several times a call, each time walking every term. For a
    molecule that takes longer than the simulation.
    """

    def __init__(self, base: Operator, squared: bool = False) -> None:
        super().__init__(wires=base.wires)
        self.hyperparameters["squared"] = self.squared = squared
        self.hyperparameters["base"] = self.base = base
        self._name, self.num_wires = base.name, len(base.wires)

    def __repr__(self) -> str:
        return f"({self.base!r})**2" if self.squared else repr(self.base)

    @property
    def operands(self) -> Any:
        """qml.Tracker counts these for anything with the name of a sum or a product."""
        return self.base.operands

    @property
    def hash(self) -> int:
        return hash((type(self).__name__, self.base.hash, self.squared))

    def label(self, *args: Any, **kwargs: Any) -> str:
        return str(self.base.label(*args, **kwargs))

    def matrix(self, wire_order: Any = None) -> Any:
        matrix = matrix_of(self.base, wire_order)
        return matrix @ matrix if self.squared else matrix

    def map_wires(self, wire_map: Any) -> "OpaqueObservable":
        return OpaqueObservable(self.base.map_wires(wire_map), self.squared)


class _Sum(NamedTuple):
    """An operator that need not be Hermitian."""

    sentence: dict[PauliWord, complex]
    terms: Sequence[Term] = ()
    products: Sequence[Product] = ()


def read_expectation(
    observable: Operator, positions: Mapping[Hashable, int]
) -> Expectation | Square:
    if not isinstance(observable, OpaqueObservable):
        return read_observable(observable, positions)
    reading = read_observable(observable.base, positions)
    if not observable.squared:
        return reading
    if len(reading.words) == 1 and reading.only_words:
        return Expectation(_shared_words((PauliWord({}),), ()), reading.coefficients**2)
    return Square(reading)


def read_observable(
    observable: Operator, positions: Mapping[Hashable, int], max_words: float = _MAX_PRODUCT_WORDS
) -> Expectation:
    """Only the Hermitian part counts: like `default.qubit`, the device returns the real part.

    A product is multiplied out only if that gives at most `max_words`.
    """
    return read_factor(observable, positions, max_words).hermitian_part()


def read_factor(
    op: Operator, positions: Mapping[Hashable, int], max_words: float = _MAX_PRODUCT_WORDS
) -> Expectation:
    """The whole operator, with complex coefficients."""
    if form := sum_of_words(op):
        return Expectation(_placed_words(form.words, op, positions), form.coefficients(op))
    return _placed(_read_sum(op, positions, max_words), op, positions)


def _read_sum(op: Operator, positions: Mapping[Hashable, int], max_words: float) -> _Sum:
    if form := sum_of_words(op):
        return _Sum(dict(zip(form.words, form.coefficients(op).tolist(), strict=True)))
    sentences, terms, products = [], [], []
    linear = linear_terms(op)
    scales = as_scalars([coefficient for coefficient, _ in linear]).tolist()
    for scale, (_, factors) in zip(scales, linear, strict=True):
        parts = [_read_part(factor, positions, max_words) for factor in factors]
        if (words := _multiplied(parts, max_words)) is not None:
            sentences.append((scale, words))
        elif any(map(is_compound, factors)):
            readings = (
                _placed(part or _Sum({}, [read_term(1, [f], positions)]), f, positions)
                for part, f in zip(parts, factors, strict=True)
            )
            products.append(Product(scale, tuple(readings)))
        else:
            terms.append(read_term(scale, factors, positions))
    return _Sum(_collected(sentences), terms, products)


def _collected(sentences: Iterable[tuple[complex, PauliSentence]]) -> dict[PauliWord, complex]:
    total: dict[PauliWord, complex] = {}
    for scale, sentence in sentences:
        for word, value in sentence.items():
            total[word] = total.get(word, 0) + scale * value
    return total


def _read_part(
    factor: Operator, positions: Mapping[Hashable, int], max_words: float
) -> _Sum | None:
    """Reads one factor. Returns None for a matrix that is too wide to expand into words."""
    if is_compound(factor):
        return _read_sum(factor, positions, max_words)
    if (sentence := constant_sentence(factor)) is not None:
        return _Sum(sentence)
    if len(factor.wires) <= _MAX_EXPANDED_WIRES:
        return _Sum(_expand(dense_matrix(factor), factor.wires.labels))
    return None


def _multiplied(parts: Sequence[_Sum | None], max_words: float) -> PauliSentence | None:
    sentences = [PauliSentence(p.sentence) for p in parts if p and not (p.terms or p.products)]
    sizes = list(map(len, sentences))
    # Multiplying a sum by single words does not lengthen it, so that is always done.
    if len(sentences) < len(parts) or prod(filter(None, sizes)) > max(max_words, *sizes):
        return None
    return reduce(matmul, sentences)


def _placed(read: _Sum, op: Operator, positions: Mapping[Hashable, int]) -> Expectation:
    words = _placed_words(tuple(read.sentence), op, positions)
    coefficients = np.array(list(read.sentence.values()), complex)
    return Expectation(words, coefficients, tuple(read.terms), tuple(read.products))


def _placed_words(
    words: tuple[PauliWord, ...], op: Operator, positions: Mapping[Hashable, int]
) -> PauliWords:
    return _shared_words(words, tuple((label, positions[label]) for label in op.wires.labels))


def _expand(matrix: np.ndarray, labels: tuple[Hashable, ...]) -> PauliSentence:
    """Unlike `qml.pauli_decompose`, this drops no small coefficients."""
    traces = matrix[None]
    for _ in labels:
        half = traces.shape[-1] // 2
        traces = np.einsum("pab,wbiaj->wpij", _PAULIS / 2, traces.reshape(-1, 2, half, 2, half))
    words = product("IXYZ", repeat=len(labels))
    return PauliSentence(
        {
            PauliWord(dict(zip(labels, letters, strict=True))): value
            for letters, value in zip(words, traces.ravel(), strict=True)
            if value != 0
        }
    )


@interned()
def _shared_words(
    words: tuple[PauliWord, ...], placed: tuple[tuple[Hashable, int], ...]
) -> PauliWords:
    """One object for each list of words, since plans are cached on that object."""
    bit = {label: 1 << position for label, position in placed}
    x = [sum(bit[label] for label, letter in word.items() if letter in "XY") for word in words]
    z = [sum(bit[label] for label, letter in word.items() if letter in "YZ") for word in words]
    return PauliWords(np.array(x, np.int64), np.array(z, np.int64))
