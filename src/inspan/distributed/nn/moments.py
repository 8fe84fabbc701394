"""The mean and 2 × 2 covariance of each channel of a complex batch, over all ranks.

Each rank takes its moments about its own mean, in float64. They are merged by the parallel variance
formula of Chan, Golub and LeVeque, so a large mean costs no digits. A symmetric 2 × 2 matrix is
kept as its entries rr, ri and ii, along the last dimension.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup

from inspan.distributed import collectives
from inspan.distributed.nn import functional


class Moments(NamedTuple):
    size: Tensor  # the number of values in each channel
    mean: Tensor  # [channels, 2]
    scatter: Tensor  # [channels, 3], the sums of products about the mean


def per_channel(values: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """The columns of `values`, shaped to broadcast against `like`, and in its dtype."""
    shape = len(values), *[1] * (like.dim() - 2), values.shape[-1]
    return values.to(like.dtype).reshape(shape).unbind(-1)


def channel_sums(part: Tensor) -> Tensor:
    return part.sum([0, *range(2, part.dim())])


def local_moments(real: Tensor, imag: Tensor, origin: Tensor) -> Moments:
    """Those of this rank's values, which are given relative to an `origin` close to their mean."""
    size = origin.new_full((), real.numel() // len(origin))
    sums, products = _PowerSums.apply(real, imag)  # type: ignore[no-untyped-call]
    offset = sums / size.clamp(min=1)
    return Moments(size, origin + offset, products - size * _outer(offset))


def merged_moments(own: Moments, group: ProcessGroup) -> Moments:
    """Those of all ranks' values. Every rank gets the same bits."""
    # Each rank fills one row of a table, so the sum rounds nothing.
    row = torch.cat([own.size[None], own.mean.flatten(), own.scatter.flatten()])
    table = torch.nn.functional.pad(
        row[None], (0, 0, group.rank(), group.size() - group.rank() - 1)
    )
    if torch.compiler.is_compiling():
        table = torch.ops.inspan.sum_over_ranks(table, group.group_name)
    else:
        table = functional.all_reduce(table, group=group)
    sizes, means, scatters = table.split([1, own.mean.numel(), own.scatter.numel()], 1)
    weights, size = sizes.detach()[..., None], sizes.detach().sum()
    means, scatters = means.unflatten(1, (-1, 2)), scatters.unflatten(1, (-1, 3))
    mean = (weights * means).sum(0) / size.clamp(min=1)
    return Moments(size, mean, (scatters + weights * _outer(means - mean)).sum(0))


def inverse_square_root(covariance: Tensor, eps: float) -> Tensor:
    """(V + eps I)^(-1/2) for each channel, as [channels, 2, 2].

    For M = V + eps I and s² = det M, it is (adj M + s I) / (s √(tr M + 2s)). Unlike an
    eigendecomposition, that has a gradient where the eigenvalues are equal.
    """
    rr, ri, ii = covariance.unbind(-1)
    determinant = rr * ii - ri * ri
    # Rounding can make that of a singular V negative. The terms in eps are added afterwards, so
    # that they are not lost in the subtraction.
    determinant = determinant - determinant.detach().clamp(max=0)
    s = (determinant + eps * (rr + ii + eps)).sqrt()
    scale = s * (rr + ii + 2 * (eps + s)).sqrt()
    return as_matrices(torch.stack([ii + eps + s, -ri, rr + eps + s], -1) / scale[:, None])


def as_matrices(entries: Tensor) -> Tensor:
    return torch.stack([entries[:, :2], entries[:, 1:]], 1)


def as_entries(matrices: Tensor) -> Tensor:
    return torch.cat([matrices[:, 0], matrices[:, 1, 1:]], 1)


def _outer(vectors: Tensor) -> Tensor:
    real, imag = vectors.unbind(-1)
    return torch.stack([real * real, real * imag, imag * imag], -1)


class _PowerSums(torch.autograd.Function):
    """Each channel's sums and sums of products. Autograd would keep the copies in float64."""

    generate_vmap_rule = True

    @staticmethod
    def forward(real: Tensor, imag: Tensor) -> tuple[Tensor, Tensor]:
        x, y = real.to(torch.float64, copy=True), imag.to(torch.float64, copy=True)
        sums, cross = torch.stack([channel_sums(x), channel_sums(y)], -1), channel_sums(x * y)
        return sums, torch.stack([channel_sums(x.mul_(x)), cross, channel_sums(y.mul_(y))], -1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: object) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, of_sums: Tensor, of_products: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        (r, i), (rr, ri, ii) = per_channel(of_sums, x), per_channel(of_products, x)
        return r.addcmul(2 * rr, x).addcmul_(ri, y), i.addcmul(ri, x).addcmul_(2 * ii, y)


def _sum_over_ranks(tensor: Tensor, group_name: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    collectives.all_reduce(total, group=_resolve_process_group(group_name))
    return total


def _keep_group_name(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group_name = inputs[1]


def _sum_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return torch.ops.inspan.sum_over_ranks(gradient, ctx.group_name), None


# As an operator, the all-reduce does not break the graph of `torch.compile`.
_library = torch.library.Library("inspan", "FRAGMENT")
_library.define(
    "sum_over_ranks(Tensor tensor, str group_name) -> Tensor", tags=[torch.Tag.cudagraph_unsafe]
)
_library.impl("sum_over_ranks", _sum_over_ranks, "CompositeExplicitAutograd")
torch.library.register_fake(
    "inspan::sum_over_ranks", lambda tensor, _: tensor.new_empty(tensor.shape), lib=_library
)
torch.library.register_autograd(
    "inspan::sum_over_ranks", _sum_gradients, setup_context=_keep_group_name, lib=_library
)
