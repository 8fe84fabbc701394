"""The team of one process: a thread for each device."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from inspan.core import transfer
from inspan.core.devices import DeviceNames, default_devices, parse_devices
from inspan.core.forks import ProcessLock
from inspan.core.group import Rendezvous, ThreadGroup
from inspan.core.member import Cancelled, Member, TaskContext, checkpoint, current_task
from inspan.core.streams import LOST_GPU_ADVICE, CallerStreams, caller_streams, is_lost
from inspan.core.team import Group, Item, Result, Team

_SIGNAL_POLL_SECONDS = 0.1


class Pool:
    """A `Team` whose members are devices of this process, each with its own thread and stream.

    A call follows the work that its caller has queued on the devices, and returns when the
    members' work is complete. An error in a member, or Ctrl-C, stops the other members and reaches
    the caller. The pool stays usable, and any thread may use it.

    Args:
        devices: Names such as "cpu" and "cuda:0", in a list or in one string with commas. Repeats
            are allowed. By default those in $INSPAN_DEVICES, else every GPU, else the CPU.

    Raises:
        DeviceError: A device is unknown, or this machine does not have it.

    Example:
        >>> import inspan
        >>> pool = inspan.Pool("cpu,cpu")
        >>> pool, pool.size
        (Pool(['cpu', 'cpu']), 2)
    """

    def __init__(self, devices: DeviceNames | None = None) -> None:
        self._devices = tuple(default_devices() if devices is None else parse_devices(devices))
        self._lock = ProcessLock()
        self._members: list[Member] = []
        self._backlog: list[int] = []
        self._process: int | None = None

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """Each member's device, in rank order."""
        return self._devices

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._devices)

    def __repr__(self) -> str:
        return f"Pool({[str(device) for device in self._devices]})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Users' pickles name this module and class, so neither may move."""
        return type(self), (self._devices,)

    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Computes each item on whichever member is free, and returns the results in order.

        Args:
            fn: Is called as `fn(item, device)`, on a member's thread and stream.
            items: The independent units of work.

        Example:
            >>> import inspan, torch
            >>> pool = inspan.Pool("cpu,cpu")
            >>> pool.map(lambda n, device: torch.arange(n, device=device).sum(), [3, 4, 5])
            [tensor(3), tensor(6), tensor(10)]
        """
        if member := self._calling_member():
            return [fn(item, member.device) for item in items]
        waiting = deque(enumerate(items))
        results: list[Any] = [None] * len(waiting)

        def drain(member: Member) -> None:
            while True:
                checkpoint()
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = fn(item, member.device)

        self._dispatch(drain, partial(self._least_busy, len(results)))
        return results

    def run(self, fn: Callable[[Group], Result]) -> list[Result]:
        """Runs a function on all members at once, and returns the results in rank order.

        Args:
            fn: Is called as `fn(group)`, and may use the collectives of that `Group`.

        Example:
            >>> import inspan, torch
            >>> def total(group):
            ...     tensor = torch.tensor(group.rank + 1, device=group.device)
            ...     group.all_reduce(tensor)
            ...     return tensor.item()
            >>> inspan.Pool("cpu,cpu").run(total)
            [3, 3]
        """
        if self._calling_member():
            raise RuntimeError(
                "Pool.run needs every member, but was called from one of them. "
                "Call it from outside, or use another pool."
            )
        rendezvous = Rendezvous(self.size)
        results: list[Any] = [None] * self.size

        def task(member: Member) -> None:
            results[member.rank] = fn(ThreadGroup(rendezvous, member.rank, member.device))
            rendezvous.leave(member.rank)

        self._dispatch(task, partial(self._least_busy, self.size), rendezvous.cancel)
        return results

    def _run_on(
        self, choose: Callable[[], Sequence[Member]], fn: Callable[[int, torch.device], Result]
    ) -> list[Result]:
        """Work for a single GPU runs in the caller's thread, so `fn` must synchronize it."""
        with self._lock():
            self._start_members()
            first, *others = members = choose()
            is_inline = not others and transfer.has_streams(first.device)
            self._backlog[first.rank] += is_inline
        if is_inline:
            try:
                with first.running_inline():
                    return [fn(first.rank, first.device)]
            finally:
                with self._lock():
                    self._backlog[first.rank] -= 1
        results: dict[int, Result] = {}

        def task(member: Member) -> None:
            results[member.rank] = fn(member.rank, member.device)

        self._dispatch(task, lambda: members)
        return [results[member.rank] for member in members]

    def _calling_member(self) -> Member | None:
        context = current_task()
        return context.member if context and context.member in self._members else None

    def _dispatch(
        self,
        task: Callable[[Member], None],
        choose: Callable[[], Sequence[Member]],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        """Runs `task` on the chosen members; `release` wakes any that are blocked."""
        call = _Call(task, release)
        try:
            # One lock around all submissions gives every member the same order of calls.
            with self._lock():
                self._start_members()
                call.start(choose(), self._backlog)
            call.wait()
        except BaseException:
            call.cancel()
            call.wait()
            raise
        finally:
            with self._lock():
                for member in call.members:
                    self._backlog[member.rank] -= 1
        call.raise_failure()

    def _least_busy(self, count: int) -> list[Member]:
        def readiness(member: Member) -> tuple[int, bool]:
            return self._backlog[member.rank], member.device.type == "cpu"

        return sorted(self._members, key=readiness)[:count]

    def _start_members(self) -> None:
        if self._process != os.getpid():  # threads do not survive a fork
            self._members = [Member(rank, device) for rank, device in enumerate(self._devices)]
            self._backlog = [0] * self.size
            self._process = os.getpid()
            for member in self._members:
                weakref.finalize(self, member.stop).atexit = False


class _Call:
    """One `map` or `run` in flight."""

    def __init__(self, task: Callable[[Member], None], release: Callable[[], None]) -> None:
        self.members: list[Member] = []
        self._task = task
        self._release = release
        self._cancelled = threading.Event()
        self._finished: list[threading.Event] = []
        self._failures: list[BaseException] = []
        # torch keeps these modes per thread.
        self._inference_mode = torch.is_inference_mode_enabled()
        self._grad_mode = torch.is_grad_enabled()

    def start(self, members: Sequence[Member], backlog: list[int]) -> None:
        outer = current_task()
        cores = outer.cores if outer else torch.get_num_threads()
        cpu_members = sum(member.device.type == "cpu" for member in members)
        caller = caller_streams(member.device for member in members)
        for member in members:
            context = TaskContext(member, self._cancelled, max(cores // max(cpu_members, 1), 1))
            finished = threading.Event()
            member.submit(partial(self._perform, context, caller, finished))
            self._finished.append(finished)
            self.members.append(member)
            backlog[member.rank] += 1

    def wait(self) -> None:
        for finished in self._finished:
            # A signal that lands on another thread does not end a wait without a timeout.
            while not finished.wait(_SIGNAL_POLL_SECONDS):
                pass

    def cancel(self) -> None:
        self._cancelled.set()
        self._release()

    def raise_failure(self) -> None:
        if self._failures:
            # Holding the error would make a cycle, and keep the tensors in its frames alive.
            del self._failures[1:]
            raise self._failures.pop()

    def _perform(
        self, context: TaskContext, caller: CallerStreams, finished: threading.Event
    ) -> None:
        member = context.member
        try:
            with (
                member.running(context, caller),
                torch.inference_mode(self._inference_mode),
                torch.set_grad_enabled(self._grad_mode),
            ):
                checkpoint()
                self._task(member)
        except Cancelled:
            pass
        except BaseException as error:
            error.add_note(f"Raised in member {member.rank} of the pool, on {member.device}.")
            if isinstance(error, RuntimeError) and is_lost(member.device):
                error.add_note(LOST_GPU_ADVICE)
            self._failures.append(error)
            self.cancel()
        finally:
            finished.set()


def is_member_of(team: Team) -> bool:
    """Whether the caller is one of the team's own threads, which cannot call `run`."""
    return isinstance(team, Pool) and team._calling_member() is not None


def run_on(
    team: Team, ranks: Collection[int], fn: Callable[[int, torch.device], Result]
) -> list[Result]:
    """Calls `fn(rank, device)` on some members. A pool wakes as few threads as it can.

    Waking one can take a millisecond, so work for a single GPU runs in the caller's thread and on
    its stream. `fn` must therefore synchronize that stream before it returns.
    """
    if isinstance(team, Pool):
        return team._run_on(lambda: [team._members[rank] for rank in ranks], fn) if ranks else []
    results: list[Any] = team.run(lambda it: fn(it.rank, it.device) if it.rank in ranks else None)
    return [results[rank] for rank in ranks]


def map_inline(
    team: Team, fn: Callable[[Item, torch.device], Result], items: Sequence[Item]
) -> list[Result]:
    """As `team.map`, but work for a single GPU runs in the caller's thread, as in `run_on`."""
    if not isinstance(team, Pool) or is_member_of(team) or min(team.size, len(items)) != 1:
        return team.map(fn, items)

    def map_on_one(rank: int, device: torch.device) -> list[Result]:
        return [fn(item, device) for item in items]

    return team._run_on(partial(team._least_busy, 1), map_on_one)[0]


def device_types(team: Team) -> list[str]:
    """Each rank's device type. It is collective: all processes of the team call it together."""
    if isinstance(team, Pool):
        return [device.type for device in team.devices]
    return team.run(lambda group: group.device.type)


def as_team(devices: Team | DeviceNames | None) -> Team:
    """The team for an engine's `devices=` argument."""
    return devices if isinstance(devices, Team) else Pool(devices)
