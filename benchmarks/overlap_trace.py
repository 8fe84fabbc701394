"""A trace of when each member of a sharded state exchanges, and when it makes passes.

It wraps the engine's calls from outside, so it shows what happened, whatever was planned.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch

from inspan.core import transfer
from inspan.core.member import current_task
from inspan.quantum.backends import select_backend
from inspan.quantum.statevector.worker import Worker

Span = tuple[float, float]  # in seconds of `time.perf_counter`
Spans = defaultdict[int, list[Span]]  # for each rank


class Trace:
    def __init__(self) -> None:
        self.exchanges: Spans = defaultdict(list)
        self.passes: Spans = defaultdict(list)

    def hidden_seconds(self) -> float:
        """For how long passes ran during exchanges, on the member where that is shortest."""
        return min(map(self._hidden, self.exchanges), default=0.0)

    def hidden_share(self) -> float:
        """The same as a share of that member's time in exchanges."""
        totals = {rank: sum(b - a for a, b in spans) for rank, spans in self.exchanges.items()}
        return min((self._hidden(rank) / total for rank, total in totals.items()), default=0.0)

    def _hidden(self, rank: int) -> float:
        return sum(
            max(min(end, other_end) - max(start, other_start), 0)
            for start, end in self.exchanges[rank]
            for other_start, other_end in self.passes[rank]
        )


@contextmanager
def tracing(device: torch.device, exchanges: bool = True) -> Iterator[Trace]:
    """Each span waits for its stream at both ends. A simulated link records its own exchanges."""
    trace, kind = Trace(), type(select_backend(device, torch.complex128))

    def record(spans: list[Span], device: torch.device, work: Callable[[], None]) -> None:
        transfer.finish(device)
        start = time.perf_counter()
        work()
        transfer.finish(device)
        spans.append((start, time.perf_counter()))

    def traced_pass(backend: Any, method: Callable[..., None], *arguments: Any) -> None:
        # A rank's own thread has no task, but cannot make a pass while it exchanges.
        spans = trace.passes[task.member.rank] if (task := current_task()) else []
        record(spans, backend.device, lambda: method(backend, *arguments))

    def traced_exchange(worker: Any, method: Callable[..., None], *arguments: Any) -> None:
        spans = trace.exchanges[worker.group.rank]
        record(spans, worker.group.device, lambda: method(worker, *arguments))

    targets = [(kind, name, traced_pass) for name in ("apply", "observe", "undo")]
    with ExitStack() as stack:
        for owner, name, traced in targets + [(Worker, "exchange", traced_exchange)] * exchanges:
            stack.enter_context(
                patch.object(owner, name, partialmethod(traced, getattr(owner, name)))
            )
        yield trace
