"""Loss scaling for complex gradients."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from inspan.core.out_of_memory import reports_out_of_memory


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, which also unscales complex gradients, and finds their overflows."""

    @reports_out_of_memory
    def _unscale_grads_(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> Any:
        parameters = [_real(each) for group in optimizer.param_groups for each in group["params"]]
        stand_in: Any = SimpleNamespace(param_groups=[{"params": parameters}])
        return super()._unscale_grads_(stand_in, *arguments)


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
