"""Which device is this rank's.

The device is made current, but is not given to torch as `device_id`. NCCL would then connect at
once, split every new group from the default one, and queue single messages behind its collectives.
"""

import threading

import torch
from torch.distributed import PrefixStore, Store

from inspan.core.devices import default_devices
from inspan.core.transfer import has_streams
from inspan.distributed.errors import BackendError

_CHOSEN, _UNTOUCHED = "chosen", "untouched"

_binding: tuple[torch.device, threading.Thread] | None = None


def choose_device(
    store: Store,
    rank: int,
    size: int,
    local_rank: int,
    kind: str | None = None,
    device_id: torch.device | int | None = None,
) -> torch.device:
    """`device_id`, else the GPU that the program has made current, else that of the local rank.

    All ranks call it, since one alone cannot tell `set_device(0)` from no choice. Only a rank in
    that doubt waits for the others. It starts no GPU, and `kind` limits it to one type of device.
    """
    devices = [device for device in default_devices() if kind in (None, device.type)]
    if device_id is not None:
        current: torch.device | None = torch.device(device_id)
    elif devices:
        current = _current_device(devices[0].type)
    else:
        raise BackendError(f"The back end needs a {kind} device, but $INSPAN_DEVICES names none.")
    store = PrefixStore("device", store)
    if current is not None and (device_id is not None or current.index):
        store.set(str(rank), _CHOSEN)
        return current
    store.set(str(rank), _UNTOUCHED if current is None else gpu_uuid(current))
    default = devices[local_rank % len(devices)]
    if current is None or current == default:
        return default
    states = [state.decode() for state in store.multi_get([str(peer) for peer in range(size)])]
    # A launcher can show each rank the GPUs in an order that puts its own first.
    is_alone = _UNTOUCHED not in states and states.count(states[rank]) == 1
    return current if _CHOSEN in states or (is_alone and current in devices) else default


def bind(device: torch.device | None) -> None:
    """Makes `device` this rank's, and the current one of this thread. None ends the binding."""
    global _binding
    _binding = None
    if device is not None and has_streams(device):
        torch.get_device_module(device).set_device(device)
        _binding = device, threading.current_thread()


def bound_device(kind: str) -> torch.device | None:
    """The GPU for a call that has no tensor, or None if neither `bind` nor the program chose one.

    It follows a later `set_device`. Other threads begin on device 0, which is no choice of theirs.
    """
    current = _current_device(kind)
    if current is not None and current.index:
        return current
    if _binding is None or _binding[0].type != kind:
        return None
    device, thread = _binding
    return current if thread is threading.current_thread() else device


def devices_in_use(kind: str) -> list[torch.device]:
    """The bound GPU, or else those that hold tensors. Touching another would give it a context."""
    if device := bound_device(kind):
        return [device]
    module = torch.get_device_module(kind)
    count = module.device_count() if _current_device(kind) else 0
    return [torch.device(kind, index) for index in range(count) if module.memory_reserved(index)]


def gpu_uuid(device: torch.device) -> str:
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def _current_device(kind: str) -> torch.device | None:
    module = torch.get_device_module(kind)
    is_started = has_streams(torch.device(kind)) and module.is_initialized()
    return torch.device(kind, module.current_device()) if is_started else None
