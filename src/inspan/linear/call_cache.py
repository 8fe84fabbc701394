"""What is known about calls that have run before, found in the least host time."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import or_
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from inspan.core.plan_cache import PlanCache
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import ALIGNMENT, PLAIN_TYPES, Projection

_MAX_SHAPES = 4096
_MAX_VARIANTS = 8  # of strides, dtypes and modes, for each shape

_Known = TypeVar("_Known")
_Guard: Any = torch._C._dynamo.guards.TensorGuards
_address = Tensor.data_ptr


class CallCache(Generic[_Known]):
    """Two calls are alike if only their tensors' values and aligned addresses differ.

    Tensors are compared by the guards of `torch.compile`, several times faster than in Python.
    Those cover the class, dtype, device, shape, strides, `requires_grad` and the dispatch keys,
    which include lazy negation, autocast and inference mode.
    """

    def __init__(self, records: bool) -> None:
        """It keeps only calls that record a gradient, or only those that do not."""
        self._records = records
        self._variants = PlanCache[list[tuple[Callable[..., bool], _Known]]](_MAX_SHAPES)

    def find(self, options: Hashable, x: Any, layers: Sequence[Any], extra: Any) -> _Known | None:
        """The operands need not be valid, or even tensors."""
        try:
            key, tensors = _flattened(options, x, layers, extra)
            for check, known in self._variants.get(key) or ():
                if check(*tensors):
                    return None if reduce(or_, map(_address, tensors)) % ALIGNMENT else known
        except (AttributeError, RuntimeError, TypeError):  # It has no shape, or no hash.
            pass
        return None

    def add(
        self,
        options: Hashable,
        x: Tensor,
        layers: Sequence[Projection],
        extra: Tensor | None,
        known: _Known,
    ) -> bool:
        """Returns whether this valid call is kept, as one with an unaligned operand is not."""
        key, tensors = _flattened(options, x, layers, extra)
        if key is None or any(
            type(t) not in PLAIN_TYPES or _address(t) % ALIGNMENT for t in tensors
        ):
            return False
        if self._records != (is_grad_enabled() and any(t.requires_grad for t in tensors)):
            return False
        guard = _Guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        variants = self._variants.add(key, [])
        variants[:] = (guard.check, known), *variants[: _MAX_VARIANTS - 1]
        return True


def _flattened(
    options: Hashable, x: Any, layers: Sequence[Any], extra: Any
) -> tuple[Hashable, Sequence[Tensor]]:
    """A key that tells most calls apart, and their tensors. It is None for a call not to keep.

    A guard would abort the process on a nested tensor. That has no shape, or else gets a new key.
    """
    key, tensors = [options, is_grad_enabled(), x.shape], [x]
    for layer in layers:
        weight, bias, precision = layer.weight, layer.bias, layer.precision
        if type(weight) is Fp8Weight:
            values, scales, columns, inner = weight
            key += precision, columns, inner
            tensors += values, scales
        elif precision == "fp8":  # Taking the weight's address would void its snapshot.
            return None, ()
        else:
            key += precision, weight.shape
            tensors.append(weight)
        if bias is not None:
            key.append(bias.is_nested)
            tensors.append(bias)
    if extra is not None:
        key += extra.shape, extra is x
        if extra is not x:  # A guard fails if it gets one tensor twice.
            tensors.append(extra)
    return tuple(key), tensors
