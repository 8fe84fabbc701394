"""MPI, through mpi4py. All calls are non-blocking and polled, to allow timeouts and Ctrl-C."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from inspan.distributed.errors import BackendError, MismatchError
from inspan.distributed.transports import TAGS_PER_BAND, HostTransport

_SPINS = 50  # polls before a wait starts to read the clock and to yield its core
_BUSY_WAIT_SECONDS, _SLEEP_SECONDS = 0.05, 1e-4
_MAX_COUNT = (1 << 31) - 1  # before MPI 4, and so in Open MPI 5, counts and offsets are C ints
_TAG_BANDS = 3
_TYPES = {
    torch.int32: "INT32_T",
    torch.int64: "INT64_T",
    torch.float32: "FLOAT",
    torch.float64: "DOUBLE",
}

_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))  # which Windows lacks
_abandoned: list[object] = []  # MPI may still write to the buffers of a call that was given up


@cache
def library() -> Any:
    """The module `mpi4py.MPI`, initialised at the first call."""
    from mpi4py import MPI

    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    atexit.register(_abort_after_failure)
    return MPI


def _largest_tag() -> int:
    """The standard promises only 32,767. Many clusters' libraries stop below 2²⁴."""
    return int(library().COMM_WORLD.Get_attr(library().TAG_UB))


def _abort_after_failure() -> None:
    """MPI_Finalize would wait for ranks that are waiting for this one."""
    from mpi4py.run import set_abort_status

    if _abandoned or is_crashing():
        set_abort_status(1)


def is_crashing() -> bool:
    """Whether an exception that nothing caught is ending the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def world(timeout: timedelta) -> "MpiTransport":
    """A duplicate of `COMM_WORLD`. Call it only once `mpi_mismatch` has returned None."""
    return MpiTransport(library().COMM_WORLD.Dup(), timeout)


class MpiTransport(HostTransport):
    """A `HostTransport` and a `P2PTransport` on one MPI communicator."""

    name = "mpi"

    def __init__(self, communicator: Any, timeout: timedelta) -> None:
        self._mpi, self._communicator, self._timeout = library(), communicator, timeout
        self._types = {dtype: getattr(self._mpi, name) for dtype, name in _TYPES.items()}
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self._alarms = communicator.Dup()  # see `abort`
        self._band_tags = min((_largest_tag() + 1) // _TAG_BANDS, TAGS_PER_BAND)

    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> "MpiTransport":
        """A transport for some ranks of this one. Only those ranks call it."""
        members = self._communicator.Get_group().Incl(ranks)
        return MpiTransport(self._communicator.Create_group(members), timeout)

    def sum(self, tensor: Tensor) -> None:
        for part in tensor.split(_MAX_COUNT) if tensor.numel() > _MAX_COUNT else [tensor]:
            typed = self._memory(part), self._types[tensor.dtype]
            self._wait(self._communicator.Iallreduce(self._mpi.IN_PLACE, typed), tensor)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._wait(self._communicator.Ibcast(self._bytes(tensor), root), tensor)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        sent = self._bytes(input)
        request = self._communicator.Iallgather(sent, [self._memory(output), *sent[1:]])
        self._wait(request, (output, input))

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None:
        # Alltoallw takes a datatype per peer, so ranks need not agree on which parts are large.
        sent, received = self._parts(input, input_sizes), self._parts(output, output_sizes)
        self._wait(self._communicator.Ialltoallw(sent, received), (output, input))

    def gather_bytes(self, record: bytes, timeout: timedelta | None = None) -> bytes:
        records = bytearray(len(record) * self.size)
        self._wait(
            self._communicator.Iallgather(record, records), records, None, timeout or self._timeout
        )
        return bytes(records)

    def send(self, tensor: Tensor, peer: int, tag: int) -> "_Request":
        request = self._communicator.Isend(self._bytes(tensor), peer, self._tag(tag))
        return _Request(self, request, tensor)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> "_Request":
        source = self._mpi.ANY_SOURCE if peer is None else peer
        request = self._communicator.Irecv(self._bytes(tensor), source, self._tag(tag))
        return _Request(self, request, tensor)

    def leave(self, final_check: Callable[["MpiTransport"], object]) -> None:
        """Runs a last call check. An ending MPI rank keeps its connections, so peers would hang."""
        if not (_abandoned or self._mpi.Is_finalized()):
            try:
                final_check(self)
            except MismatchError as error:
                _abandoned.append(error)
                raise

    def abort(self) -> None:
        """MPI has no connection to close, so ranks that have waited a while look for an alarm."""
        if not self._mpi.Is_finalized():
            peers = set(range(self.size)) - {self.rank}
            _abandoned.append([self._alarms.Isend(b"", peer) for peer in peers])

    def close(self) -> None:
        if self._communicator and not _abandoned and not self._mpi.Is_finalized():
            self._communicator.Free()
            self._alarms.Free()

    def _memory(self, tensor: Tensor) -> Any:
        return self._mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)

    def _bytes(self, tensor: Tensor) -> list[Any]:
        """An mpi4py buffer specification: memory, count and datatype."""
        if tensor.nbytes <= _MAX_COUNT:
            return [self._memory(tensor), tensor.nbytes, self._mpi.BYTE]
        return [self._memory(tensor), 1, _large_datatype(0, tensor.nbytes)]

    def _parts(self, tensor: Tensor, sizes: Sequence[int]) -> list[Any]:
        """The same for `Alltoallw`: memory, and each rank's count, displacement and datatype."""
        starts = [*accumulate(sizes[:-1], initial=0)]
        if tensor.nbytes <= _MAX_COUNT:
            return [self._memory(tensor), sizes, starts, [self._mpi.BYTE] * self.size]
        counts, types = [min(size, 1) for size in sizes], [*map(_large_datatype, starts, sizes)]
        return [self._memory(tensor), counts, [0] * self.size, types]

    def _tag(self, tag: int) -> int:
        band, number = divmod(tag, TAGS_PER_BAND)
        if number >= self._band_tags and band < _TAG_BANDS - 1:
            raise BackendError(
                f"With this MPI library, tags must be under {self._band_tags}, but got {number}. "
                "Use a smaller tag, or the back end 'gloo'."
            )
        return band * self._band_tags + number % self._band_tags

    def _wait(
        self, request: Any, buffers: object, status: Any = None, timeout: timedelta | None = None
    ) -> None:
        """Polls `request` until it completes.

        MPI makes progress only while it is polled, so a data transfer never sleeps. A wait for
        another rank to arrive may, and is the kind that passes a `timeout`.
        """
        try:
            for _ in range(_SPINS):
                if request.Test(status):
                    return
            seconds = (timeout or self._timeout).total_seconds()
            start = time.monotonic()
            while not request.Test(status):
                if (waited := time.monotonic() - start) > seconds:
                    raise TimeoutError(f"MPI had no answer within {seconds:g} s")
                if waited > _BUSY_WAIT_SECONDS and self._alarms.Iprobe():
                    raise ConnectionError("another rank has failed")
                if timeout and waited > _BUSY_WAIT_SECONDS:
                    time.sleep(_SLEEP_SECONDS)
                else:
                    _yield_core()
        except BaseException:
            _abandoned.append((request, buffers))
            raise


@cache
def _large_datatype(start: int, size: int) -> Any:
    """A datatype for a range of bytes whose size or offset does not fit in a C int."""
    byte = library().BYTE
    blocks, rest = divmod(size, _MAX_COUNT)
    block = byte.Create_contiguous(_MAX_COUNT)
    span = library().Datatype.Create_struct(
        [blocks, rest], [start, start + size - rest], [block, byte]
    )
    block.Free()
    return span.Commit()


class _Request:
    def __init__(self, transport: MpiTransport, request: Any, tensor: Tensor) -> None:
        self._transport, self._request, self._tensor = transport, request, tensor

    def wait(self, timeout: timedelta) -> int:
        status = library().Status()
        self._transport._wait(self._request, self._tensor, status, timeout)
        return int(status.Get_source())
