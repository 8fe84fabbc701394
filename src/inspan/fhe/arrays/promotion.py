"""NumPy's type promotion, and lowering an integer operation to a circuit and its operands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.circuits.operands import Operand, Plain
from inspan.fhe.circuits.operations import COMPARISONS, Operation
from inspan.fhe.scheme.plaintext import (
    as_integers_or_booleans,
    bits_of,
    common_shape,
    common_type,
    width_of,
)

# A Python integer has no type of its own.
_Value = EncryptedArray | np.ndarray | int

_BEYOND_ALL_TYPES = 1 << 64


class Call(NamedTuple):
    """What is known of an operation before its operands are expanded to bits."""

    name: str
    values: list[_Value]
    dtype: np.dtype  # of the result
    shape: tuple[int, ...]


def call_of(name: str, given: Sequence[Any]) -> Call:
    """Checks the operands and works out the result's type and shape, which must fit in memory."""
    if not any(isinstance(value, EncryptedArray) for value in given):
        raise TypeError(f"fhe.{name} needs an encrypted operand. For plain ones, use NumPy's.")
    values = [_checked(value) for value in given]
    typed = values[1:] if name == "where" else values
    dtype: np.dtype = np.dtype(bool)
    if name not in COMPARISONS:
        dtype = common_type(*(each if isinstance(each, int) else each.dtype for each in typed))
    if dtype.kind == "b" and name == "-":
        raise TypeError("As in NumPy, bits cannot be subtracted from bits. Use ^ or astype.")
    if dtype.kind == "b" and name in ("//", "%", "divmod", "<<", ">>"):
        dtype = np.dtype(np.int8)
    shape = common_shape([() if isinstance(each, int) else each.shape for each in values], name)
    encrypted = next(each for each in values if isinstance(each, EncryptedArray))
    encrypted._require_capacity(math.prod(shape) * result_count(name), dtype)
    return Call(name, values, dtype, shape)


def result_count(name: str) -> int:
    return 2 if name in ("divmod", "sort") else 1


def lowered(call: Call) -> tuple[Operation, list[Operand]]:
    """Returns the circuit generator for a call, and its operands as bits."""
    name, values, dtype, _ = call
    if name in COMPARISONS:  # these are exact, whatever the types
        arguments = [_compared(value) for value in values]
        signed = any(is_signed for _, is_signed in arguments)
        width = max(each.array.shape[-1] + (signed and not own) for each, own in arguments)
    else:
        if dtype.kind == "b":
            name = {"+": "|", "*": "&"}.get(name, name)
        arguments = [_argument(np.array(v, dtype) if isinstance(v, int) else v) for v in values]
        signed, width = dtype.kind == "i", width_of(dtype)
    # An array that is given twice is one operand, so that x * x shares its gates.
    distinct = {id(value): operand for value, (operand, _) in zip(values, arguments, strict=True)}
    places = (list(distinct).index(id(value)) for value in values)
    own_signs = (is_signed for _, is_signed in arguments)
    operation = Operation(name, width, signed, tuple(zip(places, own_signs, strict=True)))
    return operation, list(distinct.values())


def _checked(value: Any) -> _Value:
    if isinstance(value, EncryptedArray) or type(value) is int:
        return value
    return as_integers_or_booleans(value)


def _argument(value: EncryptedArray | np.ndarray) -> tuple[Operand, bool]:
    """Returns a value as bits, and whether it is signed."""
    if isinstance(value, EncryptedArray):
        return value._as_operand(), value.dtype.kind == "i"
    return Plain(bits_of(value, width_of(common_type(value.dtype)))), value.dtype.kind == "i"


def _compared(value: _Value) -> tuple[Operand, bool]:
    """Like `_argument`, but a Python integer takes just the bits that it needs."""
    if isinstance(value, EncryptedArray) or (
        isinstance(value, np.ndarray) and value.dtype != object
    ):
        return _argument(value)
    numbers = np.array(
        np.clip(np.array(value, object), -_BEYOND_ALL_TYPES, _BEYOND_ALL_TYPES), object
    )
    signed = numbers.min() < 0
    width = max(int(each).bit_length() for each in numbers.flat) + signed
    return Plain(bits_of(numbers, max(width, 1))), bool(signed)
