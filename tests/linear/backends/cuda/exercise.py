"""Runs every CUDA kernel and mode, briefly enough for compute-sanitizer."""

import sys

import torch

from inspan.core.cuda.driver import context_of
from inspan.linear import linear
from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda.gemm import adapters, unfused
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import Projection
from tests.linear import providers
from tests.linear.backends.cuda.problems import problem
from tests.linear.oracle import operands


def exercise(rows, inner, columns, has_fp8):
    x, weight, bias = operands(rows, inner, columns, providers.GPU)
    backend = select_backend(x.device, x.dtype)
    linear(x, weight, bias, "gelu")
    backend.forward(x, weight, Epilogue(bias, "gelu", saves_preact=True), "full")
    # Fresh inputs, since initcheck does not see what TMA writes.
    grad_y, preact = torch.randn(2, rows, columns).to(x)
    backend.activation_backward(grad_y, preact, "gelu")
    backend.gemm_activation_backward(x, weight.T.contiguous(), preact, "gelu")
    if has_fp8:
        linear(x, weight, bias, "gelu", "fp8")
        linear(*operands(rows, 2100, columns, providers.GPU), "gelu", "fp8")  # in several chunks
        for long_row in 1100, 16393:  # shared by several warps, and too long for their registers
            backend.quantize(torch.randn(3, long_row).to(x))


def exercise_passes(rows, inner, columns, has_fp8):
    """With random numbers for the library's results, which initcheck would not see it write."""
    x, weight, bias = operands(rows, inner, columns, providers.GPU)
    backend, sums = select_backend(x.device, x.dtype), torch.randn(rows, columns).to(x)
    plain = problem(rows, inner, columns, context=context_of(x.device))
    gated = plain._replace(gated=True, mode="save_preact")
    unfused.plan(gated, lambda *arguments: arguments[3].copy_(sums))(x, *(weight, bias) * 2)
    backend.activation_backward(sums, sums.repeat(1, 2), "gelu")
    backend.column_sums([sums, sums[:, :40].contiguous(), sums])
    if has_fp8:
        x_in_fp8, weight = backend.quantize(x), backend.quantize(weight)
        unscaled = torch.randn(rows, len(weight.values)).to(x.device, torch.bfloat16)
        for case, more in (gated, (weight, bias)), (plain._replace(residual=True), (sums,)):
            unfused.scaling_plan(case, lambda *_: unscaled)(x_in_fp8, weight, bias, *more)
        adapters._Dequantizing(plain, lambda *_: None).run(x, weight, bias)


def exercise_decoding(inner=3144, columns=37):
    """With this K the warps go round their stages. Nothing is compared with torch's GEMM, since
    racecheck reports hazards in the split-K kernels that cuBLAS takes for it."""
    for rows in 2, 14, 38:  # one for each `tile_m`
        x, weight, bias = operands(rows, inner, columns, providers.GPU)
        backend, residual = select_backend(x.device, x.dtype), torch.randn(rows, columns).to(x)
        layer = Projection(Fp8Weight(*backend.quantize(weight), columns, inner), bias, "fp8")
        backend.forward(x, weight, Epilogue(bias, None, residual=residual), "full")
        backend.group(x, [layer] * 3)
        backend.gated(x, layer, layer, "silu", True)


def exercise_hopper_variations(rows=270, inner=136, columns=264):
    x, weight, bias = operands(rows, inner, columns, providers.GPU)
    backend, layer = select_backend(x.device, x.dtype), Projection(weight, bias)
    residual, preact = (torch.randn(rows, width).to(x) for width in (columns, 2 * columns))
    backend.forward(x, weight, Epilogue(bias, None, residual=residual), "full")
    backend.group(x, [layer, Projection(weight[:72], bias[:72]), layer])
    backend.gated(x, layer, layer, "silu", True)
    backend.gemm_activation_backward(x, weight.T.contiguous(), preact, "silu")
    x, weight, bias = operands(rows, 1100, columns, providers.GPU)
    backend.gated(x, *[Projection(weight, bias, "fp8")] * 2, "silu", False)


if __name__ == "__main__":
    context = context_of(torch.device(providers.GPU))
    context.multiprocessors = 2  # so that a block goes through several tiles
    chosen = ["cublaslt", "cublaslt padded"]
    if context.architecture == 90:
        # There cuBLASLt writes by TMA too, and racecheck reports hazards inside its fp8 kernel.
        skips_library = "initcheck" in sys.argv or "racecheck" in sys.argv
        chosen = ["hopper"] if skips_library else ["hopper", *chosen]
        with providers.forcing("hopper") as taken:
            exercise_hopper_variations()
        assert len(taken) == 5
    for provider in chosen:
        with providers.forcing(provider):
            for size in (270, 72, 264), (270, 45, 131):
                exercise(*size, has_fp8=context.architecture >= 89)
    for size in (70, 72, 264), (70, 45, 131):
        exercise_passes(*size, has_fp8=context.architecture >= 89)
    with providers.forcing("decoding") as taken:
        exercise_decoding()
    assert len(taken) == 9
    torch.cuda.synchronize()
    print("exercised")
