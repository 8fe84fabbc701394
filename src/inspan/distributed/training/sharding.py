"""FSDP2 for modules with complex parameters.

An FSDP2 group must have one dtype. So a complex parameter is kept as a real one, with a last
dimension of 2, and is viewed as complex while it is unsharded, and in `state_dict`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import quiet_subclass, watches_subclasses
from inspan.distributed.training.rollback import rollback_on_failure

_Modules = TypeVar("_Modules", bound=nn.Module | Sequence[nn.Module])


class _Slot(NamedTuple):
    owner: nn.Module
    name: str
    original: nn.Parameter


@reports_out_of_memory
def fully_shard(module: _Modules, **options: Any) -> _Modules:
    """As `torch.distributed.fsdp.fully_shard`, for any mix of real and complex parameters.

    A complex parameter is complex inside `forward` and in `state_dict`. Its shards are real, with a
    last dimension of 2, so create the optimizer afterwards. If the call fails, the model is
    unchanged.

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

    from inspan.distributed.training.complex_views import (
        ComplexViews,
        register_complex_views,
        with_complex_views,
    )

    roots: list[Any] = list(module) if isinstance(module, list | tuple) else [module]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise TypeError(f"Expected a torch.nn.Module or a list of them, but got {module!r}.")
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    slots = list(_complex_slots(modules, options.get("ignored_params") or ()))
    reals = {original: _as_real(original) for original in {slot.original for slot in slots}}
    if place := options.get("shard_placement_fn"):
        options["shard_placement_fn"] = _placing_as_complex(place, reals)
    classes: dict[nn.Module, Any] = {each: type(each) for each in modules}
    with rollback_on_failure(modules):
        for owner, name, original in slots:
            owner._parameters[name] = reals[original]
        for root in roots:
            if watches_subclasses(classes[root]):  # FSDP2 makes a subclass too
                root.__class__ = _unwatched(classes[root])
        for owner in {slot.owner for slot in slots}:
            owner.__class__ = with_complex_views(classes[owner])
        fsdp.fully_shard(module, **options)  # type: ignore[arg-type]
    views = {original: ComplexViews(original) for original in reals}
    for owner, name, original in slots:
        if owner._parameters[name] is reals[original]:  # it belongs to an earlier call
            owner._parameters[name], owner.__class__ = original, classes[owner]
        else:
            register_complex_views(owner, name, views[original])
    for original, real in reals.items():
        vars(original).update(vars(real))
    return module


def _complex_slots(modules: Sequence[nn.Module], ignored: Collection[Any]) -> Iterator[_Slot]:
    ignored = set(ignored)
    for owner in modules:
        for name, parameter in dict.items(owner._parameters):
            if parameter is not None and parameter.is_complex() and parameter not in ignored:
                if not parameter.dim():
                    raise ValueError(
                        f"FSDP2 cannot shard the scalar {name!r}. Give it one dimension."
                    )
                yield _Slot(owner, name, parameter)


def _as_real(original: nn.Parameter) -> nn.Parameter:
    """A real parameter with the same attributes. By one, FSDP2 detects ties across calls."""
    parts = torch.view_as_real(original.detach().resolve_conj().contiguous())
    real = nn.Parameter(parts, original.requires_grad)
    vars(real).update(vars(original))
    return real


def _placing_as_complex(
    place: Callable[[nn.Parameter], Any], reals: dict[nn.Parameter, nn.Parameter]
) -> Callable[[nn.Parameter], Any]:
    """Wraps a `shard_placement_fn`, so that it sees each parameter's complex shape."""
    from torch.distributed.tensor import Shard

    originals = {real: original for original, real in reals.items()}

    def placement(parameter: nn.Parameter) -> Any:
        original = originals.get(parameter, parameter)
        chosen = place(original)
        counts_back = isinstance(chosen, Shard) and chosen.dim < 0
        return Shard(chosen.dim + original.dim()) if counts_back else chosen

    return placement


@cache
def _unwatched(kind: type) -> Any:
    return quiet_subclass(kind, {})
