"""Recorded launches with their buffers, and the one bounded cache that all of them live in."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from enum import Enum, auto
from itertools import count
from weakref import ref

import numpy as np
import torch

from inspan.core.forks import ProcessLock
from inspan.quantum.backends.protocol import Recorder
from inspan.quantum.statevector.device_job import DeviceJob, copy

# For each rank, so that the members of a team do not evict each other's replays.
MAX_CACHED_BYTES = 384 << 20
MAX_CACHED_REPLAYS = 64
_MAX_FAR_RESULTS = 1 << 10

Flat = np.ndarray | torch.Tensor


class Kind(Enum):
    RESULTS = auto()
    VJP = auto()  # the results, and then a backward pass of its own
    JACOBIAN = auto()  # the results and their Jacobian at once


class Replay:
    """One kind of call of a job, for arrays on the host or for tensors on the device.

    Its user holds `lock`. On the host, the kernels themselves read and write the staging buffers.
    """

    def __init__(self, job: DeviceJob, recorder: Recorder, kind: Kind, on_host: bool) -> None:
        self.lock = threading.Lock()
        self.last_use = next(_clock)
        self._token: object = None  # of the forward pass whose states the buffers hold
        self._on_host = on_host

        def buffer(make: Callable[[tuple[int]], torch.Tensor], size: int) -> torch.Tensor:
            return recorder.staging(size, make((0,)).dtype) if on_host else make((size,))

        rows = {Kind.RESULTS: 0, Kind.VJP: 1, Kind.JACOBIAN: job.rows}[kind]
        with torch.inference_mode(False):  # Later calls write to the buffers, in any mode.
            values = buffer(recorder.numbers, job.value_count)
            results = buffer(recorder.reals, job.result_count)
            cotangents = buffer(recorder.reals, job.result_count if kind is Kind.VJP else 0)
            gradient = buffer(recorder.numbers, rows * job.value_count)
            # Scattered reads and writes of the host's memory are slow, unless they are few.
            is_far = results.device != recorder.device and job.result_count > _MAX_FAR_RESULTS
            near = recorder.reals((job.result_count,)) if is_far else results
            if kind is Kind.JACOBIAN:
                job.jacobian(recorder, values, near, gradient)
            else:
                states = job.forward(recorder, values, near, reversible=kind is Kind.VJP)
            if is_far:
                copy(recorder, near, results)
            self._forward = recorder.replay()
            if kind is Kind.VJP:
                near = cotangents
                if cotangents.device != recorder.device and not job.is_energy:
                    near = recorder.reals((job.result_count,))  # Many threads read each of these.
                    copy(recorder, cotangents, near)
                job.backward(states, near, gradient)
                self._backward = recorder.replay()
        self._tensors = values, results, cotangents, gradient
        buffers = [b.numpy() if on_host else b for b in self._tensors]
        self._values, self._results, self._cotangents, self._gradient = buffers
        self.nbytes = sum(tensor.nbytes for tensor in recorder.held)
        self._held, self._copy = recorder.held, recorder.copy_now
        self._fence = recorder.fence((recorder.held, self._forward, job))
        self._fence.leave()  # The buffers' last owners may still be at work on this stream.

    def results(self, values: Flat) -> tuple[Flat, object]:
        self._begin()
        self._fill(self._values, values)
        self._forward()
        (results,) = self._end(self._results)
        self._token = object()
        return results, self._token

    def vjp(self, values: Flat, cotangents: Flat, token: object) -> Flat:
        has_states = token is not None and token is self._token
        self._begin()
        self._fill(self._cotangents, cotangents)
        if not has_states:
            self._fill(self._values, values)
            self._forward()
        self._backward()
        return self._end(self._gradient)[0]

    def jacobian(self, values: Flat) -> list[Flat]:
        self._begin()
        self._fill(self._values, values)
        self._forward()
        return self._end(self._results, self._gradient)

    def write_jacobian(
        self, values: torch.Tensor, results: torch.Tensor, jacobian: torch.Tensor
    ) -> None:
        own_values, own_results, _, own_jacobian = self._tensors
        self._begin()
        self._copy(values, own_values)
        self._forward()
        self._copy(own_results, results)
        self._copy(own_jacobian, jacobian)
        self._fence.leave()

    def _begin(self) -> None:
        self._token, self.last_use = None, next(_clock)
        self._fence.enter()

    def _fill(self, buffer: Flat, source: Flat) -> None:
        if isinstance(buffer, np.ndarray):
            buffer[:] = source
        else:
            buffer.copy_(torch.as_tensor(source).detach())

    def _end(self, *buffers: Flat) -> list[Flat]:
        if self._on_host:
            self._fence.leave()
            self._fence.wait()
        copies = [each.copy() if isinstance(each, np.ndarray) else each.clone() for each in buffers]
        if not self._on_host:
            self._fence.leave()
        return copies


class BorrowingReplay(Replay):
    """A Jacobian of states that are too large to keep. They return to torch's cache between calls.

    In a training loop, torch hands out the same memory again, so the recorded addresses still hold.
    """

    def __init__(self, job: DeviceJob, recorder: Recorder, on_host: bool) -> None:
        super().__init__(job, recorder, Kind.JACOBIAN, on_host)
        complexes = [tensor for tensor in self._held if tensor.is_complex()]
        amplitudes = max(tensor.shape[-1] for tensor in complexes)
        states = [each.untyped_storage() for each in complexes if each.shape[-1] == amplitudes]
        self._states = [(storage, storage.nbytes(), storage.data_ptr()) for storage in states]
        self.nbytes -= sum(storage.nbytes() for storage in states)

    def borrow(self) -> bool:
        """False if the states' memory is no longer where it was. The replay is then of no use."""
        is_in_place = False
        try:
            for storage, nbytes, _ in self._states:
                storage.resize_(nbytes)
            is_in_place = all(storage.data_ptr() == address for storage, _, address in self._states)
        finally:
            if not is_in_place:
                self.give_back()
        return is_in_place

    def give_back(self) -> None:
        for storage, _, _ in self._states:
            storage.resize_(0)


class Shelf(dict[Hashable, Replay]):
    """The replays of one job. They die with it, or sooner if the cache needs their room."""

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank

    def add(self, key: Hashable, replay: Replay) -> Replay:
        with _lock():
            shelves = _shelves[self.rank]
            shelves[id(self)] = ref(self)
            replay = self.setdefault(key, replay)
            _evicted = _evict(shelves, MAX_CACHED_REPLAYS, MAX_CACHED_BYTES)  # freed after the lock
        return replay

    def take(self, key: Hashable) -> Replay | None:
        with _lock():
            return self.pop(key, None)


_clock = count()
_lock = ProcessLock()
_shelves: defaultdict[int, dict[int, ref[Shelf]]] = defaultdict(dict)  # by rank, and then by id


def drop_replays() -> bool:
    """Frees the memory of all replays, and returns whether there were any."""
    with _lock():
        evicted = [replay for shelves in _shelves.values() for replay in _evict(shelves, 0, 0)]
    return bool(evicted)


def _evict(shelves: dict[int, ref[Shelf]], most: int, most_bytes: int) -> list[Replay]:
    """Keeps a rank's most recently used replays within both limits, and returns the others."""
    entries = []
    for identity, reference in list(shelves.items()):
        if shelf := reference():
            entries += [(replay.last_use, shelf, key) for key, replay in shelf.items()]
        else:
            del shelves[identity]
    evicted, total = [], 0
    entries.sort(key=lambda entry: -entry[0])
    for newer, (_, shelf, key) in enumerate(entries):
        total += shelf[key].nbytes
        if newer >= most or (newer and total > most_bytes):
            evicted.append(shelf.pop(key))
    return evicted
