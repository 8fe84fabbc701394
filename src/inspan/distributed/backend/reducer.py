"""A reducer for DDP that sums its buckets on a group's carrier, where Python would add nothing.

Entering Python for each bucket shows in a step that the host limits. The group would start those
sums on the carrier too, and on the same thread, so their order among its other calls is the same.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as torch_distributed
from torch import Tensor
from torch._C._distributed_c10d import Reducer as TorchsReducer
from torch.distributed import ProcessGroup

from inspan.distributed.backend.process_group import InspanGroup, untraced


def install() -> None:
    """DDP looks this name up whenever it is made, copied or unpickled."""
    if torch_distributed.Reducer is TorchsReducer:
        torch_distributed.Reducer = Reducer  # type: ignore[misc]


class _StandIn(type(TorchsReducer)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, kind: type) -> bool:
        """Torch's own reducers stay instances of `torch.distributed.Reducer`."""
        return type.__subclasscheck__(TorchsReducer if cls is Reducer else cls, kind)


@untraced
class Reducer(TorchsReducer, metaclass=_StandIn):
    """Chooses between the group and its carrier before each step. Other groups get torch's own."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        group = _params_and_group(*arguments, **options)[1]
        if cls is not Reducer or isinstance(group, InspanGroup):
            return super().__new__(cls)
        return TorchsReducer(*arguments, **options)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        params, group = _params_and_group(*arguments, **options)
        # A complex bucket reaches the group as its real view.
        self._kinds = {(each.device.type, each.dtype.to_real()) for each in params}
        self._update_process_group(group)

    def _update_process_group(self, new_process_group: ProcessGroup) -> None:
        self._group = new_process_group
        self._communicator = getattr(new_process_group, "_communicator", None)
        super()._update_process_group(new_process_group)

    def _rebuild_buckets(self) -> bool:
        """DDP calls this before the reducer's collectives of a step, also on a joined rank."""
        group: Any = self._group
        super()._update_process_group(group._carrier if self._can_bypass() else group)
        return super()._rebuild_buckets()

    def _can_bypass(self) -> bool:
        """A group that fails later in the step aborts its carrier, which then raises by itself.

        That holds only once it has connected. Until then, it would wait for the other ranks.
        """
        group = self._communicator
        if group is None or group.has_failed or group.checks_all:
            return False
        return all(
            (gpu := group.gpu_transports.get(kind)) and gpu.has_summed and dtype in gpu.summable
            for kind, dtype in self._kinds
        )


def _params_and_group(
    params: Sequence[Tensor] = (),
    bucket_indices: object = None,
    per_bucket_size_limits: object = None,
    process_group: Any = None,
    *others: object,
    **options: object,
) -> tuple[Sequence[Tensor], Any]:
    """Picks them from the arguments of torch's constructor, whose others vary with its version."""
    return params, process_group
