"""What the engine measures.

Every exact result is linear or quadratic in the state. That is what lets results add up over the
branches of a circuit, and lets one adjoint state stand for any mix of them. Variances, entropies
and the like are functions of these, which the plugin leaves to the user's framework.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_array

Wires = tuple[int, ...]
Controls = tuple[tuple[int, int], ...]  # (wire, value)


@dataclass(frozen=True, eq=False)
class PauliWords:
    """Word k has X where only x[k] has a wire's bit, Z where only z[k] has, and Y where both do."""

    x: np.ndarray
    z: np.ndarray

    def __len__(self) -> int:
        return len(self.x)


class Outer(NamedTuple):
    """The matrix |v><v|."""

    vector: np.ndarray


Matrix: TypeAlias = np.ndarray | csr_array | Outer


class Factor(NamedTuple):
    wires: Wires
    matrix: Matrix


class Term(NamedTuple):
    """The Hermitian part of scale × a product of matrices too wide to expand into words."""

    scale: complex
    factors: tuple[Factor, ...]
    controls: Controls = ()  # a projector on other wires, allowed with at most one factor


class Product(NamedTuple):
    """The Hermitian part of scale × a product of sums, which act in turn, not multiplied out.

    A factor need not be Hermitian: its coefficients are complex, and its terms are taken as they
    are, not as their Hermitian parts.
    """

    scale: complex
    factors: tuple["Expectation", ...]


class Expectation(NamedTuple):
    """The expectation of H = Σ coefficient × word + Σ term + Σ product."""

    words: PauliWords
    coefficients: np.ndarray
    terms: tuple[Term, ...] = ()
    products: tuple[Product, ...] = ()

    @property
    def only_words(self) -> bool:
        return not (self.terms or self.products)

    @property
    def has_real_words(self) -> bool:
        """Whether it is just Pauli words with real coefficients, and therefore Hermitian."""
        return self.only_words and not self.coefficients.imag.any()

    def hermitian_part(self, scale: complex = 1) -> "Expectation":
        """The observable that is the Hermitian part of scale × this factor of a product."""
        return Expectation(
            self.words,
            (scale * self.coefficients).real,
            tuple(term._replace(scale=scale * term.scale) for term in self.terms),
            tuple(product._replace(scale=scale * product.scale) for product in self.products),
        )


class Square(NamedTuple):
    """The expectation of H², which has far more terms than H."""

    observable: Expectation


class Probabilities(NamedTuple):
    wires: Wires


class Amplitudes(NamedTuple):
    wires: Wires  # all of them, the most significant first


class Density(NamedTuple):
    wires: Wires


class Records(NamedTuple):
    """The joint probabilities of some mid-circuit measurements, counted in the order they act."""

    measurements: tuple[int, ...]


Measurement = Expectation | Square | Probabilities | Amplitudes | Density | Records


class Shadow(NamedTuple):
    """Makes a draw a classical shadow: each shot measures `wires` in Pauli bases of its own."""

    draw: int
    wires: Wires
    recipes: np.ndarray  # [shot, wire] of 0 for X, 1 for Y and 2 for Z


class Draws(NamedTuple):
    """The shots of a job. A draw samples every wire once for each shot, in one basis."""

    shots: int
    seed: int
    fills: bool = False  # whether postselection keeps every shot, as in "fill-shots"
    shadows: tuple[Shadow, ...] = ()
    readout_error: float = 0.0  # the chance that each drawn bit is flipped


def shape_of(measurement: Measurement) -> tuple[int, ...]:
    """The shape of the result for one batch element."""
    match measurement:
        case Probabilities(axes) | Amplitudes(axes) | Records(axes):
            return (1 << len(axes),)
        case Density(wires):
            return (1 << len(wires),) * 2
    return ()


def is_complex(measurement: Measurement) -> bool:
    return isinstance(measurement, Amplitudes | Density)


def sums_in(measurements: Sequence[Measurement]) -> Iterator[Expectation]:
    """Yields the measurements' observables, and the factors of every product in those."""
    for measurement in measurements:
        observable = measurement.observable if isinstance(measurement, Square) else measurement
        if isinstance(observable, Expectation):
            yield observable
            for product in observable.products:
                yield from sums_in(product.factors)


def flipped_wires(measurements: Sequence[Measurement]) -> list[int]:
    """The distinct X masks of the measurements' Pauli words."""
    sets = [each.words.x for each in sums_in(measurements)]
    return list(np.unique(np.concatenate(sets)).tolist()) if sets else []
