"""Each kind of fused call, beside the same in stock PyTorch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from inspan.linear.backends import select_backend
from inspan.linear.functional import run_group, run_layer, run_mlp
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import Projection
from tests.linear.oracle import FUNCTIONS, compare, operands, stock


class Call:
    """One kind of call. Its tensors are x, a weight and a bias for each layer, and a residual."""

    def __init__(self, kind, activation="silu"):
        self.kind, self.activation = kind, activation
        self.half = next((half for half in ("first_half", "second_half") if half in kind), None)
        self.is_gated, self.is_mlp = "gated" in kind, "mlp" in kind
        self.has_residual = "residual" in kind

    def tensors(self, rows, inner, columns, device, dtype=torch.float16, bias=True):
        shapes = [(inner, 2 * columns if self.half else columns)] * (1 + self.is_gated)
        shapes += [(columns, inner)] * self.is_mlp
        if self.kind in ("pair", "triple"):
            shapes += [(inner, 2 * columns), (inner, 8)][: 1 + (self.kind == "triple")]
        tensors = [torch.randn(rows, inner).to(device, dtype)]
        for shape in shapes:
            _, weight, addend = operands(1, *shape, device, dtype)
            tensors += weight, addend if bias else None
        return tensors + [torch.randn(rows, shapes[-1][1]).to(device, dtype)] * self.has_residual

    def ours(self, x, *rest, project=Projection):
        residual = rest[-1] if self.has_residual else None
        layers = [project(*pair) for pair in zip(rest[::2], rest[1::2], strict=False)]
        up = layers[1] if self.is_gated else self.half
        if self.kind in ("pair", "triple"):
            results = run_group(x, layers)
            assert all(y.is_contiguous() for y in results)
            return torch.cat(list(results), -1)
        if self.is_mlp:
            return run_mlp(x, layers[0], self.activation, up, layers[-1], residual)
        return run_layer(x, layers[0], None if self.has_residual else self.activation, up, residual)

    def theirs(self, x, *rest, affine=stock):
        pairs = list(zip(rest[::2], rest[1::2], strict=False))
        results = [affine(x, *pair) for pair in pairs[: len(pairs) - self.is_mlp]]
        if self.kind in ("pair", "triple"):
            return torch.cat(results, -1)
        if self.half:
            results = results[0].chunk(2, -1)[:: -1 if self.half == "first_half" else 1]
        y = results[0] if self.kind == "residual" else FUNCTIONS[self.activation](results[0])
        y = y * results[1] if len(results) == 2 else y
        y = affine(y, *pairs[-1]) if self.is_mlp else y
        return y + rest[-1] if self.has_residual else y

    def check(self, tensors, train=True):
        compare(self.ours, self.theirs, tensors, train)


KINDS = ["layer", "residual", "gated", "first_half", "second_half", "pair", "triple"]
KINDS += ["mlp residual", "gated mlp", "gated mlp residual", "first_half mlp"]


def in_fp8(weight, bias):
    return Projection(weight, bias, "fp8")


def held_in_fp8(weight, bias):
    quantized = select_backend(weight.device, weight.dtype).quantize(weight.detach())
    return Projection(Fp8Weight(*quantized, *weight.shape), bias, "fp8")


def widened(tensors):
    return [None if tensor is None else tensor.double() for tensor in tensors]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.append(operator.name())
        return operator(*arguments, **(keywords or {}))


def two_layers(x, first, activation, second):
    """An MLP whose layers are given as (weight, bias)."""
    return run_mlp(x, Projection(*first), activation, None, Projection(*second))
