"""Applies an operator to a state in the user's framework, which then differentiates its numbers."""

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.operation import Operator
from pennylane.ops import Prod

from inspan.quantum.plugin.convert.algebra import LinearTerm, is_compound, linear_terms
from inspan.quantum.plugin.convert.operator_matrices import matrix_of
from inspan.quantum.plugin.convert.parameters import in_one_framework, times


def apply_terms(terms: Sequence[LinearTerm], ket: Any, axes: dict[Hashable, int]) -> Any:
    """`ket` has an axis of length 2 for each wire, at the place that `axes` gives."""
    images = (
        times(coefficient, reduce(lambda image, f: _applied(f, image, axes), factors[::-1], ket))
        for coefficient, factors in terms
    )
    return reduce(lambda left, right: add(*in_one_framework(left, right)), images)


def _applied(op: Operator, ket: Any, axes: dict[Hashable, int]) -> Any:
    if is_compound(op):
        return apply_terms(linear_terms(op), ket, axes)
    if type(op) is Prod:
        return apply_terms([(1, op.operands)], ket, axes)
    if type(op) is qml.Identity:
        return ket
    own = [axes[wire] for wire in op.wires]
    order = [*own, *(axis for axis in range(ket.ndim) if axis not in own)]
    moved = qml.math.transpose(ket, order)
    matrix, columns = in_one_framework(matrix_of(op), qml.math.reshape(moved, (1 << len(own), -1)))
    image = qml.math.reshape(matrix @ columns, moved.shape)
    return qml.math.transpose(image, np.argsort(order).tolist())
