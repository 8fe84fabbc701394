"""Batch normalisation of complex numbers, as in Trabelsi et al., "Deep Complex Networks"."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.distributed.nn import moments
from inspan.distributed.nn.moments import Moments, channel_sums, per_channel
from inspan.distributed.runtime.communicator import communicator_of


class ComplexBatchNorm(nn.Module):
    """`nn.SyncBatchNorm` for complex inputs, which whitens real and imaginary parts together.

    With each value as the vector x of its two parts, a channel gives W (V + eps I)^(-1/2) (x − μ) +
    b. The mean μ and the covariance V are over the batches of all ranks, which may differ in size
    or be empty. Training takes one all-reduce in each direction. Without a job it runs alone.

    Args:
        num_features: C, for inputs of the shape [N, C, ...].
        eps: Is added to the covariance's diagonal.
        momentum: The weight of each batch in the running statistics, or None for their average.
        affine: Whether to learn W and b. They start as I / √2 and 0, which gives unit power.
        track_running_stats: Whether to keep statistics for `eval()`. Without them, it uses this
            rank's batch.
        process_group: The ranks that share statistics. By default all.
        device: That of the parameters and buffers.
        dtype: Their precision, as a real or complex dtype. They are all real.
        bias: Whether `affine` includes b.

    Attributes:
        weight: W, as [C, 2, 2].
        bias: b, as [C, 2].
        running_mean: μ, as [C, 2].
        running_var: The unbiased V, as [C, 2, 2].
        num_batches_tracked: The number of batches in the running statistics.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> z = torch.tensor([[5 + 1j], [7 + 5j], [6 + 0j], [2 - 4j]])
        >>> parts = torch.view_as_real(dist.ComplexBatchNorm(1, affine=False)(z))[:, 0]
        >>> torch.allclose(parts.T.cov(correction=0), torch.eye(2), atol=1e-4)
        True
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_features < 1:
            raise ValueError(f"Expected num_features to be at least 1, but got {num_features!r}.")
        if not eps >= 0:
            raise ValueError(f"Expected eps to be at least 0, but got {eps!r}.")
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"Expected momentum to be None or from 0 to 1, but got {momentum!r}.")
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"Expected a floating or complex dtype, but got {dtype}.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.process_group = process_group

        def new(*shape: int) -> Tensor:
            return torch.empty(num_features, *shape, device=device, dtype=dtype and dtype.to_real())

        self.register_parameter("weight", nn.Parameter(new(2, 2)) if affine else None)
        self.register_parameter("bias", nn.Parameter(new(2)) if affine and bias else None)
        count = torch.empty((), dtype=torch.int64, device=device)
        buffers = {"running_mean": new(2), "running_var": new(2, 2), "num_batches_tracked": count}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forgets all batches: the mean becomes 0, and the covariance the identity."""
        for buffer in self.buffers(recurse=False):
            buffer.zero_()
        if self.running_var is not None:
            _fill_diagonals(self.running_var, 1)

    def reset_parameters(self) -> None:
        """Gives the parameters and the running statistics their first values."""
        self.reset_running_stats()
        for parameter in self.parameters(recurse=False):
            nn.init.zeros_(parameter)
        if self.weight is not None:
            _fill_diagonals(self.weight, 0.5**0.5)

    def forward(self, input: Tensor) -> Tensor:
        """Normalises `input`, a complex tensor [N, C, ...], and keeps its dtype."""
        group = self._sharing_group()
        if torch.compiler.is_compiling():
            return self._normalise(input, group)
        if group is not None and (communicator := communicator_of(group)):
            with communicator.refusing(type(self).__name__, [input]):
                return self._normalise(input, group)
        return reports_out_of_memory(self._normalise)(input, group)

    def extra_repr(self) -> str:
        """The arguments, for `print(model)`."""
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.to(torch.complex128)` sets this layer's precision, and leaves it real."""

        def keeping_real(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device, result.dtype.to_real()) if result.is_complex() else result
            )

        return super()._apply(keeping_real, recurse)  # type: ignore[no-untyped-call]

    def _sharing_group(self) -> ProcessGroup | None:
        """None if this call involves no other rank."""
        if not (self.training and torch_distributed.is_initialized()):
            return None
        group = torch_distributed.group.WORLD if self.process_group is None else self.process_group
        if not isinstance(group, ProcessGroup):
            raise ValueError(f"Expected a process_group that has this rank, but got {group!r}.")
        return group if group.size() > 1 else None

    def _normalise(self, input: Tensor, group: ProcessGroup | None) -> Tensor:
        self._check(input, group)
        z = input.to(torch.promote_types(input.dtype, torch.complex64)).resolve_conj()
        real, imag = torch.view_as_real(z).unbind(-1)
        if self.training or self.running_mean is None or self.running_var is None:
            sums = [channel_sums(part.detach()) for part in (real, imag)]
            estimate = torch.stack(sums, -1) / max(z.numel() // self.num_features, 1)
            real, imag, origin = _centred(real, imag, estimate)
            batch = moments.local_moments(real, imag, origin)
            batch = batch if group is None else moments.merged_moments(batch, group)
            if self.training and self.track_running_stats:
                self._track(batch)
            mean, covariance = batch.mean, batch.scatter / batch.size.clamp(min=1)
        else:
            real, imag, origin = _centred(real, imag, self.running_mean)
            mean, covariance = self.running_mean.double(), moments.as_entries(self.running_var)
        matrix = moments.inverse_square_root(covariance.double(), self.eps)
        matrix = matrix if self.weight is None else self.weight.double() @ matrix
        shift = (matrix * (origin - mean)[:, None]).sum(-1)
        shift = shift if self.bias is None else shift + self.bias
        transform = _Affine.apply if self.training else _Affine.forward  # which has a forward mode
        output: Tensor = transform(real, imag, matrix.flatten(1), shift)
        return output.to(input.dtype)

    def _check(self, input: Tensor, group: ProcessGroup | None) -> None:
        if not (isinstance(input, Tensor) and input.is_complex()):
            kind = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise TypeError(
                f"Expected a complex tensor, but got {kind}. nn.SyncBatchNorm takes real ones."
            )
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"Expected the shape [N, {self.num_features}, ...], but got {list(input.shape)}."
            )
        uses_batch = self.training or self.running_mean is None
        if uses_batch and group is None and input.numel() == self.num_features:
            raise ValueError(
                f"Expected more than one value per channel, but got the shape {list(input.shape)}."
            )

    @torch.no_grad()
    def _track(self, batch: Moments) -> None:
        """A batch of under two values is left out. The host does not wait to learn its size."""
        mean, covariance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if mean is None or covariance is None or count is None:
            return
        is_counted = batch.size > 1
        count.add_(is_counted)
        weight = 1 / count.double() if self.momentum is None else self.momentum
        unbiased = moments.as_matrices(batch.scatter / (batch.size - 1))
        for running, new in (mean, batch.mean), (covariance, unbiased):
            old = running.double()
            running.copy_(torch.where(is_counted, (1 - weight) * old + weight * new, old))


class _Affine(torch.autograd.Function):
    """A x + b in each channel, as complex numbers. Autograd would keep the result's parts too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(real: Tensor, imag: Tensor, matrix: Tensor, shift: Tensor) -> Tensor:
        (rr, ri, ir, ii), (r, i) = per_channel(matrix, real), per_channel(shift, real)
        parts = r.addcmul(rr, real).addcmul_(ri, imag), i.addcmul(ir, real).addcmul_(ii, imag)
        return torch.complex(*parts)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        *inputs, matrix = ctx.saved_tensors
        # Each part is read five times, which is faster from a dense copy.
        r, i = map(torch.clone, torch.view_as_real(gradient.resolve_conj()).unbind(-1))
        rr, ri, ir, ii = per_channel(matrix, r)
        of_matrix = torch.stack([channel_sums(g * x) for g in (r, i) for x in inputs], -1)
        of_shift = torch.stack([channel_sums(r), channel_sums(i)], -1)
        of_inputs = (rr * r).addcmul_(ir, i), (ri * r).addcmul_(ii, i)
        return *of_inputs, of_matrix.double(), of_shift.double()


def _centred(real: Tensor, imag: Tensor, estimate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts less a point near their mean, and that point in float64.

    The point is rounded to the parts' precision first, so the caller knows just what was taken.
    """
    origin = estimate.to(real.dtype)
    r, i = per_channel(origin, real)
    return real - r, imag - i, origin.double()


@torch.no_grad()
def _fill_diagonals(matrices: Tensor, value: float) -> None:
    for index in range(2):
        matrices[:, index, index].fill_(value)
