"""The back ends' primitives as operators of torch, which `torch.compile` can put in its graphs.

They are private, and trust `functional.py` to have checked and flattened their operands.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import snapshots
from inspan.linear.activations import Activation, needs_z
from inspan.linear.backends import select_backend
from inspan.linear.precisions import Precision, Quantized

_library = torch.library.Library("inspan", "FRAGMENT")


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    keep: bool,
    values: Tensor | None = None,
    scales: Tensor | None = None,
    original: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """y, and z if `keep`; otherwise that is empty. A batch of weights may share one matrix x.

    The snapshot of `original` stands for the weight. It is found here, since compiled code runs
    this on every call. Graphs that release 0.1.0 saved bring theirs as `values` and `scales`.
    """
    snapshot = None if original is None else snapshots.find(original)
    if values is not None and scales is not None:
        snapshot = Quantized(values, scales)
    if x.dim() < weight.dim():
        x = x.expand(len(weight), *x.shape)
    backend = select_backend(x.device, x.dtype)
    y, z = backend.forward(x, weight, bias, activation, precision, keep, snapshot)
    return y, x.new_empty(0) if z is None else z


def mlp(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: Activation,
    precision: Precision,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, the hidden layer, and that layer's z if its derivative needs it."""
    hidden, z = linear(x, weight1, bias1, activation, precision, needs_z(activation))
    return linear(hidden, weight2, bias2, None, precision, False)[0], hidden, z


def _derive(gradient: Tensor, z: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    return select_backend(z.device, z.dtype).derive(gradient, z, activation)


def _backpropagate(
    gradient: Tensor, weight: Tensor, z: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    return select_backend(z.device, z.dtype).backpropagate(gradient, weight, z, activation)


def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape, keep = (*weight.shape[:-2], x.shape[-2], weight.shape[-2]), rest[3]
    return x.new_empty(shape), x.new_empty(shape if keep else 0)


def _fake_mlp(x: Tensor, weight1: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, weight2, _, activation, _ = rest
    hidden, z = _fake_linear(x, weight1, None, activation, None, needs_z(activation))
    return x.new_empty((x.shape[0], weight2.shape[0])), hidden, z


def _fake_derivative(*arguments: Any) -> tuple[Tensor, Tensor]:
    z = arguments[-2]
    return z.new_empty(z.shape), z.new_empty(z.shape[1])


def _flops(x: torch.Size, weight: torch.Size, *rest: Any, **ignored: Any) -> int:
    return 2 * x[-2] * math.prod(weight)


def _mlp_flops(x: torch.Size, weight1: torch.Size, *rest: Any, **ignored: Any) -> int:
    return _flops(x, weight1) + _flops(x, rest[1])


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, reports_out_of_memory(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"inspan::{name}", fake, lib=_library)
    return getattr(torch.ops.inspan, name).default


LINEAR = _define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? activation, str precision, bool keep,"
    " Tensor? values=None, Tensor? scales=None, Tensor? original=None) -> (Tensor, Tensor)",
    linear,
    _fake_linear,
)
MLP = _define(
    "mlp(Tensor x, Tensor weight1, Tensor? bias1, Tensor weight2, Tensor? bias2, str activation,"
    " str precision) -> (Tensor, Tensor, Tensor)",
    mlp,
    _fake_mlp,
)
DERIVE = _define(
    "derive(Tensor gradient, Tensor z, str activation) -> (Tensor, Tensor)",
    _derive,
    _fake_derivative,
)
BACKPROPAGATE = _define(
    "backpropagate(Tensor gradient, Tensor weight, Tensor z, str activation) -> (Tensor, Tensor)",
    _backpropagate,
    _fake_derivative,
)

register_flop_formula([LINEAR.overloadpacket, BACKPROPAGATE.overloadpacket])(_flops)
register_flop_formula(MLP.overloadpacket)(_mlp_flops)
