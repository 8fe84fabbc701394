"""The two protocols that engines split their work against."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar, runtime_checkable

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Group(Protocol):
    """One member's view of its team inside `Team.run`.

    All members make the same calls in the same order. The collectives work in place, on any dtype
    and any view. `op` is "sum", "prod", "min", "max", "avg", "band", "bor" or "bxor".
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        """Replaces `tensor` by the reduction of all members' tensors."""

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        """Replaces `tensor` by that of rank `src`."""

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        """Fills the `size` equal parts of `output` with each member's `input`."""

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str = "sum") -> None:
        """Fills `output` with the reduction of part `rank` of each member's `input`."""

    def all_to_all(self, output: torch.Tensor, input: torch.Tensor) -> None:
        """Fills part r of `output` with part `rank` of the `input` of rank r.

        If both are one contiguous tensor on every member, only a bounded buffer is needed.
        """


@runtime_checkable
class Team(Protocol):
    """Members that share work, each on its own device."""

    @property
    def size(self) -> int:
        """The number of members."""

    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Calls `fn(item, device)` on whichever member is free. Results keep the items' order."""

    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        """Calls `fn(group)` on all members at once. Results are in the order of the ranks."""
