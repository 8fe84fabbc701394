"""How FSDP2 holds the parameters that it cannot take as they are.

A group must have one dtype, so a complex parameter is stored as a real one with a last dimension
of 2. A scalar has no dimension to shard, so it is stored as a vector with one copy for each rank.
Its shard is then declared replicated, so that norms count it once and checkpoints need no gather.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

_MARK = "_inspan_stored_form"


class StoredForm(NamedTuple):
    """What a stored parameter stands for. Its gradient and its optimizer state have its form."""

    is_complex: bool
    is_scalar: bool

    @classmethod
    def of(cls, original: Tensor) -> "StoredForm | None":
        """None if FSDP2 gets the parameter as it is."""
        if not original.dim() and isinstance(original, DTensor):
            return None  # FSDP2 refuses it, and says why
        form = cls(original.is_complex(), not original.dim())
        return form if any(form) else None

    @classmethod
    def marked_on(cls, shard: Tensor) -> "StoredForm | None":
        return cls(*vars(shard)[_MARK]) if _MARK in vars(shard) else None

    def mark(self, shard: Tensor) -> None:
        """The mark is a plain tuple, so that `torch.load` accepts a saved parameter."""
        vars(shard)[_MARK] = tuple(self)

    def is_original(self, tensor: Tensor) -> bool:
        return (self.is_complex and tensor.is_complex()) or (self.is_scalar and not tensor.dim())

    def original(self, stored: Tensor, precision: torch.dtype | None = None) -> Tensor:
        """A view in the original form. A complex one may be a copy in a higher `precision`."""
        if self.is_scalar:
            stored = _reshaped(stored, stored.shape[1:], lambda local: local[0])
        return toggle_complex(stored.to(precision or stored.dtype)) if self.is_complex else stored

    def stored(self, original: Tensor, copies: int = 1) -> Tensor:
        stored = toggle_complex(original) if original.is_complex() else original
        if not self.is_scalar:
            return stored
        stored = _reshaped(stored, torch.Size((1, *stored.shape)), lambda local: local[None])
        return stored if copies == 1 else stored.repeat_interleave(copies, 0)

    def shard(self, original: Tensor, like: Tensor) -> Tensor:
        """A checkpoint's entry in the form of `like`. Torch leaves scalars undistributed."""
        stored = self.stored(original)
        if self.is_scalar and isinstance(like, DTensor) and not isinstance(stored, DTensor):
            local = stored.detach().to(
                like.device_mesh.device_type if like.is_meta else like.device
            )
            return _on_mesh(local, like, like.placements, local.shape)
        return stored


def as_replicated(shard: DTensor) -> nn.Parameter:
    """A scalar's shard as a replicated parameter. FSDP2 adopts it, as it does a loaded one."""
    local = shard.to_local().detach()
    replicated = _on_mesh(local, shard, [Replicate()] * shard.device_mesh.ndim, local.shape)
    return nn.Parameter(replicated, shard.requires_grad)


def toggle_complex(tensor: Tensor) -> Tensor:
    """Views a real tensor as complex, and a complex one as real."""
    if tensor.is_complex():
        shape = torch.Size((*tensor.shape, 2))
        return _reshaped(tensor, shape, lambda local: torch.view_as_real(local.resolve_conj()))
    return _reshaped(tensor, tensor.shape[:-1], torch.view_as_complex)


def _reshaped(tensor: Tensor, shape: torch.Size, view: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `view`, which gives the global `shape`, and changes no sharded dimension."""
    if not isinstance(tensor, DTensor):
        return view(tensor)
    return _on_mesh(view(tensor.to_local()), tensor, tensor.placements, shape)


def _on_mesh(
    local: Tensor, like: DTensor, placements: Sequence[Placement], shape: torch.Size
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    if local.requires_grad:
        return DTensor.from_local(local, like.device_mesh, placements, shape=shape, stride=stride)
    # `from_local` would copy a shard that FSDP2 has offloaded to the mesh's device.
    spec = DTensorSpec(like.device_mesh, tuple(placements), TensorMeta(shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)
