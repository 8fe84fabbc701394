"""What each kind of file holds, and saving them. docs/fhe-files.md has the format."""

import errno
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from inspan.core.devices import HOST
from inspan.fhe import container
from inspan.fhe.atomic import Destination, check_place, write_to_path, write_to_stream
from inspan.fhe.container import Layout, damaged
from inspan.fhe.errors import FileFormatError
from inspan.fhe.identity import KEY_ID_BYTES, Identity
from inspan.fhe.key_material import KeyMaterial, bootstrap_shape, key_switch_shape
from inspan.fhe.parameters import SETS, Parameters
from inspan.fhe.plaintext import width_of
from inspan.fhe.randomness import SEED_BYTES
from inspan.fhe.rows import MAX_BITS, Rows, require_host_memory, size_in_bytes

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
        return {"samples": ("U32", (count, parameters.sample_words))}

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
    if not is_known or fields.keys() - _FIELDS - ({"dtype"} if has_type else set()):
        raise FileFormatError(f"{name} is damaged, or holds a kind of data from a newer Inspan.")
    dtype = np.dtype(fields["dtype"] if has_type else bool)
    stated = fields.get("parameters")
    parameters = next((p for p in SETS.values() if _parameters_as_json(p) == stated), None)
    if parameters is None:
        raise FileFormatError(f"{name} is damaged, or has parameters from a newer Inspan.")
    if not (
        _is_hex(key_id, KEY_ID_BYTES) or (key_id is None and str(kind).startswith("encrypted"))
    ):
        raise damaged(name, "it has no valid key id")
    if not (_is_hex(seed, SEED_BYTES) or (seed is None and kind != "cloud key")):
        raise damaged(name, "it has no valid seed")
    if not (
        isinstance(shape, list) and len(shape) <= _MAX_DIMENSIONS and all(map(_is_size, shape))
    ):
        raise damaged(name, "it has no valid shape")
    if math.prod(max(size, 1) for size in shape) * width_of(dtype) > MAX_BITS:
        raise damaged(name, f"it claims more bits than the limit of {MAX_BITS:,}")
    identity = Identity(parameters, key_id)
    return Description(
        cast(Kind, kind), identity, seed and bytes.fromhex(seed), tuple(shape), dtype
    )


def save_secret_key(
    file: Destination,
    identity: Identity,
    lwe_key: np.ndarray,
    glwe_key: np.ndarray,
    overwrite: bool,
) -> None:
    try:
        _save(file, Description("secret key", identity), [lwe_key, glwe_key], overwrite)
    except FileExistsError as error:
        advice = "A secret key replaces no file unasked. Delete it, or save with overwrite=True"
        raise FileExistsError(error.errno, advice, error.filename) from None


def save_cloud_key(file: Destination, identity: Identity, material: KeyMaterial) -> None:
    bodies = [material.bootstrap_bodies, material.key_switch_bodies]
    _save(file, Description("cloud key", identity, material.seed), bodies)


def save_array(
    file: Destination, rows: Rows, flat: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> None:
    """`flat` has the numbers of its rows."""
    kind: Kind = "encrypted bits" if dtype.kind == "b" else "encrypted integers"
    description = Description(kind, rows.identity, rows.seed_of(flat), shape, dtype)
    if not description.seed:
        size = size_in_bytes(rows.identity.parameters, len(flat))
        require_host_memory(3 * size, f"While they are saved, {len(flat):,} encrypted bits")
    samples = rows.read(flat, HOST).numpy().view(np.uint32)
    _save(file, description, [samples[:, -1] if description.seed else samples])


def _save(
    file: Destination, description: Description, tensors: list[np.ndarray], overwrite: bool = True
) -> None:
    named = dict(zip(description.layout(), tensors, strict=True))
    content, private = (
        container.pack(description.as_json(), named),
        description.kind == "secret key",
    )
    if not isinstance(file, str | os.PathLike):
        write_to_stream(file, content, private)
    else:
        check_destination(file, private)
        write_to_path(Path(file), content, private, overwrite)


def check_destination(path: str | os.PathLike[str], for_secret_key: bool = False) -> None:
    """Raises what saving to `path` is sure to."""
    if os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Expected a file's name", os.fspath(path))
    if not for_secret_key and kind_at(Path(path)) == "secret key":
        advice = "This file holds a secret key. Choose another name, or delete it first"
        raise FileExistsError(errno.EEXIST, advice, os.fspath(path))
    check_place(Path(path))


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


def kind_at(path: Path) -> object:
    """What a file says that it holds, if it is one of ours."""
    if path.is_file():
        with suppress(FileFormatError), path.open("rb") as file:
            header = container.read_header(file, str(path), any_version=True)
            return header.description.get("kind")
    return None


def _is_hex(text: object, size: int) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(f"[0-9a-f]{{{2 * size}}}", text))


def _is_size(size: object) -> bool:
    return type(size) is int and size >= 0
