"""torch.distributed, right for every dtype and view. Names that are not listed here are torch's."""

import sys as _sys
from typing import TYPE_CHECKING, Any

import torch.distributed as _torch_distributed

import _inspan_autoload
from inspan.distributed import nn, p2p
from inspan.distributed.collectives import (
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
)
from inspan.distributed.errors import BackendError, CommunicationError, MismatchError
from inspan.distributed.nn.batch_norm import ComplexBatchNorm
from inspan.distributed.p2p import P2POp, batch_isend_irecv, irecv, isend, recv, send
from inspan.distributed.startup.groups import (
    destroy_process_group,
    init,
    init_process_group,
    new_group,
)
from inspan.distributed.team import world as _world_module
from inspan.distributed.team.world import World
from inspan.distributed.training.hooks import allreduce_hook, bf16_hook, fp16_hook
from inspan.distributed.training.scaling import GradScaler
from inspan.distributed.training.sharding import fully_shard

if TYPE_CHECKING:
    from inspan.distributed.training.zero import ZeroRedundancyOptimizer

__all__ = [
    "BackendError",
    "CommunicationError",
    "ComplexBatchNorm",
    "GradScaler",
    "MismatchError",
    "P2POp",
    "World",
    "ZeroRedundancyOptimizer",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "allreduce_hook",
    "barrier",
    "batch_isend_irecv",
    "bf16_hook",
    "broadcast",
    "destroy_process_group",
    "fp16_hook",
    "fully_shard",
    "gather",
    "init",
    "init_process_group",
    "irecv",
    "isend",
    "new_group",
    "nn",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]

_inspan_autoload.announce()  # in case torch's loading of entry points is turned off

# Pickles from release 0.1.0 name these modules.
_sys.modules[f"{__name__}.messages"] = p2p
_sys.modules[f"{__name__}.world"] = _world_module


def __getattr__(name: str) -> Any:
    if name == "ZeroRedundancyOptimizer":  # Its base class takes a second to import.
        from inspan.distributed.training.zero import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer
    if name.startswith("__") or not hasattr(_torch_distributed, name):
        raise AttributeError(f"Neither inspan.distributed nor torch.distributed has {name!r}.")
    return getattr(_torch_distributed, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_torch_distributed)})
