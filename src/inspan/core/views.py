"""Converting between any view of a tensor and the flat memory that collectives work on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from inspan.core import transfer


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def is_plain(tensor: Tensor, device: torch.device) -> bool:
    """Whether it is contiguous, on `device`, and has no lazy conjugation or negation."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not is_lazy and tensor.device == device


def is_same_plain(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one size are the same plain memory."""
    are_plain = is_plain(first, first.device) and is_plain(second, first.device)
    return are_plain and first.data_ptr() == second.data_ptr()


def flat_input(tensor: Tensor, device: torch.device, outputs: Sequence[Tensor] = ()) -> Tensor:
    """Its elements as a flat tensor that aliases none of `outputs`. It copies only if it must."""
    if is_plain(tensor, device) and not any(_share_memory(tensor, each) for each in outputs):
        return _flat(tensor)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=device)
    transfer.copy(flat.view(tensor.shape), tensor.detach())
    return flat


@contextmanager
def flat_output(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Yields a flat tensor to write to. After the block, `tensor` has its elements."""
    if is_plain(tensor, device):
        yield _flat(tensor)
    else:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=device)
        yield flat
        write(tensor, flat)


def write(tensor: Tensor, flat: Tensor) -> None:
    transfer.copy(tensor.detach(), flat.view(tensor.shape))


def _flat(tensor: Tensor) -> Tensor:
    """Unlike `view`, this gives even one element a stride of 1, which a view as bytes needs."""
    return (tensor.detach() if tensor.requires_grad else tensor).as_strided((tensor.numel(),), (1,))


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
