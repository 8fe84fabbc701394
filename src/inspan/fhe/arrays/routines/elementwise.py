"""NumPy's ufuncs and other element-wise functions.

`plain + encrypted` comes here too, since the operators of NumPy's arrays call the ufuncs.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from inspan.fhe.arrays import functions
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits_and_integers import EncryptedBits, EncryptedIntegers, compute
from inspan.fhe.arrays.dispatch import implements
from inspan.fhe.arrays.routines.operands import Array, as_operand, constant
from inspan.fhe.arrays.tracing.jit import traced
from inspan.fhe.scheme.plaintext import common_shape, common_type

_BINARY = {
    np.add: "+",
    np.subtract: "-",
    np.multiply: "*",
    np.floor_divide: "//",
    np.remainder: "%",
    np.divmod: "divmod",
    np.bitwise_and: "&",
    np.bitwise_or: "|",
    np.bitwise_xor: "^",
    np.left_shift: "<<",
    np.right_shift: ">>",
    np.less: "<",
    np.less_equal: "<=",
    np.greater: ">",
    np.greater_equal: ">=",
    np.equal: "==",
    np.not_equal: "!=",
    np.minimum: "minimum",
    np.maximum: "maximum",
}
# As operators, these are gates on bits, whose plain operand may be given as 0 and 1.
_GATES: dict[str, Callable[[Any, Any], Any]] = {
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "==": operator.eq,
    "!=": operator.ne,
}
_LOGICAL = {np.logical_and: "&", np.logical_or: "|", np.logical_xor: "^"}


def _binary(name: str) -> Callable[[Array, Array], Any]:
    def ufunc(x1: Array, x2: Array) -> Any:
        if (
            name in _GATES
            and isinstance(x1, np.ndarray | np.generic)
            and isinstance(x2, EncryptedBits)
        ):
            return _GATES[name](x2, x1)
        results = compute(name, x1, x2)
        return tuple(results) if name == "divmod" else results[0]

    return ufunc


def _logical(name: str) -> Callable[[Array, Array], Array]:
    @traced(name)
    def ufunc(x1: Array, x2: Array) -> Array:
        return compute(name, as_operand(x1).astype(bool), as_operand(x2).astype(bool))[0]

    return ufunc


def _integers(x: Array, name: str) -> Array:
    if x.dtype == bool:
        raise TypeError(f"As in NumPy, {name} does not take bits. Use ~ or astype.")
    return x


for _ufunc, _name in _BINARY.items():
    implements(_ufunc)(_binary(_name))
for _ufunc, _name in _LOGICAL.items():
    implements(_ufunc)(_logical(_name))

implements(np.negative)(lambda x: -_integers(x, "negative"))
implements(np.positive)(lambda x: +_integers(x, "positive"))
implements(np.absolute)(lambda x: x.copy() if x.dtype == bool else abs(x))
implements(np.invert)(lambda x: ~x)
implements(np.logical_not)(lambda x: ~x if x.dtype == bool else x == 0)
implements(np.square)(lambda x: x.astype(np.int8) if x.dtype == bool else x * x)
implements(np.true_divide)(EncryptedIntegers.__truediv__)
implements(np.where)(lambda condition, x, y: functions.where(condition, x, y))


@implements(np.power)
@traced("**")
def power(x1: Array, x2: Array) -> Array:
    """Squares and multiplies."""
    if isinstance(x2, EncryptedArray):
        raise TypeError("The power must be plain. For an encrypted one, use fhe.lookup in a table.")
    dtype = common_type(x1.dtype, x2 if type(x2) is int else as_operand(x2).dtype)
    dtype = np.dtype(np.int8) if dtype.kind == "b" else dtype
    powers = np.array(x2, dtype) if type(x2) is int else as_operand(x2).astype(dtype)
    shape = common_shape([x1.shape, powers.shape], "**")
    if 0 not in shape and (powers < 0).any():
        raise ValueError("As in NumPy, integers cannot be raised to a negative power.")
    base, result = x1.astype(dtype), constant(x1, 1, shape, dtype)
    for place in range(int(powers.max(initial=0)).bit_length()):
        base = base * base if place else base
        result = functions.where(powers >> place & 1, result * base, result)
    return result


@implements(np.clip)
@traced("clip")
def clip(
    a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None
) -> Array:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError(
            "Give the bounds as a_min and a_max, or as min and max, but not both ways."
        )
    a, low, high = as_operand(a), a_min if min is None else min, a_max if max is None else max
    if a.dtype != bool:  # a Python integer that cannot bind need not fit the type
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    bounds = [
        each if type(each) is int else as_operand(each).dtype
        for each in (low, high)
        if each is not None
    ]
    result = a.astype(common_type(a.dtype, *bounds))
    result = result if low is None else functions.maximum(result, low)
    return result if high is None else functions.minimum(result, high)
