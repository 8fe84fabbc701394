"""A job that stays on one member: replayed if it is small, and else run without waiting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.forks import ProcessLock, refuse_inherited_cuda
from inspan.core.out_of_memory import (
    SMALL_BYTES,
    is_out_of_memory,
    raise_if_out_of_memory,
    require_host_memory,
)
from inspan.quantum.backends import Backend
from inspan.quantum.scheduling.replays import (
    BorrowingReplay,
    Flat,
    Kind,
    Replay,
    Shelf,
    drop_replays,
)
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.device_job import DeviceJob

# The memory of larger states is not held between calls.
MAX_REPLAYED_BYTES = SMALL_BYTES
# Beyond this, launches take little of a step, and waits between them let Ctrl-C through.
_MAX_BORROWED_BYTES = 4 << 30

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _HeldStates:
    """The token of a forward pass that was not replayed."""

    job: DeviceJob
    stream: int | None
    states: list[FinalStates]  # Popping is atomic, so threads need no lock.


# Only a member's latest token keeps its states, so forward passes in a loop do not pile up.
_latest: WeakValueDictionary[tuple[torch.device, int], _HeldStates] = WeakValueDictionary()


def free_memory() -> bool:
    """Drops all that resident jobs keep between calls, and returns whether there was any."""
    had_states = [_release(token()) for token in _latest.valuerefs()]
    return drop_replays() or any(had_states)


class ResidentJob:
    """A job as a function of a vector of values, for any number of threads and streams.

    Values and gradients are flat float64. Results and cotangents are flat reals of the states'
    precision: the measurements' one after another, each [batch, ...], with a complex number as two
    reals. For NumPy values the methods return new NumPy arrays. For tensors they return new tensors
    on `device`, work in the current stream, and neither copy to the host nor wait. Such a call can
    be captured into a graph after one warm call, and that graph is valid while this object lives.
    """

    def __init__(self, job: DeviceJob, backend: Backend, nbytes: int, rank: int = 0) -> None:
        """`backend` can work without waits, and `nbytes` is the memory that a call needs.

        Jobs of different `rank` do not take each other's room for replays and kept states.
        """
        self.device, self._member = backend.device, (backend.device, rank)
        self.has_scalar_result = job.is_energy and job.result_count == 1
        self._job, self._backend, self._nbytes = job, backend, nbytes
        self.is_replayed = nbytes <= MAX_REPLAYED_BYTES and backend.recorder() is not None
        may_borrow = self.device.type == "cuda" and nbytes <= _MAX_BORROWED_BYTES
        self.replays_jacobians = self.is_replayed or (may_borrow and backend.recorder() is not None)
        self._replays = Shelf(rank)
        self._fence, self._fence_lock = backend.fence(job), ProcessLock()

    def results(self, values: Any, gradient_follows: bool) -> tuple[Any, object]:
        """The results, and a token with which `vjp` can reuse the final states."""
        kind = Kind.VJP if gradient_follows else Kind.RESULTS
        results, token = self._call(kind, Replay.results, self._results, values)
        return results, token if gradient_follows else None

    def vjp(self, values: Any, cotangents: Any, token: object = None) -> Any:
        """The gradient of Re Σ cotangent × result. It runs forward again if the token is stale."""
        _check_size("cotangents", cotangents, self._job.result_count)
        return self._call(Kind.VJP, Replay.vjp, self._vjp, values, cotangents, token)

    def results_and_gradient(self, values: Any) -> tuple[Any, Any]:
        """For a job with a scalar result. Without a gather, it is any expectations' Jacobian."""
        self._check_plain_gradient()
        results, gradient = self._call(Kind.JACOBIAN, Replay.jacobian, self._jacobian, values)
        return results, gradient

    def write_results_and_gradient(
        self, values: torch.Tensor, results: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        """The same, into the caller's tensors. All are plain, and may have any precision."""
        self._check_plain_gradient()
        _check_size("results", results, self._job.result_count)
        _check_size("derivatives", gradient, self._job.rows * self._job.value_count)
        routes = Replay.write_jacobian, self._write_jacobian
        self._call(Kind.JACOBIAN, *routes, values, results, gradient)

    def _check_plain_gradient(self) -> None:
        if not (self.has_scalar_result or self._job.has_jacobian):
            raise ValueError("Only a job with one expectation and no batch has a plain gradient.")

    def _call(
        self,
        kind: Kind,
        replayed: Callable[..., _Result],
        direct: Callable[..., _Result],
        values: Flat,
        *others: Any,
    ) -> _Result:
        _check_size("values", values, self._job.value_count)
        if self.device != HOST:
            refuse_inherited_cuda()
        may_retry = True
        while True:
            try:
                # A caller's graph must not use buffers that the cache may drop. A replay that is
                # busy may be so for ever, in a forked child.
                if self.is_replayed and self._backend.stream() is not None:
                    replay = self._replay(kind, isinstance(values, np.ndarray))
                    if replay.lock.acquire(blocking=False):
                        try:
                            return replayed(replay, values, *others)
                        finally:
                            replay.lock.release()
                with torch._C.DisableTorchFunction():
                    return direct(kind, values, *others)
            except (MemoryError, RuntimeError) as error:
                if not (may_retry and is_out_of_memory(error) and free_memory()):
                    raise_if_out_of_memory(error)
                    raise
                may_retry = False

    def _replay(self, kind: Kind, on_host: bool) -> Replay:
        if replay := self._replays.get((kind, on_host)):
            return replay
        recorder = self._backend.recorder()
        assert recorder
        with torch._C.DisableTorchFunction():
            return self._replays.add((kind, on_host), Replay(self._job, recorder, kind, on_host))

    def _results(self, kind: Kind, values: Flat) -> tuple[Flat, object]:
        results, states = self._forward(values, reversible=kind is Kind.VJP)
        token = _HeldStates(self._job, self._backend.stream(), [states] * (kind is Kind.VJP))
        _latest[self._member] = token
        return self._finished(values, results)[0], token

    def _vjp(self, kind: Kind, values: Flat, cotangents: Flat, token: object) -> Flat:
        states = self._take(token) or self._forward(values, reversible=True)[1]
        self._require(self._nbytes - states.nbytes)
        gradient = self._backend.numbers((self._job.value_count,))
        weights = _filled(self._backend.reals((self._job.result_count,)), cotangents)
        self._job.backward(states, weights, gradient)
        return self._finished(values, gradient)[0]

    def _jacobian(self, kind: Kind, values: Flat) -> list[Flat]:
        if self.replays_jacobians and not self.is_replayed and self._backend.stream() is not None:
            return self._jacobian_in_borrowed_memory(values)
        numbers, results = self._begin(values)
        gradient = self._backend.numbers((self._job.rows * self._job.value_count,))
        self._job.jacobian(self._backend_for(values), numbers, results, gradient)
        return self._finished(values, results, gradient)

    def _write_jacobian(self, kind: Kind, values: torch.Tensor, *targets: torch.Tensor) -> None:
        for target, source in zip(targets, self._jacobian(kind, values), strict=True):
            _filled(target, source)

    def _jacobian_in_borrowed_memory(self, values: Flat) -> list[Flat]:
        _release(_latest.get(self._member))
        key = Kind.JACOBIAN, (on_host := isinstance(values, np.ndarray))
        replay = self._replays.take(key)  # No other thread can use it meanwhile.
        if not (isinstance(replay, BorrowingReplay) and replay.borrow()):
            del replay  # Freeing its buffers later would move the new one's states in turn.
            recorder = self._backend.recorder()
            assert recorder
            replay = BorrowingReplay(self._job, recorder, on_host)
        try:
            return replay.jacobian(values)
        finally:
            replay.give_back()
            self._replays.add(key, replay)

    def _forward(self, values: Flat, reversible: bool) -> tuple[torch.Tensor, FinalStates]:
        numbers, results = self._begin(values)
        return results, self._job.forward(self._backend_for(values), numbers, results, reversible)

    def _begin(self, values: Flat) -> tuple[torch.Tensor, torch.Tensor]:
        _release(_latest.get(self._member))
        self._require(self._nbytes)
        numbers = _filled(self._backend.numbers((self._job.value_count,)), values)
        return numbers, self._backend.reals((self._job.result_count,))

    def _backend_for(self, values: Flat) -> Backend:
        """A caller on the host waits anyway, and waits between long passes let Ctrl-C through."""
        backend = self._backend if isinstance(values, np.ndarray) else self._backend.without_waits()
        assert backend
        return backend

    def _require(self, nbytes: int) -> None:
        if self.device == HOST:  # A GPU's allocator reports when it is full.
            require_host_memory(nbytes, "The circuit's states")

    def _take(self, token: object) -> FinalStates | None:
        """States from another stream could be freed there while this one is still using them."""
        if isinstance(token, _HeldStates) and token.job is self._job:
            try:
                return token.states.pop() if token.stream == self._backend.stream() else None
            except IndexError:
                pass
        return None

    def _finished(self, values: Flat, *outputs: torch.Tensor) -> list[Flat]:
        if self._backend.stream() is not None:
            with self._fence_lock():  # The job's tables must outlive what has been queued.
                self._fence.enter()
                self._fence.leave()
        if not isinstance(values, np.ndarray):
            return list(outputs)
        return [(t if t.device == HOST else transfer.copy_to(HOST, t)).numpy() for t in outputs]


def _release(token: _HeldStates | None) -> bool:
    if not (token and token.states):
        return False
    token.states.clear()
    return True


def _filled(target: torch.Tensor, source: Flat) -> torch.Tensor:
    if isinstance(source, np.ndarray):
        source = torch.from_numpy(np.require(source, requirements=["C", "W"]))
    return target.copy_(source.detach())


def _check_size(subject: str, vector: Flat, size: int) -> None:
    if vector.shape != (size,):
        raise ValueError(
            f"Expected {size} flat {subject}, but got the shape {tuple(vector.shape)}."
        )
