"""The `forward` of a module that is an RMS norm: torch's kernel, in place of about eight."""

from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from inspan.linear.backends import HALF_DTYPES
from inspan.linear.functional import are_plain, is_traced, needs_gradient
from inspan.linear.fusing.verdicts import NORM_CLASSES, Norm, recognise

_MAX_ELEMENTS = 1 << 31  # Torch's kernel finds a row by an offset of 32 bits.


def norm_method(original: Any) -> Any:
    """A call that the kernel does not take, and one that is compiled, runs the class's own code."""

    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        function = original.forward  # The class may be patched at any time.
        # A parametrization is a submodule, and runs on each read of the weight.
        if not (is_dynamo_compiling() or self._modules or keywords) and len(arguments) == 1:
            norm = recognise(function, self)
            if type(norm) is Norm and (y := _normalized(arguments[0], self, norm)) is not None:
                return y
        return function(self, *arguments, **keywords)

    # torch.compile's recompile limit is per code object, so each class gets its own copy.
    forward.__code__ = forward.__code__.replace(co_name=f"fused_{original.__name__}")
    NORM_CLASSES[forward] = original
    return update_wrapper(forward, original.forward)


def _normalized(x: Any, module: nn.Module, norm: Norm) -> Tensor | None:
    weight = getattr(module, norm.weight, None) if norm.weight else None
    if not (_takes(x) and (norm.weight is None or _fits(weight, x))):
        return None
    if x.is_contiguous():
        return _rms_norm(x, weight, norm)
    # The module's own result keeps the strides of attention's heads, on which a view may rely.
    if x.dim() > 2 and (tokens_first := x.transpose(-2, -3)).is_contiguous():
        y = _rms_norm(tokens_first, weight, norm).transpose(-2, -3)
        return y.clone() if y.requires_grad else y.detach()  # As the module's, it is no view.
    return None


def _takes(x: Any) -> bool:
    if is_traced() or not (are_plain(x) and _has_kernel(x)):
        return False
    # As with the layers, a model in float32 keeps its own results unless autocast is on.
    is_mixed = x.dtype is torch.float32 and _is_any_autocast_enabled()
    return (x.dtype in HALF_DTYPES or is_mixed) and x.dim() > 0 and 0 < x.numel() < _MAX_ELEMENTS


def _has_kernel(x: Tensor) -> bool:
    return x.is_cuda


def _fits(weight: Any, x: Tensor) -> bool:
    return (
        are_plain(weight)
        and weight.dtype is x.dtype
        and weight.shape == (x.size(-1),)
        and weight.get_device() == x.get_device()
    )


def _rms_norm(x: Tensor, weight: Any, norm: Norm) -> Tensor:
    if _is_any_autocast_enabled():  # It would widen the result in some releases of torch.
        with torch._C._DisableAutocast():
            return _rms_norm(x, weight, norm)
    # The kernel saves its input. The module saved a copy, so its caller may go on to `x += ...`.
    copies = needs_gradient(x, weight)
    if norm.adds_one:  # In 16 bits, the sum would lose a small weight.
        wide = x.to(torch.float32, copy=copies)
        return torch.rms_norm(wide, weight.shape, weight.float() + 1, norm.epsilon).to(x.dtype)
    return torch.rms_norm(x.clone() if copies else x, (x.size(-1),), weight, norm.epsilon)
