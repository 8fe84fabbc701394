"""Checking the plain bits that users give."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from inspan.fhe.rows import check_count


def as_array(values: ArrayLike) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError("Expected bits, but some are masked. Fill them in first.")
    array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
    check_count(array.size)
    return array


def as_booleans(values: ArrayLike) -> np.ndarray:
    """Integers are refused even if they are all 0 or 1, so that a type never depends on values."""
    array = as_array(values)
    if array.dtype == bool or (isinstance(values, list | tuple) and not array.size):
        return array.astype(bool, copy=False)
    advice = " To take them for bits, compare them with 1." * (array.dtype.kind in "iuf")
    raise TypeError(f"Expected booleans, but got {_describe(values)}.{advice}")


def as_bits(values: ArrayLike) -> np.ndarray:
    """Booleans, or integers that are all 0 or 1. Nothing else is taken for its truth value."""
    array = as_array(values)
    if array.dtype == bool or not array.size:
        return array.astype(bool, copy=False)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Expected bits, as booleans or as 0 and 1, but got {_describe(values)}.")
    if array.min() < 0 or array.max() > 1:
        raise ValueError("Expected bits, but got integers other than 0 and 1.")
    return array.astype(bool)


def _describe(values: ArrayLike) -> str:
    """Without the values themselves, which may be secret."""
    name = type(values).__name__
    is_container = isinstance(values, np.ndarray | torch.Tensor | list | tuple)
    return f"{name} of {as_array(values).dtype}" if is_container else name
