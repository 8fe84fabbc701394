"""The choice between the back ends."""

from functools import cache

import torch

from inspan.core.devices import is_nvidia
from inspan.linear.backends.protocol import Backend, Gemm
from inspan.linear.backends.reference import ReferenceBackend

__all__ = ["HALF_DTYPES", "Backend", "Gemm", "select_backend"]

HALF_DTYPES = (torch.float16, torch.bfloat16)


@cache
def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if is_nvidia(device) and dtype in HALF_DTYPES:
        from inspan.linear.backends.cuda import CudaBackend

        return CudaBackend(device, dtype)
    return ReferenceBackend()
