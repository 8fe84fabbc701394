"""The products of a function's derivatives with vectors, which are closed under differentiation.

For a function f of values x, with tangents t and a cotangent c, there are two kinds:

    FORWARD(x, t₁, …, tₖ) = Dᵏf(x)[t₁, …, tₖ]
    REVERSE(x, c, t₁, …, tₖ) = the gradient by x of c · FORWARD(x, t₁, …, tₖ)

Each is linear in every vector, and its order as a derivative is the number of vectors. Its change
along a tangent of x is the same kind with one more vector. `transposed` has the only other rule
that a framework needs.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TypeVar

import numpy as np
from pennylane.exceptions import QuantumFunctionError

from inspan.quantum.plugin.gradients.function import CircuitFunction
from inspan.quantum.plugin.gradients.point import Point, point_at

_Vector = TypeVar("_Vector")

MAX_ORDER = 2


class Kind(Enum):
    FORWARD = auto()
    REVERSE = auto()


def transposed(
    kind: Kind, vectors: Sequence[_Vector], position: int, cotangent: _Vector
) -> tuple[Kind, list[_Vector]]:
    """The product that pulls `cotangent` back to the vector at `position`.

    One place past the last vector, it pulls it back to the values.
    """
    others = [vector for at, vector in enumerate(vectors) if at != position]
    if kind is Kind.FORWARD:
        return Kind.REVERSE, [cotangent, *others]
    return Kind.REVERSE if position else Kind.FORWARD, [*others, cotangent]


def third_derivative_error() -> QuantumFunctionError:
    return QuantumFunctionError(
        "Adjoint differentiation gives first and second derivatives only. For "
        "higher ones, use torch or JAX, with diff_method='parameter-shift' and max_diff=3 or more."
    )


class Products:
    """Computes them for vectors [copy, real], and reuses the latest point where it can."""

    def __init__(self, function: CircuitFunction, latest: Point | None = None) -> None:
        self.function, self._latest = function, latest

    def results(self, values: np.ndarray, gradient_follows: bool) -> np.ndarray:
        if not len(values):
            return np.zeros((0, self.function.result_count))
        self._latest = point = point_at(self.function, np.array(values, float))
        return np.asarray(point.results(gradient_follows))

    def compute(self, kind: Kind, values: np.ndarray, *given: np.ndarray) -> np.ndarray:
        vectors = [np.asarray(vector, float) for vector in given]
        if len(vectors) > MAX_ORDER:
            raise third_derivative_error()
        if not (self.function.is_trainable and len(values)):
            count = self.function.result_count if kind is Kind.FORWARD else values.shape[1]
            return np.zeros((len(values), count))
        if kind is Kind.FORWARD:
            return self._at(values).jvp(*vectors)
        if len(vectors) == 2:
            return self._at(values).hvp(*vectors)
        # The rows of a Jacobian share their values.
        are_alike = len(values) == 1 or (values == values[0]).all()
        return np.asarray(self._at(values[:1] if are_alike else values).vjp(*vectors))

    def _at(self, values: np.ndarray) -> Point:
        values = np.array(values, float)
        # Bytes compare quicker than arrays, and a NaN equals itself.
        if (latest := self._latest) and latest.values.tobytes() == values.tobytes():
            return latest
        return point_at(self.function, values)
