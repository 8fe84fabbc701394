"""Copies within and between devices, in order with the streams on both sides."""

from typing import Any

import torch

from inspan.core.devices import GPU_TYPES, gpus, has_peer_access

Event = Any  # a torch.cuda.Event or torch.xpu.Event; None for a device without streams
Stream = Any

STAGING_BYTES = 32 << 20
# Below this size the driver's own staging of pageable memory is as fast as ours.
_MIN_STAGED_BYTES = 1 << 20
# An exchange in place holds this fraction of its tensor in a buffer, within these limits.
_EXCHANGE_FRACTION = 8
MIN_EXCHANGE_BYTES, MAX_EXCHANGE_BYTES = 512 << 10, 128 << 20


def has_streams(device: torch.device) -> bool:
    return device.type in GPU_TYPES


def current_streams() -> dict[torch.device, Stream]:
    """This thread's stream on each GPU, if torch has started any. It starts none itself."""
    kinds = [kind for kind in GPU_TYPES if torch.get_device_module(kind).is_initialized()]
    return {device: _current_stream(device) for device in gpus(kinds)}


def mark(device: torch.device) -> Event:
    """Records an event after all the work that this thread has queued on `device`."""
    return _current_stream(device).record_event() if has_streams(device) else None


def wait(event: Event, device: torch.device) -> None:
    """Makes the work that this thread goes on to do on `device` follow `event`."""
    if event is None:
        return
    if has_streams(device):
        _current_stream(device).wait_event(event)
    else:
        event.synchronize()


def finish(device: torch.device) -> None:
    """Synchronizes this thread's current stream of `device`."""
    if has_streams(device):
        _current_stream(device).synchronize()


def reserve(tensor: torch.Tensor) -> None:
    """`record_stream`: the memory of `tensor` is not reused until this stream has caught up."""
    if not has_streams(tensor.device):
        return
    if tensor.is_conj() or tensor.is_neg():
        # Given such a view, `record_stream` of torch 2.11 leaks it, and corrupts the host's heap.
        plain = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        tensor = plain.set_(tensor.untyped_storage())
    tensor.record_stream(_current_stream(tensor.device))


def copy(destination: torch.Tensor, source: torch.Tensor, after: Event = None) -> None:
    """Copies `source`, once the event `after` has passed, to a tensor of its shape and dtype.

    Whatever this thread does next with either tensor follows the copy.
    """
    wait(after, source.device)
    if destination.device != source.device:
        # Between devices, torch can get the sign of a lazily negated, strided view wrong.
        source = source.resolve_conj().resolve_neg()
        if destination.is_conj() or destination.is_neg():
            source = copy_to(destination.device, source)
    if _needs_staging(destination, source):
        _copy_through_pinned_memory(destination.view(-1), source.reshape(-1))
    else:
        destination.copy_(source)


def copy_to(device: torch.device, source: torch.Tensor, after: Event = None) -> torch.Tensor:
    """A new contiguous copy of `source` on `device`."""
    destination = torch.empty(source.shape, dtype=source.dtype, device=device)
    copy(destination, source, after)
    return destination


def exchange_bytes(tensor: torch.Tensor) -> int:
    """The most that exchanging the parts of `tensor` in place may take in buffers."""
    return min(max(tensor.nbytes // _EXCHANGE_FRACTION, MIN_EXCHANGE_BYTES), MAX_EXCHANGE_BYTES)


def _current_stream(device: torch.device) -> Stream:
    return torch.get_device_module(device).current_stream(device)


def _needs_staging(destination: torch.Tensor, source: torch.Tensor) -> bool:
    return (
        source.nbytes >= _MIN_STAGED_BYTES
        and (source.is_cuda or destination.is_cuda)
        and destination.is_contiguous()
        and not has_peer_access(destination.device, source.device)
        and not (source.is_pinned() or destination.is_pinned())
    )


def _copy_through_pinned_memory(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Double buffering: one pinned buffer fills while the other drains."""
    step = min(STAGING_BYTES // source.itemsize, len(source))
    buffers = torch.empty((2, step), dtype=source.dtype, pin_memory=True)
    filled: list[Event] = [None, None]
    drained: list[Event] = [None, None]
    sources, destinations = source.split(step), destination.split(step)

    def fill(part: int) -> None:
        wait(drained[part % 2], source.device)
        buffers[part % 2, : len(sources[part])].copy_(sources[part], non_blocking=True)
        filled[part % 2] = mark(source.device)

    fill(0)
    for part, target in enumerate(destinations):
        if part + 1 < len(sources):
            fill(part + 1)
        wait(filled[part % 2], destination.device)
        target.copy_(buffers[part % 2, : len(target)], non_blocking=True)
        drained[part % 2] = mark(destination.device)
