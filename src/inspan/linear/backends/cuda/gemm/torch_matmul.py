"""The torch fallback: torch's own GEMM, and then a separate epilogue. It takes every problem."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context
from inspan.linear.backends import reference
from inspan.linear.backends.cuda import activation_backward
from inspan.linear.backends.cuda.gemm import adapters, stopgap, unfused
from inspan.linear.backends.cuda.problem import Candidate, Problem
from inspan.linear.precisions import Quantized, fp8_size


def candidates(problem: Problem) -> Iterator[Candidate]:
    """There is always exactly one."""
    if problem.weight_only:
        yield from adapters.dequantizing(problem, candidates)
    elif problem.mode == "backward":
        sources = activation_backward.sources(
            problem.dtype, problem.activation, problem.output_aligned, problem.gated
        )
        yield Candidate("torch", "", lambda: partial(_backward, problem), sources)
    elif problem.precision == "fp8" and problem.group:
        yield from adapters.one_by_one(problem, candidates)
    elif problem.precision == "fp8":
        build = partial(unfused.scaling_plan, problem, partial(_unscaled_gemm, problem))
        yield Candidate("torch", "", build, unfused.sources(problem, scaled=True))
    elif sources := unfused.sources(problem):
        build = partial(unfused.plan, problem, partial(_gemm, problem))
        yield Candidate("torch", "", build, sources)
    else:  # no kernel of ours would save a pass
        yield Candidate("torch", "", partial(stopgap.plan, problem))


def prepare_for_capture(context: Context) -> None:
    """Torch creates a thread's cuBLAS handle on first use, which would break the capture."""
    with torch.cuda.device(context.device), context.loading():
        torch.cuda.current_blas_handle()


def _gemm(
    problem: Problem, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    problem.context.bind_if_none()
    if out is None:
        return reference.affine(x, weight, bias).contiguous()
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    # Into a strided result, `addmm` rounds before it adds the bias, which moves ReLU's kink.
    return out.copy_(reference.affine(x, weight, bias))


def _unscaled_gemm(problem: Problem, x: Quantized, weight: Quantized) -> Tensor:
    """Runs in bf16, which holds every fp8 value exactly."""
    problem.context.bind_if_none()
    values = x.values[: problem.rows], weight.values[: fp8_size(problem.columns)]
    left, right = (each.view(torch.float8_e4m3fn).to(torch.bfloat16) for each in values)
    return reference.matmul(left, right.T)


def _backward(
    problem: Problem, grad_y: Tensor, weight: Tensor, preact: Tensor
) -> tuple[Tensor, Tensor | None]:
    problem.context.bind_if_none()
    grad_hidden = reference.matmul(grad_y, weight.T)
    return activation_backward.launch(problem.context, grad_hidden, preact, problem.activation)
