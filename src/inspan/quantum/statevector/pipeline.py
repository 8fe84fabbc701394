"""Overlapping an exchange with passes: one slab of a shard moves while another is worked on.

Collectives stay in the member's own thread, which alone may use its group. The passes run in a
second thread, with a stream of its own.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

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
        for slab, future in enumerate(list(map(submit, works))):
            future.result()
            _exchange(worker, states, slab, len(works))


def _exchange(worker: Worker, states: Sequence[torch.Tensor], slab: int, count: int) -> None:
    for state in states:
        worker.exchange(slabs_of(state, count)[slab], bits_of(state.shape[-1] // count))


@contextmanager
def _side_thread(worker: Worker) -> Iterator[Callable[[Work], Future[None]]]:
    """Gives a function that queues work, behind all that the caller has queued on the device.

    A future ends when the device has done its work, and the block when all have ended. So no
    memory is freed while the second stream uses it.
    """
    assert worker.group
    member, futures = Member(worker.group.rank, worker.group.device), list[Future[None]]()
    context = TaskContext(member, threading.Event(), core_count())
    is_inference = torch.is_inference_mode_enabled()

    def perform(work: Work, running: AbstractContextManager[None], future: Future[None]) -> None:
        try:
            with running, torch.inference_mode(is_inference):
                checkpoint()
                work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    def submit(work: Work) -> Future[None]:
        future, running = Future[None](), member.running(context, caller_streams([member.device]))
        member.submit(partial(perform, work, running, future))
        futures.append(future)
        return future

    try:
        yield submit
        for future in futures:
            future.result()
    finally:
        context.cancelled.set()
        member.stop()
        wait(futures)
