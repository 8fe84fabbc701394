"""The activations and their backward passes, in plain PyTorch.

`preact` is the pre-activation: the activation's input, x @ weight.mT + bias.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "relu_squared"] | None

_QUICK_GELU_SLOPE = 1.702


class _Functions(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    apply_in_place: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (grad_y, preact) -> grad_preact


def _silu_backward(grad_y: Tensor, preact: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.ops.aten.silu_backward(grad_y, preact)  # type: ignore[no-any-return]
    sigmoid = preact.sigmoid()  # torch's silu_backward cannot be differentiated again
    return grad_y * sigmoid * (1 + preact * (1 - sigmoid))


def _quick_gelu(preact: Tensor) -> Tensor:
    return preact * (_QUICK_GELU_SLOPE * preact).sigmoid()


def _quick_gelu_in_place(preact: Tensor) -> Tensor:
    return preact.mul_((_QUICK_GELU_SLOPE * preact).sigmoid_())


def _quick_gelu_backward(grad_y: Tensor, preact: Tensor) -> Tensor:
    """The activation is silu(slope * preact) / slope. The product might overflow fp16."""
    wide = torch.promote_types(preact.dtype, torch.float32)
    return _silu_backward(grad_y.to(wide), _QUICK_GELU_SLOPE * preact.to(wide)).to(grad_y.dtype)


def _relu_squared_backward(grad_y: Tensor, preact: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(grad_y * preact * 2, preact, 0)  # type: ignore[no-any-return]


def _gelu(approximate: str) -> _Functions:
    functions = functional.gelu, torch._C._nn.gelu_, torch.ops.aten.gelu_backward  # type: ignore[attr-defined]
    return _Functions(*(partial(function, approximate=approximate) for function in functions))


ACTIVATIONS: dict[Activation, _Functions] = {
    None: _Functions(lambda preact: preact, lambda preact: preact, lambda grad_y, _: grad_y),
    "relu": _Functions(
        torch.relu, torch.relu_, partial(torch.ops.aten.threshold_backward, threshold=0)
    ),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": _Functions(functional.silu, partial(functional.silu, inplace=True), _silu_backward),
    "quick_gelu": _Functions(_quick_gelu, _quick_gelu_in_place, _quick_gelu_backward),
    "relu_squared": _Functions(
        lambda preact: preact.relu().square(),
        lambda preact: preact.relu_().square_(),
        _relu_squared_backward,
    ),
}


def needs_preact(activation: Activation) -> bool:
    """Whether the backward pass needs the pre-activation. ReLU's can use the output instead."""
    return activation not in (None, "relu")


def preact_gradient(grad_y: Tensor, preact: Tensor, activation: Activation) -> Tensor:
    """The gradient of `preact`. That of a gated layer is twice as wide as y: the gate, then up."""
    functions, columns = ACTIVATIONS[activation], grad_y.shape[-1]
    if preact.shape[-1] == columns:
        return functions.backward(grad_y, preact)
    gate, up = preact[:, :columns], preact[:, columns:]
    return torch.cat([functions.backward(grad_y * up, gate), grad_y * functions.apply(gate)], 1)


def activate_gemm_output(
    preact: Tensor, activation: Activation, saves_preact: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns y, and `preact` if it is to be saved. Otherwise y overwrites `preact`."""
    functions = ACTIVATIONS[activation]
    if saves_preact:
        return functions.apply(preact), preact
    return functions.apply_in_place(preact), None
