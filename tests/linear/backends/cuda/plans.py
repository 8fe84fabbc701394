"""Compares plans with the oracle. `plans_for` yields the plans to check for a problem."""

import torch

from inspan.core.cuda.driver import context_of
from inspan.linear.backends.cuda.problem import Layout
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.precisions import fp8_size
from tests.linear import providers
from tests.linear.backends.cuda.problems import Card, problem
from tests.linear.oracle import FUNCTIONS, assert_as_accurate, operands, stock

KINDS = {
    "gelu": {"activation": "gelu_tanh"},
    "compound": {"activation": "quick_gelu", "mode": "save_preact"},
    "residual": {"activation": None, "residual": True, "leading": (2, 35)},
    "gated": {"activation": "silu", "gated": True, "bias": None, "leading": (2, 35)},
    "gated, saved": {"activation": "gelu_tanh", "gated": True, "mode": "save_preact"},
    "group": {"activation": None, "group": (), "leading": (2, 35)},
}


def context_on(device):
    return Card() if device == "cpu" else context_of(torch.device(device))


def in_fp8(matrix):
    """The operand, and its values in float64."""
    quantized, (rows, columns) = ReferenceBackend().quantize(matrix), matrix.shape
    values = quantized.values.view(torch.float8_e4m3fn).double()[:rows, :columns]
    return quantized, values * quantized.scales[:rows, None]


def layer(case, dtype, x, weights, biases, residual):
    x = x.to(dtype).view(case.shape_of(case.inner))
    preacts = [
        stock(x, weight.to(dtype), None if bias is None else bias.to(dtype))
        for weight, bias in zip(weights, biases, strict=True)
    ]
    if case.group:
        return preacts
    y = FUNCTIONS[case.activation](preacts[0])
    y = y * preacts[1] if case.gated else y + residual.to(dtype) if case.residual else y
    return [y, torch.cat(preacts, -1)] if case.mode == "save_preact" else [y]


def check_forward(plans_for, device, dtype, sizes, form, kind):
    rows, inner, columns = sizes
    case = problem(*sizes, context=context_on(device), dtype=dtype, **KINDS[kind])
    if case.leading:
        case = case._replace(leading=(2, rows // 2))
    widths = [columns, 48, columns] if kind == "group" else [columns] * (1 + case.gated)
    if kind == "group":
        case = case._replace(group=tuple(widths), columns=sum(widths))
    tensors = [operands(rows, inner, each, device, dtype) for each in widths]
    x = exact_x = tensors[0][0]
    weights = exact_weights = [each[1] for each in tensors]
    biases = [each[2] if case.bias else None for each in tensors]
    residual = torch.randn(case.output_shape).to(x)
    if form != "16 bits":
        weights, exact_weights = zip(*map(in_fp8, weights), strict=True)
        case = case._replace(precision="fp8", weight=Layout(fp8_size(inner)))
    if form == "fp8":
        providers.skip_without_fp8(device)
        case, (x, exact_x) = case._replace(x=case.weight), in_fp8(x)
    else:
        case, x = case._replace(weight_only=form != "16 bits"), x.view(case.shape_of(inner))

    arguments = [part for pair in zip(weights, biases, strict=True) for part in pair]
    arguments = [weights, biases] if case.group else arguments + [residual] * case.residual
    # Where the scales come last, the sums are rounded to bf16.
    coarse = torch.bfloat16 if form == "fp8" else dtype
    eager, exact = (
        layer(case, each, exact_x, exact_weights, biases, residual)
        for each in (coarse, torch.float64)
    )
    for plan in plans_for(case):
        results = [result for result in plan(x, *arguments) if result is not None]
        for found, rounded, true in zip(results, eager, exact, strict=True):
            assert found.is_contiguous()
            assert_as_accurate(found, rounded.to(dtype), true)


def check_backward(plans_for, device, dtype, sizes, gated):
    rows, _, columns = sizes
    changes = {"mode": "backward", "gated": gated, "bias": None, "activation": "silu"}
    case = problem(*sizes, True, context=context_on(device), dtype=dtype, **changes)
    grad_y, weight, _ = operands(*sizes, device, dtype)
    weight, preact = weight.T.contiguous().T, torch.randn(rows, columns << gated).to(grad_y)

    def gradient(dtype):
        leaf = preact.to(dtype).detach().requires_grad_()
        hidden = FUNCTIONS["silu"](leaf[:, :columns]) * (leaf[:, columns:] if gated else 1)
        return torch.autograd.grad(hidden, leaf, grad_y.to(dtype) @ weight.to(dtype).T)[0]

    eager, exact = gradient(dtype), gradient(torch.float64)
    for plan in plans_for(case):
        grad_preact, grad_bias = plan(grad_y, weight, preact)
        assert_as_accurate(grad_preact, eager, exact)
        assert (grad_bias is None) == gated
        if not gated:
            assert_as_accurate(grad_bias, eager.sum(0), exact.sum(0))
