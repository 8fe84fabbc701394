"""Calling a `CircuitFunction` in the framework of its operands."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from inspan.quantum.plugin.gradients.frameworks import autograd_binding, torch_binding
from inspan.quantum.plugin.gradients.function import CircuitFunction


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    """One result for each measurement, which the operands' framework can differentiate.

    The operands are those that the gather reads, and then one for each array slot.
    """
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            return torch_binding.call(function, operands)
    if (jax := sys.modules.get("jax")) and any(isinstance(each, jax.Array) for each in operands):
        from inspan.quantum.plugin.gradients.frameworks import jax_binding

        return jax_binding.call(function, operands)
    return autograd_binding.call(function, operands)
