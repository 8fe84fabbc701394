"""Computing on encrypted bits and integers, with the TFHE scheme.

Start with `keygen` and `Evaluator`, and read the security notes in docs/fhe.md first. The examples
in these docstrings use `INSECURE_FOR_TESTS` keys, which are fast and hide nothing. For real data,
call `keygen()` with no arguments.
"""

# ruff: noqa: E402
import sys as _sys

from inspan.core.errors import require_extra

require_extra("fhe", "numba", "safetensors")

from inspan.fhe.arrays.bits_and_integers import EncryptedBits, EncryptedIntegers
from inspan.fhe.arrays.functions import maximum, minimum, where
from inspan.fhe.arrays.joining import concatenate, roll, stack
from inspan.fhe.arrays.packed import Packed
from inspan.fhe.arrays.routines.indexing import lookup
from inspan.fhe.arrays.tracing.jit import jit
from inspan.fhe.circuits.circuit import Circuit
from inspan.fhe.errors import FileFormatError, KeyMismatchError
from inspan.fhe.evaluator import Evaluator
from inspan.fhe.keys import CloudKey, PublicKey, SecretKey, keygen
from inspan.fhe.loading import load
from inspan.fhe.parameters import DEFAULT, INSECURE_FOR_TESTS, LOW_FAILURE, Parameters
from inspan.fhe.sharing import share

__all__ = [
    "DEFAULT",
    "INSECURE_FOR_TESTS",
    "LOW_FAILURE",
    "Circuit",
    "CloudKey",
    "EncryptedBits",
    "EncryptedIntegers",
    "Evaluator",
    "FileFormatError",
    "KeyMismatchError",
    "Packed",
    "Parameters",
    "PublicKey",
    "SecretKey",
    "concatenate",
    "jit",
    "keygen",
    "load",
    "lookup",
    "maximum",
    "minimum",
    "roll",
    "share",
    "stack",
    "where",
]

# Pickles from release 0.1.0 name these modules, for functions and classes that are all here.
for _old in ("bits", "integers", "joining"):
    _sys.modules[f"{__name__}.{_old}"] = _sys.modules[__name__]
