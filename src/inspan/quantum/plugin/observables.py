"""Reading observables into sums of Pauli words, and of matrices too wide for those."""

from collections.abc import Hashable, Mapping
from functools import reduce
from itertools import product
from math import prod
from operator import matmul
from typing import Any

import numpy as np
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.pauli import PauliSentence, PauliWord

from inspan.quantum.interning import interned
from inspan.quantum.measurements import Expectation, PauliWords, Square
from inspan.quantum.plugin.matrices import dense_matrix, read_term
from inspan.quantum.plugin.values import linear_terms, plain_sentence, to_array

# A matrix on k wires makes 4^k words, and beyond these sizes is cheaper as it is.
_MAX_EXPANDED_WIRES = 3
_MAX_PRODUCT_WORDS = 4**6
_PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


class Constant(Operator):
    """An observable whose numbers are hidden from PennyLane.

    PennyLane lists a tape's parameters several times a call, each time walking every term. For a
    molecule that takes longer than the simulation. The device, too, reads it only once.
    """

    def __init__(self, base: Operator, squared: bool = False) -> None:
        super().__init__(wires=base.wires)
        self.hyperparameters["squared"] = self.squared = squared
        self.hyperparameters["base"] = self.base = base
        self._name, self.num_wires = base.name, len(base.wires)
        self.reading: tuple[Mapping[Hashable, int], Expectation] | None = None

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
        matrix = self.base.matrix(wire_order)
        return matrix @ matrix if self.squared else matrix

    def map_wires(self, wire_map: Any) -> "Constant":
        return Constant(self.base.map_wires(wire_map), self.squared)


def read_expectation(
    observable: Operator, positions: Mapping[Hashable, int]
) -> Expectation | Square:
    if not isinstance(observable, Constant):
        return read_observable(observable, positions)
    if observable.reading is None or observable.reading[0] != positions:
        observable.reading = positions, read_observable(observable.base, positions)
    reading = observable.reading[1]
    if not observable.squared:
        return reading
    if len(reading.words) == 1 and not reading.terms:
        return Expectation(_shared_words((PauliWord({}),), ()), reading.coefficients**2)
    return Square(reading)


def read_observable(observable: Operator, positions: Mapping[Hashable, int]) -> Expectation:
    """Only the Hermitian part counts: like `default.qubit`, the device returns the real part."""
    sentence, terms = plain_sentence(observable), []
    if sentence is None:
        sentence = PauliSentence()
        for coefficient, factors in linear_terms(observable):
            scale = _scalars([to_array(coefficient)])[0]
            if (words := _product_sentence(factors)) is not None:
                for word, value in words.items():
                    sentence[word] += scale * value
            else:
                terms.append(read_term(scale, factors, positions))
    placed = tuple((label, positions[label]) for label in observable.wires.labels)
    coefficients = _scalars(list(sentence.values())).real
    return Expectation(_shared_words(tuple(sentence), placed), coefficients, tuple(terms))


def _scalars(values: list[Any]) -> np.ndarray:
    array = np.array(values, complex)
    if array.ndim != 1:
        raise DeviceError(
            f"An observable's coefficients must be scalars, but got the shape {array.shape[1:]}."
        )
    return array


def _product_sentence(factors: list[Operator]) -> PauliSentence | None:
    sentences = [plain_sentence(factor) for factor in factors]
    for index, factor in enumerate(factors):
        if sentences[index] is None and len(factor.wires) <= _MAX_EXPANDED_WIRES:
            sentences[index] = _expand(dense_matrix(factor), factor.wires.labels)
    known = [sentence for sentence in sentences if sentence is not None]
    if len(known) < len(factors) or prod(map(len, known)) > _MAX_PRODUCT_WORDS:
        return None
    return reduce(matmul, known) if all(known) else PauliSentence()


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
