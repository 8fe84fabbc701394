"""FSDP2 for modules with complex parameters.

A group of FSDP2 must have one dtype. So a complex parameter is kept as a real one, with a last
dimension of 2, and is viewed as complex while it is unsharded, and in `state_dict`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import quiet_subclass, watches_subclasses
from inspan.distributed.training.rollback import undone_on_failure


class _Slot(NamedTuple):
    owner: nn.Module
    name: str
    original: nn.Parameter


@reports_out_of_memory
def fully_shard(module: nn.Module | list[nn.Module], **options: Any) -> Any:
    """As `torch.distributed.fsdp.fully_shard`, for any mix of real and complex parameters.

    If it fails, the model is as it was.
    """
    # These take long to import, and most jobs do not need them.
    from torch.distributed import fsdp

    from inspan.distributed.training.complex_views import Parts, show_as_complex, showing_complex

    roots = list(module) if isinstance(module, list | tuple) else [module]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise TypeError(f"Expected a torch.nn.Module or a list of them, but got {module!r}.")
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    slots = list(_complex_slots(modules, options.get("ignored_params") or ()))
    reals = {original: _as_real(original) for original in {slot.original for slot in slots}}
    if place := options.get("shard_placement_fn"):
        options["shard_placement_fn"] = _placing_as_complex(place, reals)
    classes: dict[nn.Module, Any] = {each: type(each) for each in modules}
    with undone_on_failure(modules):
        for owner, name, original in slots:
            owner._parameters[name] = reals[original]
        for root in roots:
            if watches_subclasses(classes[root]):  # FSDP2 makes a subclass too
                root.__class__ = _unwatched(classes[root])
        for owner in {slot.owner for slot in slots}:
            owner.__class__ = showing_complex(classes[owner])
        sharded = fsdp.fully_shard(module, **options)
    parts = {original: Parts(original) for original in reals}
    for owner, name, original in slots:
        if owner._parameters[name] is reals[original]:  # it belongs to an earlier call
            owner._parameters[name], owner.__class__ = original, classes[owner]
        else:
            show_as_complex(owner, name, parts[original])
    for original, real in reals.items():
        vars(original).update(vars(real))
    return sharded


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
    """It takes over the attributes, by one of which FSDP2 finds a tie between two calls."""
    parts = torch.view_as_real(original.detach().resolve_conj().contiguous())
    real = nn.Parameter(parts, original.requires_grad)
    vars(real).update(vars(original))
    return real


def _placing_as_complex(
    place: Callable[[nn.Parameter], Any], reals: dict[nn.Parameter, nn.Parameter]
) -> Callable[[nn.Parameter], Any]:
    """The user's function must not take the last dimension for a part of the shape."""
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
