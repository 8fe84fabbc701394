"""The barrier."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal, overload

import torch.distributed as torch_distributed
from torch.distributed import Work

from inspan.distributed.runtime import binding, calls
from inspan.distributed.runtime.arguments import Group
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.runtime.dispatch import submit


@overload
def barrier(
    group: Group = None,
    async_op: Literal[False] = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> None: ...
@overload
def barrier(
    group: Group = None,
    *,
    async_op: Literal[True],
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Work: ...
@overload
def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Work | None: ...
def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Work | None:
    """Waits until all ranks have called it.

    Args:
        group: The process group. By default all ranks.
        async_op: Whether to return a `Work` to wait for, in place of blocking.
        device_ids: Passed to torch's barrier, which serves NCCL and XCCL if the check is off. By
            default this rank's GPU.
        timeout: How long to wait. By default the group's timeout.
    """
    communicator = communicator_of(group)
    if communicator and communicator.gpu_transports and not communicator.checks_all:
        limit = {} if timeout is None else {"timeout": timeout}
        indices = _own_gpu(group) if device_ids is None else list(device_ids)
        work: Work | None = torch_distributed.barrier(group, async_op, indices, **limit)
        return work
    return submit(calls.barrier, group, async_op, timeout)


def _own_gpu(group: Group) -> list[int] | None:
    """Without it torch guesses from the global rank, unless the group has a device or the CPU."""
    process_group: Any = group or torch_distributed.group.WORLD
    kinds = [device.type for device in process_group._device_types]
    if process_group.bound_device_id or "cpu" in kinds:
        return None
    device = binding.bound_device(kinds[0])
    return None if device is None else [device.index]
