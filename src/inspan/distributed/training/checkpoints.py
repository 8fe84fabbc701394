"""Checkpoints of a sharded model in the layout of a plain one, through torch's own functions.

The model's `state_dict` has hooks for that. Torch has none for the places here, so `install`
wraps them. Each wrapper acts only on a shard in a `StoredForm`, or on a pair of a real and a
complex tensor that torch would refuse.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint import state_dict as torchs
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from inspan.distributed.training.stored_form import StoredForm, toggle_complex


@cache
def install() -> None:
    _call_after(Optimizer, "add_param_group", lambda it: _hook_optimizer(it, it.param_groups[-1:]))
    _call_after(Optimizer, "__setstate__", _hook_copy)
    _call_after(DefaultLoadPlanner, "set_up_planner", _read_real_parts)
    distribute, get = _state_dict_utils._distribute_tensors, torchs._get_optim_state_dict

    @wraps(distribute)
    def distributing(pairs: dict[str, Any], keys: list[str], *rest: Any, **options: Any) -> None:
        _match_broadcasts(pairs, keys)
        distribute(pairs, keys, *rest, **options)

    @wraps(get)
    def getting(model: Any, optimizers: tuple[Optimizer, ...], *rest: Any) -> Any:
        """An optimizer's own `state_dict` keeps the stored form, as programs for 0.1.0 expect."""
        with ExitStack() as hooks:
            for each in optimizers:
                if _has_shards(each.param_groups):
                    hooks.enter_context(each.register_state_dict_post_hook(_saving_originals, True))
            return get(model, optimizers, *rest)

    _state_dict_utils._distribute_tensors = distributing  # type: ignore[assignment]
    torchs._get_optim_state_dict = getting  # type: ignore[assignment]


def _call_after(kind: type, name: str, addition: Callable[[Any], None]) -> None:
    method = getattr(kind, name)

    @wraps(method)
    def extended(self: Any, *arguments: Any, **options: Any) -> None:
        method(self, *arguments, **options)
        addition(self)

    setattr(kind, name, extended)


def _has_shards(groups: list[dict[str, Any]]) -> bool:
    return any(StoredForm.marked_on(each) for group in groups for each in group["params"])


def _hook_optimizer(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """The hook is needed from the start, since a load would drop the imaginary parts."""
    if _has_shards(groups):
        hooks = optimizer._optimizer_load_state_dict_pre_hooks
        if _loading_originals not in hooks.values():
            optimizer.register_load_state_dict_pre_hook(_loading_originals)


def _hook_copy(optimizer: Optimizer) -> None:
    """A copy has none of the original's hooks. Within a cycle, its groups may still be empty."""
    groups = vars(optimizer).get("param_groups", [])
    _hook_optimizer(optimizer, [group for group in groups if "params" in group])


def _saving_originals(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for shard, form, entries in _states(optimizer, state_dict):
        for key, value in entries.items():
            if isinstance(value, DTensor) and (value.shape, value.dtype) == (
                shard.shape,
                shard.dtype,
            ):
                entries[key] = form.original(value)


def _loading_originals(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """It also takes the stored form, which the optimizer's own `state_dict` gives."""
    for shard, form, entries in _states(optimizer, state_dict):
        present = optimizer.state.get(shard, {})
        for key, value in entries.items():
            # A scalar's moment and a step count differ only in that the first is distributed.
            is_distributed = isinstance(value, DTensor) or isinstance(present.get(key), DTensor)
            if is_distributed and isinstance(value, Tensor) and form.is_original(value):
                entries[key] = form.shard(value, shard)


def _states(
    optimizer: Optimizer, state_dict: dict[str, Any]
) -> Iterator[tuple[Tensor, StoredForm, dict[str, Any]]]:
    """Each marked shard's entries in `state_dict`, in a dict that no one else holds."""
    states = state_dict["state"] = dict(state_dict["state"])
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        for shard, key in zip(group["params"], saved["params"], strict=False):
            if (form := StoredForm.marked_on(shard)) and key in states:
                states[key] = dict(states[key])
                yield shard, form, states[key]


def _match_broadcasts(pairs: dict[str, Any], keys: list[str]) -> None:
    """`broadcast_from_rank0` copies each whole tensor straight into a shard, past the hooks."""
    for key in keys:
        if isinstance(pairs.get(key), tuple):
            shard, whole = pairs[key]
            if _are_parts(shard, whole) or _are_parts(whole, shard):
                pairs[key] = shard, toggle_complex(whole)


def _read_real_parts(planner: DefaultLoadPlanner) -> None:
    """Release 0.1.0 saved the optimizer state as real parts. Those are read into a real view.

    With `full_state_dict`, a target is no `DTensor`. A lazy conjugate has no real view.
    """
    saved = planner.metadata.state_dict_metadata if planner.metadata else {}
    for key, target in planner.state_dict.items():
        if isinstance(target, Tensor) and target.is_complex() and not target.is_conj():
            entry: Any = saved.get(key)
            has_two_parts = getattr(entry, "size", None) == (*target.shape, 2)
            if has_two_parts and entry.properties.dtype.is_floating_point:
                planner.state_dict[key] = toggle_complex(target)


def _are_parts(parts: Tensor, numbers: Tensor) -> bool:
    return numbers.is_complex() and parts.is_floating_point() and parts.shape == (*numbers.shape, 2)
