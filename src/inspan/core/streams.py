"""The streams of a pool's members, in order with those of the caller.

Torch reads a tensor on the current stream of the tensor's GPU, even to copy it to another device.
So a member needs the right stream on every GPU, and not only on its own.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch

from inspan.core import transfer
from inspan.core.out_of_memory import is_out_of_memory

LOST_GPU_ADVICE = (
    "That GPU is lost to this process. After a fault in a kernel, such as an illegal address, so "
    "are all its other GPUs, and all tensors on them. Restart the process to use them again."
)


class CallerStreams(NamedTuple):
    """Where a call's work begins."""

    current: dict[torch.device, transfer.Stream]  # on every GPU
    marks: dict[torch.device, transfer.Event]  # on the GPUs of the call's members


def caller_streams(devices: Iterable[torch.device]) -> CallerStreams:
    marks = dict.fromkeys(filter(transfer.has_streams, devices))
    for device in marks:
        with suppress(torch.AcceleratorError):  # The device is lost, which its member finds too.
            marks[device] = transfer.mark(device)
    return CallerStreams(transfer.current_streams(), marks)


def is_lost(device: torch.device) -> bool:
    """Whether a GPU now refuses all work. An error's text would not tell, as cuBLAS has its own."""
    try:
        if transfer.has_streams(device):
            torch.get_device_module(device).current_stream(device).query()
    except RuntimeError as error:
        return isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)
    return False


class MemberStreams:
    """The current streams of one member's thread.

    A GPU member has a stream of its own on each GPU of the call, so that its copies from there do
    not queue behind other members'. Elsewhere it borrows the caller's stream, as a CPU member does
    everywhere. That takes no event, and starts no GPU that the call does not use.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own: dict[torch.device, transfer.Stream] = {}
        self._current: dict[torch.device, transfer.Stream] = {}

    def follow(self, caller: CallerStreams) -> bool:
        """Orders this thread's work after the caller's. False if the member's GPU is lost."""
        peers = self._peers(caller)
        for device, stream in caller.current.items():
            with suppress(torch.AcceleratorError):  # Whoever needs a lost GPU finds out.
                if device in peers:
                    self._use_own(device, caller)
                elif device != self._device:
                    self._use(device, stream)
        if transfer.has_streams(self._device):
            try:
                if self._device not in self._own:
                    torch.get_device_module(self._device).set_device(self._device)
                self._use_own(self._device, caller)
                self._own[self._device].query()
            except torch.AcceleratorError:
                return False
        return True

    def finish(self, caller: CallerStreams) -> None:
        """Waits for the member's own streams. Another GPU's fault is for its member to raise."""
        for device in self._own.keys() & self._peers(caller):
            with suppress(torch.AcceleratorError):
                self._own[device].synchronize()
        if self._device in self._own:
            self._own[self._device].synchronize()

    def _peers(self, caller: CallerStreams) -> set[torch.device]:
        return caller.marks.keys() - {self._device} if self._device in caller.marks else set()

    def _use_own(self, device: torch.device, caller: CallerStreams) -> None:
        if device not in self._own:
            self._own[device] = torch.get_device_module(device).Stream(device)
        self._use(device, self._own[device])
        if (mark := caller.marks[device]) is not None:
            self._own[device].wait_event(mark)

    def _use(self, device: torch.device, stream: transfer.Stream) -> None:
        module = torch.get_device_module(device)
        if device not in self._current:
            self._current[device] = module.current_stream(device)
        if self._current[device] != stream:
            with module.device(device):  # `set_stream` would leave that device current.
                module.set_stream(stream)
            self._current[device] = stream
