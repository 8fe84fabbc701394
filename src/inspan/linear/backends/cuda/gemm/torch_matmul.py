"""Torch's own matrix product: the way that every problem has."""

from functools import partial

import torch
from torch import Tensor

from inspan.linear.activations import activate_fresh
from inspan.linear.backends import reference
from inspan.linear.backends.cuda import fp8
from inspan.linear.backends.cuda.activation_backward import derive
from inspan.linear.backends.cuda.problem import Option, Problem
from inspan.linear.precisions import Quantized


def option(problem: Problem) -> Option:
    if problem.mode == "backward":
        return Option("stock", "", lambda: partial(_backward, problem))
    if problem.precision == "fp8":
        return Option("stock", "", lambda: partial(_in_fp8, problem))
    return Option("stock", "", lambda: partial(_forward, problem))


def _forward(
    problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    problem.context.bind_if_none()
    z = reference.affine(x, weight, bias)
    return activate_fresh(z, problem.activation, problem.mode == "keep")


def _backward(
    problem: Problem, gradient: Tensor, weight: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    problem.context.bind_if_none()
    product = reference.product(gradient, weight.T)
    return derive(problem.context, product, z, problem.activation)


def _in_fp8(
    problem: Problem, x: Quantized, weight: Quantized, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """bf16 holds every fp8 value exactly."""
    left, right = (m.values.view(torch.float8_e4m3fn).to(torch.bfloat16) for m in (x, weight))
    product = reference.product(left[: problem.rows], right.T)
    return fp8.rescale(problem, product, x, weight, bias)
