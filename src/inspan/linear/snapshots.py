"""Snapshots: cached fp8 copies of weights, which are quantised again only after a change.

A snapshot belongs to the weight's storage, and not to a layer. So it is freed with that storage.
Until then it stays at one address, where a captured CUDA graph may be reading it.

A write through `.data` does not bump the version counter. To detect it, the storage is marked as
copy-on-write (COW) with no other owner. Torch removes that mark, and copies nothing, whenever it
hands out a writable pointer. Host memory that can be written without torch gets a checksum instead.
"""

import threading
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from inspan.linear.backends import select_backend
from inspan.linear.precisions import Quantized

_is_cow = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@dataclass
class _Snapshot:
    quantized: Quantized
    stamp: tuple[int, ...] | None = None  # the weight's `_stamp` when quantised; None if stale


# Several weights may be views of one storage.
_snapshots: weakref.WeakKeyDictionary[UntypedStorage, dict[tuple[Any, ...], _Snapshot]]
_snapshots = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def take(weight: Tensor) -> None:
    """Quantises a plain tensor now. An existing snapshot is overwritten in place."""
    if not (weight.is_cuda or weight.is_cpu) or weight.dim() != 2:
        return
    storage = weight.untyped_storage()
    with _lock, torch.inference_mode():
        views = _snapshots.get(storage, {})
        if _lost_cow_mark(weight):
            for each in views.values():
                each.stamp = None
        if not storage.nbytes():
            return
        stamp = _stamp(weight)
        quantized = select_backend(weight.device, weight.dtype).quantize(weight)
        snapshot = views.setdefault(_view_key(weight), _Snapshot(quantized))
        snapshot.stamp = None
        if snapshot.quantized is not quantized:
            for target, source in zip(snapshot.quantized, quantized, strict=True):
                target.copy_(source)
        if not (_may_be_shared(weight) or _mark_cow(weight)):
            return
        if storage not in _snapshots:
            _snapshots[storage] = views
            weakref.finalize(storage, _await_streams, weight.device).atexit = False
        if not _is_capturing(weight):  # a capture records the kernel without running it
            if weight.is_cuda:  # the next call may be on another stream
                torch.cuda.current_stream(weight.device).synchronize()
            snapshot.stamp = stamp


def find(weight: Tensor) -> Quantized | None:
    """A plain tensor's snapshot, brought up to date, or None if the caller must quantise it."""
    views = _snapshots.get(weight.untyped_storage())
    snapshot = views.get(_view_key(weight)) if views else None
    if snapshot is None:
        return None
    if _lost_cow_mark(weight) or snapshot.stamp != _stamp(weight):
        if _is_capturing(weight):  # the change may be part of the graph
            return None
        take(weight)
    return None if snapshot.stamp is None else snapshot.quantized


def _view_key(weight: Tensor) -> tuple[Any, ...]:
    return weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, weight.is_neg()


def _stamp(weight: Tensor) -> tuple[int, ...]:
    version = 0 if weight.is_inference() else weight._version
    if not _may_be_shared(weight):
        return (version,)
    content = weight.detach().resolve_neg().contiguous().view(-1).view(torch.uint8)
    return version, zlib.crc32(content.numpy().data)


def _may_be_shared(weight: Tensor) -> bool:
    """Whether NumPy or another process might write to this memory.

    All that marks NumPy's memory is that it cannot be resized, so a loaded file's counts too.
    """
    if not weight.is_cpu:
        return False
    storage = weight.untyped_storage()
    return storage.is_shared() or not storage.resizable()


def _lost_cow_mark(weight: Tensor) -> bool:
    return not (_is_cow(weight) or _may_be_shared(weight))


def _mark_cow(weight: Tensor) -> bool:
    """Marks the storage as COW. That fails for memory that torch did not allocate itself."""
    try:
        torch._lazy_clone(weight)
    except RuntimeError:
        return False
    storage = weight.untyped_storage()
    vars(storage)["resize_"] = partial(_resize, weakref.ref(storage))
    return bool(_is_cow(weight))


def _resize(reference: Callable[[], Any], size: int) -> Any:
    """Replaces a marked storage's `resize_`, with which FSDP and offloaders free a weight.

    Torch 2.13 fails on every later write if memory is resized while it is marked.
    """
    storage = reference()
    with _lock:
        if views := _snapshots.get(storage):
            _await_streams(storage.device)
            views.clear()
        storage.data_ptr()  # removes the mark
    return UntypedStorage.resize_(storage, size)


def _is_capturing(weight: Tensor) -> bool:
    if not weight.is_cuda:
        return False
    with torch.cuda.device(weight.device):
        return torch.cuda.is_current_stream_capturing()


def _await_streams(device: torch.device) -> None:
    """Lets other streams finish reading a weight and its snapshot before these are freed.

    A caller's `record_stream` would not do that: it skips marked memory, and cannot reach ours.
    """
    is_usable = device.type == "cuda" and torch.cuda.is_initialized()  # false after a fork
    if is_usable and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)
