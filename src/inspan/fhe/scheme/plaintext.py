"""Plain values: checking them, their shapes and types, and the bits of integers."""

import math
import warnings

import numpy as np
import torch
from numpy.typing import ArrayLike

from inspan.core.out_of_memory import require_host_memory
from inspan.fhe.scheme.capacity import USE_FEWER, check_count


def as_array(values: ArrayLike) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError("Expected bits or integers, but some are masked. Fill them in first.")
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    check_count(array.size)
    return array


def as_integers_or_booleans(values: ArrayLike) -> np.ndarray:
    """Checks plain values. Python integers that fit no NumPy type become an array of objects."""
    array = as_array(values)
    if array.dtype.kind in "biu":
        return array
    if isinstance(values, list | tuple) and not array.size:
        return array.astype(bool)
    if array.dtype == object or (array.dtype.kind == "f" and isinstance(values, list | tuple)):
        objects = np.array(values, object)
        if all(isinstance(each, int | np.integer) for each in objects.flat):
            fits = objects.size and 0 <= objects.min() <= objects.max() < 1 << 64
            return objects.astype(np.uint64) if fits else objects
    raise TypeError(f"Expected booleans or integers, but got {_describe(values)}.")


def as_bits(values: ArrayLike) -> np.ndarray:
    """Accepts booleans, or integers that are all 0 or 1. Other truthy values are refused."""
    array = as_array(values)
    if array.dtype == bool or not array.size:
        return array.astype(bool, copy=False)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Expected bits, as booleans or as 0 and 1, but got {_describe(values)}.")
    if array.min() < 0 or array.max() > 1:
        raise ValueError("Expected bits, but got integers other than 0 and 1.")
    return array.astype(bool)


def common_type(*types: np.dtype | int) -> np.dtype:
    """Promotes as NumPy does, to native byte order. A Python integer adapts to the others."""
    dtype = np.result_type(*(0 if isinstance(each, int) else each for each in types))
    if dtype.kind in "biu":
        return dtype.newbyteorder("=")
    if dtype.kind == "O":
        raise OverflowError(
            "These integers fit no type of 64 bits. Give an array with a dtype, or their bits."
        )
    if len(types) == 1:
        raise TypeError(f"Expected bool or an integer type, but got {dtype}.")
    raise TypeError(
        f"NumPy's common type for {' and '.join(map(str, types))} is {dtype}, which cannot be "
        "encrypted. Convert one of them with astype."
    )


def common_shape(shapes: list[tuple[int, ...]], what: str) -> tuple[int, ...]:
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"The operands of {what} do not broadcast: {listed}.") from None
    check_count(math.prod(shape))
    return shape


def width_of(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def bits_of(integers: np.ndarray, width: int) -> np.ndarray:
    """Returns [..., bit] in two's complement, with the lowest bit first."""
    check_count(integers.size * width)
    require_host_memory(
        integers.size * (width + 8), f"The bits of {integers.size:,} integers", USE_FEWER
    )
    if integers.dtype == object or width > 64:
        size = -(-width // 8)
        joined = b"".join(
            (int(each) % (1 << width)).to_bytes(size, "little") for each in integers.flat
        )
        octets = np.frombuffer(joined, np.uint8).reshape(*integers.shape, size)
    else:
        octets = integers.astype("<u8", order="C")[..., None].view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=width, bitorder="little").view(bool)


def integers_of(bits: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The reverse of `bits_of`."""
    octets = np.ascontiguousarray(np.packbits(bits, axis=-1, bitorder="little"))
    return octets.view(dtype.newbyteorder("<"))[..., 0].astype(dtype)


def constant_type(values: ArrayLike) -> np.dtype:
    """The type that `Evaluator.constant` gives to values that come with no dtype.

    An array is always taken for bits, so that its type never depends on what it holds.
    """
    if not isinstance(values, np.integer):
        return np.dtype(bool)
    if values not in (0, 1):
        return values.dtype
    warnings.warn(
        f"This {values.dtype} becomes a bit, since it is 0 or 1. Give constant the dtype bool or "
        f"'{values.dtype}' to say which you mean.",
        stacklevel=4,
    )
    return np.dtype(bool)


def constant_bits(values: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """Returns the flat bits of `values` as `dtype`, and refuses values that do not fit it."""
    if dtype.kind == "b":
        try:
            return as_bits(values).ravel()
        except ValueError as error:
            advice = "For integers, give their type, as in constant(5, numpy.uint8)."
            raise ValueError(f"{error} {advice}") from None
    integers, limits = as_integers_or_booleans(values).ravel(), np.iinfo(dtype)
    if integers.size and not limits.min <= int(integers.min()) <= int(integers.max()) <= limits.max:
        raise OverflowError(f"Expected integers that fit {dtype}, but got others.")
    return bits_of(integers, width_of(dtype)).ravel()


def _describe(values: ArrayLike) -> str:
    """Names the type for an error, and leaves out the values, which may be secret."""
    name = type(values).__name__
    is_container = isinstance(values, np.ndarray | torch.Tensor | list | tuple)
    return f"{name} of {as_array(values).dtype}" if is_container else name
