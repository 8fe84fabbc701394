"""Checking the plain bits that users give."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from inspan.fhe.rows import check_count


def as_array(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    check_count(array.size)
    return array


def as_bits(values: ArrayLike) -> np.ndarray:
    """Booleans, or integers that are all 0 or 1. Nothing else is taken for its truth value."""
    array = as_array(values)
    if array.dtype == bool or not array.size:
        return array.astype(bool, copy=False)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Expected bits, as booleans or as 0 and 1, but got {describe(values)}.")
    if array.min() < 0 or array.max() > 1:
        raise ValueError("Expected bits, but got integers other than 0 and 1.")
    return array.astype(bool)


def describe(values: ArrayLike) -> str:
    """Without the values themselves, which may be secret."""
    name = type(values).__name__
    is_container = isinstance(values, np.ndarray | torch.Tensor | list | tuple)
    return f"{name} of {as_array(values).dtype}" if is_container else name
