"""Parameters in a `StoredForm`, which look as they did before while they are unsharded."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import once_for_each_class, quiet_subclass
from inspan.distributed.training.stored_form import StoredForm

_VIEWS = "_inspan_views"  # a module's `Views`, by parameter name


class Views:
    """The cached views of one parameter. Modules that tie the parameter share them."""

    def __init__(self, original: Tensor, form: StoredForm) -> None:
        self.form, self._precision = form, original.dtype.to_real()
        self._layout = _layout(original)
        self._views: dict[tuple[object, ...], Tensor] = {}
        self._copies: Tensor | None = None  # the unsharded parameter of a scalar

    def view_of(self, stored: Any) -> Any:
        """An unsharded parameter in its original form. FSDP2 and optimizers get the shards."""
        if stored is None or self.form.is_original(stored):
            return stored
        if _layout(stored) != self._layout:
            if not torch.compiler.is_compiling():
                self.form.mark(stored)  # at each read, since `to_empty` drops attributes
            return stored
        if torch.compiler.is_compiling() or not isinstance(stored, nn.Parameter):
            return self.form.original(stored, self._precision)
        # Callers tell parameters apart by identity, as `parameters()` and `autograd.grad` do.
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if (key := (id(stored), stored.requires_grad, *modes)) not in self._views:
            self._views[key] = self._persistent_view(stored)
        return self._views[key]

    def on_assignment(self, previous: Any, stored: Any) -> None:
        """Drops the views when FSDP2 reshards. In mixed precision they are full-size copies."""
        is_viewed = any(view._inspan_stored is stored for view in self._views.values())  # type: ignore[attr-defined]
        if isinstance(stored, nn.Parameter) and not is_viewed:
            self._views.clear()
            is_unsharding = isinstance(previous, DTensor) and not isinstance(stored, DTensor)
            if self.form.is_scalar and is_unsharding and stored is not self._copies:
                self._tie_copies(previous, stored)

    def _tie_copies(self, shard: DTensor, copies: Tensor) -> None:
        """Gives all copies of a scalar the value of the first, and from now on its gradient."""
        if self.form.is_original(copies):  # It comes from `functional_call`.
            return
        mesh, local = shard.device_mesh, shard._local_tensor.detach()
        # Ranks may have drawn different values, and a checkpoint takes that of any rank.
        value = local.to(copies.device, copy=True)
        torch_distributed.broadcast(value, group=mesh.get_group(mesh.ndim - 1), group_src=0)
        local.copy_(value)
        is_trained = copies.requires_grad  # A frozen one needs the hook once it is thawed.
        copies.requires_grad_().register_hook(_spread)
        self._copies = copies.requires_grad_(is_trained)

    @reports_out_of_memory
    def _persistent_view(self, stored: Tensor) -> Tensor:
        """It bypasses any active transform or checkpointed region, since it outlives them."""
        with torch._C._DisableFuncTorch(), _disable_current_modes():
            view = self.form.original(stored, self._precision)
            view = view.as_subclass(_UnshardedView) if type(view) is Tensor else view
        vars(view).update(_inspan_stored=stored, _form=self.form)
        return view

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}, "_copies": None}


def _spread(gradient: Tensor) -> Tensor:
    """Only the first copy of a scalar is read, so the others' gradients are 0."""
    return gradient[:1].expand_as(gradient)


class _UnshardedView(Tensor):
    """A view that forwards `requires_grad` and `grad` to its parameter, like a leaf."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True  # This is how a tensor subclass counts as an `nn.Parameter`.
    _inspan_stored: Tensor
    _form: StoredForm

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self._inspan_stored.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        grad = self._inspan_stored.grad
        return None if grad is None else self._form.original(grad, self.dtype.to_real())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "grad":
            grad = None if value is None else self._form.stored(value, len(self._inspan_stored))
            self._inspan_stored.grad = None if grad is None else grad.to(self._inspan_stored.dtype)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class _Parameters(dict[str, Any]):
    """Replaces a module's `_parameters`, which its parents' `parameters()` read directly."""

    views: Mapping[str, Views] = {}

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        return self.views[name].view_of(stored) if name in self.views else stored

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.views:
            # `functional_call` puts back the view that it took out.
            value = getattr(value, "_inspan_stored", value)
            self.views[name].on_assignment(super().get(name), value)
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> Any:
        return dict(self.items()).values()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def items(self) -> Any:
        """Not compiled: a graph would make a view for each module, and count a tie twice."""
        return {name: self[name] for name in self}.items()


def register_views(owner: nn.Module, name: str, views: Views) -> None:
    """Makes `owner.name` look as it did. The class of `owner` comes from `with_views`."""
    if not isinstance(owner._parameters, _Parameters):
        parameters = vars(owner)["_parameters"] = _Parameters(owner._parameters)
        parameters.views = vars(owner)[_VIEWS] = {}
    vars(owner)[_VIEWS][name] = views

    owner.register_state_dict_post_hook(_StateDictHook(name, is_loading=False))
    owner.register_load_state_dict_pre_hook(_StateDictHook(name, is_loading=True))


@once_for_each_class
def with_views(kind: Any) -> Any:
    """A subclass of the module class `kind`, whose attributes give the views."""

    def get(self: nn.Module, name: str) -> Any:
        """`torch.compile` may read `_parameters` as a plain dict."""
        value, views = kind.__getattr__(self, name), vars(self).get(_VIEWS, {}).get(name)
        return value if views is None else views.view_of(value)

    @torch.no_grad()
    def reset_parameters(self: nn.Module, *arguments: Any, **options: Any) -> None:
        """Initialisers read a weight's shape, so they must not see the stored one."""
        forms = {name: views.form for name, views in vars(self).get(_VIEWS, {}).items()}
        stored: Any = {name: self._parameters[name] for name in forms}
        shards = {name: it for name, it in stored.items() if not forms[name].is_original(it)}
        vars(self).update({name: forms[name].original(each) for name, each in shards.items()})
        try:
            kind.reset_parameters(self, *arguments, **options)
        finally:
            for name in shards:
                vars(self).pop(name, None)

    resets = {"reset_parameters": reset_parameters} if hasattr(kind, "reset_parameters") else {}
    return quiet_subclass(kind, {"__getattr__": get, **resets})


class _StateDictHook:
    """A hook that converts one entry of a `state_dict`."""

    def __init__(self, name: str, is_loading: bool) -> None:
        self._name, self._is_loading = name, is_loading

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        key, form = prefix + self._name, vars(module)[_VIEWS][self._name].form
        tensor = state.get(key)
        if isinstance(tensor, Tensor) and form.is_original(tensor) == self._is_loading:
            like = module._parameters[self._name]
            state[key] = form.shard(tensor, like) if self._is_loading else form.original(tensor)


def _layout(tensor: Tensor) -> object:
    """Tells shards apart. Under tensor parallelism, even an unsharded parameter is a `DTensor`."""
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
