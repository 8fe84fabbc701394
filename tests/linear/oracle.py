"""Stock PyTorch: in float64 for the truth, and in half precision for the error to stay near."""

from functools import partial

import torch
from torch.nn import functional

FUNCTIONS = {
    None: lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": lambda z: z * torch.sigmoid(1.702 * z),
    "relu_squared": lambda z: functional.relu(z).square(),
}
ACTIVATIONS = list(FUNCTIONS)


def stock(x, weight, bias=None, activation=None):
    if weight.dim() == 2:
        return FUNCTIONS[activation](functional.linear(x, weight, bias))
    z = x @ weight.mT
    if bias is not None:
        z = z + (bias.unsqueeze(-2) if x.dim() > 1 else bias)
    return FUNCTIONS[activation](z)


def operands(rows, inner, columns, device, dtype=torch.float16):
    tensors = torch.randn(rows, inner), torch.randn(columns, inner), torch.randn(columns)
    tensors[1].div_(inner**0.5)
    return [tensor.to(device, dtype) for tensor in tensors]


def restrided(tensor, rng):
    """The same values in another layout, with NaN in every gap."""
    kind = rng.choice(["dense", "dense", "transposed", "offset", "wide", "spaced"])
    if kind == "transposed" and tensor.dim() > 1:
        return restrided(tensor.mT.contiguous(), rng).mT
    width = tensor.shape[-1]
    size, part = {
        "offset": (width + 3, slice(1, width + 1)),
        "wide": (width // 8 * 8 + 16, slice(8, width + 8)),
        "spaced": (2 * width, slice(None, None, 2)),
    }.get(kind, (width, slice(None)))
    return tensor.new_full((*tensor.shape[:-1], size), torch.nan)[..., part].copy_(tensor)


def random_size(rng):
    return rng.choice([1, rng.randint(2, 20), rng.randint(21, 300), 8 * rng.randint(1, 40)])


def relative_error(found, exact):
    return float((found.detach().double() - exact.detach()).norm() / exact.detach().norm())


def assert_as_accurate(found, eager, exact):
    """At most twice eager's error. With few elements, eager may be lucky: then allow one ulp."""
    assert (found.shape, found.dtype, found.device) == (eager.shape, eager.dtype, eager.device)
    error, allowed = ((t.detach().double() - exact.detach()).norm() for t in (found, eager))
    luck = torch.finfo(found.dtype).eps * exact.detach().norm() * (found.numel() < 64)
    assert float(error) <= float(2 * allowed + luck), f"{error:.3g}, against eager's {allowed:.3g}"


def compare(ours, theirs, tensors, train=True):
    """Values without gradients; then values and the gradients of every tensor that is not None.

    The latter run twice, since a call like an earlier one takes a shorter way.
    """
    wide = [None if t is None else t.double() for t in tensors]
    with torch.no_grad():
        eager = theirs(*tensors)
        assert_as_accurate(ours(*tensors), eager, theirs(*wide))
    if train:
        cotangent = torch.randn(eager.shape).to(eager)
        expected = [differentiate(theirs, each, cotangent) for each in (tensors, wide)]
        for _ in range(2):
            for results in zip(differentiate(ours, tensors, cotangent), *expected, strict=True):
                assert_as_accurate(*results)


def differentiate(function, tensors, cotangent):
    leaves = [None if t is None else t.detach().requires_grad_() for t in tensors]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, [t for t in leaves if t is not None], cotangent.to(y))
