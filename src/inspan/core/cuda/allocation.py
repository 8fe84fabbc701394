"""Allocating a kernel's results in the least host time."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def allocator(
    device: torch.device, shape: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """A function that does what `torch.empty` does with these arguments, in half the time.

    It allocates as the code from `torch.compile` does, without the dispatcher.
    """
    anywhere = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    sizes = tuple(shape)
    strides = tuple(math.prod(sizes[place + 1 :]) for place in range(len(sizes)))
    on_current = partial(torch._C._dynamo.guards._empty_strided_cuda, sizes, strides, dtype)  # type: ignore[attr-defined]
    if torch.cuda.device_count() == 1:
        return on_current
    current_device, index = torch._C._cuda_getDevice, device.index
    return lambda: on_current() if current_device() == index else anywhere()
