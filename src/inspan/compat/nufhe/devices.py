"""Finding devices, and nuFHE's "thread", which here is a list of them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NoReturn, Self
from weakref import WeakSet

import torch

from inspan import DeviceError, fhe
from inspan.core.devices import default_devices, is_nvidia, model_name

Patterns = str | Iterable[str] | None


@dataclass(frozen=True)
class DeviceID:
    """A device from `find_devices`, to give to `Context` as its `device_id`."""

    device: torch.device
    platform_name: str
    device_name: str

    def __str__(self) -> str:
        return f"{self.device_name} ({self.device})"


class Thread:
    """The devices of a context, and the cloud keys that have been used on them."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = tuple(devices)
        self.keys: WeakSet[fhe.CloudKey] = WeakSet()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A context, its thread and its virtual machines cannot be pickled. Make a Context in "
            "each process, and pass keys and ciphertexts with dumps() and loads()."
        )

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # its devices never change

    __copy__ = __deepcopy__

    @property
    def device_params(self) -> tuple[torch.device, ...]:
        """What programs pass to `PerformanceParameters.for_device`."""
        return self.devices

    def synchronize(self) -> None:
        """Every gate is complete when it returns, so there is nothing to wait for."""


def find_devices(
    api: str | None = None,
    include_devices: Patterns = None,
    exclude_devices: Patterns = None,
    include_platforms: Patterns = None,
    exclude_platforms: Patterns = None,
) -> list[DeviceID]:
    """Returns those of Inspan's default devices that pass the filters, or raises if none does.

    Args:
        api: None, "CUDA" or "OpenCL". It changes nothing.
        include_devices: Regular expressions, of which a device's name must match one.
        exclude_devices: Regular expressions, of which a device's name must match none.
        include_platforms: As `include_devices`, for the platform's name, such as "NVIDIA CUDA".
        exclude_platforms: As `exclude_devices`, for the platform's name.
    """
    if api is not None and str(api).lower() not in ("cuda", "opencl"):
        raise ValueError(f"Expected the api None, 'CUDA' or 'OpenCL', but got {api!r}.")
    present = [
        DeviceID(d, "NVIDIA CUDA" if is_nvidia(d) else d.type.upper(), model_name(d))
        for d in default_devices()
    ]
    chosen = [
        each
        for each in present
        if _passes(each.device_name, include_devices, exclude_devices)
        and _passes(each.platform_name, include_platforms, exclude_platforms)
    ]
    if not chosen:
        listed = ", ".join(f"{each} on the platform {each.platform_name}" for each in present)
        raise DeviceError(f"No device passes these filters. There are: {listed}.")
    return chosen


def clear_computation_cache(thr: object) -> None:
    """Frees the devices' copies of the cloud keys that `thr` has used."""
    for key in list(as_thread(thr).keys):
        key._unload()


def as_thread(thr: object) -> Thread:
    """Returns `thr`. Any other object, such as a Reikna thread, stands for the default devices."""
    if isinstance(thr, str | torch.device):
        raise TypeError(f"Expected a context's thread, but got {thr!r}. See find_devices().")
    return thr if isinstance(thr, Thread) else _default_thread(tuple(default_devices()))


_default_thread = cache(Thread)


def _passes(name: str, include: Patterns, exclude: Patterns) -> bool:
    return (not include or _matches(name, include)) and not (exclude and _matches(name, exclude))


def _matches(name: str, patterns: str | Iterable[str]) -> bool:
    return any(re.search(p, name) for p in ([patterns] if isinstance(patterns, str) else patterns))
