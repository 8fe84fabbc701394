"""Telling whether ranks hold the same matrix, from five numbers a row.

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
    """Each row's norm and random projections. They move about as far as the row does."""
    wide = matrix.detach().float()
    projections = product(wide, _probes(wide.shape[1], wide.device))
    return torch.cat([wide.norm(dim=1, keepdim=True), projections], dim=1).to(HOST)


def are_alike(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sketches differ by no more than rounding in `dtype` could explain.

    Rows that are not finite pass, since they show in every rank's result.
    """
    tolerance = max(torch.finfo(dtype).eps ** 0.5, _LEAST_TOLERANCE)
    norms = first[:, 0]
    # A row that has cancelled to almost nothing has the rounding errors of the others.
    allowed = tolerance * norms.maximum(norms.nanmedian())
    return not ((first - second).norm(dim=1) > allowed).any()


@lru_cache(maxsize=16)
def _probes(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator(HOST).manual_seed(0)
    probes = torch.randn(width, _PROBES, generator=generator, dtype=torch.float32, device=HOST)
    return probes.div_(_PROBES**0.5).to(device)
