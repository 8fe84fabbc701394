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
    """Makes keys, encrypts and decrypts, and makes virtual machines that compute gates.

    Args:
        rng: The source of keys and noise, kept as `rng`. By default it is a `SecureRNG`.
        thread: Another context's `thread`, to use the same devices. It is kept as `thread`.
        device_id: One device from `find_devices`. With neither this nor `thread`, the context uses
            all devices that pass the filters below.
        api: None, "CUDA" or "OpenCL". It changes nothing.
        interactive: It changes nothing, since a context never has to ask for a device.
        include_devices: Regular expressions, of which a device's name must match one.
        exclude_devices: Regular expressions, of which a device's name must match none.
        include_platforms: As `include_devices`, for the platform's name, such as "NVIDIA CUDA".
        exclude_platforms: As `exclude_devices`, for the platform's name.

    >>> from inspan.compat import nufhe
    >>> context = nufhe.Context()
    >>> secret, cloud = context.make_key_pair()
    >>> a, b = context.encrypt(secret, [1, 1]), context.encrypt(secret, [1, 0])
    >>> machine = context.make_virtual_machine(cloud)
    >>> context.decrypt(secret, machine.gate_nand(a, b))
    array([False,  True])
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
        """Returns a new secret key. `params` are those of `NuFHEParameters`, and change nothing."""
        return keys.make_secret_key(self.rng, **params)

    def make_cloud_key(self, secret_key: NuFHESecretKey) -> NuFHECloudKey:
        """Returns a new cloud key for `secret_key`."""
        return keys.make_cloud_key(self.rng, secret_key)

    def make_key_pair(self, **params: Any) -> tuple[NuFHESecretKey, NuFHECloudKey]:
        """Returns a new secret key and its cloud key. `params` are as for `make_secret_key`."""
        return keys.make_key_pair(self.thread, self.rng, **params)

    def encrypt(self, secret_key: NuFHESecretKey, message: ArrayLike) -> LweSampleArray:
        """Encrypts `message`, which is booleans or zeros and ones, under `secret_key`."""
        return keys.encrypt(self.thread, self.rng, secret_key, message)

    def decrypt(self, secret_key: NuFHESecretKey, ciphertext: LweSampleArray) -> np.ndarray:
        """Decrypts `ciphertext` with `secret_key`, to an array of booleans."""
        return keys.decrypt(self.thread, secret_key, ciphertext)

    def make_virtual_machine(
        self, cloud_key: NuFHECloudKey, perf_params: object = None
    ) -> VirtualMachine:
        """Returns an object whose `gate_` methods use `cloud_key`. `perf_params` is not used."""
        return VirtualMachine(self.thread, cloud_key)

    def load_ciphertext(self, file: Origin) -> LweSampleArray:
        """Reads a ciphertext from `file`: a path, bytes or an open binary file."""
        return LweSampleArray.load(file)

    def load_secret_key(self, file: Origin) -> NuFHESecretKey:
        """Reads a secret key from `file`: a path, bytes or an open binary file."""
        return NuFHESecretKey.load(file)

    def load_cloud_key(self, file: Origin) -> NuFHECloudKey:
        """Reads a cloud key from `file`: a path, bytes or an open binary file."""
        return NuFHECloudKey.load(file)
