"""Checks that ranks hold the same matrix, by comparing random sketches of ten numbers a row.

A hash would be too strict, since kernels that add with atomics round differently on each rank.
"""

from functools import lru_cache

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.linear.backends.reference import matmul

_PROJECTIONS = 4
_LEAST_TOLERANCE = 2**-9  # float32 GEMMs may run in TF32


def sketch(matrix: Tensor) -> Tensor:
    """Each row's norm and random projections, which roughly preserve distances between rows.

    A second set has the outlier columns scaled down, since one outlier can hide all other columns.
    """
    wide = matrix.detach().float()
    sizes = wide.norm(dim=0).nan_to_num_(0, 0)
    typical = sizes.where(sizes > 0, torch.nan).nanmedian()
    forms = wide, wide * (typical / sizes).nan_to_num_(1).clamp_(max=1)
    projections = _projections(wide.shape[1], wide.device)
    sketches = [
        torch.cat([f.norm(dim=1, keepdim=True), matmul(f, projections)], dim=1) for f in forms
    ]
    return torch.stack(sketches).to(HOST)


def are_close(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sketches differ by no more than rounding in `dtype` could explain.

    Rows that are not finite pass, since their NaN or infinity reaches every rank's result anyway.
    """
    tolerance = max(torch.finfo(dtype).eps ** 0.5, _LEAST_TOLERANCE)
    for ours, theirs in zip(first, second, strict=True):
        norms = ours[:, 0]
        # A row that has cancelled to almost zero still has a typical row's rounding error.
        if ((ours - theirs).norm(dim=1) > tolerance * norms.maximum(norms.nanmedian())).any():
            return False
    return True


@lru_cache(maxsize=16)
def _projections(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator(HOST).manual_seed(0)
    projections = torch.randn(
        width, _PROJECTIONS, generator=generator, dtype=torch.float32, device=HOST
    )
    return projections.div_(_PROJECTIONS**0.5).to(device)
