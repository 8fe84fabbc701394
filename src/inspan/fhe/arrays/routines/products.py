"""Products of vectors and matrices."""

import math

import numpy as np
from numpy.typing import DTypeLike

from inspan.fhe.arrays.bits_and_integers import EncryptedIntegers, compute
from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.arrays.dispatch import implements
from inspan.fhe.arrays.routines.operands import Array, as_operand, constant
from inspan.fhe.arrays.routines.reductions import any_, sum_
from inspan.fhe.arrays.tracing.jit import traced
from inspan.fhe.circuits.operands import Encrypted
from inspan.fhe.circuits.products import Products, signed_digits
from inspan.fhe.circuits.stage import MAX_GATES
from inspan.fhe.scheme.plaintext import common_shape, common_type, width_of

_GATES_PER_BIT = 3  # of a full adder


@implements(np.matmul)
@traced("matmul")
def matmul(x1: Array, x2: Array, *, dtype: DTypeLike | None = None) -> Array:
    a, b = as_operand(x1), as_operand(x2)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"Arrays of the shapes {a.shape} and {b.shape} have no matrix product.")
    dtype = common_type(a.dtype, b.dtype) if dtype is None else common_type(np.dtype(dtype))
    if not all(np.can_cast(each.dtype, dtype, "same_kind") for each in (a, b)):
        raise TypeError(f"NumPy's rules do not cast both {a.dtype} and {b.dtype} to {dtype}.")
    batch = common_shape([a.shape[:-2], b.shape[:-2]], "matmul")
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if not (a.size and b.size):
        return constant(b if isinstance(a, np.ndarray) else a, 0, shape, dtype)
    a, b = (a if a.ndim > 1 else a[None]), (b if b.ndim > 1 else b[:, None])
    if isinstance(a, np.ndarray):
        return _product(np.swapaxes(b, -1, -2), a.mT, dtype, transposed=True).reshape(shape)
    return _product(a, b, dtype, transposed=False).reshape(shape)


@implements(np.dot)
@traced("dot")
def dot(a: Array, b: Array) -> Array:
    a, b = as_operand(a), as_operand(b)
    if not (a.ndim and b.ndim):
        return compute("*", a, b)[0]
    if b.ndim <= 2:
        return matmul(a, b)
    b = np.moveaxis(b, -2, 0)
    return matmul(a, b.reshape(len(b), math.prod(b.shape[1:]))).reshape(a.shape[:-1] + b.shape[1:])


def _product(a: Array, b: Array, dtype: np.dtype, transposed: bool) -> Array:
    """Multiplies stacks of matrices, of which the first is encrypted."""
    if isinstance(b, np.ndarray) and dtype.kind != "b" and b.ndim == 2 and _can_fold(a, b, dtype):
        result = _by_plain_matrix(a, b, dtype)
    else:
        rows, columns = a.astype(dtype)[..., None, :], np.swapaxes(b.astype(dtype), -1, -2)
        terms = compute("*", rows, columns[..., None, :, :])[0]
        result = any_(terms, -1) if dtype.kind == "b" else sum_(terms, -1, dtype)
    return np.swapaxes(result, -1, -2) if transposed else result


def _can_fold(a: Array, weights: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a row's circuit can hold all weights. If not, they become part of the batch."""
    if weights.size > MAX_GATES:
        return False
    digits = np.count_nonzero(signed_digits(weights, width_of(dtype)))
    # In a trace, the upper bits of a wide type may be constants or copies.
    signals = a.copy()._lwe_list.signals(np.arange(a.size * width_of(a.dtype)))
    bits = signals.reshape(a.size, -1)
    filled = 1 + np.count_nonzero((bits[:, 1:] != bits[:, :-1]).any(0))
    return bool(_GATES_PER_BIT * filled * digits + a.shape[-1] * filled <= MAX_GATES)


def _by_plain_matrix(a: Array, weights: np.ndarray, dtype: np.dtype) -> Array:
    width, columns = width_of(dtype), weights.shape[1]
    rows = weights.astype(dtype).astype(f"i{dtype.itemsize}").tolist()
    generator = Products(tuple(map(tuple, rows)), a.dtype.kind == "i", width)
    operand = Encrypted(a._lwe_list, a._bit_indices().reshape(*a.shape[:-1], -1))
    (lwe_list,), shape = current_evaluator("matmul")._compute(
        generator, [operand], [columns * width], "matmul"
    )
    return EncryptedIntegers._of(lwe_list, (*shape, columns), dtype)
