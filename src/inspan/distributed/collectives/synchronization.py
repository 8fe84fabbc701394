"""The barrier."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Literal, overload

import torch.distributed as torch_distributed
from torch.distributed import Work

from inspan.distributed.runtime import calls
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
        device_ids: Passed to torch's barrier, which serves NCCL and XCCL if the check is off.
        timeout: How long to wait. By default the group's timeout.
    """
    communicator = communicator_of(group)
    if communicator and communicator.gpu_transports and not communicator.checks_all:
        limit = {} if timeout is None else {"timeout": timeout}
        work: Work | None = torch_distributed.barrier(group, async_op, device_ids, **limit)
        return work
    return submit(calls.barrier, group, async_op, timeout)
