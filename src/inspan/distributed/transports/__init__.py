"""The libraries that move bytes, behind one protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

import torch
from torch import Tensor

FOREVER = timedelta(days=3650)
TAGS_PER_BAND = 1 << 24
WORD_DTYPES = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})


class Transport(Protocol):
    """One group's collectives. They block, or on a GPU, keep the order of the current stream.

    Tensors are flat and contiguous, and do not overlap. All but those of sums are bytes.
    """

    name: str
    rank: int
    size: int
    on_host: bool
    summable: frozenset[torch.dtype]

    def sum(self, tensor: Tensor) -> None: ...

    def sum_scatter(self, output: Tensor, input: Tensor) -> None: ...

    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None: ...


class HostTransport(ABC):
    """A `Transport` in the host's memory. It also carries what ranks tell each other of a call.

    Narrow floats are left out of its sums, since libraries round them at every step, or worse.
    """

    rank: int
    size: int
    on_host = True
    summable = WORD_DTYPES

    @abstractmethod
    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None: ...

    @abstractmethod
    def gather_bytes(self, record: bytes, timeout: timedelta | None = None) -> bytes:
        """All ranks' records, which have one length, end to end."""

    @abstractmethod
    def close(self) -> None:
        """After a failure, this is what tells the other ranks."""

    def sum_scatter(self, output: Tensor, input: Tensor) -> None:
        parts, sizes = torch.empty_like(input), [output.nbytes] * self.size
        self.all_to_all(parts.view(torch.uint8), input.view(torch.uint8), sizes, sizes)
        torch.sum(parts.view(self.size, -1), 0, dtype=output.dtype, out=output)

    def gather_text(self, text: str) -> list[str]:
        content = text.encode(errors="replace")
        lengths = memoryview(self.gather_bytes(len(content).to_bytes(8, "little"))).cast("Q")
        width = max(*lengths, 1)
        padded = self.gather_bytes(content.ljust(width))
        return [padded[rank * width :][:length].decode() for rank, length in enumerate(lengths)]


class Transfer(Protocol):
    def wait(self, timeout: timedelta) -> int | None:
        """Gives the source of a message that was received."""


class Post(Protocol):
    """Messages of bytes between two ranks of a group, in order for each tag.

    Tags come in three bands. The first two hold a user's tag. The last holds a serial number,
    which a library with fewer tags may wrap sooner.
    """

    def send(self, tensor: Tensor, peer: int, tag: int) -> Transfer: ...

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Transfer: ...
