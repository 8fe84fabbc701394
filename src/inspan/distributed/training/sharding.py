"""FSDP2 for modules with complex parameters.

A group of FSDP2 must have one dtype. So a complex parameter is kept as a real one, with a last
dimension of 2, and is viewed as complex in `forward` and in `state_dict`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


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
    _make_real(slots)
    try:
        sharded = fsdp.fully_shard(module, **options)
    except Exception:
        for slot, original in zip(slots, originals, strict=True):
            slot.owner._parameters[slot.name] = original
        raise
    for slot in slots:
        _convert_state_dict(slot)
    # A root may read a child's parameter, and checkpointing may call a child without its root.
    for each in dict.fromkeys([*roots, *(slot.owner for slot in slots)]):
        within = set(each.modules())
        _view_in_forward(each, [slot for slot in slots if slot.owner in within])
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


def _view_in_forward(module: nn.Module, slots: list[_Slot]) -> None:
    """An instance's own attribute hides its parameter from `forward`, but not from FSDP2."""
    shown: list[list[_Slot]] = []

    def show(*_: object) -> None:
        shown.append([slot for slot in slots if slot.name not in vars(slot.owner)])
        for owner, name, dtype in shown[-1]:
            parts: Any = owner._parameters[name]
            vars(owner)[name] = torch.view_as_complex(parts.to(dtype))

    def hide(*_: object) -> None:
        for owner, name, _dtype in shown.pop() if shown else ():
            del vars(owner)[name]

    if slots:
        module.register_forward_pre_hook(show)
        module.register_forward_hook(hide, prepend=True, always_call=True)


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
