"""Keeping circuits out of torch's graphs, which cannot see the simulator's work."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from pennylane.exceptions import DeviceError
from torch._C import _get_dispatch_mode, _len_torch_dispatch_stack
from torch._compile import _disable_dynamo
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE


def refuse_capture() -> None:
    """A graph would hold this call's result as a constant."""
    if not (_len_torch_dispatch_stack() or is_in_torch_dispatch_mode()):
        return
    if (
        _get_dispatch_mode(_PROXY)
        or _get_dispatch_mode(_FAKE)
        or _get_dispatch_mode_pre_dispatch(_PROXY)
    ):
        raise DeviceError(
            "Inspan cannot simulate while torch records a graph or fakes tensors, as make_fx, "
            "torch.export and torch.func.linearize do. Use torch.compile, or torch.func.jvp."
        )


def uncompiled(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """As `torch.compiler.disable`, which would import the compiler for everyone."""
    disabled = _disable_dynamo(function)

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
