"""The values on which a function is tried, and when two of its results count as the same."""

from typing import Any

import torch
from torch import Tensor

_TOLERANCE = 1e-6  # of the input's size; the two GELUs differ by 200 times as much
_PAIRINGS = 7


def samples() -> Tensor:
    """They are dense where activations bend, and reach from tiny to huge."""
    sizes = torch.cat([torch.linspace(0, 8, 257), torch.logspace(-6, 9, 91)]).double()
    return torch.cat([-sizes, sizes])


def pairs() -> tuple[Tensor, Tensor]:
    """Two columns, in which each sample meets others of both signs and of several sizes."""
    z = samples()
    others = [z.roll(1 + turn * len(z) // _PAIRINGS) for turn in range(_PAIRINGS)]
    return z.repeat(_PAIRINGS)[:, None], torch.cat(others)[:, None]


def is_like(y: Any, z: Tensor) -> bool:
    return isinstance(y, Tensor) and (y.shape, y.dtype) == (z.shape, z.dtype)


def agree(y: Tensor, expected: Tensor, z: Tensor) -> bool:
    """Whether the results are the same but for rounding, for an input of the size of `z`."""
    return bool(((y - expected).abs() <= _TOLERANCE * z.abs().maximum(expected.abs())).all())
