"""Sums, products and multiples of operators, read from their operands' present values.

An operator's `pauli_rep` is worked out when it is built, so it misses every later change to its
numbers. It is trusted only where no number went into it.
"""

import weakref
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import matmul
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Adjoint, LinearCombination, Pow, Prod, SProd, Sum
from pennylane.pauli import PauliSentence, PauliWord

from inspan.core.lazy import cached_property
from inspan.quantum.plugin.convert.parameters import (
    are_plain,
    is_real,
    is_traced,
    numbers_of,
    times,
    to_array,
)

# A coefficient, which may be a traced tensor, and the operators whose product it scales.
LinearTerm = tuple[Any, Sequence[Operator]]

_PAULIS = frozenset({qml.X, qml.Y, qml.Z, qml.Identity})
_MAX_REPEATS = 8  # A higher power of a matrix is cheaper by squaring.


class Words(tuple[PauliWord, ...]):
    """A key that is hashed only once, since PennyLane hashes each word in Python."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class SumOfWords:
    """The form of a plain Hamiltonian, which holds none of its coefficients."""

    def __init__(self, addends: Sequence[Operator]) -> None:
        # A product of Paulis is one word, with a phase if two of them share a wire.
        words, phases = zip(*(pair for a in addends for pair in a.pauli_rep.items()), strict=True)
        places: dict[PauliWord, int] = {}
        self._places = np.array([places.setdefault(word, len(places)) for word in words])
        self._phases = np.array(phases, complex)
        self.words = Words(places)

    def coefficients(self, op: Sum) -> np.ndarray:
        """The present coefficient of each word."""
        totals = np.zeros(len(self.words), complex)
        with np.errstate(all="ignore"):
            np.add.at(totals, self._places, as_scalars(_scalars(op)) * self._phases)
        return totals


# The form of each live Sum, by its id. A Sum's numbers can change, but not its operands.
_forms: dict[int, SumOfWords | None] = {}


class LazyProduct(Prod):
    """A product that PennyLane does not multiply out as it is built."""

    def _build_pauli_rep(self) -> None:
        return None


def product_of(factors: Sequence[Operator]) -> Operator:
    return LazyProduct(*factors) if factors[1:] else factors[0]


def is_word(op: Operator) -> bool:
    kind = type(op)
    return kind in _PAULIS or (kind is Prod and _PAULIS.issuperset(map(type, op.operands)))


def is_compound(op: Operator) -> bool:
    """Whether `linear_terms` takes it apart. As a factor of a term, it is then a sum."""
    if is_word(op):
        return False
    if isinstance(op, Sum | SProd | Prod):
        return True
    if isinstance(op, Pow):
        is_natural = type(op.z) is int and op.z > 0
        repeats = is_natural and (op.z <= _MAX_REPEATS or op.pauli_rep is not None)
        return repeats and is_compound(op.base)
    return isinstance(op, Adjoint) and is_compound(op.base)


def linear_terms(op: Operator) -> list[LinearTerm]:
    """Flattens into terms. A product of sums stays one term, so the time is linear."""
    if not is_compound(op):
        return [(1, (op,))]
    if isinstance(op, Sum):
        return [term for addend in zip(*_addends(op), strict=True) for term in _scaled(*addend)]
    if isinstance(op, SProd):
        return _scaled(op.scalar, op.base)
    if isinstance(op, Adjoint):
        return list(map(dagger, linear_terms(op.base)))
    coefficient, factors = 1, list[Operator]()
    for operand in [op.base] * op.z if isinstance(op, Pow) else op.operands:
        inner = linear_terms(operand)
        scalar, own = inner[0] if len(inner) == 1 else (1, [operand])
        coefficient = _times(coefficient, scalar)
        factors += own
    return [(coefficient, factors)]


def sum_of_words(op: Operator) -> SumOfWords | None:
    """A plain Hamiltonian's form, which reads it many times faster than `linear_terms`."""
    if not isinstance(op, Sum):
        return None
    if id(op) not in _forms:
        _, bases = _addends(op)
        _forms[id(op)] = SumOfWords(bases) if bases and all(map(is_word, bases)) else None
        weakref.finalize(op, _forms.pop, id(op), None)
    return _forms[id(op)]


def _addends(op: Sum) -> tuple[Sequence[Any], Sequence[Operator]]:
    return _scalars(op), [o.base if type(o) is SProd else o for o in op.operands]


def _scalars(op: Sum) -> Sequence[Any]:
    scalars = [o.scalar if type(o) is SProd else 1 for o in op.operands]
    whole = op.coeffs if isinstance(op, LinearCombination) else None
    if not isinstance(whole, torch.Tensor) or len(whole) != len(scalars):
        return scalars
    # Torch cannot differentiate the old views of a tensor that an optimiser has changed.
    return whole.unbind() if all(map(_is_same_view, scalars, whole.detach())) else scalars


def _is_same_view(scalar: Any, entry: torch.Tensor) -> bool:
    return isinstance(scalar, torch.Tensor) and scalar.data_ptr() == entry.data_ptr()


def dagger(term: LinearTerm) -> LinearTerm:
    coefficient, factors = term
    daggers = [f if is_plainly_hermitian(1, [f]) else Adjoint(f) for f in reversed(factors)]
    return coefficient if is_real(coefficient) else qml.math.conj(coefficient), daggers


def is_plainly_hermitian(coefficient: Any, factors: Sequence[Operator]) -> bool:
    """Whether a term is real times Hermitian factors on different wires."""
    wires = [wire for factor in factors for wire in factor.wires.labels]
    return is_real(coefficient) and len(set(wires)) == len(wires) and all(map(_is_plain, factors))


def leaves_of(op: Operator) -> Iterator[Operator]:
    """The Pauli words and other single operators that its sums and products are made of."""
    for _, factors in linear_terms(op):
        for factor in factors:
            yield from leaves_of(factor) if is_compound(factor) else [factor]


def has_traced_numbers(op: Operator) -> bool:
    if not is_compound(op):
        return not is_word(op) and any(map(is_traced, numbers_of(op)))
    if sum_of_words(op):
        return not are_plain(scalars := _scalars(op)) and any(map(is_traced, scalars))
    return any(
        is_traced(coefficient) or any(map(has_traced_numbers, factors))
        for coefficient, factors in linear_terms(op)
    )


def has_traced_factors(op: Operator) -> bool:
    """Whether it has traced numbers other than the coefficients of its outermost sum."""
    if is_word(op) or sum_of_words(op):
        return False
    return any(any(map(has_traced_numbers, factors)) for _, factors in linear_terms(op))


def has_traced_entries(op: Operator) -> bool:
    """Whether it has traced numbers other than coefficients, as those of a Hermitian are."""
    return any(map(has_traced_numbers, leaves_of(op)))


def multiplied_out(terms: Sequence[LinearTerm]) -> Iterator[LinearTerm]:
    """The same sum, with every traced coefficient in front. Constant sums stay whole."""
    for coefficient, factors in terms:
        options = (
            multiplied_out(linear_terms(f)) if _is_traced_sum(f) else [(1, [f])] for f in factors
        )
        for choice in product(*options):
            scalar = reduce(_times, (c for c, _ in choice), coefficient)
            yield scalar, [factor for _, own in choice for factor in own]


def count_multiplied_out(terms: Sequence[LinearTerm]) -> int:
    return sum(
        prod(count_multiplied_out(linear_terms(f)) for f in factors if _is_traced_sum(f))
        for _, factors in terms
    )


def has_only_words(op: Operator) -> bool:
    return bool(sum_of_words(op)) or all(constant_sentence(o) is not None for o in leaves_of(op))


def constant_sentence(leaf: Operator) -> PauliSentence | None:
    """A leaf's `pauli_rep`, unless it has parameters, which make its matrix the safer source."""
    return leaf.pauli_rep if is_word(leaf) or not (leaf.data and leaf.has_matrix) else None


def weighted_words(terms: Sequence[LinearTerm]) -> list[tuple[Any, PauliWord]] | None:
    """Multiplies out into Pauli words with traced coefficients. None if a leaf is no word."""
    leaves = (leaf for _, factors in terms for factor in factors for leaf in leaves_of(factor))
    if any(constant_sentence(leaf) is None for leaf in leaves):
        return None
    words: list[tuple[Any, PauliWord]] = []
    for coefficient, factors in multiplied_out(terms):
        for word, weight in reduce(matmul, map(_merged_sentence, factors)).items():
            plain = complex(weight)
            words.append((_times(coefficient, plain if plain.imag else plain.real), word))
    return words


def as_scalars(values: Sequence[Any]) -> np.ndarray:
    """The present values of coefficients."""
    array = np.array(values if are_plain(values) else list(map(to_array, values)), complex)
    if array.ndim != 1:
        raise DeviceError(
            f"An observable's coefficients must be scalars, but got the shape {array.shape[1:]}."
        )
    return array


def _merged_sentence(factor: Operator) -> PauliSentence:
    if not is_compound(factor):
        return factor.pauli_rep
    words, sentence = weighted_words(linear_terms(factor)) or [], PauliSentence()
    for value, (_, word) in zip(as_scalars([c for c, _ in words]), words, strict=True):
        sentence[word] += value
    return sentence


def _is_plain(factor: Operator) -> bool:
    if is_compound(factor):
        return all(is_plainly_hermitian(*term) for term in linear_terms(factor))
    if type(factor) is Prod:  # PennyLane would compare all pairs of the word's letters.
        return sum(len(letter.wires) for letter in factor.operands) == len(factor.wires)
    return bool(factor.is_verified_hermitian)


def _is_traced_sum(factor: Operator) -> bool:
    return is_compound(factor) and has_traced_numbers(factor)


def _scaled(scalar: Any, op: Operator) -> list[LinearTerm]:
    return [(_times(scalar, coefficient), factors) for coefficient, factors in linear_terms(op)]


def _times(left: Any, right: Any) -> Any:
    """Skips a factor of 1, which would add a node to the framework's graph."""
    if type(right) in (int, float) and right == 1:
        return left
    return right if type(left) is int and left == 1 else times(left, right)
