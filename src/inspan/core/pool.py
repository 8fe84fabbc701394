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
from inspan.core.group import Meeting, ThreadGroup
from inspan.core.member import Cancelled, Duty, Member, checkpoint, current_duty
from inspan.core.team import Group, Item, Result, Team

_SIGNAL_POLL_SECONDS = 0.1


class Pool:
    """A `Team` whose members are devices of this process, each with its own thread and stream.

    Args:
        devices: Names such as "cpu" and "cuda:0"; repeats are allowed. By default those in
            $INSPAN_DEVICES, else every GPU, else the CPU.

    A call follows the work that its caller has queued on the devices, and returns when the
    members' work is complete. An error in a member, or Ctrl-C, stops the other members and reaches
    the caller. The pool stays usable, and any thread may use it.
    """

    def __init__(self, devices: DeviceNames | None = None) -> None:
        self._devices = tuple(default_devices() if devices is None else parse_devices(devices))
        self._lock = ProcessLock()
        self._members: list[Member] = []
        self._backlog: list[int] = []
        self._process: int | None = None

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return self._devices

    @property
    def size(self) -> int:
        return len(self._devices)

    def __repr__(self) -> str:
        return f"Pool({[str(device) for device in self._devices]})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._devices,)

    def map(
        self, fn: Callable[[Item, torch.device], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Calls `fn(item, device)` on whichever member is free. Results keep the items' order."""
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
        """Calls `fn(group)` on all members at once. Results are in the order of the ranks."""
        if self._calling_member():
            raise RuntimeError(
                "Pool.run needs every member, but was called from one of them. "
                "Call it from outside, or use another pool."
            )
        meeting = Meeting(self.size)
        results: list[Any] = [None] * self.size

        def attend(member: Member) -> None:
            results[member.rank] = fn(ThreadGroup(meeting, member.rank, member.device))
            meeting.depart(member.rank)

        self._dispatch(attend, partial(self._least_busy, self.size), meeting.cancel)
        return results

    def _run_on(
        self, choose: Callable[[], Sequence[Member]], fn: Callable[[int, torch.device], Result]
    ) -> list[Result]:
        """Work for one GPU stays in the caller's thread, and must have ended when `fn` returns."""
        with self._lock():
            self._start_members()
            first, *others = members = choose()
            is_borrowed = not others and transfer.has_streams(first.device)
            self._backlog[first.rank] += is_borrowed
        if is_borrowed:
            try:
                with first.borrowed():
                    return [fn(first.rank, first.device)]
            finally:
                with self._lock():
                    self._backlog[first.rank] -= 1
        results: dict[int, Result] = {}

        def attend(member: Member) -> None:
            results[member.rank] = fn(member.rank, member.device)

        self._dispatch(attend, lambda: members)
        return [results[member.rank] for member in members]

    def _calling_member(self) -> Member | None:
        duty = current_duty()
        return duty.member if duty and duty.member in self._members else None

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
                weakref.finalize(self, member.retire).atexit = False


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
        outer = current_duty()
        cores = outer.cores if outer else torch.get_num_threads()
        sharers = sum(member.device.type == "cpu" for member in members)
        for member in members:
            duty = Duty(member, self._cancelled, max(cores // max(sharers, 1), 1))
            finished = threading.Event()
            member.submit(partial(self._perform, duty, _queued_work(member.device), finished))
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

    def _perform(self, duty: Duty, after: transfer.Event, finished: threading.Event) -> None:
        member = duty.member
        try:
            with (
                member.on_duty(duty, after),
                torch.inference_mode(self._inference_mode),
                torch.set_grad_enabled(self._grad_mode),
            ):
                checkpoint()
                self._task(member)
        except Cancelled:
            pass
        except BaseException as error:
            error.add_note(f"Raised in member {member.rank} of the pool, on {member.device}.")
            self._failures.append(error)
            self.cancel()
        finally:
            finished.set()


def _queued_work(device: torch.device) -> transfer.Event:
    try:
        return transfer.mark(device)
    except torch.AcceleratorError:  # the device is lost, which its member will find too
        return None


def is_member_of(team: Team) -> bool:
    """Whether the caller is one of the team's own threads, for which `run` is out of reach."""
    return isinstance(team, Pool) and team._calling_member() is not None


def run_on(
    team: Team, ranks: Collection[int], fn: Callable[[int, torch.device], Result]
) -> list[Result]:
    """`fn(rank, device)` on some members. A pool wakes no thread that it can do without.

    Each can take a millisecond. So `fn` may be on the caller's stream, and waits for that itself.
    """
    if isinstance(team, Pool):
        return team._run_on(lambda: [team._members[rank] for rank in ranks], fn) if ranks else []
    results: list[Any] = team.run(lambda it: fn(it.rank, it.device) if it.rank in ranks else None)
    return [results[rank] for rank in ranks]


def map_briefly(
    team: Team, fn: Callable[[Item, torch.device], Result], items: Sequence[Item]
) -> list[Result]:
    """As `team.map`, on the terms of `run_on`."""
    if not isinstance(team, Pool) or is_member_of(team) or min(team.size, len(items)) != 1:
        return team.map(fn, items)

    def work_through(rank: int, device: torch.device) -> list[Result]:
        return [fn(item, device) for item in items]

    return team._run_on(partial(team._least_busy, 1), work_through)[0]


def device_types(team: Team) -> list[str]:
    """For each rank. All processes of the team must ask at the same point."""
    if isinstance(team, Pool):
        return [device.type for device in team.devices]
    return team.run(lambda group: group.device.type)


def as_team(devices: Team | DeviceNames | None) -> Team:
    """What an engine's `devices=` argument stands for."""
    return devices if isinstance(devices, Team) else Pool(devices)
