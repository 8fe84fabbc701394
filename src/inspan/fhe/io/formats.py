"""What each kind of file holds. docs/fhe-files.md has the format."""

import math
import re
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from inspan.fhe.errors import FileFormatError
from inspan.fhe.io.container import Layout, damaged
from inspan.fhe.parameters import SETS, Parameters
from inspan.fhe.scheme.capacity import MAX_BITS
from inspan.fhe.scheme.evaluation_keys import bootstrap_shape, key_switch_shape
from inspan.fhe.scheme.identity import KEY_ID_BYTES, Identity
from inspan.fhe.scheme.plaintext import width_of
from inspan.fhe.scheme.randomness import SEED_BYTES

Kind = Literal["secret key", "cloud key", "encrypted bits", "encrypted integers"]

_MAX_DIMENSIONS = 64  # NumPy's
_FIELDS = {"version", "kind", "parameters", "key_id", "seed", "shape", "checksum"}
_INTEGER_TYPES = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]


class Description(NamedTuple):
    kind: Kind
    identity: Identity
    seed: bytes | None = None
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype(bool)

    def layout(self) -> Layout:
        parameters, count = self.identity.parameters, math.prod(self.shape) * width_of(self.dtype)
        if self.kind == "secret key":
            glwe_shape = parameters.glwe_dimension, parameters.polynomial_size
            return {"lwe_key": ("U8", (parameters.lwe_dimension,)), "glwe_key": ("U8", glwe_shape)}
        if self.kind == "cloud key":
            return {
                "bootstrap_bodies": ("U32", bootstrap_shape(parameters)),
                "key_switch_bodies": ("U32", key_switch_shape(parameters)),
            }
        if self.seed:
            return {"bodies": ("U32", (count,))}
        return {"samples": ("U32", (count, parameters.lwe_size))}

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "parameters": _parameters_as_json(self.identity.parameters),
            "key_id": self.identity.key_id,
            "seed": self.seed.hex() if self.seed else None,
            "shape": self.shape,
        } | ({"dtype": self.dtype.name} if self.kind == "encrypted integers" else {})


def parse(fields: dict[str, Any], name: str) -> Description:
    kind, key_id, seed, shape = map(fields.get, ("kind", "key_id", "seed", "shape"))
    has_type = kind == "encrypted integers" and fields.get("dtype") in _INTEGER_TYPES
    is_known = kind in get_args(Kind) and has_type == (kind == "encrypted integers")
    if not is_known or fields.keys() != _FIELDS | ({"dtype"} if has_type else set()):
        raise FileFormatError(f"{name} is damaged, or holds a kind of data from a newer Inspan.")
    dtype = np.dtype(fields["dtype"] if has_type else bool)
    stated = fields.get("parameters")
    parameters = next((p for p in SETS.values() if _parameters_as_json(p) == stated), None)
    if parameters is None:
        raise FileFormatError(f"{name} is damaged, or has parameters from a newer Inspan.")
    is_key = kind in ("secret key", "cloud key")
    # Only trivial ciphertexts may lack a key id, and they have no seed, since they have no masks.
    if not (_is_hex(key_id, KEY_ID_BYTES) or (key_id is None and seed is None and not is_key)):
        raise damaged(name, "it has no valid key id")
    has_seed = _is_hex(seed, SEED_BYTES) and kind != "secret key"
    if not (has_seed or (seed is None and kind != "cloud key")):
        raise damaged(name, "it has no valid seed")
    if not (
        isinstance(shape, list)
        and len(shape) <= (0 if is_key else _MAX_DIMENSIONS)
        and all(map(_is_size, shape))
    ):
        raise damaged(name, "it has no valid shape")
    if math.prod(max(size, 1) for size in shape) * width_of(dtype) > MAX_BITS:
        raise damaged(name, f"it claims more bits than the limit of {MAX_BITS:,}")
    identity = Identity(parameters, key_id)
    return Description(
        cast(Kind, kind), identity, seed and bytes.fromhex(seed), tuple(shape), dtype
    )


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
