"""A layer whose values and gradients are exact in half precision, for `inspan doctor`."""

import torch
from torch import Tensor

from inspan.core.team import Group, Team
from inspan.linear.autograd import LinearFunction
from inspan.linear.backends.cuda.gemm import autotune

_INNER, _COLUMNS = 256, 1024
_GPU_ROWS, _CPU_ROWS = 1024, 16  # on a GPU, enough to trigger autotuning


def largest_error(team: Team) -> float:
    with autotune.waiting():  # or only torch's own kernels would be checked
        return max(team.run(_error))


def _error(group: Group) -> float:
    """Sums of up to 2,048 products of −1, 0 and 1 are never rounded in fp16."""
    rows = _CPU_ROWS if group.device.type == "cpu" else _GPU_ROWS
    generator = torch.Generator().manual_seed(group.rank)
    shapes = (rows, _INNER), (_COLUMNS, _INNER), (_COLUMNS,)
    exact = [torch.randint(-1, 2, shape, generator=generator).float() for shape in shapes]
    half = [tensor.to(group.device, torch.float16).requires_grad_() for tensor in exact]
    x, weight, bias = (tensor.requires_grad_() for tensor in exact)
    with torch.enable_grad():
        expected = _with_gradients((x @ weight.T + bias).relu(), exact)
        # `linear` would leave a call of this size to torch.
        found = _with_gradients(LinearFunction.apply(*half, "relu", "full", False, None)[0], half)
    return float((found.cpu() - expected).abs().max().nan_to_num(torch.inf))


def _with_gradients(y: Tensor, inputs: list[Tensor]) -> Tensor:
    gradients = torch.autograd.grad(y, inputs, torch.ones_like(y))
    return torch.cat([tensor.detach().flatten() for tensor in (y, *gradients)])
