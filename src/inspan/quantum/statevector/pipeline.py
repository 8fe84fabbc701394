"""Overlapping an exchange with passes: one slab of a shard moves while another is worked on.

Collectives stay in the member's own thread, which alone may use its group. The passes run in a
second thread, with a stream of its own.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager

import torch

from inspan.core import transfer
from inspan.core.cpu.threads import core_count
from inspan.core.member import Member, TaskContext, checkpoint
from inspan.core.streams import caller_streams
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.statevector.worker import Worker

Work = Callable[[], None]


def slabs_of(state: torch.Tensor, count: int) -> torch.Tensor:
    """[slab, 1, ..., index] of a single state. Those of a batch would not be contiguous."""
    return state.view(count, *state.shape[:-1], -1)


def exchange_then(worker: Worker, states: Sequence[torch.Tensor], works: Sequence[Work]) -> None:
    """Exchanges each slab of the states, and then does that slab's work."""
    with _side_thread(worker) as submit:
        for slab, work in enumerate(works):
            _exchange(worker, states, slab, len(works))
            submit(work)


def then_exchange(worker: Worker, states: Sequence[torch.Tensor], works: Sequence[Work]) -> None:
    """Does each slab's work, and then exchanges that slab of the states."""
    with _side_thread(worker) as submit:
        for slab, follow in enumerate(list(map(submit, works))):
            follow()
            _exchange(worker, states, slab, len(works))


def _exchange(worker: Worker, states: Sequence[torch.Tensor], slab: int, count: int) -> None:
    for state in states:
        worker.exchange(slabs_of(state, count)[slab], bits_of(state.shape[-1] // count))


@contextmanager
def _side_thread(worker: Worker) -> Iterator[Callable[[Work], Work]]:
    """Gives a function that queues work, behind all that the caller has queued on the device.

    That returns a function which puts the caller's later work behind it in turn. Events keep this
    order, so the device does not idle while a thread wakes. The block ends when the device has
    done all the work, so no memory is freed while the second stream uses it.
    """
    assert worker.group
    member, ended = Member(worker.group.rank, worker.group.device), Future[None]()
    context, device = TaskContext(member, threading.Event(), core_count()), member.device
    running = member.running(context, caller_streams([device]))
    is_inference = torch.is_inference_mode_enabled()
    waiting = queue.SimpleQueue[tuple[Work, transfer.Event, Future[transfer.Event]] | None]()

    def serve() -> None:
        try:
            with running, torch.inference_mode(is_inference):
                for work, ready, queued in iter(waiting.get, None):
                    checkpoint()
                    transfer.wait(ready, device)
                    work()
                    queued.set_result(transfer.mark(device))
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    def submit(work: Work) -> Work:
        def follow() -> None:
            wait([queued, ended], return_when=FIRST_COMPLETED)
            transfer.wait((queued if queued.done() else ended).result(), device)

        waiting.put((work, transfer.mark(device), queued := Future[transfer.Event]()))
        return follow

    member.submit(serve)
    try:
        yield submit
        waiting.put(None)
        ended.result()
    finally:
        context.cancelled.set()
        waiting.put(None)
        member.stop()
        wait([ended])
