"""The two protocols that engines split their work against."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar, runtime_checkable

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class Group(Protocol):
    """One member's view of its team inside `Team.run`.

    All members make the same calls in the same order. The collectives work in place, on any dtype
    and any view.

    Example:
        >>> import inspan, torch
        >>> def gather_ranks(group):
        ...     ranks = torch.empty(group.size, dtype=torch.int64, device=group.device)
        ...     group.all_gather(ranks, torch.tensor([group.rank], device=group.device))
        ...     return ranks.tolist()
        >>> inspan.Pool("cpu,cpu").run(gather_ranks)
        [[0, 1], [0, 1]]
    """

    @property
    def rank(self) -> int:
        """This member's index, from 0."""

    @property
    def size(self) -> int:
        """The number of members."""

    @property
    def device(self) -> torch.device:
        """This member's device."""

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> None:
        """Replaces `tensor` by the reduction of all members' tensors.

        Args:
            tensor: The input and the output, of one dtype and shape on all members.
            op: "sum", "prod", "min", "max", "avg", "band", "bor" or "bxor".
        """

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        """Replaces `tensor` by that of rank `src`.

        Args:
            tensor: The input on `src`, and the output on the other members.
            src: The rank that sends.
        """

    def all_gather(self, output: torch.Tensor, input: torch.Tensor) -> None:
        """Concatenates all members' inputs, in rank order.

        Args:
            output: Has `size` times as many elements as `input`.
            input: This member's part.
        """

    def reduce_scatter(self, output: torch.Tensor, input: torch.Tensor, op: str = "sum") -> None:
        """Fills `output` with the reduction of part `rank` of each member's `input`.

        Args:
            output: Has as many elements as one part.
            input: Consists of `size` equal parts.
            op: As for `all_reduce`.
        """

    def all_to_all(self, output: torch.Tensor, input: torch.Tensor) -> None:
        """Fills part r of `output` with part `rank` of the `input` of rank r.

        Args:
            output: Has as many elements as `input`. If both are one contiguous tensor on every
                member, only a bounded buffer is needed.
            input: Consists of `size` equal parts.
        """


@runtime_checkable
class Team(Protocol):
    """Members that share work, each on its own device. Every engine takes one as `devices`.

    `inspan.Pool` is the team of one process's devices, and `inspan.distributed.World` is that of a
    job's ranks.
    """

    @property
    def size(self) -> int:
        """The number of members."""

    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Computes each item on whichever member is free, and returns the results in order.

        Args:
            fn: Is called as `fn(item, device)`.
            items: The independent units of work.
        """

    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        """Runs a function on all members at once, and returns the results in rank order.

        Args:
            fn: Is called as `fn(group)`, and may use the collectives of that `Group`.
        """
