"""Saving keys and ciphertexts, and refusing places where that would lose a key."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory, require_host_memory
from inspan.fhe.errors import FileFormatError
from inspan.fhe.io import coefficients, container
from inspan.fhe.io.atomic import Destination, check_writable, write_to_path, write_to_stream
from inspan.fhe.io.formats import Description, Kind
from inspan.fhe.scheme import glwe
from inspan.fhe.scheme.capacity import USE_FEWER, size_in_bytes
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList


class Saveable:
    """The base of keys and ciphertexts, which refuses pickling.

    A pickle would be a second file format, with no checks and tied to private names.
    """

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} cannot be pickled. Use its save() and fhe.load(), which also "
            "take an io.BytesIO."
        )


def save_secret_key(
    file: Destination, description: Description, keys: list[np.ndarray], overwrite: bool
) -> None:
    try:
        save(file, description, keys, overwrite)
    except FileExistsError as error:
        advice = "A secret key replaces no file unasked. Delete it, or save with overwrite=True"
        raise FileExistsError(error.errno, advice, error.filename) from None


@reports_out_of_memory
def save_packed(
    file: Destination,
    identity: Identity,
    samples: np.ndarray,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> None:
    description = Description("packed array", identity, None, shape, dtype)
    glwe.require_capacity(identity.parameters, description.bit_count)
    octets = coefficients.to_bytes(identity.parameters, samples, description.bit_count)
    save(file, description, [octets])


def save_array(
    file: Destination, lwe_list: LweList, flat: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> None:
    """Saves the ciphertexts at the indices `flat`. Seeded ones need only their bodies."""
    kind: Kind = "encrypted bits" if dtype.kind == "b" else "encrypted integers"
    description = Description(kind, lwe_list.identity, lwe_list.seed_of(flat), shape, dtype)
    if not description.seed:
        size = size_in_bytes(lwe_list.identity.parameters, len(flat))
        require_host_memory(
            3 * size, f"While they are saved, {len(flat):,} encrypted bits", USE_FEWER
        )
    words = lwe_list.read(flat, HOST).numpy().view(np.uint32)
    save(file, description, [words[:, -1] if description.seed else words])


@reports_out_of_memory
def save(
    file: Destination, description: Description, tensors: list[np.ndarray], overwrite: bool = True
) -> None:
    named = dict(zip(description.layout(), tensors, strict=True))
    content = container.pack(description.as_json(), named)
    private = description.kind == "secret key"
    if not isinstance(file, str | os.PathLike):
        write_to_stream(file, content, private)
    else:
        check_destination(file, private, overwrite)
        write_to_path(Path(file), content, private, overwrite)


def check_destination(
    path: str | os.PathLike[str], for_secret_key: bool = False, overwrite: bool = True
) -> None:
    """Raises now any error that saving to `path` would be sure to raise later."""
    if os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "Expected a file's name", os.fspath(path))
    if not for_secret_key and kind_at(Path(path)) == "secret key":
        advice = "This file holds a secret key. Choose another name, or delete it first"
        raise FileExistsError(errno.EEXIST, advice, os.fspath(path))
    check_writable(Path(path), overwrite)


def kind_at(path: Path) -> object:
    """Returns the `kind` in a file's header, or None if it is no file of Inspan."""
    if path.is_file():
        with suppress(FileFormatError), path.open("rb") as file:
            header = container.read_header(file, str(path), any_version=True)
            return header.description.get("kind")
    return None
