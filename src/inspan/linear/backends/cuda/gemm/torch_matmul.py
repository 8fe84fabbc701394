"""The torch fallback: torch's own GEMM, and then a separate epilogue. It takes every problem."""

from functools import partial

import torch
from torch import Tensor

from inspan.linear.activations import activate_gemm_output
from inspan.linear.backends import reference
from inspan.linear.backends.cuda import activation_backward, fp8
from inspan.linear.backends.cuda.gemm import stopgap
from inspan.linear.backends.cuda.problem import Candidate, Problem
from inspan.linear.precisions import Quantized


def candidate(problem: Problem) -> Candidate:
    if problem.residual or problem.gated or problem.group or problem.weight_only:
        return Candidate("torch", "", lambda: stopgap.plan(problem))
    if problem.mode == "backward":
        return Candidate("torch", "", lambda: partial(_backward, problem))
    if problem.precision == "fp8":
        return Candidate("torch", "", lambda: partial(_forward_in_fp8, problem))
    return Candidate("torch", "", lambda: partial(_forward, problem))


def _forward(
    problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    problem.context.bind_if_none()
    preact = reference.affine(x, weight, bias)
    return activate_gemm_output(preact, problem.activation, problem.mode == "save_preact")


def _backward(
    problem: Problem, grad_y: Tensor, weight: Tensor, preact: Tensor
) -> tuple[Tensor, Tensor]:
    problem.context.bind_if_none()
    grad_hidden = reference.matmul(grad_y, weight.T)
    return activation_backward.launch(problem.context, grad_hidden, preact, problem.activation)


def _forward_in_fp8(
    problem: Problem, x: Quantized, weight: Quantized, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Runs the GEMM in bf16, which holds every fp8 value exactly."""
    left, right = (m.values.view(torch.float8_e4m3fn).to(torch.bfloat16) for m in (x, weight))
    unscaled = reference.matmul(left[: problem.rows], right.T)
    return fp8.rescale(problem, unscaled, x, weight, bias)
