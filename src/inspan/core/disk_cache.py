"""The disk cache of kernels and autotuning results. A damaged or read-only one only costs time."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

CACHE_VARIABLE = "INSPAN_CACHE_DIR"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    # Unlike Path.home, this does not raise for a user who has no home.
    home = os.path.expanduser("~")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "inspan")


def load(key: str) -> bytes | None:
    return read_entry(_path(key), key)


def store(key: str, payload: bytes) -> None:
    write_entry(_path(key), key, payload)


def read_entry(path: Path, key: str) -> bytes | None:
    """The payload, if the file is whole and was written under this key."""
    with suppress(OSError):
        entry = path.read_bytes()
        checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if _checksum(key, payload) == checksum:
            return payload
    return None


def write_entry(path: Path, key: str, payload: bytes) -> None:
    with suppress(OSError):
        write_atomically(path, _checksum(key, payload) + payload)


def load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if it has run under this key before."""
    payload = load(key)
    if payload is None:
        payload = build()
        store(key, payload)
    return payload


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + payload).digest()


def _path(key: str) -> Path:
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()
