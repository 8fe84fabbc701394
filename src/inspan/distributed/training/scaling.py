"""Loss scaling for complex gradients."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from inspan.core.out_of_memory import reports_out_of_memory


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, which also unscales complex gradients, and finds their overflows.

    Args:
        device: The type of the gradients' device, such as "cuda" or "cpu".
        init_scale: The first scale factor.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after a step that overflowed.
        growth_interval: The number of steps without an overflow before the scale grows.
        enabled: If False, nothing is scaled.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> z = torch.nn.Parameter(torch.tensor([2 + 4j]))
        >>> optimizer, scaler = torch.optim.SGD([z], lr=0.25), dist.GradScaler("cpu")
        >>> scaler.scale((z * z.conj()).real.sum()).backward()
        >>> scaler.step(optimizer)
        >>> z.tolist()
        [(1+2j)]
    """

    @reports_out_of_memory
    def _unscale_grads_(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> Any:
        parameters = [_real(each) for group in optimizer.param_groups for each in group["params"]]
        proxy: Any = SimpleNamespace(param_groups=[{"params": parameters}])
        return super()._unscale_grads_(proxy, *arguments)


def _real(parameter: Tensor) -> Tensor:
    """A tensor whose gradient is a real view of the parameter's."""
    if parameter.grad is None or not parameter.grad.is_complex():
        return parameter
    parameter.grad = parameter.grad.resolve_conj()
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
    parts = torch.view_as_real(
        parameter.grad.values() if parameter.grad.is_sparse else parameter.grad
    )
    holder = parts.detach()
    holder.grad = parts
    return holder
