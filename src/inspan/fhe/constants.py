"""The type and the bits that `Evaluator.constant` gives to plain values."""

import warnings

import numpy as np
import torch
from numpy.typing import ArrayLike

from inspan.fhe.plaintext import (
    as_array,
    as_bits,
    as_integers_or_booleans,
    bits_of,
    common_type,
    width_of,
)


def implied_type(values: ArrayLike) -> np.dtype:
    """Zeros and ones are bits, as for any gate. Other integers must bring their type."""
    array, is_typed = as_array(values), isinstance(values, np.ndarray | np.generic | torch.Tensor)
    if array.dtype.kind not in "iu":
        return np.dtype(bool)
    if array.size and (array.min() < 0 or array.max() > 1):
        if is_typed:
            return common_type(array.dtype)
        raise ValueError(
            "Expected bits, but got integers other than 0 and 1. For a constant of integers, give "
            "their type, as in constant(5, numpy.uint8)."
        )
    if is_typed:  # other values in the same array would give another type, with other arithmetic
        warnings.warn(
            f"These values of {array.dtype} become bits, since all are 0 or 1. Give constant the "
            f"dtype bool or '{array.dtype}' to say which you mean.",
            stacklevel=4,
        )
    return np.dtype(bool)


def flat_bits(values: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """Nothing wraps around, or is taken for its truth value."""
    if dtype.kind == "b":
        return as_bits(values).ravel()
    integers, limits = as_integers_or_booleans(values).ravel(), np.iinfo(dtype)
    if integers.size and not limits.min <= int(integers.min()) <= int(integers.max()) <= limits.max:
        raise OverflowError(f"Expected integers that fit {dtype}, but got others.")
    return bits_of(integers, width_of(dtype)).ravel()
