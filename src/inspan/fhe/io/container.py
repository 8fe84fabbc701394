"""A safetensors file with a description and a checksum. docs/fhe-files.md has the format."""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from inspan.core.out_of_memory import require_host_memory
from inspan.fhe.errors import FileFormatError
from inspan.fhe.scheme.capacity import USE_FEWER

VERSION = 2  # the latest

_NAME = "inspan.fhe"
_MAX_HEADER_BYTES = 1 << 16
_LENGTH_BYTES = 8
_CHUNK_BYTES = 1 << 24
# This is far below the usual threshold, since safetensors cannot recover from a failed allocation.
_UNCHECKED_BYTES = 1 << 20
_ITEM_BYTES = {"U8": 1, "U32": 4}
_PICKLE_STARTS = {b"\x80" + bytes([protocol]) for protocol in range(2, 6)}

Layout = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape


class Header(NamedTuple):
    raw: bytes
    description: dict[str, Any]
    tensors: dict[str, Any]


def pack(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> bytes:
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    require_host_memory(2 * size, "The contents of the file", USE_FEWER, _UNCHECKED_BYTES)
    description = description | {"checksum": _checksum(description, tensors)}
    return safetensors.numpy.save(tensors, {_NAME: _canonical(description)})


def read_header(file: BinaryIO, name: str, any_version: bool = False) -> Header:
    """Reads the header and nothing after it. `name` names the file in errors."""
    prefix = _read(file, _LENGTH_BYTES)
    length = int.from_bytes(prefix, "little")
    if not prefix:
        raise FileFormatError(f"{name} is empty, or has been read to its end.")
    if prefix[:2] in _PICKLE_STARTS and length > _MAX_HEADER_BYTES:
        raise FileFormatError(
            f"{name} is a pickle, as nuFHE wrote them. Inspan opens none, since they can run code "
            "and have weaker parameters. Decrypt the data with nuFHE, then make new keys and "
            "encrypt it here."
        )
    if length > _MAX_HEADER_BYTES:
        raise _foreign(name, "it is no safetensors file, or claims an absurdly long header")
    text = _read(file, length)
    if len(prefix + text) < _LENGTH_BYTES + length:
        raise FileFormatError(f"{name} is cut short within its header.")
    try:
        tensors = json.loads(text)
        description = json.loads(tensors.pop("__metadata__")[_NAME])
        version = description["version"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise _foreign(name, "its header does not describe one") from None
    if type(version) is not int or version < 1:
        raise damaged(name, "its version is not a number")
    if version > VERSION and not any_version:
        raise FileFormatError(
            f"{name} has format version {version}, but this Inspan reads up to {VERSION}. "
            "Upgrade Inspan."
        )
    return Header(prefix + text, description, tensors)


def read_tensors(
    file: BinaryIO, name: str, header: Header, layout: Layout, available: int | None
) -> dict[str, np.ndarray]:
    """Reads just the bytes that `layout` calls for. `available` is the file's size, if known."""
    expected = {key: {"dtype": dtype, "shape": [*shape]} for key, (dtype, shape) in layout.items()}
    found = {
        key: isinstance(entry, dict) and {field: entry.get(field) for field in ("dtype", "shape")}
        for key, entry in header.tensors.items()
    }
    if found != expected:
        raise damaged(name, "its tensors do not match its description")
    size = sum(_ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in layout.values())
    total = len(header.raw) + size
    if available is not None:
        _check_size(name, available, total)
    require_host_memory(2 * size, f"The contents of {name}", USE_FEWER, _UNCHECKED_BYTES)
    content = _read(file, size, header.raw)
    _check_size(name, len(content), total)
    try:
        tensors = safetensors.numpy.load(content)
    except safetensors.SafetensorError:
        raise damaged(name, "it is no valid safetensors file") from None
    description = dict(header.description)
    if description.pop("checksum", None) != _checksum(description, tensors):
        raise damaged(name, "its checksum does not match")
    return tensors


def damaged(name: str, reason: str) -> FileFormatError:
    return FileFormatError(f"{name} is damaged or was altered: {reason}.")


def _foreign(name: str, reason: str) -> FileFormatError:
    return FileFormatError(f"{name} is not a key or ciphertext of Inspan, or is damaged: {reason}.")


def _check_size(name: str, found: int, expected: int) -> None:
    if found != expected:
        fault = "is cut short" if found < expected else "has extra bytes at its end"
        raise FileFormatError(
            f"{name} {fault}: its header calls for {expected:,} bytes, but it has {found:,}."
        )


def _read(file: BinaryIO, size: int, before: bytes = b"") -> bytes:
    """Reads in chunks, so that a header which claims a huge size allocates nothing."""
    chunks = [before]
    while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def _canonical(description: Mapping[str, Any]) -> str:
    return json.dumps(description, sort_keys=True, separators=(",", ":"))


def _checksum(description: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(_canonical(description).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).data)
    return digest.hexdigest()
