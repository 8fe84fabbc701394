"""The libraries that torch brings: Gloo on the host, and NCCL or XCCL on GPUs."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import PrefixStore, ProcessGroup

from inspan.distributed.transports import (
    TAGS_PER_BAND,
    WORD_DTYPES,
    HostTransport,
    add_in_order,
    shared_memory,
)

_GRACE_SECONDS = 10.0
_MAX_ONE_ROUND_BYTES = 256 << 10  # beyond this, Gloo's ring of several rounds sends much less


class GlooTransport(HostTransport):
    """Gloo, on connections of its own, so that its calls need no ordering against torch's."""

    name = "gloo"
    rider_bytes = 240

    def __init__(self, group: ProcessGroup, timeout: timedelta) -> None:
        self.rank, self.size = group.rank(), group.size()
        # A store's client serves one thread at a time, and other groups may be connecting too.
        store = PrefixStore("inspan", group.get_group_store().clone())  # type: ignore[attr-defined]
        self._gloo: Any = torch_distributed.ProcessGroupGloo(store, self.rank, self.size, timeout)

    def sum(self, tensor: Tensor) -> None:
        if self.size * tensor.nbytes > _MAX_ONE_ROUND_BYTES:
            self._gloo.allreduce([tensor]).wait()
            return
        parts = torch.empty_like(copies := tensor.repeat(self.size))
        self._gloo.alltoall_base(parts, copies, [], []).wait()
        add_in_order(parts.view(self.size, -1), tensor)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._gloo.broadcast(tensor, root).wait()

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._gloo.allgather(list(output.view(self.size, -1)), input).wait()

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None:
        self._gloo.alltoall_base(output, input, list(output_sizes), list(input_sizes)).wait()

    def gather_bytes(self, record: bytes, timeout: timedelta | None = None) -> bytes:
        """An all-to-all, which takes one round and lets every rank see a dead peer at once."""
        copies = torch.frombuffer(bytearray(record * self.size), dtype=torch.uint8)
        records = torch.empty_like(copies)
        limit = () if timeout is None else (timeout,)
        self._gloo.alltoall_base(records, copies, [], [], *limit).wait()
        return records.numpy().tobytes()

    def abort(self) -> None:
        self._gloo = None

    def close(self) -> None:
        self._gloo = None


def connect_gloo(group: ProcessGroup, timeout: timedelta) -> HostTransport:
    """Gloo sends through TCP even within a host, so there it only introduces the ranks."""
    return shared_memory.upgraded(GlooTransport(group, timeout), timeout)


class GpuTransport:
    """NCCL or XCCL, through torch's own process group."""

    on_host = False
    summable = WORD_DTYPES | {torch.int8, torch.uint8, torch.float16, torch.bfloat16}
    rider_bytes = 0

    def __init__(self, group: ProcessGroup, name: str, kind: str) -> None:
        self.name, self.rank, self.size = name, group.rank(), group.size()
        self._group, self._kind = weakref.ref(group), kind
        self.has_summed = False  # Torch connects the ranks only at their first call.

    def sum(self, tensor: Tensor) -> None:
        torch_distributed.all_reduce(tensor, group=self._group())
        self.has_summed = True

    def sum_scatter(self, output: Tensor, input: Tensor) -> None:
        _renamed("reduce_scatter_single", "reduce_scatter_tensor")(
            output, input, group=self._group()
        )

    def broadcast(self, tensor: Tensor, root: int) -> None:
        torch_distributed.broadcast(tensor, group=self._group(), group_src=root)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        _renamed("all_gather_single", "all_gather_into_tensor")(output, input, group=self._group())

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None:
        sizes = list(output_sizes), list(input_sizes)
        torch_distributed.all_to_all_single(output, input, *sizes, group=self._group())

    def abort(self) -> None:
        """Stops torch's own calls on this group too.

        Earlier calls get some time to end, or their results would be wrong. It is limited, since
        they may be waiting for a rank that has died.
        """
        module = torch.get_device_module(self._kind)

        def synchronize(device: object) -> None:
            with suppress(RuntimeError):  # the GPU itself may be what failed
                module.synchronize(device)

        waiter = threading.Thread(target=synchronize, args=[module.current_device()], daemon=True)
        waiter.start()
        waiter.join(_GRACE_SECONDS)
        if group := self._group():
            group.abort()


class TorchP2PTransport:
    """Sends over torch's group, since new connections would need every rank to take part."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = weakref.ref(group)

    def send(self, tensor: Tensor, peer: int, tag: int) -> "_Request":
        return _Request(torch_distributed.isend(tensor, None, self._group(), tag, peer), None)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> "_Request":
        work = torch_distributed.irecv(tensor, None, self._group(), tag, peer)
        return _Request(work, peer, from_anyone=peer is None)

    def interrupt(self) -> None:
        """Ends all receives with an error. Gloo does that when any one of them times out."""
        if group := self._group():
            with suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                group.recv_anysource([nothing], 3 * TAGS_PER_BAND).wait(timedelta(milliseconds=1))


class _Request:
    def __init__(self, work: Any, source: int | None, from_anyone: bool = False) -> None:
        self._work, self._source, self._from_anyone = work, source, from_anyone

    def wait(self, timeout: timedelta) -> int | None:
        self._work.wait(timeout)
        return self._work._source_rank() if self._from_anyone else self._source


def _renamed(since_2_13: str, before: str) -> Any:
    return getattr(torch_distributed, since_2_13, None) or getattr(torch_distributed, before)
