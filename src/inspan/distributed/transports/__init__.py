"""The libraries that move bytes, behind one protocol for collectives and one for p2p messages."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

# From 2.14, torch has several implementations of NCCL, each under a name of its own.
GPU_BACKENDS = dict.fromkeys(["nccl", "nccl2", "nccl-lazy", "nccl-legacy"], "cuda")
GPU_BACKENDS["xccl"] = "xpu"
FOREVER = timedelta(days=3650)
TAGS_PER_BAND = 1 << 24
WORD_DTYPES = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})


def host_identity() -> str:
    """Equal for processes that share a loopback interface.

    The host name alone is not enough, since cloned hosts and containers can share it.
    """
    marks = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        marks.append(str(Path("/proc/self/ns/net").readlink()))
    return " ".join(marks)


def add_in_order(parts: Sequence[Tensor] | Tensor, total: Tensor) -> None:
    """Ranks that each add the same parts end with the same bits, whatever their processors.

    Like a library's writes, those through `data` leave the tensor's version as it is.
    """
    first, *others = parts
    total = total.data.copy_(first)
    for part in others:
        total.add_(part)


class Transport(Protocol):
    """One group's collectives. On the host they block, and on a GPU they are stream-ordered.

    Tensors are flat and contiguous, and do not overlap. Sums take a dtype in `summable`, and all
    other calls take bytes.
    """

    name: str
    rank: int
    size: int
    on_host: bool
    summable: frozenset[torch.dtype]
    rider_bytes: int  # the largest sum that is quicker in the call check's round than in its own

    def sum(self, tensor: Tensor) -> None: ...

    def sum_scatter(self, output: Tensor, input: Tensor) -> None: ...

    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None: ...


class HostTransport(ABC):
    """A `Transport` for host memory. It also carries the signatures for the call check.

    16-bit floats are not `summable`, since libraries round them at every step, or worse.
    """

    name: str
    rank: int
    size: int
    on_host = True
    summable = WORD_DTYPES
    rider_bytes = 0

    @abstractmethod
    def sum(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    @abstractmethod
    def all_gather(self, output: Tensor, input: Tensor) -> None: ...

    @abstractmethod
    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None: ...

    @abstractmethod
    def gather_bytes(self, record: bytes, timeout: timedelta | None = None) -> bytes:
        """All-gathers records of equal length, and returns them concatenated."""

    @abstractmethod
    def abort(self) -> None:
        """Makes the other ranks' calls fail, after this rank's has. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connections, once no call is in flight."""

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


class Request(Protocol):
    """A send or a receive that has been posted."""

    def wait(self, timeout: timedelta) -> int | None:
        """Returns the source rank, if this is a receive."""


class P2PTransport(Protocol):
    """Point-to-point messages of bytes within a group, which keep their order for each tag.

    Tags come in three bands of `TAGS_PER_BAND`: unchecked messages, headers and bodies. The first
    two hold the user's tag. The last holds a serial number, which wraps sooner in a library that
    has fewer tags.
    """

    def send(self, tensor: Tensor, peer: int, tag: int) -> Request: ...

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Request: ...
