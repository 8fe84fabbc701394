"""Complex parameters that FSDP2 stores as real ones, and that look complex while unsharded."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import quiet_subclass

_VIEWS = "_inspan_complex_views"  # a module's `ComplexViews`, by parameter name


class ComplexViews:
    """The cached complex views of one parameter. Modules that tie the parameter share them."""

    def __init__(self, original: Tensor) -> None:
        self._dtype, self._layout = original.dtype.to_real(), _layout(original)
        self._views: dict[tuple[object, ...], Tensor] = {}

    def view_of(self, stored: Any) -> Any:
        """A complex view of an unsharded parameter. Shards stay real for FSDP2 and optimizers."""
        if stored is None or stored.is_complex() or _layout(stored) != self._layout:
            return stored
        if torch.compiler.is_compiling() or not isinstance(stored, nn.Parameter):
            return torch.view_as_complex(stored.to(self._dtype))
        # Callers tell parameters apart by identity, as `parameters()` and `autograd.grad` do.
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if (key := (id(stored), stored.requires_grad, *modes)) not in self._views:
            self._views[key] = self._persistent_view(stored)
        return self._views[key]

    def on_assignment(self, stored: Any) -> None:
        """Drops the views when FSDP2 reshards. In mixed precision they are full-size copies."""
        is_viewed = any(view.real_parameter is stored for view in self._views.values())  # type: ignore[attr-defined]
        if isinstance(stored, nn.Parameter) and not is_viewed:
            self._views.clear()

    @reports_out_of_memory
    def _persistent_view(self, stored: Tensor) -> Tensor:
        """It bypasses any active transform or checkpointed region, since it outlives them."""
        with torch._C._DisableFuncTorch(), _disable_current_modes():
            view = torch.view_as_complex(stored.to(self._dtype))
            view = view.as_subclass(_UnshardedView) if type(view) is Tensor else view
        vars(view)["real_parameter"] = stored
        return view

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}}


class _UnshardedView(Tensor):
    """A complex view that forwards `requires_grad` and `grad` to its parameter, like a leaf."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True  # This is how a tensor subclass counts as an `nn.Parameter`.
    real_parameter: Tensor

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.real_parameter.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        grad = self.real_parameter.grad
        return None if grad is None else torch.view_as_complex(grad.to(self.dtype.to_real()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "grad":
            self.real_parameter.grad = (
                None if value is None else toggle_complex(value).to(self.real_parameter.dtype)
            )
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class _Parameters(dict[str, Any]):
    """Replaces a module's `_parameters`, which its parents' `parameters()` read directly."""

    views: Mapping[str, ComplexViews] = {}

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        return self.views[name].view_of(stored) if name in self.views else stored

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.views:
            # `functional_call` puts back the view that it took out.
            value = getattr(value, "real_parameter", value)
            self.views[name].on_assignment(value)
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return dict(self.items()).values()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def items(self) -> Any:
        """Not compiled: a graph would make a view for each module, and count a tie twice."""
        return {name: self[name] for name in self}.items()


def register_complex_views(owner: nn.Module, name: str, views: ComplexViews) -> None:
    """Makes `owner.name` look complex. The class of `owner` comes from `with_complex_views`."""
    if not isinstance(owner._parameters, _Parameters):
        parameters = vars(owner)["_parameters"] = _Parameters(owner._parameters)
        parameters.views = vars(owner)[_VIEWS] = {}
    vars(owner)[_VIEWS][name] = views

    owner.register_state_dict_post_hook(_StateDictHook(name, to_complex=True))
    owner.register_load_state_dict_pre_hook(_StateDictHook(name, to_complex=False))


@cache
def with_complex_views(kind: Any) -> Any:
    """A subclass of the module class `kind`, whose attributes give the complex views."""

    def get(self: nn.Module, name: str) -> Any:
        """`torch.compile` may read `_parameters` as a plain dict."""
        value, views = kind.__getattr__(self, name), vars(self).get(_VIEWS, {}).get(name)
        return value if views is None else views.view_of(value)

    @torch.no_grad()
    def reset_parameters(self: nn.Module, *arguments: Any, **options: Any) -> None:
        """Initialisers read a weight's shape, so they must not see the last dimension."""
        stored: Any = {name: self._parameters[name] for name in vars(self).get(_VIEWS, {})}
        shards = {name: each for name, each in stored.items() if not each.is_complex()}
        vars(self).update({name: toggle_complex(each) for name, each in shards.items()})
        try:
            kind.reset_parameters(self, *arguments, **options)
        finally:
            for name in shards:
                vars(self).pop(name, None)

    resets = {"reset_parameters": reset_parameters} if hasattr(kind, "reset_parameters") else {}
    return quiet_subclass(kind, {"__getattr__": get, **resets})


class _StateDictHook:
    """A hook that converts one entry of a `state_dict`."""

    def __init__(self, name: str, to_complex: bool) -> None:
        self._name, self._to_complex = name, to_complex

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        tensor = state.get(prefix + self._name)
        if tensor is not None and tensor.is_complex() != self._to_complex:
            state[prefix + self._name] = toggle_complex(tensor)


def toggle_complex(tensor: Tensor) -> Tensor:
    """Views a real tensor as complex, and a complex one as real."""
    if not isinstance(tensor, DTensor):
        is_complex = tensor.is_complex()
        return (
            torch.view_as_real(tensor.resolve_conj())
            if is_complex
            else torch.view_as_complex(tensor)
        )
    shape = torch.Size((*tensor.shape, 2) if tensor.is_complex() else tensor.shape[:-1])
    stride = torch.empty(shape, device="meta").stride()
    local = toggle_complex(tensor.to_local())
    return DTensor.from_local(
        local, tensor.device_mesh, tensor.placements, shape=shape, stride=stride
    )


def _layout(tensor: Tensor) -> object:
    """Tells shards apart. Under tensor parallelism, even an unsharded parameter is a `DTensor`."""
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
