"""FSDP2 for modules with complex or scalar parameters.

FSDP2 gets those in a `StoredForm`. They look as they did while unsharded, and in checkpoints.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch.distributed as torch_distributed
from torch import nn

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import once_for_each_class, quiet_subclass, watches_subclasses
from inspan.distributed.training.rollback import rollback_on_failure

if TYPE_CHECKING:
    from inspan.distributed.training.stored_form import StoredForm

_Modules = TypeVar("_Modules", bound=nn.Module | Sequence[nn.Module])


class _Slot(NamedTuple):
    owner: nn.Module
    name: str
    original: nn.Parameter
    form: "StoredForm"


@reports_out_of_memory
def fully_shard(module: _Modules, **options: Any) -> _Modules:
    """As `torch.distributed.fsdp.fully_shard`, for any mix of real and complex parameters.

    Complex and scalar parameters keep their form inside `forward` and in checkpoints. A complex
    one's shards are real, with a last dimension of 2, so create the optimizer afterwards. If the
    call fails, the model is unchanged.

    Args:
        module: A module, or a list of modules to shard as one group. It is changed in place.
        **options: Torch's, such as `mesh`, `mp_policy` and `shard_placement_fn`.

    Returns:
        `module`, which now also has the methods of torch's `FSDPModule`.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> mesh = dist.init_device_mesh("cpu", (world.size,))
        >>> layer = dist.fully_shard(torch.nn.Linear(4, 3, dtype=torch.complex64), mesh=mesh)
        >>> layer.weight.shape, layer.state_dict()["weight"].dtype
        (torch.Size([3, 4, 2]), torch.complex64)
        >>> dist.destroy_process_group()
    """
    # These take long to import, and most jobs do not need them.
    from torch.distributed import fsdp

    from inspan.distributed.training import checkpoints
    from inspan.distributed.training.stored_form import as_replicated
    from inspan.distributed.training.views import Views, register_views, with_views

    roots: list[Any] = list(module) if isinstance(module, list | tuple) else [module]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise TypeError(f"Expected a torch.nn.Module or a list of them, but got {module!r}.")
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    slots = list(_slots(modules, options.get("ignored_params") or ()))
    forms = {slot.original: slot.form for slot in slots}
    stored = {each: _as_stored(each, form, options.get("mesh")) for each, form in forms.items()}
    if place := options.get("shard_placement_fn"):
        options["shard_placement_fn"] = _placing_originals(place, stored)
    classes: dict[nn.Module, Any] = {each: type(each) for each in modules}
    with rollback_on_failure(modules):
        for owner, name, original, _ in slots:
            owner._parameters[name] = stored[original]
        for root in roots:
            if watches_subclasses(classes[root]):  # FSDP2 makes a subclass too
                root.__class__ = _unwatched(classes[root])
        for owner in {slot.owner for slot in slots}:
            owner.__class__ = with_views(classes[owner])
        fsdp.fully_shard(module, **options)  # type: ignore[arg-type]
    views = {original: Views(original, form) for original, form in forms.items()}
    replicate = cache(as_replicated)  # Tied scalars stay one parameter.
    for owner, name, original, form in slots:
        if owner._parameters[name] is stored[original]:  # it belongs to an earlier call
            owner._parameters[name], owner.__class__ = original, classes[owner]
            continue
        if form.is_scalar:
            owner._parameters[name] = replicate(owner._parameters[name])
        register_views(owner, name, views[original])
        checkpoints.install()
    for original, parameter in stored.items():
        vars(original).update(vars(parameter))
    return module


def _slots(modules: Sequence[nn.Module], ignored: Collection[Any]) -> Iterator[_Slot]:
    """The places of the parameters that FSDP2 cannot take as they are."""
    from inspan.distributed.training.stored_form import StoredForm

    ignored = set(ignored)
    for owner in modules:
        for name, parameter in dict.items(owner._parameters):
            if parameter is None or parameter in ignored:
                continue
            if form := StoredForm.of(parameter):
                yield _Slot(owner, name, parameter, form)


def _as_stored(original: nn.Parameter, form: "StoredForm", mesh: Any) -> nn.Parameter:
    """It has the original's attributes. By one of them, FSDP2 detects ties across calls."""
    shards = _shard_count(mesh) if form.is_scalar else 1
    data = form.stored(original.detach().resolve_conj().contiguous(), shards)
    stored = nn.Parameter(data, original.requires_grad)
    vars(stored).update(vars(original))
    return stored


def _shard_count(mesh: Any) -> int:
    if mesh is not None:
        return int(mesh.size(mesh.ndim - 1))
    if not torch_distributed.is_initialized():  # FSDP2 would do the same.
        torch_distributed.init_process_group()
    return torch_distributed.get_world_size()


def _placing_originals(
    place: Callable[[nn.Parameter], Any], stored: dict[nn.Parameter, nn.Parameter]
) -> Callable[[nn.Parameter], Any]:
    """Wraps a `shard_placement_fn`, so that it sees each parameter's own shape, and no scalar."""
    from torch.distributed.tensor import Shard

    originals = {parameter: original for original, parameter in stored.items()}

    def placement(parameter: nn.Parameter) -> Any:
        original = originals.get(parameter, parameter)
        chosen: Any = place(original) if original.dim() else None
        counts_back = isinstance(chosen, Shard) and chosen.dim < 0
        return Shard(chosen.dim + original.dim()) if counts_back else chosen

    return placement


@once_for_each_class
def _unwatched(kind: type) -> Any:
    return quiet_subclass(kind, {})
