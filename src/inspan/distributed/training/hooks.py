"""Communication hooks for DistributedDataParallel, for real and complex gradients."""

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import GradBucket, ProcessGroup
from torch.futures import Future

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.distributed.collectives import all_reduce


def allreduce_hook(group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """A DDP communication hook that averages the gradients over Inspan's back end.

    Args:
        group: The state that `register_comm_hook` was given: a process group, or None for all.
        bucket: The gradients, which DDP passes in.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> layer = torch.nn.Linear(2, 1, bias=False, dtype=torch.complex64)
        >>> model = torch.nn.parallel.DistributedDataParallel(layer)
        >>> model.register_comm_hook(None, dist.allreduce_hook)
        >>> model(torch.tensor([1 + 2j, 3 + 4j])).real.sum().backward()
        >>> layer.weight.grad.tolist()
        [[(1-2j), (3-4j)]]
        >>> dist.destroy_process_group()
    """
    return _average(group, bucket.buffer(), None)


def fp16_hook(group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """As `allreduce_hook`, with the real and imaginary parts sent as float16.

    Args:
        group: The state that `register_comm_hook` was given: a process group, or None for all.
        bucket: The gradients, which DDP passes in.
    """
    return _average(group, bucket.buffer(), torch.float16)


def bf16_hook(group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """As `allreduce_hook`, with the real and imaginary parts sent as bfloat16.

    Args:
        group: The state that `register_comm_hook` was given: a process group, or None for all.
        bucket: The gradients, which DDP passes in.
    """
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
