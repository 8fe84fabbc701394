"""Agreeing on a back end, and attaching its transports to one of torch's groups."""

from datetime import timedelta
from functools import partial

import torch
import torch.distributed as torch_distributed
from torch.distributed import ProcessGroup, Store

from inspan.core.devices import default_devices
from inspan.distributed.runtime import binding, communicator
from inspan.distributed.runtime.communicator import Communicator
from inspan.distributed.startup import discovery, handshake, keepalive
from inspan.distributed.startup.launchers import Launch
from inspan.distributed.transports import GPU_BACKENDS, mpi, oneccl
from inspan.distributed.transports.builtin import connect_gloo
from inspan.distributed.transports.oneccl import CclTransport


def agree_on_backend(
    launch: Launch,
    store: Store,
    size: int,
    name: str | None,
    check: bool | None,
    device_id: torch.device | int | None,
) -> tuple[str, torch.device]:
    """Returns the back end and this rank's device, once the ranks agree on their settings.

    A rank with the check off would mistake another's signature for data.
    """
    require_same = partial(handshake.require_same, store, launch.rank)
    require_same("the back end", name or "the default", "Give all ranks the same.")
    kind = GPU_BACKENDS.get(name or "")
    device = binding.choose_device(store, launch.rank, size, launch.local_rank, kind, device_id)
    name = name or discovery.choose_backend(launch, store, size, device)
    check = communicator.check_setting(check)
    is_on = name not in GPU_BACKENDS if check is None else check
    advice = f"Set check=, or ${communicator.CHECK_VARIABLE}, alike on all ranks."
    require_same("the check", "on" if is_on else "off", advice)
    return name, device


def attach(
    group: ProcessGroup,
    name: str | None,
    check: bool | None,
    timeout: timedelta,
    default: Communicator | None,
    front: ProcessGroup | None = None,
) -> Communicator:
    """`default` is that of the whole job, unless this is it. For `front`, see `Communicator`."""

    def over_mpi(group: ProcessGroup, timeout: timedelta) -> mpi.MpiTransport:
        ranks = torch_distributed.get_process_group_ranks(group)
        return default.host().subgroup(ranks, timeout) if default else mpi.world(timeout)

    if default is None:
        keepalive.watch(group.get_group_store(), timeout)
    has_oneccl = name == "ccl" and not oneccl.why_unavailable()
    connect = over_mpi if name == "mpi" else CclTransport if has_oneccl else connect_gloo
    attached = Communicator(group, check, timeout, connect, name, front)
    if not attached.gpu_transports or has_oneccl:  # a group of GPUs may never need the host
        transport = attached.guarded("Connecting", attached.host)
        if name == "mpi":
            attached.p2p = transport
    return attached


def torch_backend(name: str, takes_host_tensors: bool = False) -> str:
    """The back end of the torch group that goes with one of ours."""
    if name == "ccl" and default_devices()[0].type == "xpu":
        return "cpu:gloo,xpu:xccl"
    if name not in GPU_BACKENDS:
        return "gloo"
    return f"cpu:gloo,{GPU_BACKENDS[name]}:{name}" if takes_host_tensors else name
