"""Inspan's state for each of torch's process groups, and the path of a call through it."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from inspan.core.devices import HOST
from inspan.core.errors import InspanError
from inspan.core.out_of_memory import (
    is_out_of_memory,
    raise_if_out_of_memory,
    reports_out_of_memory,
)
from inspan.distributed.errors import CommunicationError, MismatchError
from inspan.distributed.runtime.call_check import CallSignature, compare_signatures
from inspan.distributed.runtime.work import Handle, WorkQueue, on_side_stream
from inspan.distributed.transports import (
    FOREVER,
    GPU_BACKENDS,
    HostTransport,
    P2PTransport,
    Transport,
)
from inspan.distributed.transports.builtin import GlooTransport, GpuTransport, TorchP2PTransport
from inspan.distributed.transports.mpi import MpiTransport

Result = TypeVar("Result")

CHECK_VARIABLE = "INSPAN_CHECK"
DEFAULT_TIMEOUT = timedelta(minutes=10)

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
    """A process group's transports, work queues, call check and failure state."""

    def __init__(
        self,
        group: ProcessGroup,
        check: bool | None,
        timeout: timedelta,
        connect: Callable[[ProcessGroup, timedelta], HostTransport] = GlooTransport,
    ) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.ranks = torch_distributed.get_process_group_ranks(group)
        self.check, self.timeout = check_setting(check), timeout
        self.p2p: P2PTransport = TorchP2PTransport(group)
        self.send_queues: dict[object, WorkQueue] = {}
        self.recv_queues: dict[object, WorkQueue] = {}
        self.message_numbers = itertools.count()
        config = dict(
            pair.split(":") for pair in torch_distributed.get_backend_config(group).split(",")
        )
        self.gpu_transports = {
            kind: GpuTransport(group, name) for kind, name in config.items() if name in GPU_BACKENDS
        }
        self._group, self._connect = weakref.ref(group), connect
        self._host: Any = None
        self._queue = WorkQueue()
        self._failure: str | None = None
        self._begun = 0  # the number of collectives so far
        self._checked_threads: set[int] = set()  # see `forcing_checks`
        _communicators[group] = self

    def host(self) -> Any:
        """The `HostTransport`. All ranks connect together, at their first collective."""
        if self._host is None:
            self._host = self._connect(self._group(), self.timeout)  # type: ignore[arg-type]
        return self._host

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
        if self._checked_threads and self.checks_all:
            call = call._replace(is_always_checked=True)
        tensors = call.outputs or call.inputs
        device = tensors[0].device if tensors else HOST
        if transport := self.gpu_transports.get(device.type):
            if self.checks_all:
                self.check_call(_with_transport(call.signature, transport))
            job = partial(call.perform, transport)
            if async_op:
                return on_side_stream(job, call.inputs, call.outputs)
            reports_out_of_memory(job)()
        elif async_op:
            job = partial(self.guarded, call.signature.common, self._perform_on_host, call)
            return self._queue.submit(job, call.outputs, device)
        else:
            self._queue.drain()
            self.guarded(call.signature.common, self._perform_on_host, call)
        return None

    def refuse(self, name: str, error: Exception, arguments: Sequence[Any]) -> None:
        """Tells the other ranks that this one cannot make a call, if such calls are checked.

        Otherwise they would pair their call with this rank's next one.
        """
        lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
        kinds = {item.device.type for each in lists for item in each if isinstance(item, Tensor)}
        is_on_gpu = bool(self.gpu_transports) and kinds != {"cpu"}
        if self.checks_all or (self.check is None and not is_on_gpu):
            self.announce_refusal(name, error)

    def announce_refusal(self, name: str, error: Exception) -> None:
        if not is_out_of_memory(error):
            self.check_call(CallSignature(f"{name}, refused", f": {error}"))
            return
        # This rank keeps its own error. The allocator's message is not sent, since the others
        # would take it for a sign that they had run out of memory themselves.
        with suppress(MismatchError):
            self.check_call(CallSignature(f"{name}, refused", ": it ran out of memory"))

    @contextmanager
    def refusing(self, name: str, arguments: Sequence[Any]) -> Iterator[None]:
        """Wraps the preparation of a collective, and calls `refuse` if it fails before the call."""
        begun = self._begun
        try:
            yield
        except Exception as error:
            if self._begun == begun:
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
            self._failure = f"{activity} failed on rank {self.rank} of {self.size}."
            if isinstance(self._host, GlooTransport):
                GlooTransport.close(self._host)
            raise_if_out_of_memory(error)
            if is_out_of_memory(error) or not isinstance(error, RuntimeError | TimeoutError):
                raise
            raise CommunicationError(
                f"{self._failure} Another rank may have died, or not have made this call within "
                f"the timeout of {self.timeout.total_seconds():g} s. The cause: {error}"
            ) from error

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

    def _perform_on_host(self, call: Call) -> None:
        transport = self.host()
        if self.check is not False or call.is_always_checked:
            compare_signatures(transport, call.signature, call.timeout)
        call.perform(transport)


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
    return Communicator(group, world.check if world else None, _timeout_of(group))


def close(group: ProcessGroup | None) -> None:
    """Closes the communicator of `group`, or for None those of all groups."""
    for each in list(_communicators)[::-1] if group is None else [group]:
        if communicator := _communicators.pop(each, None):
            communicator.close(is_last=each is torch_distributed.group.WORLD)


def _timeout_of(group: ProcessGroup) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", DEFAULT_TIMEOUT)


def check_setting(check: bool | None) -> bool | None:
    """`check` if it is given, or else the value of $INSPAN_CHECK."""
    if check is not None:
        return check
    text = os.environ.get(CHECK_VARIABLE, "")
    if text.strip().lower() not in _SWITCH:
        raise ValueError(f"Expected ${CHECK_VARIABLE} to be 1 or 0, but it is {text!r}.")
    return _SWITCH[text.strip().lower()]


def _with_transport(signature: CallSignature, transport: Transport) -> CallSignature:
    return signature._replace(common=f"{signature.common} over {transport.name}")


def _nothing(transport: Transport) -> None:
    """The body of a call that only compares signatures."""
