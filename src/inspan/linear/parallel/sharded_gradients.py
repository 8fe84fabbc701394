"""Sharded gradients whose norms and overflow checks cover all ranks.

Each rank holds only a shard. With local norms and checks, ranks would clip by different factors or
skip different steps, and their replicated parameters would drift apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.linear.parallel.members import Members


class ShardedGradient(Tensor):
    """The `.grad` of one rank's shard. Everything computed from it is a plain tensor."""

    members: Members

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _OVER_ALL_RANKS.get(func, func)(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _Marker:
    def __init__(self, members: Members) -> None:
        self._members = members

    def __call__(self, part: Tensor) -> None:
        if type(part.grad) is Tensor:
            gradient = part.grad.as_subclass(ShardedGradient)
            gradient.members = self._members
            part.grad = gradient


def mark_gradient(part: Tensor, members: Members) -> None:
    """Makes `part.grad` a `ShardedGradient` from the next backward pass on."""
    hooks = part._post_accumulate_grad_hooks or {}
    if part.requires_grad and part.is_leaf and _Marker not in map(type, hooks.values()):
        part.register_post_accumulate_grad_hook(_Marker(members))


def _global_norm(gradient: Tensor, norm: Tensor, order: float) -> Tensor:
    if not isinstance(gradient, ShardedGradient):
        return norm
    norms = gradient.members.all_gather("a gradient's norm", norm)
    total: Tensor = norms.sum(0) if order == 0 else torch.linalg.vector_norm(norms, order, dim=0)
    return total


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, *more: Any, **options: Any) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, ord, dim, *more, **options)
    return _global_norm(x, norm, ord) if dim is None else norm


def _foreach_norm(gradients: Sequence[Tensor], ord: float = 2, **options: Any) -> list[Tensor]:
    norms = torch._foreach_norm(list(gradients), ord, **options)
    return [_global_norm(*pair, ord) for pair in zip(gradients, norms, strict=True)]


def _unscale(gradients: list[Tensor], has_overflow: Tensor, inverse_scale: Tensor) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, has_overflow, inverse_scale)
    teams = {id(g.members.team): g.members for g in gradients if isinstance(g, ShardedGradient)}
    for members in teams.values():
        has_overflow.copy_(members.all_gather("a check for overflow", has_overflow).amax(0))


_OVER_ALL_RANKS: dict[Any, Callable[..., Any]] = {
    torch.linalg.vector_norm: _vector_norm,
    torch._foreach_norm: _foreach_norm,
    torch._amp_foreach_non_finite_check_and_unscale_: _unscale,
}
