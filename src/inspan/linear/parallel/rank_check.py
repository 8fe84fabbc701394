"""Telling whether ranks hold the same matrix, from ten numbers a row.

Equal bits would be too much to ask: kernels that add with atomics round differently on each rank.
"""

from functools import lru_cache

import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.linear.backends.reference import product

_PROBES = 4
_LEAST_TOLERANCE = 2**-9  # float32 products may be rounded as TF32


def sketch(matrix: Tensor) -> Tensor:
    """Each row's norm and random projections. They move about as far as the row does.

    They come a second time with the large columns shrunk, since one of those can hide all others.
    """
    wide = matrix.detach().float()
    sizes = wide.norm(dim=0).nan_to_num_(0, 0)
    typical = sizes.where(sizes > 0, torch.nan).nanmedian()
    forms = wide, wide * (typical / sizes).nan_to_num_(1).clamp_(max=1)
    probes = _probes(wide.shape[1], wide.device)
    sketches = [torch.cat([f.norm(dim=1, keepdim=True), product(f, probes)], dim=1) for f in forms]
    return torch.stack(sketches).to(HOST)


def are_alike(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sketches differ by no more than rounding in `dtype` could explain.

    Rows that are not finite pass, since they show in every rank's result.
    """
    tolerance = max(torch.finfo(dtype).eps ** 0.5, _LEAST_TOLERANCE)
    for ours, theirs in zip(first, second, strict=True):
        norms = ours[:, 0]
        # A row that has cancelled to almost nothing has the rounding errors of the others.
        if ((ours - theirs).norm(dim=1) > tolerance * norms.maximum(norms.nanmedian())).any():
            return False
    return True


@lru_cache(maxsize=16)
def _probes(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator(HOST).manual_seed(0)
    probes = torch.randn(width, _PROBES, generator=generator, dtype=torch.float32, device=HOST)
    return probes.div_(_PROBES**0.5).to(device)
