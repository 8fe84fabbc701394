"""The choice of a GEMM kernel, which is made without holding up the first calls.

A problem's plan goes through these stages, and skips those that the disk cache makes needless:

1. Its candidates compile in the background, the heuristics' favourite first. Calls run the most
   preferred one that is ready, or the stopgap if none is.
2. When all are ready, one call times them on its own operands. The winner goes to the disk cache.
3. The plan is settled, and never changes again.

Where a change of kernel must not be seen, a call waits for the compiler and settles at once.
"""

import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from inspan.core.cuda import launch
from inspan.core.cuda.background import compiler
from inspan.core.cuda.driver import Context
from inspan.core.cuda.nvrtc import Source
from inspan.core.errors import DeviceError
from inspan.core.forks import refuse_inherited_cuda
from inspan.core.progress import working
from inspan.linear.backends.cuda.gemm import stopgap, timing, torch_matmul, winners
from inspan.linear.backends.cuda.gemm.cublaslt import RefusedError
from inspan.linear.backends.cuda.gemm.heuristics import candidates
from inspan.linear.backends.cuda.problem import Candidate, Plan, Problem

TUNING_VARIABLE = "INSPAN_AUTOTUNE"
_OFF = ("0", "false", "no", "off")

_LIBRARIES = ("cublaslt", "torch")  # their candidates need only kernels that compile quickly
_POLL_SECONDS = 0.02
# Timing takes at most this share of the time, but may run ahead of it by one burst.
_TIMING_SHARE, _BURST_SECONDS = 1 / 3, 0.5

_timing = threading.Lock()
_broken: set[Source] = set()  # these failed to compile or to load
_next_timing = 0.0  # by `time.monotonic`
_waits = os.environ.get(TUNING_VARIABLE) == "wait"  # `waiting`, for the tests' subprocesses


def choose(problem: Problem) -> Plan:
    """A plan to keep for all calls of this problem."""
    refuse_inherited_cuda()
    return _Choice(problem).run


@contextmanager
def waiting() -> Iterator[None]:
    """In this block, a call from any thread ends its problem's tuning before it runs.

    A kernel that fails to compile or to load then raises its error.
    """
    global _waits
    previous, _waits = _waits, True
    try:
        yield
    finally:
        _waits = previous


def are_usable(context: Context, sources: Sequence[Source]) -> bool:
    """Loads them. One that fails only warns, since it must not stop a model that is running."""
    for source in sources:
        if source in _broken:
            return False
        try:
            launch.load(source, context)
        except DeviceError as error:
            if _waits:
                raise
            _broken.add(source)
            message = f"A kernel cannot be used, so linear layers may be slower. {error}"
            warnings.warn(message, stacklevel=1)
            return False
    return True


class _BrokenError(Exception):
    """The choice must be made again, without the candidates that need a broken source."""


class _Choice:
    """One problem's way through the stages. It advances during calls, and keeps no operands."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._context = problem, problem.context
        self._plan = stopgap.plan(problem)
        self._current: Candidate | None = None  # which built the plan
        self._candidates: list[Candidate] = []
        self._is_settled = False
        self._next_poll = 0.0
        self._lock = threading.Lock()
        # Only problems that are tuned have a bucket.
        self._bucket = None if problem.is_small or not _may_tune() else winners.bucket_of(problem)
        if self._bucket:
            winners.load(self._bucket)

    def run(self, *operands: Any) -> Any:
        if not self._is_settled and (
            _waits or time.monotonic() >= self._next_poll or self._must_settle()
        ):
            with self._lock:
                if not self._is_settled:
                    self._advance(operands)
        try:
            return self._plan(*operands)
        except RefusedError as refusal:
            warnings.warn(
                f"cuBLASLt refused an algorithm that it had offered for {self._problem.sizes}, so "
                f"torch's own GEMM is used. {refusal}",
                stacklevel=1,
            )
            self._settle(next(torch_matmul.candidates(self._problem)))
            return self._plan(*operands)

    def _must_settle(self) -> bool:
        return torch.are_deterministic_algorithms_enabled() or self._context.is_capturing()

    def _advance(self, operands: Sequence[Any]) -> None:
        if not _may_tune():
            self._settle(next(candidates(self._problem)))
            return
        while True:
            try:
                self._step(operands)
            except _BrokenError:
                self._candidates = []
            else:
                return

    def _step(self, operands: Sequence[Any]) -> None:
        if self._bucket and not winners.is_decided(self._bucket):
            self._tune(self._bucket, operands)
        if winner := self._winner():
            self._request([winner], urgent=True)
            if _waits or self._must_settle() or self._is_ready(winner):
                self._load([winner])
                self._settle(winner)
                return
        self._use_best_ready()
        self._next_poll = time.monotonic() + _POLL_SECONDS

    def _tune(self, bucket: str, operands: Sequence[Any]) -> None:
        """Decides for the bucket, if that is possible now."""
        if self._context.is_capturing():
            # Nothing can be timed, and later calls must give what the graph's replays give.
            winners.decide(bucket, next(self._offered()), was_timed=False)
            return
        if not self._candidates:
            self._request(self._listed()[:1], urgent=True)
            self._request(self._listed(), urgent=_waits)
        if len(self._candidates) == 1:
            winners.decide(bucket, self._candidates[0], was_timed=False)
        # Timing builds every candidate, and needs a host that is not busy compiling.
        elif _waits or (compiler.is_idle() and time.monotonic() >= _next_timing):
            self._time(bucket, operands)

    def _time(self, bucket: str, operands: Sequence[Any]) -> None:
        global _next_timing
        if not _timing.acquire(blocking=_waits):
            return
        try:
            if winners.is_decided(bucket):
                return
            start = time.monotonic()
            self._load(self._candidates)
            with working(f"Timing kernels for {self._problem.sizes}"):
                best = timing.fastest(self._problem, self._candidates, operands)
            was_timed = best is not None and not _broken
            winners.decide(bucket, best or self._candidates[0], was_timed)
            earliest = max(_next_timing, start - _BURST_SECONDS / _TIMING_SHARE)
            _next_timing = earliest + (time.monotonic() - start) / _TIMING_SHARE
        finally:
            _timing.release()

    def _winner(self) -> Candidate | None:
        offered = iter(self._candidates) if self._candidates else self._offered()
        if self._bucket is None:
            return next(offered)
        return winners.find(self._bucket, offered) if winners.is_decided(self._bucket) else None

    def _use_best_ready(self) -> None:
        for candidate in self._listed():
            if candidate is self._current:  # Loading it again would slow every poll.
                return
            is_last = candidate.provider.startswith(_LIBRARIES)
            if is_last:
                self._request([candidate], urgent=True)
            if self._is_ready(candidate):
                self._load([candidate])
                self._use(candidate)
                return
            if is_last:
                return

    def _offered(self) -> Iterator[Candidate]:
        """The candidates that are not broken, or else the stopgap."""
        usable = (each for each in candidates(self._problem) if _broken.isdisjoint(each.sources))
        yield next(usable, Candidate("stopgap", "", partial(stopgap.plan, self._problem)))
        yield from usable

    def _load(self, wanted: Sequence[Candidate]) -> None:
        if not all(are_usable(self._context, candidate.sources) for candidate in wanted):
            raise _BrokenError

    def _listed(self) -> list[Candidate]:
        self._candidates = self._candidates or [*self._offered()]
        return self._candidates

    def _request(self, wanted: Sequence[Candidate], urgent: bool) -> None:
        sources = dict.fromkeys(source for candidate in wanted for source in candidate.sources)
        compiler.request(sources, self._context.architecture, urgent)

    def _is_ready(self, candidate: Candidate) -> bool:
        return compiler.is_ready(candidate.sources, self._context.architecture)

    def _use(self, candidate: Candidate) -> None:
        if candidate is not self._current:
            self._plan, self._current = candidate.build(), candidate

    def _settle(self, candidate: Candidate) -> None:
        if candidate.provider == "torch" and self._context.is_capturing():
            torch_matmul.prepare_for_capture(self._context)
        self._use(candidate)
        self._is_settled, self._candidates = True, []


def _may_tune() -> bool:
    """Tuning is not reproducible: timings vary between runs, and kernels round differently."""
    switched_off = os.environ.get(TUNING_VARIABLE, "").strip().lower() in _OFF
    return not switched_off and not torch.are_deterministic_algorithms_enabled()
