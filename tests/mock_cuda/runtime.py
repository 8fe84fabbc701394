"""`torch.cuda` on the mock GPUs: devices, streams and events."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.mock_cuda.machine import HOST, machine


class Stream:
    def __init__(self, device=None, priority=0, *, queue=None):
        if queue is None:
            machine.touch(index := machine.index_of(device))
            queue = machine.queue(index, None)
        self.queue, self.device, self.cuda_stream = queue, queue.device, queue.handle

    def __eq__(self, other):
        return isinstance(other, Stream) and other.queue is self.queue

    def __hash__(self):
        return hash(self.queue)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        machine.touch(self.queue.index)
        self.queue.wait(event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        machine.synchronize(self.queue)

    def query(self):
        """Work ends as late as it may, which is when the host waits for it."""
        return _is_complete(machine.mark(self.queue))


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.index, self.clock = None, {}

    def record(self, stream=None):
        queue = (stream or current_stream()).queue
        if self.index not in (None, queue.index):
            machine.fail(f"An event of cuda:{self.index} is recorded on {queue}.")
        self.index, self.clock = queue.index, machine.mark(queue)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        machine.touch(self.index)
        HOST.wait(self.clock)

    def query(self):
        """The work ends just after it was asked for, so that a loop of queries ends too."""
        was_complete = _is_complete(self.clock)
        self.synchronize()
        return was_complete


def _is_complete(clock):
    return all(HOST.follows(*each) for each in clock.items())


def current_stream(device=None):
    return Stream(queue=machine.current_queue(machine.index_of(device)))


def set_device(device):
    if (index := machine.index_of(device)) not in machine.lost:
        machine.touch(index)
    machine.thread.contexts[-1] = index


def set_stream(stream):
    """As torch's, it makes the stream's device current too."""
    if stream.queue.index != machine.current_device:
        set_device(stream.device)
    machine.thread.queues[stream.queue.index] = stream.queue


@contextmanager
def on_device(device):
    previous = machine.current_device
    if machine.index_of(device) != previous:
        set_device(device)
    try:
        yield
    finally:
        if machine.current_device != previous:  # Torch makes no context only to go back to it.
            machine.thread.contexts[-1] = None if previous in machine.forbidden else previous


@contextmanager
def on_stream(stream):
    previous = current_stream(stream.device)
    with on_device(stream.device):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(previous)


def synchronize(device=None):
    machine.touch(index := machine.index_of(device))
    for queue in list(machine.queues.values()):
        if queue.index == index:
            machine.synchronize(queue)


def properties(device=None):
    index = machine.index_of(device)
    card = {"name": "Mock GPU", "major": 9, "minor": 0, "multi_processor_count": 4}
    place = {"uuid": f"mock-{index}", "pci_domain_id": 0, "pci_bus_id": index, "pci_device_id": 0}
    return SimpleNamespace(total_memory=machine.capacity, **card, **place)


def mem_get_info(device=None):
    machine.touch(index := machine.index_of(device))
    return machine.capacity - machine.used_bytes(index), machine.capacity


def install(patch):
    replacements = {
        "Event": Event,
        "Stream": Stream,
        "can_device_access_peer": lambda device, peer: machine.has_peer_access,
        "current_device": lambda: machine.current_device,
        "current_stream": current_stream,
        "default_stream": lambda at=None: Stream(queue=machine.queue(machine.index_of(at), 0)),
        "device": on_device,
        "device_count": lambda: machine.count,
        "get_device_properties": properties,
        "init": lambda: None,
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_initialized": lambda: True,
        "manual_seed_all": lambda seed: None,
        "mem_get_info": mem_get_info,
        "memory_stats_as_nested_dict": lambda device=None: {},
        "set_device": set_device,
        "set_stream": set_stream,
        "stream": on_stream,
        "synchronize": synchronize,
    }
    for name, replacement in replacements.items():
        patch.setattr(torch.cuda, name, replacement)
    # A future with devices would order streams by itself. These do not, which is only stricter.
    start = torch.futures.Future.__init__
    patch.setattr(torch.futures.Future, "__init__", lambda self, devices=None: start(self))
    private = {
        "_cuda_getDevice": lambda: machine.current_device,
        "_cuda_getCurrentRawStream": lambda index: machine.current_queue(index).handle,
    }
    for name, replacement in private.items():
        patch.setattr(torch._C, name, replacement, raising=False)
