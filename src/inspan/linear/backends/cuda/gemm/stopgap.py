"""Every problem in torch's own operations alone, which need no compiling."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from inspan.linear.activations import ACTIVATIONS, activate_gemm_output
from inspan.linear.backends import reference
from inspan.linear.backends.cuda.problem import Plan, Problem
from inspan.linear.precisions import Quantized


def plan(problem: Problem) -> Plan:
    if problem.mode == "backward":
        return partial(_backward, problem)
    return partial(_group if problem.group else _gated if problem.gated else _forward, problem)


def _forward(
    problem: Problem, x: Any, weight: Any, bias: Tensor | None, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    preact = _affine(problem, x, weight, bias, problem.columns)
    if residual is not None:
        return preact.add_(residual), None
    return activate_gemm_output(preact, problem.activation, problem.mode == "save_preact")


def _gated(
    problem: Problem, x: Any, gate: Any, gate_bias: Tensor | None, up: Any, up_bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    gate = _affine(problem, x, gate, gate_bias, problem.columns)
    up = _affine(problem, x, up, up_bias, problem.columns)
    preact = torch.cat([gate, up], -1) if problem.mode == "save_preact" else None
    return ACTIVATIONS[problem.activation].apply_in_place(gate).mul_(up), preact


def _group(problem: Problem, x: Any, weights: Any, biases: Any) -> list[Tensor]:
    layers = zip(weights, biases or [None] * len(weights), problem.group, strict=True)
    return [_affine(problem, x, *layer) for layer in layers]


def _backward(
    problem: Problem, grad_y: Tensor, weight: Tensor, preact: Tensor
) -> tuple[Tensor, Tensor | None]:
    problem.context.bind_if_none()
    grad_hidden, functions = reference.matmul(grad_y, weight.T), ACTIVATIONS[problem.activation]
    if problem.gated:
        gate, up = preact.chunk(2, 1)
        halves = functions.backward(grad_hidden * up, gate), grad_hidden * functions.apply(gate)
        return torch.cat(halves, 1), None
    grad_preact = functions.backward(grad_hidden, preact)
    return grad_preact, grad_preact.sum(0, dtype=problem.dtype)


def _affine(problem: Problem, x: Any, weight: Any, bias: Tensor | None, columns: int) -> Tensor:
    problem.context.bind_if_none()
    if problem.precision == "fp8":
        weight = _dequantized(problem, weight, columns)
        if not problem.weight_only:
            x = _dequantized(problem, x, problem.rows).view(problem.shape_of(problem.inner))
    return reference.affine(x, weight, bias).contiguous()


def _dequantized(problem: Problem, matrix: Quantized, rows: int) -> Tensor:
    values = matrix.values[:rows, : problem.inner].view(torch.float8_e4m3fn).to(problem.dtype)
    return values.mul_(matrix.scales[:rows, None])
