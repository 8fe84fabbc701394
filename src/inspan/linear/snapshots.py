"""Weights that are quantised once, and again only after they change.

A snapshot belongs to the weight's memory, and not to a layer. So it is freed with that memory, and
until then it stays at one address, where a captured CUDA graph may be reading it.

A write through `.data` bumps no version. To see it, the memory is marked as copy-on-write with no
other owner. Torch removes that mark, and copies nothing, when it hands out a pointer to write to.
"""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from inspan.linear.backends import select_backend
from inspan.linear.precisions import Quantized

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@dataclass
class _Snapshot:
    quantized: Quantized
    version: int | None = None  # of the weight that it is known to match


# Several weights may be views of one storage.
_snapshots: weakref.WeakKeyDictionary[UntypedStorage, dict[tuple[Any, ...], _Snapshot]]
_snapshots = weakref.WeakKeyDictionary()
_renewing = threading.RLock()


def take(weight: Tensor) -> None:
    """Quantises a plain tensor now, into the snapshot that it has, if any."""
    if not (weight.is_cuda or weight.is_cpu) or weight.dim() != 2:
        return
    storage = weight.untyped_storage()
    with _renewing, torch.inference_mode():
        views = _snapshots.get(storage, {})
        if not _is_marked(weight):
            for each in views.values():
                each.version = None
        # Memory that cannot be resized is shared with NumPy or a file, which write to it unseen.
        if not storage.nbytes() or (weight.is_cpu and not storage.resizable()):
            return
        quantized = select_backend(weight.device, weight.dtype).quantize(weight)
        snapshot = views.setdefault(_view(weight), _Snapshot(quantized))
        snapshot.version = None
        if snapshot.quantized is not quantized:
            for target, source in zip(snapshot.quantized, quantized, strict=True):
                target.copy_(source)
        if not _mark(weight):
            return
        if storage not in _snapshots:
            _snapshots[storage] = views
            weakref.finalize(storage, _await_streams, weight.device).atexit = False
        if not _is_capturing(weight):  # which only records the work
            if weight.is_cuda:  # the next call may be on another stream
                torch.cuda.current_stream(weight.device).synchronize()
            snapshot.version = _version(weight)


def find(weight: Tensor) -> Quantized | None:
    """A plain tensor's snapshot, brought up to date. With None, the caller must quantise it."""
    views = _snapshots.get(weight.untyped_storage())
    snapshot = views.get(_view(weight)) if views else None
    if snapshot is None:
        return None
    if not _is_marked(weight) or snapshot.version != _version(weight):
        if _is_capturing(weight):  # the change may be part of the graph
            return None
        take(weight)
    return None if snapshot.version is None else snapshot.quantized


def _view(weight: Tensor) -> tuple[Any, ...]:
    return weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, weight.is_neg()


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def _mark(weight: Tensor) -> bool:
    """Torch refuses memory that its own allocators did not make, such as another process's."""
    try:
        torch._lazy_clone(weight)
    except RuntimeError:
        return False
    return bool(_is_marked(weight))


def _is_capturing(weight: Tensor) -> bool:
    if not weight.is_cuda:
        return False
    with torch.cuda.device(weight.device):
        return torch.cuda.is_current_stream_capturing()


def _await_streams(device: torch.device) -> None:
    """`record_stream` protects neither marked memory nor its snapshot from being reused early."""
    is_usable = device.type == "cuda" and torch.cuda.is_initialized()  # it is not, after a fork
    if is_usable and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)
