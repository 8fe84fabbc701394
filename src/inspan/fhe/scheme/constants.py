"""The type and the bits that `Evaluator.constant` gives to plain values."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from inspan.fhe.scheme.plaintext import as_bits, as_integers_or_booleans, bits_of, width_of


def implied_type(values: ArrayLike) -> np.dtype:
    """An array is bits whatever it holds, so that its type never depends on its values."""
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


def flat_bits(values: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """Nothing wraps around, or is taken for its truth value."""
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
