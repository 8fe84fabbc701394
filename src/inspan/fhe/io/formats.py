"""What each kind of file holds. docs/fhe-files.md has the format."""

import math
import re
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from inspan.fhe.errors import FileFormatError
from inspan.fhe.io import coefficients
from inspan.fhe.io.container import Layout, damaged
from inspan.fhe.parameters import SETS, Parameters
from inspan.fhe.scheme.capacity import MAX_BITS
from inspan.fhe.scheme.evaluation_keys import bootstrap_shape, key_switch_shape
from inspan.fhe.scheme.identity import KEY_ID_BYTES, Identity
from inspan.fhe.scheme.plaintext import width_of
from inspan.fhe.scheme.randomness import SEED_BYTES

Kind = Literal[
    "secret key", "cloud key", "public key", "encrypted bits", "encrypted integers", "packed array"
]
KEYS = "secret key", "cloud key", "public key"

_MAX_DIMENSIONS = 64  # NumPy's
_FIELDS = {"version", "kind", "parameters", "key_id", "seed", "shape", "checksum"}
_INTEGER_TYPES = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
_TYPES = {"encrypted integers": _INTEGER_TYPES, "packed array": ["bool", *_INTEGER_TYPES]}
_SINCE_VERSION_2 = "public key", "packed array"


class Description(NamedTuple):
    kind: Kind
    identity: Identity
    seed: bytes | None = None
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype(bool)
    repeatable: bool = False  # whether the secret key was made from a seed

    @property
    def version(self) -> int:
        """The earliest format that can hold this, so that as many releases as possible read it."""
        return 2 if self.repeatable or self.kind in _SINCE_VERSION_2 else 1

    @property
    def bit_count(self) -> int:
        return math.prod(self.shape) * width_of(self.dtype)

    def layout(self) -> Layout:
        parameters, count = self.identity.parameters, self.bit_count
        glwe_shape = parameters.glwe_dimension, parameters.polynomial_size
        if self.kind == "secret key":
            return {"lwe_key": ("U8", (parameters.lwe_dimension,)), "glwe_key": ("U8", glwe_shape)}
        if self.kind == "cloud key":
            return {
                "bootstrap_bodies": ("U32", bootstrap_shape(parameters)),
                "key_switch_bodies": ("U32", key_switch_shape(parameters)),
            }
        if self.kind == "public key":
            return {"bodies": ("U32", glwe_shape)}
        if self.kind == "packed array":
            return {"coefficients": ("U8", (coefficients.byte_count(parameters, count),))}
        if self.seed:
            return {"bodies": ("U32", (count,))}
        return {"samples": ("U32", (count, parameters.lwe_size))}

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "version": self.version,
            "kind": self.kind,
            "parameters": _parameters_as_json(self.identity.parameters),
            "key_id": self.identity.key_id,
            "seed": self.seed.hex() if self.seed else None,
            "shape": self.shape,
        }
        if self.kind in _TYPES:
            fields["dtype"] = self.dtype.name
        if self.repeatable:
            fields["repeatable"] = True
        return fields


def parse(fields: dict[str, Any], name: str) -> Description:
    kind, key_id, seed, shape = map(fields.get, ("kind", "key_id", "seed", "shape"))
    if not _has_known_fields(fields):
        raise FileFormatError(f"{name} is damaged, or holds a kind of data from a newer Inspan.")
    dtype = np.dtype(fields.get("dtype", bool))
    stated = fields.get("parameters")
    parameters = next((p for p in SETS.values() if _parameters_as_json(p) == stated), None)
    if parameters is None:
        raise FileFormatError(f"{name} is damaged, or has parameters from a newer Inspan.")
    is_key, may_be_trivial = kind in KEYS, kind in ("encrypted bits", "encrypted integers")
    # Only trivial ciphertexts may lack a key id, and they have no seed, since they have no masks.
    if not (_is_hex(key_id, KEY_ID_BYTES) or (key_id is None and seed is None and may_be_trivial)):
        raise damaged(name, "it has no valid key id")
    has_seed = _is_hex(seed, SEED_BYTES) and kind not in ("secret key", "packed array")
    if not (has_seed or (seed is None and kind not in ("cloud key", "public key"))):
        raise damaged(name, "it has no valid seed")
    if not (
        isinstance(shape, list)
        and len(shape) <= (0 if is_key else _MAX_DIMENSIONS)
        and all(map(_is_size, shape))
    ):
        raise damaged(name, "it has no valid shape")
    if math.prod(max(size, 1) for size in shape) * width_of(dtype) > MAX_BITS:
        raise damaged(name, f"it claims more bits than the limit of {MAX_BITS:,}")
    identity, seed = Identity(parameters, key_id), seed and bytes.fromhex(seed)
    repeatable = "repeatable" in fields
    description = Description(cast(Kind, kind), identity, seed, tuple(shape), dtype, repeatable)
    if description.version > fields["version"]:
        raise damaged(name, f"format version {fields['version']} cannot hold what it describes")
    return description


def _has_known_fields(fields: dict[str, Any]) -> bool:
    kind, expected = fields.get("kind"), set(_FIELDS)
    if kind not in get_args(Kind):
        return False
    if kind in _TYPES:
        return fields.keys() == expected | {"dtype"} and fields["dtype"] in _TYPES[kind]
    if kind in KEYS and fields.get("repeatable") is True:
        expected.add("repeatable")
    return fields.keys() == expected


def _parameters_as_json(parameters: Parameters) -> dict[str, Any]:
    """Deviations are text, since writers of JSON differ on how to spell a float."""
    return {
        "name": parameters.name,
        "n": parameters.lwe_dimension,
        "k": parameters.glwe_dimension,
        "N": parameters.polynomial_size,
        "lwe_deviation": f"{parameters.lwe_deviation:.16e}",
        "glwe_deviation": f"{parameters.glwe_deviation:.16e}",
        "bootstrap": [parameters.bootstrap.base, parameters.bootstrap.levels],
        "key_switch": [parameters.key_switch.base, parameters.key_switch.levels],
    }


def _is_hex(text: object, size: int) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(f"[0-9a-f]{{{2 * size}}}", text))


def _is_size(size: object) -> bool:
    return type(size) is int and size >= 0
