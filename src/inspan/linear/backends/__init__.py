"""The choice between the back ends, and which calls they would not speed up."""

from functools import cache

import torch

from inspan.core.devices import is_nvidia
from inspan.linear.backends.protocol import Backend, Gemm
from inspan.linear.backends.reference import ReferenceBackend
from inspan.linear.backends.work import Work, is_below

__all__ = ["HALF_DTYPES", "Backend", "Gemm", "host_limits", "select_backend"]

HALF_DTYPES = (torch.float16, torch.bfloat16)


@cache
def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if is_nvidia(device) and dtype in HALF_DTYPES:
        from inspan.linear.backends.cuda import CudaBackend

        return CudaBackend(device, dtype)
    return ReferenceBackend()


def host_limits(backend: Backend, work: Work) -> bool:
    """A graph's replay takes no host time. But a deterministic program must get one result."""
    if not is_below(work, backend.host_bound_work()):
        return False
    return not backend.is_capturing() or torch.are_deterministic_algorithms_enabled()
