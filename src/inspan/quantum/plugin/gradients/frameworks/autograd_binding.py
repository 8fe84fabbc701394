"""A `CircuitFunction` under autograd, and on plain NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp_argnums, primitive
from autograd.tracer import getval, isbox
from pennylane.numpy import tensor

from inspan.quantum.plugin.autograd_entries import entry
from inspan.quantum.plugin.gradients.function import CircuitFunction, Operand
from inspan.quantum.plugin.gradients.products import Kind, Products, transposed
from inspan.quantum.plugin.gradients.wiring import Layout, flattened


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    arrays = [np.asarray(getval(operand)) for operand in operands]
    function = function.narrowed(
        tuple(
            Operand(array.shape, array.dtype.kind == "c", isbox(operand))
            for array, operand in zip(arrays, operands, strict=True)
        )
    )
    values = _values(function.inputs, arrays, *operands)
    results = _product(Products(function), Kind.FORWARD, values)
    outputs = [_read(layout, results) for layout in function.outputs]
    if isbox(results) or any(isinstance(operand, tensor) for operand in operands):
        return outputs
    return [output[()] for output in outputs]  # PennyLane gives scalars only for plain NumPy.


def _read(layout: Layout, vector: Any) -> Any:
    if not isbox(vector):
        return layout.read(vector[0])
    if not (layout.shape or layout.is_complex):
        return entry(vector, layout.span.start)
    part = vector[0, layout.span]
    return anp.reshape(part[0::2] + 1j * part[1::2] if layout.is_complex else part, layout.shape)


@primitive
def _values(layouts: Sequence[Layout], arrays: Sequence[np.ndarray], *operands: Any) -> np.ndarray:
    """Autograd's own concatenation takes quadratic time in the number of operands."""
    return flattened(arrays, 1).copy()  # The caller may change its array before the backward pass.


def _values_vjp(argnums: Sequence[int], _: Any, arguments: Any, options: Any) -> Any:
    layouts = [arguments[0][argnum - 2] for argnum in argnums]
    # Autograd's gradient by a complex number is the conjugate of that by its two reals.
    return lambda gradient: [
        anp.conj(_read(layout, gradient)) if layout.is_complex else _read(layout, gradient)
        for layout in layouts
    ]


@primitive
def _product(products: Products, kind: Kind, values: np.ndarray, *vectors: Any) -> np.ndarray:
    if vectors:
        return products.compute(kind, values, *vectors)
    return products.results(values, products.function.is_trainable)


def _product_vjp(argnums: Sequence[int], _: Any, arguments: Any, options: Any) -> Any:
    products, kind, values, *vectors = arguments

    def pull_back(argnum: int, cotangent: Any) -> Any:
        position = len(vectors) if argnum == 2 else argnum - 3
        new_kind, new_vectors = transposed(kind, vectors, position, cotangent)
        return _product(products, new_kind, values, *new_vectors)

    def pull_back_all(cotangent: Any) -> list[Any]:
        if not (vectors or isbox(values) or isbox(cotangent)):  # as for each row of a Jacobian
            return [products.compute(Kind.REVERSE, values, cotangent)]
        return [pull_back(argnum, cotangent) for argnum in argnums]

    return pull_back_all


defvjp_argnums(_values, _values_vjp)
defvjp_argnums(_product, _product_vjp)
