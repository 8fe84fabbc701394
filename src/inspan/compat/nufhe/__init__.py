"""nuFHE's interface, on `inspan.fhe`. docs/nufhe.md lists what differs."""

from inspan.compat.nufhe import operators_integer
from inspan.compat.nufhe.ciphertexts import LweSampleArray, concatenate, empty_ciphertext
from inspan.compat.nufhe.context import Context
from inspan.compat.nufhe.devices import clear_computation_cache, find_devices
from inspan.compat.nufhe.gates import (
    gate_and,
    gate_andny,
    gate_andyn,
    gate_constant,
    gate_copy,
    gate_mux,
    gate_nand,
    gate_nor,
    gate_not,
    gate_or,
    gate_orny,
    gate_oryn,
    gate_xnor,
    gate_xor,
)
from inspan.compat.nufhe.keys import NuFHECloudKey, NuFHESecretKey, decrypt, encrypt, make_key_pair
from inspan.compat.nufhe.parameters import NuFHEParameters, PerformanceParameters
from inspan.compat.nufhe.randomness import DeterministicRNG, SecureRNG

__all__ = [
    "Context",
    "DeterministicRNG",
    "LweSampleArray",
    "NuFHECloudKey",
    "NuFHEParameters",
    "NuFHESecretKey",
    "PerformanceParameters",
    "SecureRNG",
    "clear_computation_cache",
    "concatenate",
    "decrypt",
    "empty_ciphertext",
    "encrypt",
    "find_devices",
    "gate_and",
    "gate_andny",
    "gate_andyn",
    "gate_constant",
    "gate_copy",
    "gate_mux",
    "gate_nand",
    "gate_nor",
    "gate_not",
    "gate_or",
    "gate_orny",
    "gate_oryn",
    "gate_xnor",
    "gate_xor",
    "make_key_pair",
    "operators_integer",
]
