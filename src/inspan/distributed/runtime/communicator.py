"""Inspan's state for each of torch's process groups, and the path of a call through it."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from inspan.core.devices import HOST
from inspan.core.errors import InspanError
from inspan.core.out_of_memory import is_out_of_memory, raise_if_out_of_memory
from inspan.distributed.errors import CommunicationError, MismatchError
from inspan.distributed.runtime.call_check import (
    CallSignature,
    CheckingTransport,
    compare_signatures,
    refusal,
)
from inspan.distributed.runtime.work import Handle, WorkQueue, on_side_stream
from inspan.distributed.transports import (
    FOREVER,
    GPU_BACKENDS,
    HostTransport,
    P2PTransport,
    Transport,
)
from inspan.distributed.transports.builtin import GpuTransport, TorchP2PTransport, connect_gloo
from inspan.distributed.transports.mpi import MpiTransport

Result = TypeVar("Result")

CHECK_VARIABLE = "INSPAN_CHECK"
DEFAULT_TIMEOUT = timedelta(minutes=10)

_INTERRUPT_SECONDS = 5.0
_FUTURE_SECONDS = 1.0  # It is short, since a thread may instead be waiting for a lost rank.
_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "": None}
_SWITCH |= {"0": False, "false": False, "no": False, "off": False}

_communicators: "weakref.WeakKeyDictionary[ProcessGroup, Communicator]" = (
    weakref.WeakKeyDictionary()
)


class Call(NamedTuple):
    """A collective whose arguments have passed this rank's validation."""

    signature: CallSignature
    perform: Callable[[Any], object]  # takes a `Transport`
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()
    is_always_checked: bool = False
    timeout: timedelta | None = None


class Communicator:
    """A process group's transports, work queues, call check and failure state.

    `backend` is None for a group that torch alone made. With the back end "inspan", programs see
    `front`, whose methods lead here, and `group` only carries Inspan's own calls of torch.
    """

    def __init__(
        self,
        group: ProcessGroup,
        check: bool | None,
        timeout: timedelta,
        connect: Callable[[ProcessGroup, timedelta], HostTransport] = connect_gloo,
        backend: str | None = None,
        front: ProcessGroup | None = None,
    ) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.ranks = torch_distributed.get_process_group_ranks(group)
        self.backend, self.check, self._timeout = backend, check_setting(check), timeout
        # Torch changes a group's timeout by writing to the options of its back ends.
        self._options = _options_of(group) if front else None
        self.p2p: P2PTransport = TorchP2PTransport(group)
        self.send_queues: dict[object, WorkQueue] = {}
        self.recv_queues: dict[object, WorkQueue] = {}
        self.message_numbers = itertools.count()
        config = dict(
            pair.split(":") for pair in torch_distributed.get_backend_config(group).split(",")
        )
        self.gpu_transports = {
            kind: GpuTransport(group, name, kind)
            for kind, name in config.items()
            if name in GPU_BACKENDS
        }
        self.group, self._connect = weakref.ref(group), connect
        self._host: Any = None
        self._queue = WorkQueue()
        self._failure: str | None = None
        self._begun = 0  # the number of collectives so far
        self._checked_threads: set[int] = set()  # see `forcing_checks`
        self._on_host = threading.Lock()  # a host transport serves one thread at a time
        _communicators[front or group] = self

    def host(self) -> Any:
        """The `HostTransport`. All ranks connect together, at their first collective."""
        if self._host is None:
            self._host = self._connect(self.group(), self.timeout)  # type: ignore[arg-type]
        return self._host

    @property
    def timeout(self) -> timedelta:
        return getattr(self._options, "_timeout", self._timeout)

    @property
    def checks_all(self) -> bool:
        """Whether this thread's collectives are compared on GPUs too."""
        return bool(self.check) or threading.get_ident() in self._checked_threads

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextmanager
    def forcing_checks(self) -> Iterator[None]:
        """Checks the collectives that this thread begins in the block, whatever `check` is.

        Calls that are already in flight keep their setting.
        """
        outer = self._checked_threads
        self._checked_threads = outer | {threading.get_ident()}
        try:
            yield
        finally:
            self._checked_threads = outer

    def check_call(self, signature: CallSignature) -> None:
        """A barrier that raises `MismatchError` unless the ranks' signatures match."""
        self.run(Call(signature, _nothing, is_always_checked=True), False)

    def run(self, call: Call, async_op: bool) -> Handle | None:
        self._begun += 1
        tensors = call.outputs or call.inputs
        device = tensors[0].device if tensors else HOST
        gpu = self.gpu_transports.get(device.type) if self.gpu_transports else None
        is_checked = call.is_always_checked or self._checks(on_gpu=gpu is not None)
        activity = call.signature.common
        # A GPU call's check runs on this thread, even if the call is asynchronous.
        uses_host_now = is_checked if gpu else not async_op
        if uses_host_now:
            self.guarded(activity, self._queue.drain)
        if not async_op:
            self._perform(call, gpu, is_checked)
            return None
        job = partial(self._perform, call, gpu, is_checked)
        if gpu is None:
            return self.guarded(activity, self._queue.submit, job, call.outputs, device)
        handle = self.guarded(activity, on_side_stream, job, call.inputs, call.outputs, id(self))
        if error := handle.exception():  # the job has run, and nobody may wait for its handle
            raise error
        return handle

    def start_in_torch(
        self, signature: CallSignature, start: Callable[..., Result], *arguments: Any
    ) -> Result:
        """As `run`, for a call that is one transfer, which torch's own group makes as it is.

        The signature names the transport. Another rank may `run` the same call, as it does if its
        tensor is a view.
        """
        self._begun += 1
        if self.checks_all:
            self.guarded(signature.common, self._compare, signature)
        return self.guarded(signature.common, start, *arguments)

    def refuse(self, name: str, error: Exception, arguments: Sequence[Any]) -> None:
        """Keeps the other ranks from pairing their call with this rank's next one.

        Where nobody compares calls, bad arguments are left to the program, as they are in torch:
        its ranks may all have caught the same error.
        """
        if self._checks(self._is_on_gpu(arguments)):
            self.announce_refusal(name, error)
        elif not isinstance(error, TypeError | ValueError):
            self.fail(name)

    def announce_refusal(self, name: str, error: Exception) -> None:
        """A rank that ran out of memory keeps its own error."""
        with suppress(*[MismatchError] * is_out_of_memory(error)):
            self.check_call(refusal(name, error))

    @contextmanager
    def refusing(self, name: str, arguments: Sequence[Any]) -> Iterator[None]:
        """Wraps a call that has work of its own before its collectives, or between them."""
        begun = self._begun
        try:
            yield
        except Exception as error:
            if self._begun == begun or not self._checks(self._is_on_gpu(arguments)):
                self.refuse(name, error, arguments)
            raise_if_out_of_memory(error)
            raise

    def guarded(self, activity: str, job: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `job`, and marks the group as unusable if it fails.

        The ranks are then out of step, so a further call could pair with the wrong one.
        """
        if self._failure:
            raise CommunicationError(f"This group can no longer be used: {self._failure}")
        try:
            return job(*arguments)
        except BaseException as error:
            if isinstance(error, InspanError) and not is_out_of_memory(error):
                raise
            self.fail(activity)
            raise_if_out_of_memory(error)
            if is_out_of_memory(error) or not isinstance(
                error, RuntimeError | TimeoutError | ConnectionError
            ):
                raise
            raise CommunicationError(
                f"{self._failure} Another rank may have died, or not have made this call within "
                f"the timeout of {self.timeout.total_seconds():g} s. The cause: {error}"
            ) from error

    def fail(self, activity: str) -> None:
        """Makes the group refuse all further calls, here and on the other ranks."""
        if not self._failure:
            self._failure = f"{activity} failed on rank {self.rank} of {self.size}."
            for transport in filter(None, (self._host, *self.gpu_transports.values())):
                transport.abort()

    def close(self, is_last: bool) -> None:
        """Completes the calls in flight, except receives, whose message may never come."""
        try:
            if not self._failure:
                for queue in self._queue, *self.send_queues.values():
                    queue.drain(self.timeout.total_seconds())
            if self._host and not self._failure:
                if is_last and self.check is not False and isinstance(self._host, MpiTransport):
                    self._host.leave(
                        lambda transport: compare_signatures(
                            transport, CallSignature("the end of its work"), FOREVER
                        )
                    )
                self._host.close()
        finally:
            self._failure = "it was destroyed."
            self._end_receives()
            self.await_futures()

    def await_futures(self) -> None:
        """A thread that is completing a future as the interpreter ends would abort the process."""
        deadline = time.monotonic() + _FUTURE_SECONDS
        for queue in self._queue, *self.send_queues.values(), *self.recv_queues.values():
            queue.join(deadline - time.monotonic())

    def _end_receives(self) -> None:
        """A thread that woke inside Gloo while the interpreter ends would abort the process."""
        waiting = [queue for queue in self.recv_queues.values() if not queue.is_idle]
        if waiting and isinstance(self.p2p, TorchP2PTransport):
            self.p2p.interrupt()
            for queue in waiting:
                queue.join(_INTERRUPT_SECONDS)

    def _checks(self, on_gpu: bool) -> bool:
        return (self.check is None and not on_gpu) or self.checks_all

    def _is_on_gpu(self, arguments: Sequence[Any]) -> bool:
        lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
        kinds = {item.device.type for each in lists for item in each if isinstance(item, Tensor)}
        return bool(self.gpu_transports) and kinds != {"cpu"}

    def _compare(self, signature: CallSignature) -> None:
        self._queue.drain()
        with self._on_host:
            compare_signatures(self.host(), signature, self.timeout)

    def _perform(self, call: Call, gpu: GpuTransport | None, is_checked: bool) -> None:
        with self._on_host if is_checked or gpu is None else nullcontext():
            refused = self.guarded(call.signature.common, self._attempt, call, gpu, is_checked)
        if refused:
            raise_if_out_of_memory(refused)
            raise refused

    def _attempt(self, call: Call, gpu: GpuTransport | None, is_checked: bool) -> Exception | None:
        """Returns an error if it came so early that the other ranks could be told in the check."""
        transport = gpu or self.host()
        if not is_checked:
            call.perform(transport)
            return None
        signature = call.signature.over(gpu.name) if gpu else call.signature
        check = partial(compare_signatures, self.host(), signature, call.timeout or self.timeout)
        checking = CheckingTransport(transport, check)
        try:
            call.perform(checking)
        except Exception as error:
            if checking.has_begun:
                raise
            with suppress(MismatchError):
                compare_signatures(self.host(), refusal(call.signature.common, error))
            return error
        checking.begin()  # for a call that has moved nothing
        return None


def communicator_of(group: ProcessGroup | None) -> Communicator | None:
    """None if this rank is not in the group. A group that torch made gets one at first use."""
    if group is None:
        group = torch_distributed.group.WORLD
        if group is None:
            raise RuntimeError("There is no group yet. Call inspan.distributed.init() first.")
    if not isinstance(group, ProcessGroup):
        if group == torch_distributed.GroupMember.NON_GROUP_MEMBER:
            return None
        raise TypeError(f"Expected a group from new_group, or None, but got {group!r}.")
    if known := _communicators.get(group):
        return known
    if group not in torch_distributed.distributed_c10d._world.pg_map:
        raise ValueError("This group has been destroyed.")
    world = _communicators.get(torch_distributed.group.WORLD)  # type: ignore[arg-type]
    timeout = getattr(_options_of(group), "_timeout", DEFAULT_TIMEOUT)
    return Communicator(group, world.check if world else None, timeout)


def close(group: ProcessGroup | None) -> None:
    """Closes the communicator of `group`, or for None those of all groups."""
    for each in list(_communicators)[::-1] if group is None else [group]:
        if communicator := _communicators.pop(each, None):
            communicator.close(is_last=each is torch_distributed.group.WORLD)


def await_futures() -> None:
    """For a program that ends without closing its communicators."""
    for communicator in list(_communicators.values()):
        communicator.await_futures()


def _options_of(group: ProcessGroup) -> object:
    return getattr(group._get_backend(group._device_types[0]), "options", None)


def check_setting(check: bool | None) -> bool | None:
    """`check` if it is given, or else the value of $INSPAN_CHECK."""
    if check is not None:
        return check
    text = os.environ.get(CHECK_VARIABLE, "")
    if text.strip().lower() not in _SWITCH:
        raise ValueError(f"Expected ${CHECK_VARIABLE} to be 1 or 0, but it is {text!r}.")
    return _SWITCH[text.strip().lower()]


def _nothing(transport: Transport) -> None:
    """The body of a call that only compares signatures."""
