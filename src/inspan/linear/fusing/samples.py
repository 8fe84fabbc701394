"""The values on which a function is tried, and when two of its results count as the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_TOLERANCE = 1e-6  # of the input's size; the two GELUs differ by 200 times as much
_PAIRINGS = 7
_ROW_WIDTH = 24
_WIDE: dict[str, Any] = {"dtype": torch.float64}  # The default dtype may be one that overflows.


@contextmanager
def outside_users_modes() -> Iterator[None]:
    """The user's modes, such as a default device or a tracer, are not meant for the samples."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(False):
        yield


def samples() -> Tensor:
    """They are dense where activations bend, and reach from tiny to huge."""
    sizes = torch.cat([torch.linspace(0, 8, 257, **_WIDE), torch.logspace(-6, 9, 91, **_WIDE)])
    return torch.cat([-sizes, sizes])


def pairs() -> tuple[Tensor, Tensor]:
    """Two columns, in which each sample meets others of both signs and of several sizes."""
    z = samples()
    others = [z.roll(1 + turn * len(z) // _PAIRINGS) for turn in range(_PAIRINGS)]
    return z.repeat(_PAIRINGS)[:, None], torch.cat(others)[:, None]


def rows() -> tuple[Tensor, Tensor]:
    """A matrix with rows from zero to huge, some with an outlier, and a weight for each column."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.cat([torch.zeros(1, **_WIDE), torch.logspace(-12, 9, 64, **_WIDE)])[:, None]
    x = torch.randn(len(sizes), _ROW_WIDTH, generator=generator, **_WIDE) * sizes
    x[::2, 0] *= 100
    weight = torch.logspace(-4, 4, _ROW_WIDTH, **_WIDE)
    weight[::2] *= -1
    return x, weight


def is_like(y: Any, z: Tensor) -> bool:
    return isinstance(y, Tensor) and (y.shape, y.dtype) == (z.shape, z.dtype)


def agree(y: Tensor, expected: Tensor, z: Tensor) -> bool:
    """Whether the results are the same but for rounding, for an input of the size of `z`."""
    return bool(((y - expected).abs() <= _TOLERANCE * z.abs().maximum(expected.abs())).all())
