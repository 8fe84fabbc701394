"""The back ends' primitives as `torch.library` operators, which `torch.compile` can trace.

They are private, and trust `functional.py` to have checked and flattened their operands. Saved
graphs name the operators and their arguments, so the schemas at the end must keep their names.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import snapshots
from inspan.linear.activations import Activation, needs_preact
from inspan.linear.backends import select_backend
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Precision, Quantized

_library = torch.library.Library("inspan", "FRAGMENT")


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    saves_preact: bool,
    values: Tensor | None = None,
    scales: Tensor | None = None,
    original: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns y and the pre-activation, which is empty unless `saves_preact`.

    A batch of weights may share one matrix x. `original` is the weight before autocast, and its fp8
    snapshot is used if it has one. The look-up is here so that compiled code repeats it on every
    call. Graphs that release 0.1.0 saved pass their snapshot as `values` and `scales`.
    """
    snapshot = None if original is None else snapshots.find(original)
    if values is not None and scales is not None:
        snapshot = Quantized(values, scales)
    if weight.dim() == 3 and x.dim() == 2:
        x = x.expand(len(weight), *x.shape)
    epilogue = Epilogue(bias, activation, saves_preact)
    y, preact = select_backend(x.device, x.dtype).forward(x, weight, epilogue, precision, snapshot)
    return y, x.new_empty(0) if preact is None else preact


def mlp(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: Activation,
    precision: Precision,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, the hidden layer, and its pre-activation if the backward pass needs that."""
    hidden, preact = linear(x, weight1, bias1, activation, precision, needs_preact(activation))
    y, _ = select_backend(x.device, x.dtype).forward(hidden, weight2, Epilogue(bias2), precision)
    return y, hidden, preact


def _activation_backward(
    grad_y: Tensor, preact: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    backend = select_backend(preact.device, preact.dtype)
    return backend.activation_backward(grad_y, preact, activation)


def _gemm_activation_backward(
    grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    backend = select_backend(preact.device, preact.dtype)
    return backend.gemm_activation_backward(grad_y, weight, preact, activation)


def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape, saves_preact = (*weight.shape[:-2], x.shape[-2], weight.shape[-2]), rest[3]
    return x.new_empty(shape), x.new_empty(shape if saves_preact else 0)


def _fake_mlp(x: Tensor, weight1: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    _, weight2, _, activation, _ = rest
    hidden, preact = _fake_linear(x, weight1, None, activation, None, needs_preact(activation))
    return x.new_empty((x.shape[0], weight2.shape[0])), hidden, preact


def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    preact = arguments[-2]
    return preact.new_empty(preact.shape), preact.new_empty(preact.shape[1])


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
ACTIVATION_BACKWARD = _define(
    "derive(Tensor gradient, Tensor z, str activation) -> (Tensor, Tensor)",
    _activation_backward,
    _fake_backward,
)
GEMM_ACTIVATION_BACKWARD = _define(
    "backpropagate(Tensor gradient, Tensor weight, Tensor z, str activation) -> (Tensor, Tensor)",
    _gemm_activation_backward,
    _fake_backward,
)

register_flop_formula([LINEAR.overloadpacket, GEMM_ACTIVATION_BACKWARD.overloadpacket])(_flops)
register_flop_formula(MLP.overloadpacket)(_mlp_flops)
