"""What Inspan keeps for each of torch's groups, and how a call goes through it."""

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
from inspan.distributed.runtime.call_check import Claim, agree
from inspan.distributed.runtime.work import Handle, Lane, on_side_stream
from inspan.distributed.startup.discovery import GPU_BACKENDS
from inspan.distributed.transports import FOREVER, HostTransport, Post, Transport
from inspan.distributed.transports.builtin import GlooTransport, GpuTransport, TorchPost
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
    """A collective whose arguments are sound as far as this rank can tell."""

    claim: Claim
    perform: Callable[[Any], object]  # with a `Transport`
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()
    is_always_checked: bool = False
    timeout: timedelta | None = None


class Communicator:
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
        self.post: Post = TorchPost(group)
        self.sending: dict[object, Lane] = {}
        self.receiving: dict[object, Lane] = {}
        self.message_numbers = itertools.count()
        config = dict(
            pair.split(":") for pair in torch_distributed.get_backend_config(group).split(",")
        )
        self.on_gpus = {
            kind: GpuTransport(group, name) for kind, name in config.items() if name in GPU_BACKENDS
        }
        self._group, self._connect = weakref.ref(group), connect
        self._host: Any = None
        self._lane = Lane()
        self._failure: str | None = None
        self._begun = 0  # collectives
        self._insisting: set[int] = set()  # threads whose calls are compared, whatever `check` is
        _communicators[group] = self

    def host(self) -> Any:
        """A `HostTransport`. All ranks connect together, at their first collective."""
        if self._host is None:
            self._host = self._connect(self._group(), self.timeout)  # type: ignore[arg-type]
        return self._host

    @property
    def checks_all(self) -> bool:
        """Whether this thread's collectives are compared on GPUs too."""
        return bool(self.check) or threading.get_ident() in self._insisting

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextmanager
    def insisting(self) -> Iterator[None]:
        """Compares the collectives that this thread begins. Those in flight stay as they were."""
        outer = self._insisting
        self._insisting = outer | {threading.get_ident()}
        try:
            yield
        finally:
            self._insisting = outer

    def meet(self, claim: Claim) -> None:
        """Waits for all ranks, and raises unless they claim the same."""
        self.run(Call(claim, _nothing, is_always_checked=True), False)

    def run(self, call: Call, async_op: bool) -> Handle | None:
        self._begun += 1
        if self._insisting and self.checks_all:
            call = call._replace(is_always_checked=True)
        tensors = call.outputs or call.inputs
        device = tensors[0].device if tensors else HOST
        if transport := self.on_gpus.get(device.type):
            if self.checks_all:
                self.meet(_routed(call.claim, transport))
            job = partial(call.perform, transport)
            if async_op:
                return on_side_stream(job, call.inputs, call.outputs)
            reports_out_of_memory(job)()
        elif async_op:
            job = partial(self.guarded, call.claim.common, self._perform_on_host, call)
            return self._lane.submit(job, call.outputs, device)
        else:
            self._lane.drain()
            self.guarded(call.claim.common, self._perform_on_host, call)
        return None

    def refuse(self, name: str, error: Exception, arguments: Sequence[Any]) -> None:
        """Tells the other ranks of a call that this one cannot make, or they meet its next."""
        lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
        kinds = {item.device.type for each in lists for item in each if isinstance(item, Tensor)}
        is_on_gpu = bool(self.on_gpus) and kinds != {"cpu"}
        if self.checks_all or (self.check is None and not is_on_gpu):
            self.announce_refusal(name, error)

    def announce_refusal(self, name: str, error: Exception) -> None:
        if not is_out_of_memory(error):
            self.meet(Claim(f"{name}, refused", f": {error}"))
            return
        # This rank keeps its own error. The allocator's words would pass for the others' own.
        with suppress(MismatchError):
            self.meet(Claim(f"{name}, refused", ": it ran out of memory"))

    @contextmanager
    def refusing(self, name: str, arguments: Sequence[Any]) -> Iterator[None]:
        """Around the work that leads up to a collective. An error before that begins refuses it."""
        begun = self._begun
        try:
            yield
        except Exception as error:
            if self._begun == begun:
                self.refuse(name, error, arguments)
            raise_if_out_of_memory(error)
            raise

    def guarded(self, activity: str, job: Callable[..., Result], *arguments: Any) -> Result:
        """After a failure, ranks are out of step, and a further call could meet the wrong one."""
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
        """Calls in flight are completed, apart from receives, which may wait for nothing."""
        try:
            if not self._failure:
                for lane in self._lane, *self.sending.values():
                    lane.drain(self.timeout.total_seconds())
            if self._host and not self._failure:
                if is_last and self.check is not False and isinstance(self._host, MpiTransport):
                    self._host.part(lambda over: agree(over, Claim("the end of its work"), FOREVER))
                self._host.close()
        finally:
            self._failure = "it was destroyed."

    def _perform_on_host(self, call: Call) -> None:
        transport = self.host()
        if self.check is not False or call.is_always_checked:
            agree(transport, call.claim, call.timeout)
        call.perform(transport)


def communicator_of(group: ProcessGroup | None) -> Communicator | None:
    """None if this rank is no member. Groups that torch made get theirs at first use."""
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
    """None stands for all."""
    for each in list(_communicators)[::-1] if group is None else [group]:
        if communicator := _communicators.pop(each, None):
            communicator.close(is_last=each is torch_distributed.group.WORLD)


def _timeout_of(group: ProcessGroup) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", DEFAULT_TIMEOUT)


def check_setting(check: bool | None) -> bool | None:
    """The argument if there is one, or else the variable."""
    if check is not None:
        return check
    text = os.environ.get(CHECK_VARIABLE, "")
    if text.strip().lower() not in _SWITCH:
        raise ValueError(f"Expected ${CHECK_VARIABLE} to be 1 or 0, but it is {text!r}.")
    return _SWITCH[text.strip().lower()]


def _routed(claim: Claim, transport: Transport) -> Claim:
    return claim._replace(common=f"{claim.common} over {transport.name}")


def _nothing(transport: Transport) -> None:
    """The whole of a call that only meets the other ranks."""
