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


def exchange_between(
    worker: Worker,
    states: Sequence[torch.Tensor],
    before: Sequence[Work],
    after: Sequence[Work],
    source: torch.Tensor | None = None,
) -> None:
    """Exchanges each slab of the states, between its two works. One list may be empty.

    With a `source`, the only state becomes the exchanged copy of that.
    """
    count = len(before or after)
    sources = [None] * count if source is None else slabs_of(source, count)
    with _side_thread(worker) as submit:
        follows = list(map(submit, before))
        for slab, own_source in enumerate(sources):
            if follows:
                follows[slab]()
            for state in states:
                bits = bits_of(state.shape[-1] // count)
                worker.exchange(slabs_of(state, count)[slab], bits, 0, own_source)
            if after:
                submit(after[slab])


@contextmanager
def _side_thread(worker: Worker) -> Iterator[Callable[[Work], Work]]:
    """Gives a function that queues work, behind all that the caller has queued on the device.

    That returns a function which puts the caller's later work behind it in turn. Events keep this
    order, so the device does not idle while a thread wakes. What follows the block follows all
    the work, so memory that is freed then is not reused while the second stream needs it.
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
        submit(lambda: None)()
    except BaseException:
        context.cancelled.set()
        waiting.put(None)
        wait([ended])
        raise
    finally:
        waiting.put(None)
        member.stop()
