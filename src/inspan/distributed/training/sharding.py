"""FSDP2 for modules with complex parameters.

A group of FSDP2 must have one dtype. So a complex parameter is kept as a real one, with a last
dimension of 2, and is viewed as complex while it is unsharded, and in `state_dict`.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PARTS = "_inspan_parts"  # on a module: for each complex parameter, the dtype of its parts


class _Slot(NamedTuple):
    owner: nn.Module
    name: str
    dtype: torch.dtype  # of the parts


def fully_shard(module: nn.Module | list[nn.Module], **options: Any) -> Any:
    """As `torch.distributed.fsdp.fully_shard`, for any mix of real and complex parameters."""
    from torch.distributed import fsdp

    roots = module if isinstance(module, list) else [module]
    ignored = options.get("ignored_params") or set()
    slots = [
        slot for slot in _complex_slots(roots) if slot.owner._parameters[slot.name] not in ignored
    ]
    originals = [slot.owner._parameters[slot.name] for slot in slots]
    classes: dict[nn.Module, Any] = {slot.owner: type(slot.owner) for slot in slots}
    _make_real(slots)
    for owner, kind in classes.items():
        owner.__class__ = _showing_complex(kind)
    try:
        sharded = fsdp.fully_shard(module, **options)
    except Exception:
        for slot, original in zip(slots, originals, strict=True):
            slot.owner._parameters[slot.name], slot.owner.__class__ = original, classes[slot.owner]
        raise
    for slot in slots:
        vars(slot.owner).setdefault(_PARTS, {})[slot.name] = slot.dtype
        _convert_state_dict(slot)
    return sharded


def _complex_slots(roots: Sequence[nn.Module]) -> Iterator[_Slot]:
    for owner in dict.fromkeys(each for root in roots for each in root.modules()):
        for name, parameter in owner._parameters.items():
            if parameter is not None and parameter.is_complex():
                if not parameter.dim():
                    raise ValueError(
                        f"FSDP2 cannot shard the scalar {name!r}. Give it one dimension."
                    )
                yield _Slot(owner, name, parameter.dtype.to_real())


def _make_real(slots: list[_Slot]) -> None:
    made: dict[Any, nn.Parameter] = {}  # tied parameters stay tied
    for owner, name, _ in slots:
        original: Any = owner._parameters[name]
        if original not in made:
            parts = torch.view_as_real(original.detach().resolve_conj().contiguous())
            made[original] = nn.Parameter(parts, original.requires_grad)
        owner._parameters[name] = made[original]


@cache
def _showing_complex(kind: Any) -> Any:
    """A subclass whose attributes are complex while they are whole. FSDP2 reads only shards."""
    from torch.distributed.tensor import DTensor

    def get(self: nn.Module, name: str) -> Any:
        value, dtype = kind.__getattr__(self, name), vars(self).get(_PARTS, {}).get(name)
        if dtype is None or isinstance(value, DTensor):
            return value
        return torch.view_as_complex(value.to(dtype))

    @torch.no_grad()
    def reset_parameters(self: nn.Module, *arguments: Any, **options: Any) -> None:
        """Initialisers read a weight's shape, so they must not see the last dimension."""
        names = vars(self).get(_PARTS, {})
        vars(self).update({name: _converted(kind.__getattr__(self, name)) for name in names})
        try:
            kind.reset_parameters(self, *arguments, **options)
        finally:
            for name in names:
                del vars(self)[name]

    resets = {"reset_parameters": reset_parameters} if hasattr(kind, "reset_parameters") else {}
    return type(kind.__name__, (kind,), {"__getattr__": get, **resets})


def _convert_state_dict(slot: _Slot) -> None:
    def convert(
        to_complex: bool, module: nn.Module, state: dict[str, Any], prefix: str, *_: object
    ) -> None:
        tensor = state.get(prefix + slot.name)
        if tensor is not None and tensor.is_complex() != to_complex:
            state[prefix + slot.name] = _converted(tensor)

    slot.owner.register_state_dict_post_hook(partial(convert, True))
    slot.owner.register_load_state_dict_pre_hook(partial(convert, False))


def _converted(tensor: Tensor) -> Tensor:
    """A view as complex if it is real, and the other way round."""
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        is_complex = tensor.is_complex()
        return (
            torch.view_as_real(tensor.resolve_conj())
            if is_complex
            else torch.view_as_complex(tensor)
        )
    shape = torch.Size((*tensor.shape, 2) if tensor.is_complex() else tensor.shape[:-1])
    stride = torch.empty(shape, device="meta").stride()
    local = _converted(tensor.to_local())
    return DTensor.from_local(
        local, tensor.device_mesh, tensor.placements, shape=shape, stride=stride
    )
