"""MPI, through mpi4py. Calls do not block in it, so that they can time out and notice Ctrl-C."""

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
from inspan.distributed.startup.launchers import Launch
from inspan.distributed.transports import TAGS_PER_BAND, HostTransport
from inspan.distributed.transports.mpi_probe import ADVICE

_SPINS = 50  # before a wait starts to read the clock, and to share its core
_EAGER_SECONDS, _NAP_SECONDS = 0.05, 1e-4
_MAX_COUNT = (1 << 31) - 1  # before MPI 4, and so in Open MPI 5, counts and offsets are C ints
_TAG_BANDS = 3
_TYPES = {
    torch.int32: "INT32_T",
    torch.int64: "INT64_T",
    torch.float32: "FLOAT",
    torch.float64: "DOUBLE",
}

_share_core = getattr(os, "sched_yield", partial(time.sleep, 0))  # which Windows lacks
_abandoned: list[object] = []  # MPI may still write to the buffers of a call that was given up


def misfit(launch: Launch) -> str | None:
    """Starts MPI, and tells why it cannot serve this job. A launcher's ranks call this together."""
    library = _library()
    if library.Is_finalized():
        return "the program has finalized MPI"
    rank, size = library.COMM_WORLD.Get_rank(), library.COMM_WORLD.Get_size()
    if rank != launch.rank or launch.size not in (None, size) or size < (launch.local_size or 1):
        whole = f" of {launch.size}" * (launch.size is not None)
        source = "its launcher" if launch.launcher else "the lack of a launcher"
        return (
            f"{source} makes this rank {launch.rank}{whole}, but to "
            f"{library.get_vendor()[0]}, which mpi4py loads, it is {rank} of {size}; {ADVICE}"
        )
    if library.Query_thread() < library.THREAD_MULTIPLE:
        return "MPI was started with less than the MPI_THREAD_MULTIPLE that Inspan needs"
    return None


@cache
def _library() -> Any:
    from mpi4py import MPI

    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    atexit.register(_abort_after_failure)
    return MPI


def _largest_tag() -> int:
    """The standard promises only 32,767. Many clusters' libraries stop below 2²⁴."""
    return int(_library().COMM_WORLD.Get_attr(_library().TAG_UB))


def _abort_after_failure() -> None:
    """MPI_Finalize would wait for ranks that are waiting for this one."""
    from mpi4py.run import set_abort_status

    if _abandoned or is_crashing():
        set_abort_status(1)


def is_crashing() -> bool:
    """Whether an exception that nothing caught is ending the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def world(timeout: timedelta) -> "MpiTransport":
    """Only once `misfit` has found nothing."""
    return MpiTransport(_library().COMM_WORLD.Dup(), timeout)


class MpiTransport(HostTransport):
    """A `Post` too."""

    name = "mpi"

    def __init__(self, communicator: Any, timeout: timedelta) -> None:
        self._mpi, self._communicator, self._timeout = _library(), communicator, timeout
        self._types = {dtype: getattr(self._mpi, name) for dtype, name in _TYPES.items()}
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self._band_tags = min((_largest_tag() + 1) // _TAG_BANDS, TAGS_PER_BAND)

    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> "MpiTransport":
        """Only those ranks call this."""
        members = self._communicator.Get_group().Incl(ranks)
        return MpiTransport(self._communicator.Create_group(members), timeout)

    def sum(self, tensor: Tensor) -> None:
        for part in tensor.split(_MAX_COUNT) if tensor.numel() > _MAX_COUNT else [tensor]:
            typed = self._memory(part), self._types[tensor.dtype]
            self._finish(self._communicator.Iallreduce(self._mpi.IN_PLACE, typed), tensor)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._finish(self._communicator.Ibcast(self._bytes(tensor), root), tensor)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        sent = self._bytes(input)
        request = self._communicator.Iallgather(sent, [self._memory(output), *sent[1:]])
        self._finish(request, (output, input))

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> None:
        # This form takes a type for each part, so ranks need not agree on whose parts are large.
        sent, received = self._parts(input, input_sizes), self._parts(output, output_sizes)
        self._finish(self._communicator.Ialltoallw(sent, received), (output, input))

    def gather_bytes(self, record: bytes, timeout: timedelta | None = None) -> bytes:
        records = bytearray(len(record) * self.size)
        self._finish(
            self._communicator.Iallgather(record, records), records, None, timeout or self._timeout
        )
        return bytes(records)

    def send(self, tensor: Tensor, peer: int, tag: int) -> "_Transfer":
        request = self._communicator.Isend(self._bytes(tensor), peer, self._tag(tag))
        return _Transfer(self, request, tensor)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> "_Transfer":
        source = self._mpi.ANY_SOURCE if peer is None else peer
        request = self._communicator.Irecv(self._bytes(tensor), source, self._tag(tag))
        return _Transfer(self, request, tensor)

    def part(self, farewell: Callable[["MpiTransport"], None]) -> None:
        """A rank that ends keeps its connections open, so it has to tell the others."""
        if not (_abandoned or self._mpi.Is_finalized()):
            try:
                farewell(self)
            except MismatchError as error:
                _abandoned.append(error)
                raise

    def close(self) -> None:
        if self._communicator and not _abandoned and not self._mpi.Is_finalized():
            self._communicator.Free()

    def _memory(self, tensor: Tensor) -> Any:
        return self._mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)

    def _bytes(self, tensor: Tensor) -> list[Any]:
        """The memory, a count and a type."""
        if tensor.nbytes <= _MAX_COUNT:
            return [self._memory(tensor), tensor.nbytes, self._mpi.BYTE]
        return [self._memory(tensor), 1, _span(0, tensor.nbytes)]

    def _parts(self, tensor: Tensor, sizes: Sequence[int]) -> list[Any]:
        """The memory, and each rank's count, offset and type."""
        starts = [*accumulate(sizes[:-1], initial=0)]
        if tensor.nbytes <= _MAX_COUNT:
            return [self._memory(tensor), sizes, starts, [self._mpi.BYTE] * self.size]
        counts, types = [min(size, 1) for size in sizes], [*map(_span, starts, sizes)]
        return [self._memory(tensor), counts, [0] * self.size, types]

    def _tag(self, tag: int) -> int:
        band, number = divmod(tag, TAGS_PER_BAND)
        if number >= self._band_tags and band < _TAG_BANDS - 1:
            raise BackendError(
                f"With this MPI library, tags must be under {self._band_tags}, but got {number}. "
                "Use a smaller tag, or the back end 'gloo'."
            )
        return band * self._band_tags + number % self._band_tags

    def _finish(
        self, request: Any, buffers: object, status: Any = None, timeout: timedelta | None = None
    ) -> None:
        """MPI makes progress only while it is asked. So this naps only in waits for another rank
        to come, which are those with a `timeout` of their own.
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
                if timeout and waited > _EAGER_SECONDS:
                    time.sleep(_NAP_SECONDS)
                else:
                    _share_core()
        except BaseException:
            _abandoned.append((request, buffers))
            raise


@cache
def _span(start: int, size: int) -> Any:
    """One type for more bytes, or further on, than an int can say. It is kept for reuse."""
    byte = _library().BYTE
    blocks, rest = divmod(size, _MAX_COUNT)
    block = byte.Create_contiguous(_MAX_COUNT)
    span = _library().Datatype.Create_struct(
        [blocks, rest], [start, start + size - rest], [block, byte]
    )
    block.Free()
    return span.Commit()


class _Transfer:
    def __init__(self, transport: MpiTransport, request: Any, tensor: Tensor) -> None:
        self._transport, self._request, self._tensor = transport, request, tensor

    def wait(self, timeout: timedelta) -> int:
        status = _library().Status()
        self._transport._finish(self._request, self._tensor, status, timeout)
        return int(status.Get_source())
