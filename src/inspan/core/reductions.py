"""Elementwise reductions for every dtype, including those that torch has no arithmetic for."""

from collections.abc import Callable, Iterable
from functools import reduce

import torch

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_SIGN_BIT = -(1 << 63)


def check_reduction(op: str, dtype: torch.dtype) -> None:
    if op not in _COMBINE:
        raise ValueError(f"Expected op to be one of {', '.join(_COMBINE)}, but got {op!r}.")
    if op in ("min", "max") and dtype.is_complex:
        raise ValueError(f"Complex numbers have no order, so {op!r} is undefined for {dtype}.")
    if op in ("band", "bor", "bxor") and (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"{op!r} works on the bits of integers and booleans, but got {dtype}.")
    if op == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"An average does not fit in {dtype}. Use 'sum' and divide the result.")


def reduce_in_order(
    parts: Iterable[torch.Tensor], op: str, dtype: torch.dtype, count: int
) -> torch.Tensor:
    """Folds `count` tensors from the left. Narrow floats are rounded once, at the end."""
    # With the top bit flipped, signed integers sort as the unsigned ones did.
    flips_sign = dtype == torch.uint64 and op in ("min", "max")
    wide = (part.to(_arithmetic_dtype(dtype)) for part in parts)
    if flips_sign:
        return (reduce(_COMBINE[op], (part ^ _SIGN_BIT for part in wide)) ^ _SIGN_BIT).to(dtype)
    result = reduce(_COMBINE[op], wide)
    return (result / count if op == "avg" else result).to(dtype)


def _arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in (torch.uint16, torch.uint32, torch.uint64):
        return torch.int64
    if dtype == torch.complex32:
        return torch.complex64
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return dtype
