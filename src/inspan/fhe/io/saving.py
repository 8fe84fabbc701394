"""Saving keys and ciphertexts, and refusing places where that would lose a key."""

import errno
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.errors import FileFormatError
from inspan.fhe.io import container
from inspan.fhe.io.atomic import Destination, check_place, write_to_path, write_to_stream
from inspan.fhe.io.formats import Description, Kind
from inspan.fhe.scheme.evaluation_keys import KeyMaterial
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import Rows, require_host_memory, size_in_bytes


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


@reports_out_of_memory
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
        check_destination(file, private, overwrite)
        write_to_path(Path(file), content, private, overwrite)


def check_destination(
    path: str | os.PathLike[str], for_secret_key: bool = False, overwrite: bool = True
) -> None:
    """Raises what saving to `path` is sure to."""
    if os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Expected a file's name", os.fspath(path))
    if not for_secret_key and kind_at(Path(path)) == "secret key":
        advice = "This file holds a secret key. Choose another name, or delete it first"
        raise FileExistsError(errno.EEXIST, advice, os.fspath(path))
    check_place(Path(path), overwrite)


def kind_at(path: Path) -> object:
    """What a file says that it holds, if it is one of ours."""
    if path.is_file():
        with suppress(FileFormatError), path.open("rb") as file:
            header = container.read_header(file, str(path), any_version=True)
            return header.description.get("kind")
    return None
