"""A live view of part of a tensor that has a storage of its own, as safetensors requires."""

import weakref

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from inspan.linear.functional import are_plain


def can_alias(tensor: Tensor) -> bool:
    return are_plain(tensor) and (tensor.is_cpu or tensor.is_cuda) and tensor.numel() > 0


def leading_rows(tensor: Tensor, rows: int) -> Tensor:
    """`tensor[:rows]`, in the same memory, with a storage that holds nothing else."""
    with torch.inference_mode(tensor.is_inference()):
        return _alias(_owner(tensor)[:rows])


def _owner(tensor: Tensor) -> Tensor:
    """An equal view, whose storage keeps its memory for as long as an alias needs it.

    Moving a storage to shared memory frees what it held. So the tensor becomes an alias too, and
    such a move never reaches the storage that owns the memory.
    """
    storage = tensor.untyped_storage()
    if tensor.is_shared():  # as every CUDA tensor is
        return tensor
    if (known := vars(storage).get("_owner")) and (owner := known()) is not None:
        offset = (tensor.data_ptr() - owner.data_ptr()) // tensor.element_size()
        return tensor.new_empty(0).set_(owner, offset, tensor.shape, tensor.stride())
    original = tensor.detach()
    tensor.data = _alias(original)
    vars(tensor.untyped_storage())["_owner"] = weakref.ref(storage)
    return original


def _alias(tensor: Tensor) -> Tensor:
    return from_dlpack(to_dlpack(tensor.detach()))
