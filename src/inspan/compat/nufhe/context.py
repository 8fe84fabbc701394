"""nuFHE's `Context`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from inspan.compat.nufhe import keys
from inspan.compat.nufhe.ciphertexts import LweSampleArray
from inspan.compat.nufhe.devices import DeviceID, Patterns, Thread, as_thread, find_devices
from inspan.compat.nufhe.gates import VirtualMachine
from inspan.compat.nufhe.keys import NuFHECloudKey, NuFHESecretKey
from inspan.compat.nufhe.randomness import Rng, SecureRNG, entropy_of
from inspan.fhe.loading import Origin


class Context:
    """Uses `thread`, else the one device `device_id`, else all that pass the filters.

    It never has to ask for a device, so `interactive` changes nothing.
    """

    def __init__(
        self,
        rng: Rng | None = None,
        thread: object = None,
        device_id: DeviceID | None = None,
        api: str | None = None,
        interactive: bool = False,
        include_devices: Patterns = None,
        exclude_devices: Patterns = None,
        include_platforms: Patterns = None,
        exclude_platforms: Patterns = None,
    ) -> None:
        entropy_of(rng)
        if not isinstance(device_id, DeviceID | None):
            raise TypeError(f"Expected a device_id from find_devices(), but got {device_id!r}.")
        if thread is None:
            filters = include_devices, exclude_devices, include_platforms, exclude_platforms
            found = [device_id] if device_id else find_devices(api, *filters)
            thread = Thread([each.device for each in found])
        self.rng = rng or SecureRNG()
        as_thread(thread)
        self.thread = thread

    def make_secret_key(self, **params: Any) -> NuFHESecretKey:
        return keys.make_secret_key(self.rng, **params)

    def make_cloud_key(self, secret_key: NuFHESecretKey) -> NuFHECloudKey:
        return keys.make_cloud_key(self.rng, secret_key)

    def make_key_pair(self, **params: Any) -> tuple[NuFHESecretKey, NuFHECloudKey]:
        return keys.make_key_pair(self.thread, self.rng, **params)

    def encrypt(self, secret_key: NuFHESecretKey, message: ArrayLike) -> LweSampleArray:
        return keys.encrypt(self.thread, self.rng, secret_key, message)

    def decrypt(self, secret_key: NuFHESecretKey, ciphertext: LweSampleArray) -> np.ndarray:
        return keys.decrypt(self.thread, secret_key, ciphertext)

    def make_virtual_machine(
        self, cloud_key: NuFHECloudKey, perf_params: object = None
    ) -> VirtualMachine:
        return VirtualMachine(self.thread, cloud_key)

    def load_ciphertext(self, file: Origin) -> LweSampleArray:
        return LweSampleArray.load(file)

    def load_secret_key(self, file: Origin) -> NuFHESecretKey:
        return NuFHESecretKey.load(file)

    def load_cloud_key(self, file: Origin) -> NuFHECloudKey:
        return NuFHECloudKey.load(file)
