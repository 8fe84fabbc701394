"""Communication hooks for DistributedDataParallel. Their state is a group, or None for all."""

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import GradBucket, ProcessGroup
from torch.futures import Future

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.distributed.collectives import all_reduce


def allreduce_hook(group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """Averages the gradients, over Inspan's back end."""
    return _average(group, bucket.buffer(), None)


def fp16_hook(group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """The same, with real and imaginary parts sent as float16."""
    return _average(group, bucket.buffer(), torch.float16)


def bf16_hook(group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """The same, with real and imaginary parts sent as bfloat16."""
    return _average(group, bucket.buffer(), torch.bfloat16)


@reports_out_of_memory
def _average(
    group: ProcessGroup | None, buffer: Tensor, dtype: torch.dtype | None
) -> Future[Tensor]:
    parts = torch.view_as_real(buffer) if buffer.is_complex() else buffer
    # Dividing first keeps a sum in half precision from overflowing.
    parts.div_(torch_distributed.get_world_size(group))
    sent = parts if dtype is None or parts.is_sparse else parts.to(dtype)

    def finish(future: Future[list[Tensor]]) -> Tensor:
        (summed,) = future.value()
        if summed is not parts:
            parts.copy_(summed)
        return buffer

    future: Future[Tensor] = all_reduce(sent, group=group, async_op=True).get_future().then(finish)
    return future
