"""The choice between the back ends, whose protocol is in protocol.py."""

from functools import cache

import torch

from inspan.core.devices import is_nvidia
from inspan.core.forks import importing
from inspan.quantum.backends.protocol import Backend

__all__ = ["MAX_PADDING_BITS", "Backend", "select_backend"]

MAX_PADDING_BITS = 8  # no back end's `min_bits` is larger


@cache
def select_backend(device: torch.device, dtype: torch.dtype, name: str | None = None) -> Backend:
    """The fastest back end for `device`, unless `name` is "reference"."""
    if name is None and device.type == "cpu":
        with importing:
            from inspan.quantum.backends.cpu import CpuBackend

        return CpuBackend(dtype)
    if name is None and is_nvidia(device):
        from inspan.quantum.backends.cuda import CudaBackend

        return CudaBackend(device, dtype)
    from inspan.quantum.backends.reference import ReferenceBackend

    return ReferenceBackend(device, dtype)
