"""The state of the mock GPUs: contexts, the order of their work, and who uses which memory."""

import os
import sys
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

_LIBRARIES = str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parent) + os.sep


class Violation(AssertionError):
    """It is no `RuntimeError`, which failover would take for a member's fault."""


class Queue:
    """A stream's place in time. `clock` says up to which step it follows each queue."""

    def __init__(self, index, handle):
        self.index, self.handle = index, handle
        self.clock = {self: 0}
        self.completed = 0  # the last step that the host has waited for
        self.freed = []  # the memory that its next allocation may reuse

    def __repr__(self):
        if self.index is None:
            return "the host"
        return (
            f"{f'stream {self.handle}' if self.handle else 'the default stream'} of {self.device}"
        )

    @property
    def device(self):
        return torch.device("cpu") if self.index is None else torch.device("cuda", self.index)

    def follows(self, other, step):
        return step <= max(other.completed, self.clock.get(other, 0))

    def wait(self, clock):
        with machine.lock:
            for queue, step in clock.items():
                if self.index is None:
                    queue.completed = max(queue.completed, step)
                else:
                    self.clock[queue] = max(self.clock.get(queue, 0), step)


HOST = Queue(None, None)


class Region(NamedTuple):
    """Some bytes of an allocation, as a strided array."""

    start: int
    shape: tuple
    strides: tuple

    def overlaps(self, other):
        arrays = (
            np.lib.stride_tricks.as_strided(_ANCHOR, (2, *shape), (start, *strides))[1]
            for start, shape, strides in (self, other)
        )
        return np.shares_memory(*arrays)  # It compares addresses, and reads nothing.


_ANCHOR = np.zeros(1, np.uint8)


class Memory:
    """One allocation of a GPU, or of pinned memory if its queue is the host's."""

    def __init__(self, queue, nbytes):
        self.queue, self.nbytes = queue, nbytes
        self.born = queue.clock[queue]
        self.uses = {}  # for each queue, the last step and place of each (region, is_write)
        self.recorded = set()  # the queues given to `record_stream`

    def unordered_uses(self, queue):
        for other, uses in self.uses.items():
            if not queue.follows(other, other.clock[other]):
                for key, (step, place) in uses.items():
                    if not queue.follows(other, step):
                        yield other, *key, place


class Work(NamedTuple):
    """An entry of the log. A copy between devices has the name "cuda:0 to cpu", or the like."""

    name: str
    queue: Queue
    nbytes: int


class _Thread(threading.local):
    def __init__(self):
        self.contexts = [None]  # the driver's stack, as devices' indices
        self.queues = {}  # the current stream of each device
        self.is_unwatched = False


class Machine:
    """There is only one, since the product's caches keep kernels and tensors between tests."""

    def __init__(self):
        self.lock = threading.RLock()
        self.queues, self.storages = {}, weakref.WeakSet()
        self.count, self.thread = 0, _Thread()

    @contextmanager
    def running(self, count):
        self.count, self.thread = count, _Thread()
        self.violations, self.log = [], []
        # Tests may change these five.
        self.forbidden = set()  # the indices of GPUs that nothing may touch
        self.lost = set()  # those on which all work fails, as after an illegal address
        self.has_peer_access = True
        self.capacity = 16 << 30
        self.kernels = {}  # for a kernel's name, a function that does its work on its arguments
        try:
            yield
        finally:
            self.count = 0
            for queue in self.queues.values():
                HOST.wait(queue.clock)

    def fail(self, message):
        self.violations.append(Violation(message))
        raise self.violations[-1]

    @property
    def current_device(self):
        return self.thread.contexts[-1] or 0

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        if index is not None and index >= self.count:
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return self.current_device if index is None else index

    def touch(self, index):
        """For whatever needs the device's context, and so would create it."""
        if index in self.forbidden:
            self.fail(f"cuda:{index} is not this test's to use, but {_caller()} does.")
        if index in self.lost:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def queue(self, index, handle):
        """Handle 0 is the device's default stream, and None makes a new stream."""
        with self.lock:
            handle = len(self.queues) + 1 if handle is None else handle
            key = handle or (index, 0)
            if key not in self.queues:
                self.queues[key] = Queue(index, handle)
            return self.queues[key]

    def current_queue(self, index):
        return HOST if index is None else self.thread.queues.get(index) or self.queue(index, 0)

    def mark(self, queue):
        self.touch(queue.index)
        with self.lock:
            return dict(queue.clock)

    def synchronize(self, queue):
        HOST.wait(self.mark(queue))

    def used_bytes(self, index):
        with self.lock:
            return sum(each.nbytes() for each in self.storages if each.memory.queue.index == index)

    def allocate(self, storage, index):
        """As in torch's allocator, memory belongs to the stream that is current at this time."""
        self.touch(index)
        queue = self.current_queue(index)
        with self.lock:
            while queue.freed:
                memory = queue.freed.pop()
                for other, _, _, place in memory.unordered_uses(queue):
                    if other not in memory.recorded:
                        self.fail(
                            f"{_caller()} may reuse freed memory of {queue}, which {place} still "
                            f"uses on {other}. It needs record_stream, or a wait."
                        )
            storage.memory = Memory(queue, storage.nbytes())
            self.storages.add(storage)
            weakref.finalize(storage, queue.freed.append, storage.memory).atexit = False

    def perform(self, name, queue, uses):
        """Queues one piece of work. Each of `uses` is a memory, a region and whether it writes."""
        self.touch(queue.index)
        place = f"{name} at {_caller()}"
        with self.lock:
            for memory, region, is_write in uses:
                self._check(place, queue, memory, region, is_write)
            if queue is not HOST:
                queue.clock[queue] += 1
                self.log.append(Work(name, queue, int(np.prod(uses[0][1].shape)) if uses else 0))
                for memory, *key in uses:
                    memory.uses.setdefault(queue, {})[*key] = queue.clock[queue], place

    def _check(self, place, queue, memory, region, is_write):
        for other, earlier, was_write, other_place in memory.unordered_uses(queue):
            if (is_write or was_write) and region.overlaps(earlier):
                self.fail(
                    f"{place} {'writes' if is_write else 'reads'} on {queue}, but is not ordered "
                    f"after the {'write' if was_write else 'read'} by {other_place} on {other}."
                )
        if not queue.follows(memory.queue, memory.born):
            self.fail(
                f"{place} on {queue} uses new memory of {memory.queue}, whose earlier work may "
                "still be using it."
            )


def _caller():
    frame = sys._getframe()
    while frame.f_back and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_library(file):
    return file.startswith(_LIBRARIES) and "test_" not in file.rpartition(os.sep)[2]


machine = Machine()
