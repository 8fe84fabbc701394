"""Complex parameters that are kept as their real parts, and look complex while they are whole."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import quiet_subclass

_PARTS = "_inspan_parts"  # on a module: the `Parts` of its complex parameters, by name


class Parts:
    """How one complex parameter is shown. The modules in which it is tied share this."""

    def __init__(self, original: Tensor) -> None:
        self._dtype, self._layout = original.dtype.to_real(), _layout(original)
        self._views: dict[tuple[object, ...], Tensor] = {}

    def shown(self, stored: Any) -> Any:
        """Shards stay real, since FSDP2 and the optimizer work on them."""
        if stored is None or stored.is_complex() or _layout(stored) != self._layout:
            return stored
        if torch.compiler.is_compiling() or not isinstance(stored, nn.Parameter):
            return torch.view_as_complex(stored.to(self._dtype))
        # Callers tell parameters apart by identity, as `parameters()` and `autograd.grad` do.
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if (key := (id(stored), stored.requires_grad, *modes)) not in self._views:
            self._views[key] = self._lasting_view(stored)
        return self._views[key]

    def note(self, stored: Any) -> None:
        """In mixed precision a view is a copy, which must go when the whole parameter does."""
        is_whole = any(view.parts is stored for view in self._views.values())  # type: ignore[attr-defined]
        if isinstance(stored, nn.Parameter) and not is_whole:
            self._views.clear()

    @reports_out_of_memory
    def _lasting_view(self, stored: Tensor) -> Tensor:
        """It outlives the transform or the checkpointed region that first asks for it."""
        with torch._C._DisableFuncTorch(), _disable_current_modes():
            view = torch.view_as_complex(stored.to(self._dtype))
            view = view.as_subclass(_Whole) if type(view) is Tensor else view
        vars(view)["parts"] = stored
        return view

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}}


class _Whole(Tensor):
    """A view that can be frozen and have its gradient cleared, as only a leaf otherwise can."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parts: Tensor

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.parts.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        grad = self.parts.grad
        return None if grad is None else torch.view_as_complex(grad.to(self.dtype.to_real()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "grad":
            self.parts.grad = None if value is None else converted(value).to(self.parts.dtype)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class _Parameters(dict[str, Any]):
    """A module's `_parameters`, which its parents' `parameters()` read without asking it."""

    parts: Mapping[str, Parts] = {}

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        return self.parts[name].shown(stored) if name in self.parts else stored

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.parts:
            # `functional_call` puts back the view that it took out.
            value = getattr(value, "parts", value)
            self.parts[name].note(value)
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return dict(self.items()).values()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def items(self) -> Any:
        """A compiled graph would make a view for each module, and count a tied parameter twice."""
        return {name: self[name] for name in self}.items()


def show_as_complex(owner: nn.Module, name: str, parts: Parts) -> None:
    """For a module whose class is from `showing_complex`."""
    if not isinstance(owner._parameters, _Parameters):
        parameters = vars(owner)["_parameters"] = _Parameters(owner._parameters)
        parameters.parts = vars(owner)[_PARTS] = {}
    vars(owner)[_PARTS][name] = parts

    owner.register_state_dict_post_hook(_Conversion(name, to_complex=True))
    owner.register_load_state_dict_pre_hook(_Conversion(name, to_complex=False))


@cache
def showing_complex(kind: Any) -> Any:
    def get(self: nn.Module, name: str) -> Any:
        """`torch.compile` may read `_parameters` as a plain dict."""
        value, parts = kind.__getattr__(self, name), vars(self).get(_PARTS, {}).get(name)
        return value if parts is None else parts.shown(value)

    @torch.no_grad()
    def reset_parameters(self: nn.Module, *arguments: Any, **options: Any) -> None:
        """Initialisers read a weight's shape, so they must not see the last dimension."""
        stored: Any = {name: self._parameters[name] for name in vars(self).get(_PARTS, {})}
        shards = {name: each for name, each in stored.items() if not each.is_complex()}
        vars(self).update({name: converted(each) for name, each in shards.items()})
        try:
            kind.reset_parameters(self, *arguments, **options)
        finally:
            for name in shards:
                vars(self).pop(name, None)

    resets = {"reset_parameters": reset_parameters} if hasattr(kind, "reset_parameters") else {}
    return quiet_subclass(kind, {"__getattr__": get, **resets})


class _Conversion:
    """A hook that converts one entry of a `state_dict`."""

    def __init__(self, name: str, to_complex: bool) -> None:
        self._name, self._to_complex = name, to_complex

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        tensor = state.get(prefix + self._name)
        if tensor is not None and tensor.is_complex() != self._to_complex:
            state[prefix + self._name] = converted(tensor)


def converted(tensor: Tensor) -> Tensor:
    """A view as complex if it is real, and the other way round."""
    if not isinstance(tensor, DTensor):
        is_complex = tensor.is_complex()
        return (
            torch.view_as_real(tensor.resolve_conj())
            if is_complex
            else torch.view_as_complex(tensor)
        )
    shape = torch.Size((*tensor.shape, 2) if tensor.is_complex() else tensor.shape[:-1])
    stride = torch.empty(shape, device="meta").stride()
    local = converted(tensor.to_local())
    return DTensor.from_local(
        local, tensor.device_mesh, tensor.placements, shape=shape, stride=stride
    )


def _layout(tensor: Tensor) -> object:
    """Under tensor parallelism a parameter is a `DTensor` even while FSDP2 has it whole."""
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
